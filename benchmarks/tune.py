"""Tunes the learning rate and clip norm of each row of a sweep, and prints the rows. It trains, and audits nothing.

    python benchmarks/tune.py [SCENARIO]

It climbs a grid of doublings from one start for all rows. Its seeds are not the sweep's, and it scores on the auditor's
rows, so the accuracy that the sweep reports was not tuned on. The privacy cost of tuning is not counted.
"""

import json
import sys
from functools import cache
from itertools import product
from statistics import fmean

import torch

from fedsemi.core.threads import work_on_one_thread
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.parts import Parts
from fedsemi.scenario.load import read_draft
from fedsemi.scenario.sweep import expand
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.honest import FreshTraining

START = {"training.learning_rate": 0.1, "privacy.clip_norm": 0.4}
INPUTS = {100: InputCache(), 101: InputCache()}
# A move must gain this much accuracy, so that the climb does not drift along a plateau.
LEAST_GAIN = 0.001


def accuracy(draft, settings) -> float:
    scenario = draft.overridden(settings | {"sweep": {}}).validated()
    subject = Parts.of(scenario, draft.origin, INPUTS[scenario.seed]).subject
    federation = subject.federation(torch.device("cpu"))
    system, clients = federation.system, FreshTraining(federation.system.local, federation.clients)

    def send(state, cohort, streams):
        return [clients.updates(state, cohort, streams.honest)]

    *_, last = system.play(subject.initial_state(federation), scenario.training.rounds, 1, send, system.rng("tuning"))
    return evaluate(system, last.parameters, federation.clients, subject.inputs.split.reference, "in tuning").accuracy


def tuned(draft, row) -> dict:
    def settings(doublings):
        return row | {key: START[key] * 2**times for key, times in zip(START, doublings, strict=True)}

    @cache
    def score(doublings):
        return fmean(accuracy(draft, settings(doublings) | {"seed": seed}) for seed in INPUTS)

    here = (0, 0)
    while True:
        # The two act as a product while updates are clipped, so they also move together.
        moves = [move for move in product((-1, 0, 1), repeat=2) if move[0] * move[1] >= 0]
        best = max(((here[0] + rate, here[1] + clip) for rate, clip in moves), key=score)
        if score(best) < score(here) + LEAST_GAIN:
            return settings(here)
        here = best


if __name__ == "__main__":
    work_on_one_thread()
    sweep = read_draft(sys.argv[1] if sys.argv[1:] else "benchmarks/mechanisms")
    for cell in expand(sweep.overridden({"sweep": {k: v for k, v in sweep.values["sweep"].items() if k != "seed"}})):
        print(f"  {json.dumps(list(tuned(sweep, cell.settings).values()))},", flush=True)

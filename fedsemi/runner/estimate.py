"""How long an audit of the built-in system will take here, from timings of its parts."""

import math

import torch

from fedsemi.audit.methods.aimed.plan import default_pairs
from fedsemi.core.errors import AuditError
from fedsemi.core.threads import MOST_THREADS, one_thread_per_task
from fedsemi.core.workspace import SECONDS_PER_VALUE
from fedsemi.runner.parts import Parts
from fedsemi.runner.sizing import insertion_count, played_rounds, reference_count
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.evaluation import tested_rows
from fedsemi.simulator.settings import server_vectors
from fedsemi.simulator.subject import Simulator
from fedsemi.simulator.timing import Timings, timings_of
from fedsemi.simulator.units import UNITS

# Importing the libraries and drawing the report; the bounds of each row; and composing those of the whole run.
_START_AND_END_SECONDS, _ROW_SECONDS, _COMPOSING_SECONDS = 4.0, 0.1, 1.0
_RAY_START_SECONDS = 8.0
# What each further thread adds, as a share of a core.
_THREAD_YIELD = 0.7
# A message through Flower, and a saved round: seconds, and the time of its copies in Gaussian vectors.
_MESSAGE, _SAVING = (1e-3, 2.0), (5e-3, 4.0)
# Scoring a trial, or aiming and scoring a pair, adds this share to its replays; and so does undoing Adam or its like.
_SCORING, _UNDOING = 0.5, 1.0
# A reference's Gram matrix and its rotation, twice over.
_REFERENCE_PRODUCTS = 4
# The pairs that calibrate a round, and those that scan one.
_CALIBRATION_PAIRS, _SCAN_PAIRS = 9, 2
# A crafted canary takes 240 steps, each through five of a client's and back.
_CRAFTING_SECONDS_PER_STEP, _CRAFTING_STEPS = 3e-4, 240 * 5 * 3


def expected_seconds(parts: Parts, reading_seconds: float) -> float | None:
    """None for another subject, or where the model fails on its first rows. Then the run says why."""
    if not isinstance(simulator := parts.subject, Simulator):
        return None
    scenario = parts.scenario
    gpu = scenario.compute.device != "cpu" and torch.cuda.is_available()
    with one_thread_per_task() as cores, torch.no_grad():
        try:
            times = timings_of(simulator, torch.device("cuda" if gpu else "cpu"))
        except AuditError:
            return None
    threads = 1 if gpu or simulator.costs.model.stochastic else min(cores, MOST_THREADS)
    alone, on_threads, replays = _work(scenario, simulator, times)
    training = _training(scenario, simulator, times) / _speed(simulator.costs.training_threads(threads))
    replaying, workers = replays / _speed(threads), scenario.compute.workers
    if not gpu and workers != 0:
        on_ray = _RAY_START_SECONDS + replays / (cores if workers == "auto" else min(workers, cores))
        replaying = on_ray if workers != "auto" else replaying if simulator.costs.is_dear else min(replaying, on_ray)
    return _START_AND_END_SECONDS + reading_seconds + training + alone + on_threads / _speed(threads) + replaying


def _speed(threads: int) -> float:
    return 1 + _THREAD_YIELD * (threads - 1)


def _training(scenario: Scenario, simulator: Simulator, times: Timings) -> float:
    rounds, kept, vector = (
        scenario.training.rounds,
        len(simulator.kept_rounds),
        times.value * simulator.costs.model.size,
    )
    client = times.lone_client + _MESSAGE[0] + _MESSAGE[1] * vector
    # The scan of every round trains those again that have no snapshot.
    again = (rounds + 1 - kept) * ("aimed" in scenario.audit.attacks or reference_count(scenario) == rounds)
    each_round = simulator.mechanism.sampler.expected_replies * client + times.null_round
    rows = scenario.model.pretrain_epochs * len(simulator.inputs.raw_split.reference)
    passes = scenario.training.schedule.steps(simulator.costs.client_rows) * min(
        scenario.training.batch_size, simulator.costs.client_rows
    )
    return (rounds + again) * each_round + kept * (_SAVING[0] + _SAVING[1] * vector) + rows / passes * times.lone_client


def _work(scenario: Scenario, simulator: Simulator, times: Timings) -> tuple[float, float, float]:
    """The seconds of a core that run on one thread, on several, and on any workers."""
    audit, game, costs, split = scenario.audit, game_of(scenario), simulator.costs, simulator.inputs.raw_split
    insertions, cohort = insertion_count(scenario), simulator.mechanism.sampler.expected_replies
    alone = _ROW_SECONDS * insertions * len(audit.attacks)
    alone += (2 + insertions) * len(tested_rows(costs.model, split.test)) * times.row
    on_threads, replays = len(split.labels) * times.frozen_row, 0.0
    if "aimed" in audit.attacks:
        pair, pairs = _pairs(scenario, simulator, times)
        alone += _COMPOSING_SECONDS + pair * (_CALIBRATION_PAIRS * insertions + _SCAN_PAIRS * scenario.training.rounds)
        replays += pair * pairs * insertions
    if audit.attacks == ["aimed"]:
        return alone, on_threads, replays
    size, played, unit = costs.model.size, played_rounds(scenario), UNITS[simulator.mechanism.unit]
    references, at_rounds = costs.references(audit.reference_size), reference_count(scenario)
    if game.budget == "canaries":
        # Each round has a reference for making its canaries, and one for scoring them.
        at_rounds = 2 * scenario.training.rounds
    on_threads += at_rounds * references * times.unit
    alone += at_rounds * _REFERENCE_PRODUCTS * references * min(references, size) * size * times.product
    if scenario.canary.kind in ("outlier", "crafted"):
        on_threads += insertions * costs.candidates(unit.outlier_candidates, audit.reference_size) * times.unit
    if scenario.canary.kind == "crafted":
        alone += insertions * _CRAFTING_STEPS * (_CRAFTING_SECONDS_PER_STEP + times.row)
    if scenario.canary.client == "all":
        on_threads += len(scenario.audited_rounds) * (len(split.clients) + unit.stored_updates) * times.client
    if game.budget == "canaries":
        canary = 4 * size * times.value if scenario.canary.kind == "update" else 2 * times.client
        turns = scenario.training.rounds if scenario.sampled else 1
        return alone + scenario.training.rounds * cohort * times.client + turns * audit.canaries * canary, on_threads, 0
    if game.replays:
        most = costs.most_stored(played, scenario.training.clients_per_round, audit.reference_size)
        on_threads += insertions * played * min(max(len(split.clients), unit.stored_updates), most) * times.client
    trained = cohort if game.from_start else scenario.record_level / (played if scenario.sampled else 1)
    losses = any(view.observes == "losses" for view in scenario.views.values())
    trial = played * (_observing(scenario) * times.round + trained * times.client + losses * times.loss)
    return alone, on_threads, replays + 2 * insertions * (audit.trials + audit.calibration_trials) * trial


def _observing(scenario: Scenario) -> float:
    return 1 + _SCORING + _UNDOING * (server_vectors(scenario.server, correlated_noise=False) > 1)


def _pairs(scenario: Scenario, simulator: Simulator, times: Timings) -> tuple[float, float]:
    """The seconds of one, and their number for each round."""
    size, insertions = simulator.costs.model.size, insertion_count(scenario)
    played = math.ceil(scenario.training.rounds / 2) if simulator.mechanism.correlated else scenario.audit.release_every
    pair = _observing(scenario) * (2 * played * times.null_round + size * times.value)
    planned = 2 * played * simulator.costs.vector_seconds + SECONDS_PER_VALUE * size
    return pair, scenario.audit.pairs or default_pairs(planned, insertions)

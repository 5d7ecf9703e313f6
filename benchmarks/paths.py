"""The trials of named paths on one core, through the API and the command line, each against its target.

A replayed trial's target is 2.5 times its floor. A trial that trains whole runs should take half its peer's time.
"""

import copy
import json
import math
import warnings
from tempfile import TemporaryDirectory

import torch
from common import CLIP, COHORT, RATE, best_times, command, floors, parts_of, print_table
from plain import federated_round, local_epoch, opacus_epoch

import fedsemi

ROUNDS, CLIENTS, ROWS, BATCH = 4, 60, 68, 34
BASE = {"data.source": "synthetic", "data.rows": 6000, "data.clients": CLIENTS, "training.rounds": ROUNDS}
BASE |= {"audit.reference_size": 40, "training.batch_size": BATCH, "compute.workers": 0, "audit.attacks": ["semi"]}
FEATURES = (150, 3000)
LINEAR, MLP = {"model.kind": "linear"}, {"model.kind": "mlp", "model.hidden": [24]}
DP_SGD = {"privacy.mechanism": "dp-sgd"}
FULL = {"audit.game": "full", "training.sampling": "fixed", "canary.kind": "natural"}

# Overrides, and what one trial needs: vectors of noise, and rows trained on.
REPLAYS = {
    "`central`": ({}, 1, 0),
    "`adaptive`, `cosine`": ({"privacy.mechanism": "adaptive", "audit.attacks": ["cosine"]}, 1, 0),
    "`distributed`, `linear`": (LINEAR | {"privacy.mechanism": "distributed", "training.dropout": 0.1}, 2, 0),
    "`local`, `mlp`": (MLP | {"privacy.mechanism": "local"}, 2, 0),
    "`ftrl`": ({"privacy.mechanism": "ftrl", "audit.rounds": [1]}, ROUNDS, 0),
    "`fedadam`": ({"server.optimizer": "fedadam"}, 1, 0),
    "`sampled`": ({"canary.participation": "sampled"}, ROUNDS, 0),
    "`dp-sgd`, `semi-paper`": (DP_SGD | {"audit.attacks": ["semi-paper"]}, ROWS // BATCH, ROWS),
}
# Overrides, and the features and trials of each size.
WHOLE_RUNS = {
    "`semi-max`, `final`": ({"audit.attacks": ["semi-max", "final"]}, FEATURES, (512, 32)),
    "`none`, `mlp`, loss attacks": (
        MLP | {"privacy.mechanism": "none", "audit.attacks": ["delta-diff", "lira"]},
        FEATURES,
        (256, 32),
    ),
    "`dp-sgd`": (DP_SGD, FEATURES, (256, 32)),
    "`cnn`": ({"model.kind": "cnn"}, (18**2, 40**2), (8, 4)),
}


def trial_seconds(settings: dict, trials: int) -> list[float]:
    """Of one trial, saving included: through the API and through the command line, each at the better of two."""
    calibration = trials * ("lira" in settings.get("audit.attacks", ()))
    settings = BASE | settings | {"audit.trials": trials, "audit.calibration_trials": calibration}
    words = ["run", "quickstart", "--json", *(f"--set={key}={value}" for key, value in settings.items())]
    with TemporaryDirectory() as folder:
        api = [fedsemi.run("quickstart", f"{folder}/api-{turn}", overrides=settings).timing.trials_s for turn in "ab"]
        cli = [json.loads(command(*words, "--out", f"{folder}/{turn}")[1])["timing"]["trials_s"] for turn in "ab"]
    return [min(times) / (2 * (trials + calibration)) for times in (api, cli)]


def against_floor(settings: dict, draws: int, operations: float) -> list[float]:
    draw, operation = floors()
    floor = draws * draw + operations * operation
    times = trial_seconds(settings, 2 ** round(math.log2(0.15 / floor)))
    return [*(1000 * seconds for seconds in times), max(times) / floor]


def replay_rows():
    for name, (overrides, vectors, trained) in REPLAYS.items():
        row = [f"replay, {name}"]
        for features in FEATURES:
            # A linear model has one output where the others have ten.
            settings = overrides | {"data.features": features * (10 if overrides.get("model.kind") == "linear" else 1)}
            size = parts_of(BASE | settings, "quickstart").subject.inputs.model.size
            row += against_floor(settings, vectors * size, 4 * trained * size)
        yield row
    games = [({"audit.game": "mean", "mean.dimension": size}, 10 * ROUNDS * size, 0) for size in (7, 900)]
    yield ["`mean`, d = 7 and 900", *(cell for game in games for cell in against_floor(*game))]


def peer_seconds(settings: dict) -> float:
    """A whole run in plain PyTorch, or under DP-SGD in Opacus's fastest mode, with no attack."""
    job = parts_of(BASE | settings, "quickstart")
    rows = [
        torch.tensor(array[: CLIENTS * ROWS]).split(ROWS)
        for array in (job.subject.inputs.split.features, job.subject.inputs.split.labels)
    ]

    def run(mode: str | None):
        model = copy.deepcopy(job.subject.inputs.model.module)
        epoch = opacus_epoch(model, mode, ROWS, BATCH, RATE, CLIP) if mode else None
        clip = CLIP if job.scenario.privacy.mechanism == "central" else None

        def train(client: int) -> None:
            own = rows[0][client], rows[1][client]
            epoch(*own) if epoch else local_epoch(model, *own, BATCH, RATE)

        return lambda: [federated_round(model, train, CLIENTS, COHORT, clip) for _ in range(ROUNDS)]

    modes = ("hooks", "ghost", "ew") if job.scenario.record_level else (None,)
    return min(best_times({mode: run(mode) for mode in modes}).values())


def whole_run_rows():
    for name, (overrides, widths, counts) in WHOLE_RUNS.items():
        row = [f"`full`, {name}"]
        for features, trials in zip(widths, counts, strict=True):
            settings = FULL | overrides | {"data.features": features}
            times = trial_seconds(settings, trials)
            row += [*(1000 * seconds for seconds in times), peer_seconds(settings) / max(times)]
        yield row


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for ratio, rows in (("× floor", replay_rows()), ("Times faster", whole_run_rows())):
        print_table(["One trial (ms)", "Small: API", "command", ratio, "Large: API", "command", ratio], rows)
        print()

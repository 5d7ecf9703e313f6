"""Named paths on one core, each on a small and a large input, against its floor.

A floor is the arithmetic that the path cannot avoid, timed in the same run: its Gaussian draws by `torch.randn`,
and its floating-point operations at the rate of a large matrix product.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import CPU, best_times, print_table, subject, trained_game

import fedsemi
from fedsemi.audit.insertion import planned_insertions
from fedsemi.report.write import rebuild_report
from fedsemi.runner.blocks import Block, run_block

BASE = {"data.source": "synthetic", "data.rows": 6000, "data.clients": 60, "training.rounds": 4}
BASE |= {"audit.reference_size": 40, "training.batch_size": 34}
SIZES = {"small": {"data.features": 150}, "large": {"data.features": 3000}}
ROWS = 68
FULL = {"audit.game": "full", "training.sampling": "fixed", "canary.kind": "natural"}
# Overrides, and what one trial needs: vectors of noise, and rows trained on.
TRIALS = {
    "replay, `central`": ({}, 1, 0),
    "replay, `adaptive`": ({"privacy.mechanism": "adaptive"}, 1, 0),
    "replay, `distributed`, dropout": ({"privacy.mechanism": "distributed", "training.dropout": 0.1}, 2, 0),
    "replay, `local`, MLP": ({"privacy.mechanism": "local", "model.kind": "mlp", "model.hidden": [24]}, 2, 0),
    "replay, `ftrl`, 4 rounds": ({"privacy.mechanism": "ftrl", "audit.rounds": [1]}, 4, 0),
    "replay, `fedadam`": ({"server.optimizer": "fedadam"}, 1, 0),
    "replay, `sampled`, 4 rounds": ({"canary.participation": "sampled"}, 4, 0),
    "replay, `dp-sgd`, `semi-paper`": ({"privacy.mechanism": "dp-sgd", "audit.attacks": ["semi-paper"]}, 2, ROWS),
    "full, `semi-max`": (FULL | {"audit.attacks": ["semi-max"]}, 4, 44 * ROWS),
    "full, loss attacks": (FULL | {"audit.attacks": ["delta-diff", "lira"]}, 4, 40 * ROWS),
}


def floors() -> tuple[float, float]:
    """Seconds for one Gaussian draw, and for one floating-point operation."""
    noise, square = torch.empty(2**16), torch.ones(1024, 1024)
    times = best_times({"draw": lambda: [noise.normal_() for _ in range(100)], "flop": lambda: square @ square})
    return times["draw"] / (100 * len(noise)), times["flop"] / (2 * 1024**3)


def trial_seconds(overrides: dict) -> tuple[float, int]:
    job = subject(BASE | overrides, "quickstart")
    with trained_game(job) as game:
        experiment = game.prepare(planned_insertions(job.description.scenario)[0]).experiment
    trials = min(experiment.batch_size("cpu"), game.block_size)
    block = Block(0, "round", "counted", 0, trials, game.block_size)
    seconds = best_times({"trials": lambda: run_block(experiment, block, CPU)}, 3)["trials"]
    return seconds / (2 * trials), job.inputs.model.size


def cells(seconds: float, floor: float) -> list[float]:
    return [1000 * seconds, seconds / floor]


def trial_paths() -> list[list]:
    (draw, flop), rows = floors(), []
    for name, (overrides, vectors, trained) in TRIALS.items():
        rows.append([name])
        for size in SIZES.values():
            seconds, parameters = trial_seconds(overrides | size)
            rows[-1] += cells(seconds, parameters * (vectors * draw + 4 * trained * flop))
    rows.append(["mean game, 4 rounds"])
    for dimension in (7, 900):
        job = subject({"audit.game": "mean", "training.rounds": 4, "mean.dimension": dimension}, "quickstart")
        with trained_game(job) as game:
            experiment = game.prepare(planned_insertions(job.description.scenario)[0]).experiment
        block = Block(0, "round", "counted", 0, game.block_size, game.block_size)
        seconds = best_times({"": lambda e=experiment, b=block: run_block(e, b, CPU)}, 3)[""] / (2 * block.trials)
        rows[-1] += cells(seconds, 40 * dimension * draw)
    return rows


def wall(*words: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], capture_output=True, check=True)
    return time.perf_counter() - began


def command_paths(folder: Path) -> list[list]:
    """Seconds through the API and through the command line, and the imports that the command cannot avoid."""
    imports = {
        "typer": wall("-c", "import typer"),
        "scipy": wall("-c", "import scipy.optimize, pandas"),
        "matplotlib": wall("-c", "import matplotlib.figure"),
        "torch": wall("-c", "import torch"),
        "torch, Flower": wall("-c", "import torch, flwr, dp_accounting, matplotlib.figure"),
    }
    rows = [["`--help`", "–", wall("-m", "fedsemi", "--help"), imports["typer"]]]

    def add(name: str, call, words: list, needs: str) -> None:
        rows.append([name, best_times({"": call}, 1)[""], wall("-m", "fedsemi", *words), imports[needs]])

    for count in (1000, 1_000_000):
        scores, table = np.random.default_rng(0).normal([[0], [1]], size=(2, count)), folder / f"{count}.csv"
        members = np.repeat([0, 1], count)
        np.savetxt(table, np.c_[members, scores.ravel()], ["%d", "%.8g"], ",", header="member,score", comments="")
        words = ["bound", table, "--delta", 1e-5]
        add(f"`bound`, {count:,} a side", lambda s=scores: fedsemi.epsilon_lower_bound(*s, delta=1e-5), words, "scipy")
    for size, canaries in zip(SIZES, (1000, 4000), strict=True):
        settings = BASE | SIZES[size] | {"audit.game": "one-run", "audit.canaries": canaries}
        del settings["audit.reference_size"]
        out = folder / size
        words = [
            "run",
            "quickstart",
            "--out",
            f"{out}-cli",
            *(f"--set={key}={value}" for key, value in settings.items()),
        ]
        add(
            f"one-run, {size}",
            lambda o=out, s=settings: fedsemi.run("quickstart", o, overrides=s),
            words,
            "torch, Flower",
        )
        add(f"`report`, {size}", lambda o=out: rebuild_report([o], None), ["report", out], "matplotlib")
        words = ["trace", out, "--scenario", out / "scenario.toml", "--target", 0]
        add(f"`trace`, 4 steps, {size}", lambda o=out: fedsemi.trace(o, o / "scenario.toml", 0), words, "torch")
    return rows


if __name__ == "__main__":
    print_table(["One trial", "Small (ms)", "× floor", "Large (ms)", "× floor"], trial_paths())
    print()
    with TemporaryDirectory() as scratch:
        print_table(["Path", "API (CPU s)", "Command (s)", "Its libraries' import (s)"], command_paths(Path(scratch)))

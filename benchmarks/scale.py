"""How time and memory scale. Name parts to run only those."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from common import CPU, parts_of, prepared, print_table, run_parts

import fedsemi
from fedsemi.core.threads import work_on_one_thread
from fedsemi.runner.blocks import Block, run_block

SEMI = {"audit.attacks": ["semi"]}


def run(*settings: str) -> tuple[dict, float, float]:
    """The reference scenario with these overrides: its result, its peak memory in MiB, and its CPU seconds."""
    with TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "fedsemi", "run", "fashion-dp-fedavg", "--json", "--out", folder]
        words += [f"--set={setting}" for setting in ("compute.workers=0", *settings)]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            printed = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
    return json.loads(printed), usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def growth() -> None:
    """A default audit of synthetic data of the reference job's size, and ten times each thing in turn."""
    usual = ["data.source=synthetic", "data.features=784", "data.classes=10", "data.rows=60000"]
    cases = {
        "The usual": [],
        "600,000 rows": ["data.rows=600000"],
        "1,000 clients": ["data.clients=1000"],
        "300 rounds": ["training.rounds=300"],
        "79,510 parameters": ["model.kind=mlp", "model.hidden=[100]"],
        "100,000 trials and 40,000 pairs": ["audit.trials=100000", "audit.pairs=40000"],
    }
    print_table(
        ["", "Peak (MiB)", "CPU (s)"], ([name, *map(round, run(*usual, *own)[1:])] for name, own in cases.items())
    )


def rounds() -> None:
    """Start-up is paid before the clock starts, by a first run in this process."""
    fedsemi.check("fashion-dp-fedavg")
    rows = []
    for stated in ([10], [10], list(range(1, 11)), "all"):
        with TemporaryDirectory() as folder:
            began = time.process_time()
            result = fedsemi.run(
                "fashion-dp-fedavg", folder, overrides=SEMI | {"audit.trials": 4096, "audit.rounds": stated}
            )
        rows.append([len(result.rows), time.process_time() - began, round(psutil.Process().memory_info().rss / 2**20)])
    print_table(["Rounds audited", "CPU (s)", "Memory after (MiB)"], rows[1:])


def sweep() -> None:
    """A cell's own compute is its training, preparation, trials and bounds. The rest is checking and reports."""
    grid = {"privacy.noise_multiplier": [0.8, 1, 1.5, 2], "canary.kind": ["update", "natural", "mislabelled"]}
    with TemporaryDirectory() as folder:
        fedsemi.run(
            "fashion-dp-fedavg", f"{folder}/start-up", overrides=SEMI | {"audit.trials": 10, "training.rounds": 1}
        )
        began = time.perf_counter()
        result = fedsemi.run(
            "fashion-dp-fedavg", f"{folder}/sweep", overrides=SEMI | {"audit.trials": 50_000, "sweep": grid}
        )
        total = time.perf_counter() - began
    own = sum(cell.result.timing.total_s for cell in result.cells)
    print_table(["12 cells (s)", "Their own compute (s)", "Ratio"], [[total, own, total / own]])


def _bare_rate(trials: int) -> float:
    work_on_one_thread()
    with prepared(parts_of({"training.rounds": 10}), 10) as (experiment, size):
        began = time.perf_counter()
        for start in range(0, trials, size):
            run_block(experiment, Block(0, "", "", start, min(start + size, trials), size), CPU)
        return trials / (time.perf_counter() - began)


def actors() -> None:
    """The three take turns, and each one's median counts: a shared machine's speed drifts."""
    trials, rates = 400_000, defaultdict(list)
    for _ in range(5):
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            rates["Two bare processes"].append(sum(pool.map(_bare_rate, [trials // 2] * 2)))
        for name, workers in [("Two Ray actors", 2), ("Two threads", 0)]:
            timing = run("audit.attacks=[semi]", f"audit.trials={trials}", f"compute.workers={workers}")[0]["timing"]
            rates[name].append(trials / timing["trials_s"])
    bare = median(rates["Two bare processes"])
    rows = [
        [name, round(median(own)), f"{min(own):.0f} to {max(own):.0f}", median(own) / bare]
        for name, own in rates.items()
    ]
    print_table(["", "Trials a side per second", "Range", "Ratio"], rows)


if __name__ == "__main__":
    run_parts(actors, growth, rounds, sweep)

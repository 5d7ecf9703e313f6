"""Replays through Flower's stock DP strategy, beside rounds of Flower's simulation runtime, both on all cores."""

import os
import time
from pathlib import Path
from unittest.mock import patch

from common import CPU, parts_of, prepared, print_table
from flower_runtime import seconds_per_round

from fedsemi.apps.paused_runs import PausedRuns
from fedsemi.core.rng import Rng
from fedsemi.core.threads import in_threads, work_on_one_thread
from fedsemi.runner.app_start import app_processes
from fedsemi.scenario.load import read_draft

REPLAYS, REPEATS, ROUND = 64, 3, 2
SETTINGS = {
    "base": str(Path(__file__).parent),
    "flower.strategy": "stock_strategy:make",
    "training.rounds": ROUND + 2,
    "audit.rounds": [ROUND],
}


def seconds_per_replay(trials) -> float:
    """The best of several batches."""
    cores, times = os.cpu_count() or 1, []
    for _ in range(REPEATS):
        began = time.perf_counter()
        list(in_threads(lambda core: trials.run(True, REPLAYS, Rng(CPU, core)), range(cores), cores))
        times.append((time.perf_counter() - began) / (cores * REPLAYS))
    return min(times)


if __name__ == "__main__":
    work_on_one_thread()
    scenario = read_draft("fashion-dp-fedavg").overridden(SETTINGS).validated()
    with app_processes(scenario), prepared(parts_of(SETTINGS), ROUND) as (worlds, _):
        in_place = seconds_per_replay(worlds.trials)
        with patch.object(PausedRuns, "_rehearsed", lambda *arguments: []):
            forked = seconds_per_replay(worlds.trials)
    runtime = seconds_per_round()
    print_table(
        ["Round", "ms", "Times faster"],
        [
            [name, 1000 * seconds, runtime / seconds]
            for name, seconds in {"Flower's runtime": runtime, "Forked replay": forked, "In place": in_place}.items()
        ],
    )

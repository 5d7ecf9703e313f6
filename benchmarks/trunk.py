"""A trunk round of the reference job, saved to disk, against Flower's own simulation runtime on the same shards."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import flower_runtime
import numpy as np
from common import print_table, reference_system

from fedsemi.core.threads import one_thread_per_task
from fedsemi.simulator.flower.strategy import train_trunk
from fedsemi.simulator.checkpoints import Trunk

ROUNDS = 30


def seconds_per_round() -> float:
    system, ends = reference_system(), []
    with TemporaryDirectory() as folder, one_thread_per_task():
        trunk = Trunk(Path(folder), system)
        start = system.initial_state(system.model.parameters_of(system.model.module)[None])
        train_trunk(system, start, ROUNDS, lambda state: (trunk.save(state), ends.append(time.perf_counter())))
    return float(np.median(np.diff(ends)))


if __name__ == "__main__":
    ours, flowers = seconds_per_round(), flower_runtime.seconds_per_round(ROUNDS)
    print_table(["fedsemi (ms)", "Flower's runtime (ms)", "Ratio"], [[1000 * ours, 1000 * flowers, flowers / ours]])

"""A training round of the reference job, saved to disk, against Flower's own simulation runtime on the same shards."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import flower_runtime
import numpy as np
from common import CPU, print_table, reference_parts

from fedsemi.core.threads import one_thread_per_task
from fedsemi.simulator.checkpoints import Checkpoints

ROUNDS = 30


def seconds_per_round() -> float:
    subject, ends = reference_parts({"training.rounds": ROUNDS}).subject, []
    federation = subject.federation(CPU)
    with TemporaryDirectory() as folder, one_thread_per_task():
        saved, start = Checkpoints(Path(folder), federation.system), subject.initial_state(federation)
        federation.train(start, lambda state: (saved.save(state), ends.append(time.perf_counter())))
    return float(np.median(np.diff(ends)))


if __name__ == "__main__":
    ours, flowers = seconds_per_round(), flower_runtime.seconds_per_round(ROUNDS)
    print_table(["fedsemi (ms)", "Flower's runtime (ms)", "Ratio"], [[1000 * ours, 1000 * flowers, flowers / ours]])

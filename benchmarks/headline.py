"""What fedsemi's default audit of the reference job certifies, and Flower's simulation runtime in the same time.

Both include their start-up. Flower's runtime replays round 10, and its steps are projected on an oversized canary.
"""

import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import flower_runtime
import numpy as np
from common import CLIP, print_table

import fedsemi
from fedsemi.stats.thresholds import clopper_pearson_at

ROUND, DELTA, LEVEL = 10, 1e-5, 0.05
# Flower's runtime may not even have started when fedsemi is done, so it also gets a minute.
MINUTE = 60.0


def uncorrected(absent, present) -> float:
    """The SeMI authors' bound: Clopper-Pearson limits at the best threshold, with no correction for that choice."""
    if not len(absent):
        return 0.0
    thresholds = np.concatenate([absent, present])[:, None]
    false_alarms, misses = (np.array(absent) > thresholds).sum(1), (np.array(present) <= thresholds).sum(1)
    return clopper_pearson_at(false_alarms, len(absent), misses, len(present), DELTA, LEVEL)


def by_fedsemi() -> list:
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        words = [sys.executable, "-m", "fedsemi", "run", "fashion-dp-fedavg", "--out", folder]
        subprocess.run(words, capture_output=True, check=True)
        seconds, result = time.perf_counter() - began, fedsemi.load(folder)
    return ["fedsemi", seconds, f"{result.rows[-1].trials:,}", result.epsilon_lower, result.training.epsilon_lower]


def by_flower(seconds: float) -> list[list]:
    canary = np.random.default_rng(0).standard_normal((10, 784), np.float32)
    canary *= 10 * CLIP / np.linalg.norm(canary)
    began, scores, ends = time.perf_counter(), ([], []), []

    def main(grid, strategy, arrays) -> None:
        from flwr.app import ConfigRecord, RecordDict

        arrays = strategy.start(grid, arrays, ROUND - 1).arrays
        while time.perf_counter() - began < max(seconds, MINUTE):
            for present in (0, 1):
                messages = list(strategy.configure_train(ROUND, arrays, ConfigRecord(), grid))
                messages[0].content = RecordDict({"arrays": arrays, "config": ConfigRecord({"canary": present})})
                after, _ = strategy.aggregate_train(ROUND, grid.send_and_receive(messages))
                scores[present].append(np.vdot(after["weight"].numpy() - arrays["weight"].numpy(), canary))
            ends.append(time.perf_counter() - began)

    flower_runtime.simulate(main, canary)
    counts = {limit: int(np.searchsorted(ends, limit)) for limit in (seconds, MINUTE)}
    return [
        ["Flower's simulation runtime", limit, count, uncorrected(*(side[:count] for side in scores)), "–"]
        for limit, count in counts.items()
    ]


if __name__ == "__main__":
    ours = by_fedsemi()
    print_table(["", "Seconds", "Replays a side", "One round", "The whole run"], [ours, *by_flower(ours[1])])

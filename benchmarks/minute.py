"""What one minute certifies on the reference job, start-up included: fedsemi, and Flower's simulation runtime.

Both insert the same kind of canary. Flower's runtime replays round 10, and its steps are projected on the canary.
"""

import json
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import flower_runtime
import numpy as np
from common import CLIP, print_table

import fedsemi

MINUTE, TRIALS, ROUND = 60, 800_000, 10


def bounds(absent, present) -> list[float]:
    estimators = ("clopper-pearson", "rank")
    return [fedsemi.epsilon_lower_bound(absent, present, delta=1e-5, estimator=name).epsilon for name in estimators]


def by_fedsemi() -> list:
    with TemporaryDirectory() as folder:
        words = ["run", "fashion-dp-fedavg", "--set", f"audit.trials={TRIALS}", "--out", folder, "--json"]
        words += ["--set", "audit.attacks=[semi]"]
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "fedsemi", *words], capture_output=True, check=True)
        seconds = time.perf_counter() - began
        by_paper = bounds(*fedsemi.load(folder).scores())[0]
    return ["fedsemi", seconds, f"{TRIALS:,}", by_paper, json.loads(done.stdout)["epsilon_lower"]]


def by_flower() -> list:
    canary = np.random.default_rng(0).standard_normal((10, 784), np.float32)
    canary *= 10 * CLIP / np.linalg.norm(canary)
    began, scores = time.perf_counter(), ([], [])

    def main(grid, strategy, arrays) -> None:
        from flwr.app import ConfigRecord, RecordDict

        arrays = strategy.start(grid, arrays, ROUND - 1).arrays
        while time.perf_counter() - began < MINUTE:
            for present in (0, 1):
                messages = list(strategy.configure_train(ROUND, arrays, ConfigRecord(), grid))
                messages[0].content = RecordDict({"arrays": arrays, "config": ConfigRecord({"canary": present})})
                after, _ = strategy.aggregate_train(ROUND, grid.send_and_receive(messages))
                scores[present].append(np.vdot(after["weight"].numpy() - arrays["weight"].numpy(), canary))

    flower_runtime.simulate(main, canary)
    return ["Flower's simulation runtime", float(MINUTE), len(scores[0]), *bounds(*scores)]


if __name__ == "__main__":
    print_table(["", "Seconds", "Trials a side", "`clopper-pearson`", "`rank`"], [by_fedsemi(), by_flower()])

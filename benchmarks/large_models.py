"""Large models: an aimed pair beside its Gaussian vectors, whole audits, and `check`'s estimates of them.

Usage: python benchmarks/large_models.py [pairs] [audits] [estimates]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import CPU, best_times, parts_of, print_table, run_parts, trained

from fedsemi.audit.methods.aimed.aim import Aim
from fedsemi.audit.methods.aimed.pairs import AimedPairs
from fedsemi.core.rng import Rng
from fedsemi.stats.strata import Strata

# The noise of each of its two replays, and the canary's direction.
VECTORS_IN_A_PAIR = 3
AUDITS = {
    "distilgpt2 with LoRA": ["language/lora"],
    "distilgpt2, a secret sentence": ["language/secret-sentence"],
    "distilgpt2, every weight": [
        "language/lora",
        "model.lora_rank=0",
        "training.learning_rate=0.01",
        "privacy.clip_norm=0.01",
        "training.rounds=3",
    ],
    "MLP of 20 million": [
        "fashion-dp-fedavg",
        "model.kind=mlp",
        "model.hidden=[4096,4096]",
        "audit={}",
        "training.rounds=3",
    ],
}
SHORTER = {
    "quickstart": ["quickstart"],
    "Fashion-MNIST": ["fashion-dp-fedavg"],
    "mlp, Adam": ["quickstart", "model.kind=mlp", "model.hidden=[1000]", "server.optimizer=fedadam"],
    "cnn": ["fashion-dp-fedavg", "model.kind=cnn", "training.rounds=10"],
    "dp-sgd": ["fashion-dp-fedavg", "privacy.mechanism=dp-sgd", "canary={}"],
    "blt": ["fashion-dp-fedavg", "privacy.mechanism=blt", "training.sampling=cyclic"],
    "every round": ["leakage/by-round", "training.rounds=10"],
    "whole runs": ["quickstart", "audit.game=full", "audit.attacks=[semi]", "audit.trials=10000"],
    "one run": ["leakage/one-run"],
}


def pairs() -> None:
    """The floor draws into memory that is already there."""
    rows = []
    for power in range(4, 9):
        width = round(10 ** (power / 2))
        data = {"source": "synthetic", "features": width, "classes": 2, "rows": 20, "clients": 2}
        model = {"kind": "mlp", "hidden": [width]}
        training = {"rounds": 1, "clients_per_round": 2}
        with trained(parts_of({"data": data, "model": model, "training": training, "audit": {}}, "quickstart")) as run:
            experiment = AimedPairs(run.step(1, "models", False), Aim(), Strata((1.0, 5e-5, 0.0), (0.0, 1.0)))
        size, batch = experiment.dimensions, experiment.batch_size("cpu")
        noise, repeats = torch.zeros(batch, size), range(max(10**7 // (batch * size), 1))
        contenders = {
            "pair": lambda: [experiment.run(0, batch, Rng(CPU, seed)) for seed in repeats],  # noqa: B023
            "floor": lambda: [noise.normal_() for _ in repeats for _ in range(VECTORS_IN_A_PAIR)],  # noqa: B023
        }
        pair, floor = (1e3 * seconds / batch / len(repeats) for seconds in best_times(contenders, 3).values())
        rows.append([f"{size:,}", pair, floor, pair / floor])
    print_table(["Parameters", "ms a pair", "ms for its three vectors", "Ratio"], rows)


def measured(name: str, scenario: str, *settings: str) -> list[object]:
    words = [scenario, "--json", "--set=compute.workers=0", *(f"--set={setting}" for setting in settings)]
    fedsemi = [sys.executable, "-m", "fedsemi"]
    facts = json.loads(subprocess.run([*fedsemi, "check", *words], capture_output=True, check=True).stdout)["facts"]
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        child = subprocess.Popen(
            [*fedsemi, "run", *words, "--out", folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        usage, seconds = os.wait4(child.pid, 0)[2], time.perf_counter() - began
        result = json.loads(Path(folder, "result.json").read_text())
    share = result["epsilon_lower"] / result["claim"]["epsilon"]
    times = map(round, (usage.ru_utime + usage.ru_stime, seconds, facts["time_seconds"]))
    return [name, share, *times, usage.ru_maxrss / 2**20, facts["memory_bytes"] / 2**30]


def _table(jobs: dict[str, list[str]]) -> None:
    headings = ["Audit", "Share of the claim", "CPU seconds", "Seconds", "`check` said", "Peak GiB", "`check` said"]
    print_table(headings, (measured(name, *words) for name, words in jobs.items()))


def audits() -> None:
    _table(AUDITS)


def estimates() -> None:
    _table(SHORTER)


if __name__ == "__main__":
    run_parts(pairs, audits, estimates)

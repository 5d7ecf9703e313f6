"""How an audit's time and memory grow with rows and clients, and what uneven clients cost.

Each case is a whole `fedsemi run` on a generated CSV, in a process of its own.
Run it with: python benchmarks/data_scaling.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.core.training import Schedule
from fedsemi.models.model import build_model
from fedsemi.models.settings import ModelSettings
from fedsemi.simulator.local import LocalTraining, fastest_trainer

# Rows and clients. The first case measures what any run costs.
CASES = [(1_000, 100), (100_000, 1_000), (300_000, 1_000), (1_000_000, 1_000), (1_000_000, 3_000), (1_000_000, 10_000)]
SCENARIO = """
data = { source = "table.csv", client_column = "site" }
training = { rounds = 10 }
audit = { attacks = ["semi"], trials = 10_000 }
compute = { workers = 0, device = "cpu" }
"""


def write_table(path: Path, rows: int, clients: int) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 20)).round(4)).add_prefix("x")
    table["ward"] = rng.choice(list("abcde"), rows)
    table["label"] = table.iloc[:, :3].idxmax(axis=1)
    table["site"] = np.arange(rows) % clients
    table.to_csv(path, index=False)


def whole_run(rows: int, clients: int) -> tuple[float, float]:
    """CPU seconds and peak MiB, at best."""
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own too: a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, f"{folder}/table.csv", str(rows), str(clients)], check=True)
        Path(folder, "scenario.toml").write_text(SCENARIO)
        return min(timed_run(folder, out) for out in "abc")


def timed_run(folder: str, out: str) -> tuple[float, float]:
    process = subprocess.Popen(
        [sys.executable, "-m", "fedsemi", "run", "scenario.toml", "--out", out],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"fedsemi run failed in {folder}.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def local_training(sizes: torch.Tensor, kind: str) -> float:
    """CPU milliseconds for one epoch of every client, at best."""
    rows = int(sizes.sum())
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    shards = Shards(torch.randn(rows, 784), torch.randint(10, (rows,)), torch.arange(rows), offsets)
    model = build_model(ModelSettings(kind=kind), (784,), 10, 0)
    local, start = LocalTraining(fastest_trainer(model), Schedule(50), 0.1), model.parameters_of(model.module)
    times = []
    for _ in range(5):
        began = time.process_time()
        local.updates(start[None], shards, shards.everyone, Rng(torch.device("cpu"), 0))
        times.append(time.process_time() - began)
    return 1000 * min(times)


def main() -> None:
    print("| Rows | Clients | CPU s | Peak MiB |\n|---:|---:|---:|---:|")
    for rows, clients in CASES:
        seconds, memory = whole_run(rows, clients)
        print(f"| {rows:,} | {clients:,} | {seconds:.1f} | {memory:,.0f} |", flush=True)

    torch.set_num_threads(1)
    uneven = torch.logspace(1, 3, 200).round().long()
    even = torch.full_like(uneven, round(float(uneven.float().mean())))
    print(f"\n| Model | 200 clients of {even[0]} rows, ms | Of 10 to 1,000 rows, ms | Ratio |\n|---|---:|---:|---:|")
    for kind in ("softmax", "mlp"):
        level, mixed = local_training(even, kind), local_training(uneven, kind)
        print(f"| `{kind}` | {level:.0f} | {mixed:.0f} | {mixed / level:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_table(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    else:
        main()

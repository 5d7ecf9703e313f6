"""Trials a second on a GPU, beside this machine's CPU. `make test-gpu` runs it; it needs no download, Ray or Flower.

Usage: python benchmarks/gpu.py [cuda|cpu]
"""

import sys
from tempfile import TemporaryDirectory

import torch

import fedsemi

# Synthetic rows of Fashion-MNIST's size.
IMAGES = {"data.source": "synthetic", "data.features": 784, "data.classes": 10, "data.rows": 10_000}
SHORT = {"training.rounds": 3, "training.batch_size": 50, "training.learning_rate": 0.1, "compute.workers": 0}
SHORT |= {"audit.attacks": ["semi"]}
# For each job, its settings and the trials a side that take a CPU some seconds.
JOBS = {
    "replay, softmax": (IMAGES, 20_000),
    "replay, mlp": (IMAGES | {"model.kind": "mlp"}, 2_000),
    "replay, softmax under dp-sgd": (IMAGES | {"privacy.mechanism": "dp-sgd"}, 1_000),
    "full, softmax": (IMAGES | {"audit.game": "full"}, 100),
    "full, cnn": ({"model.kind": "cnn", "audit.game": "full", "audit.reference_size": 30}, 8),
}
# A GPU's batches are 64 times a CPU's, so it needs more trials to fill them.
GPU_FACTOR = 10


def timed(settings: dict[str, object], trials: int, device: str) -> str:
    with TemporaryDirectory() as folder:
        overrides = SHORT | settings | {"audit.trials": trials, "compute.device": device}
        result = fedsemi.run("quickstart", folder, overrides=overrides)
    rate = 2 * trials / result.timing.trials_s
    return f"{device} | {trials:,} | {rate:,.0f} | {result.timing.total_s:.1f} | {result.verdict}"


def main(device: str = "cuda") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here, so there is nothing to time.")
    card = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    print(f"{card}; {torch.get_num_threads()} CPU threads; torch {torch.__version__}\n")
    # Start-up, CUDA's included, is paid here.
    timed({}, 100, device)
    print("| Job | Device | Trials a side | Trials a second | Seconds in all | Verdict |\n|---|---|---|---|---|---|")
    for name, (settings, trials) in JOBS.items():
        for where in dict.fromkeys(["cpu", device]):
            count = trials * GPU_FACTOR if where == "cuda" else trials
            print(f"| {name} | {timed(settings, count, where)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

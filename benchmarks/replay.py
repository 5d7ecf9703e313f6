"""One replayed trial on one core, against `torch.randn` of one parameter vector."""

import torch
from common import CPU, best_times, parts_of, prepared, print_table

from fedsemi.runner.blocks import Block, run_block

MODELS = {
    "softmax, synthetic": {"data.source": "synthetic", "data.features": 99},
    "softmax": {},
    "cnn": {"model.kind": "cnn", "training.local_steps": 1},
    "mlp": {"model.kind": "mlp"},
    "mlp, 1,280 wide": {"model.kind": "mlp", "model.hidden": [1280], "training.local_steps": 1},
}


def trial_and_floor(overrides: dict, name: str = "fashion-dp-fedavg", values: int = 2**25) -> tuple[int, float, float]:
    """The parameters, and the seconds of one trial and of one vector of noise."""
    parts = parts_of({"training.rounds": 2, "audit.reference_size": 30} | overrides, name)
    with prepared(parts, 2) as (experiment, block_size):
        size = parts.subject.inputs.model.size
    batch = min(experiment.batch_size("cpu"), block_size)
    trials = max(values // size // batch, 1) * batch
    block = Block(0, "round", "counted", 0, trials, block_size)
    # The floor draws into one small buffer, which is faster than a call for each vector.
    buffer = torch.empty(max(2**16 // size, 1), size)
    times = best_times(
        {
            "trials": lambda: run_block(experiment, block, CPU),
            "randn": lambda: [torch.randn(buffer.shape, out=buffer) for _ in range(trials // len(buffer))],
        }
    )
    return size, times["trials"] / (2 * trials), times["randn"] / (trials // len(buffer) * len(buffer))


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = []
    for name, overrides in MODELS.items():
        size, trial, floor = trial_and_floor(overrides)
        rows.append([name, f"{size:,}", 1000 * trial, 1000 * floor, trial / floor])
    print_table(["Model", "Parameters", "Trial (ms)", "`randn` (ms)", "Ratio"], rows)

"""Rounds of the reference job on one core, against plain PyTorch, Opacus and, with --pfl PYTHON, pfl."""

import argparse
import copy
import subprocess
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import (
    BATCH,
    CLIENTS,
    CLIP,
    COHORT,
    CPU,
    RATE,
    ROWS,
    best_times,
    prepared,
    print_table,
    reference_parts,
)
from plain import federated_round, local_epoch, opacus_epoch

from fedsemi.runner.blocks import Block, run_block

ROUNDS = 2


def contenders(overrides: dict, trials: int):
    """fedsemi's `full` game, attack included, with the rounds that one call of it plays, and the job's federation."""
    small = {"audit.game": "full", "training.rounds": ROUNDS, "audit.reference_size": 20}
    parts = reference_parts(small | overrides)
    with prepared(parts, ROUNDS) as (experiment, block_size):
        federation = parts.subject.federation(CPU)
    trials = max(trials, min(experiment.batch_size("cpu"), block_size))
    block = Block(0, "round", "counted", 0, trials, block_size)
    # An `update` canary's client takes one seat and does not train.
    rounds = ROUNDS if federation.system.local.privacy else ROUNDS - 1 / COHORT
    return (lambda: run_block(experiment, block, CPU)), 2 * trials * rounds, federation


def peer_rounds(model, federation, train, clip: float | None, rounds: int):
    def train_client(client: int) -> None:
        rows = slice(client * ROWS, (client + 1) * ROWS)
        train(federation.clients.features[rows], federation.clients.labels[rows])

    return lambda: [federated_round(model, train_client, CLIENTS, COHORT, clip) for _ in range(rounds)]


def against_plain_loop(kind: str, pfl_python: str | None) -> list:
    ours, rounds, federation = contenders({"model.kind": kind}, 2 if kind == "softmax" else 1)
    model = copy.deepcopy(federation.system.model.module)
    if kind == "cnn":
        # As it is usually written, with each ReLU before its pooling.
        model = torch.nn.Sequential(*(model[place] for place in (0, 2, 1, 3, 5, 4, 6, 7)))
    plain = peer_rounds(model, federation, lambda *rows: local_epoch(model, *rows, BATCH, RATE), CLIP, 2)
    times = best_times({"ours": ours, "plain": plain}, 3 if kind == "cnn" else 7)
    ours_ms, plain_ms = 1000 * times["ours"] / rounds, 1000 * times["plain"] / 2
    row = [kind, ours_ms, plain_ms, plain_ms / ours_ms]
    if not pfl_python or kind != "softmax":
        return [*row, "–", "–"]
    with TemporaryDirectory() as folder:
        shards = Path(folder, "shards.npz")
        np.savez(
            shards,
            x=federation.clients.features[: CLIENTS * ROWS].flatten(1),
            y=federation.clients.labels[: CLIENTS * ROWS],
        )
        done = subprocess.run(
            [pfl_python, Path(__file__).with_name("pfl_peer.py"), shards], capture_output=True, check=True
        )
    pfl_ms = 1000 * float(done.stdout.split()[-1])
    return [*row, pfl_ms, pfl_ms / ours_ms]


def against_opacus(kind: str) -> list:
    ours, rounds, federation = contenders(
        {"model.kind": kind, "privacy.mechanism": "dp-sgd"}, 2 if kind == "softmax" else 1
    )
    peers = {}
    for mode in ("hooks", "ghost", "functorch", "ew"):
        model = copy.deepcopy(federation.system.model.module)
        peers[mode] = peer_rounds(model, federation, opacus_epoch(model, mode, ROWS, BATCH, RATE, CLIP), None, 1)
    first = best_times(peers, 1)
    contending = {mode: peer for mode, peer in peers.items() if first[mode] < 1.5 * min(first.values())}
    times = best_times({"ours": ours, **contending})
    ours_ms, mode = 1000 * times.pop("ours") / rounds, min(times, key=times.get)
    return [kind, ours_ms, f"`{mode}`", 1000 * times[mode], 1000 * times[mode] / ours_ms]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl", help="the Python of an environment with pfl 0.6, whose pins conflict with ours")
    pfl_python = parser.parse_args().pfl
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = [against_plain_loop(kind, pfl_python) for kind in ("softmax", "mlp", "cnn")]
    print_table(["Model", "fedsemi (ms)", "Plain loop (ms)", "Ratio", "pfl (ms)", "Ratio"], rows)
    print()
    rows = [against_opacus(kind) for kind in ("softmax", "mlp", "cnn")]
    print_table(["DP-SGD", "fedsemi (ms)", "Opacus's fastest mode", "Opacus (ms)", "Ratio"], rows)

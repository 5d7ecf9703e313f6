"""The reference job, and timing side by side."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fedsemi.audit.methods.trials import BothWorlds
from fedsemi.core.insertion import Insertion
from fedsemi.core.subject import TrainingRun
from fedsemi.core.threads import work_on_one_thread
from fedsemi.core.workspace import block_size_for
from fedsemi.data.partition import Partition
from fedsemi.runner.audit import audit_identity
from fedsemi.runner.folder import RunFolder
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.parts import Parts
from fedsemi.runner.progress import Progress
from fedsemi.runner.workers import Workers
from fedsemi.runner.workspace import Command, FolderWorkspace
from fedsemi.scenario.load import read_draft
from fedsemi.scenario.schema import Compute
from fedsemi.simulator.training import Federation

CPU = torch.device("cpu")
CLIENTS, ROWS, COHORT, BATCH, RATE, CLIP = 100, 600, 10, 50, 0.1, 0.5


@cache
def _inputs() -> InputCache:
    return InputCache()


def parts_of(overrides: Mapping[str, object], name: str = "fashion-dp-fedavg") -> Parts:
    draft = read_draft(name).overridden(overrides)
    return Parts.of(draft.validated(), draft.origin, _inputs())


def reference_parts(overrides: Mapping[str, object] | None = None) -> Parts:
    """Fashion-MNIST, 100 clients of 600 images, exactly 10 a round, one local epoch at batch 50, central DP.

    The clients hold every training image, as the peers' do, so the auditor's rows overlap theirs. That is of no
    account for timing.
    """
    parts = parts_of({"training.sampling": "fixed", **(overrides or {})})
    inputs, shards = parts.subject.inputs, Partition(np.arange(CLIENTS * ROWS), np.arange(CLIENTS + 1) * ROWS)
    assembly = replace(inputs.assembly, split=replace(inputs.split, clients=shards))
    mechanism = replace(parts.subject.mechanism, client_rows=shards.sizes)
    subject = replace(parts.subject, inputs=replace(inputs, assembly=assembly), mechanism=mechanism)
    return replace(parts, subject=subject)


def reference_federation() -> Federation:
    return reference_parts().subject.federation(CPU)


@contextmanager
def trained(parts: Parts) -> Iterator[TrainingRun]:
    progress = Progress(shown=False)
    alone = Command(Workers(Compute(workers=0, device="cpu"), 1, progress), progress)
    with TemporaryDirectory() as path, RunFolder.opened(Path(path), audit_identity(parts)) as folder:
        yield parts.subject.train(FolderWorkspace(folder, alone, parts.scenario.seed))


@contextmanager
def prepared(parts: Parts, round_: int) -> Iterator[tuple[BothWorlds, int]]:
    """The trials of one round of a new training run, and the size of their blocks."""
    with trained(parts) as run:
        preparation = parts.insertions.preparation_for(run)
        yield BothWorlds(preparation.prepare(Insertion((round_,))).trials), block_size_for(preparation.seconds)


def best_times(contenders: Mapping[str, Callable[[], object]], repeats: int = 5) -> dict[str, float]:
    """Each contender's best time on one core, in seconds. They take turns, so all meet the same machine."""
    work_on_one_thread()
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeats):
        for name, contender in contenders.items():
            began = time.process_time()
            contender()
            best[name] = min(best[name], time.process_time() - began)
    return best


def floors() -> tuple[float, float]:
    """Seconds for one draw of `torch.randn`, and for one floating-point operation of a large matrix product."""
    noise, square = torch.empty(2**16), torch.ones(1024, 1024)
    times = best_times({"draw": lambda: [noise.normal_() for _ in range(100)], "product": lambda: square @ square})
    return times["draw"] / (100 * len(noise)), times["product"] / (2 * 1024**3)


def python(*words: object) -> tuple[float, str]:
    """The wall time of a Python process on one core, and what it printed."""
    began, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, check=True, env=environment)
    return time.perf_counter() - began, done.stdout.decode()


def command(*words: object) -> tuple[float, str]:
    return python("-m", "fedsemi", *words)


def run_parts(*parts: Callable[[], None]) -> None:
    """All of them, or those that the command line names."""
    named = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or named:
        print(f"\n## {name}\n", flush=True)
        named[name]()


def print_table(headings: list[str], rows: Iterable[list[object]]) -> None:
    """As Markdown, ready for the docs."""
    for row in chain([headings, ["---"] * len(headings)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)

"""Where blocks of trials run: on threads of this process, or on Ray actors."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from fedsemi.core.errors import InputError
from fedsemi.core.threads import MOST_THREADS, in_threads
from fedsemi.core.workspace import Arrays, Experiment
from fedsemi.runner.blocks import Block, run_block
from fedsemi.runner.progress import Progress
from fedsemi.scenario.schema import Compute

if TYPE_CHECKING:
    from fedsemi.runner.ray_pool import RayPool

# Starting Ray, and importing torch in its actors.
_RAY_START_S = 8.0
# What each thread after the first adds, as a share of a core of its own.
_THREAD_YIELD = 0.55
# A shorter timing is mostly warming up.
_LEAST_MEASURED_S = 0.5


class Workers:
    """One command's workers. Ray is started at most once, and stopped by `close` only if it was started here."""

    def __init__(self, compute: Compute, cores: int, progress: Progress, in_processes: bool = False) -> None:
        """With `in_processes`, each thread only waits for a process, and so adds a whole core."""
        self._thread_yield = 1.0 if in_processes else _THREAD_YIELD
        self._compute, self._cores, self._progress = compute, cores, progress
        self._address = compute.address or os.environ.get("RAY_ADDRESS")
        self._pool: RayPool | None = None
        self._lost_without_ray_s = 0.0
        self.trials_s = 0.0
        """Wall time spent on trials so far."""
        gpu = torch.cuda.is_available()
        if compute.device == "cuda" and not gpu and not self._joins_a_cluster:
            raise InputError('compute.device: torch finds no CUDA device here. Use "auto" or "cpu".')
        # Those processes are forks, which cannot use CUDA.
        self.device = torch.device("cuda" if gpu and compute.device != "cpu" and not in_processes else "cpu")
        self.device_type = "cuda" if compute.device == "cuda" and not in_processes else self.device.type
        """Of the trials, which may run on a cluster's GPUs."""

    @property
    def _joins_a_cluster(self) -> bool:
        callers = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        return self._compute.workers != 0 and bool(self._address or callers)

    def threads(self, threadsafe: bool) -> int:
        return min(self._cores, MOST_THREADS) if threadsafe and self.device.type == "cpu" else 1

    def warm_up(self) -> None:
        """Where Ray is certain to be used, its actors start while the subject trains."""
        if self._compute.workers not in (0, "auto") or self._joins_a_cluster:
            self._start_ray()

    def run(
        self, experiment: Experiment, blocks: Sequence[Block], threadsafe: bool, trials_ahead: int, heavy: bool = False
    ) -> Iterator[tuple[Block, Arrays]]:
        """Each block once, in any order. `trials_ahead` is the work that follows these blocks."""
        pending, threads = dict.fromkeys(blocks), self.threads(threadsafe)
        left = sum(block.trials for block in blocks) + trials_ahead
        if self._pool is None:
            done, began = 0, time.perf_counter()
            saved_share = 0.0 if heavy else self._share_saved_by_ray(threads)
            for block, arrays in in_threads(
                lambda block: (block, run_block(experiment, block, self.device)), blocks, threads
            ):
                del pending[block]
                yield block, arrays
                done += block.trials
                # Blocks finish a thread's worth at a time, and the first are slowed by warming up.
                measured = len(blocks) - len(pending) >= 2 * threads and time.perf_counter() - began > _LEAST_MEASURED_S
                ahead_s = (time.perf_counter() - began) / done * (left - done)
                # Time already lost counts too, or a long sweep of short cells would never start Ray.
                if (
                    measured
                    and pending
                    and saved_share
                    and self._lost_without_ray_s + saved_share * ahead_s > _RAY_START_S
                ):
                    break
            self.trials_s += time.perf_counter() - began
            self._lost_without_ray_s += saved_share * (time.perf_counter() - began)
        if pending:
            pool = self._start_ray()
            pool.wait_until_ready()
            began = time.perf_counter()
            yield from pool.run(experiment, list(pending))
            self.trials_s += time.perf_counter() - began

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _share_saved_by_ray(self, threads: int) -> float:
        if self._compute.workers != "auto":
            return 0.0
        actors = torch.cuda.device_count() if self.device.type == "cuda" else self._cores
        return 1 - (1 + self._thread_yield * (threads - 1)) / actors

    def _start_ray(self) -> "RayPool":
        if self._pool is None:
            from fedsemi.runner.ray_pool import RayPool

            self._pool = RayPool(self._compute, self._address, self._cores, self._progress)
        return self._pool

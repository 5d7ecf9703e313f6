"""Ray actors that hold an experiment and take blocks of its trials. A lost actor's blocks go to the others."""

import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util import ActorPool
from rich.text import Text

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.kernels import use_repeatable_kernels
from fedsemi.core.threads import work_on_one_thread
from fedsemi.core.workspace import Arrays, Experiment
from fedsemi.runner.blocks import Block, run_block
from fedsemi.runner.progress import Progress, logger
from fedsemi.runner.ray_start import ray_session
from fedsemi.runner.shipping import Packer, Unpacker
from fedsemi.scenario.schema import Compute

_LOST = (RayActorError, OutOfMemoryError)
# By then it is the trials that kill the actors, and not chance.
_MOST_LOSSES = 4
# Long enough for a cluster to add a node.
_PATIENCE_S = 600


class TrialWorker:
    def __init__(self, needs_gpu: bool) -> None:
        os.environ["HOME"] = os.environ.get("FEDSEMI_HOME", os.environ.get("HOME", ""))
        sys.dont_write_bytecode = True  # Not into the user's folder.
        work_on_one_thread()
        self._needs_gpu = needs_gpu
        self._device = torch.device("cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu")
        self._unpacker = Unpacker(self._device)
        self._held: tuple[Any, Experiment] | None = None

    def describe(self) -> str:
        if self._needs_gpu and self._device.type != "cuda":
            raise InputError('compute.device: torch finds no CUDA device on a Ray actor. Use "auto" or "cpu".')
        node = ray.get_runtime_context().get_node_id()[:8]
        return f"process {os.getpid()} on node {node}, device {self._device}, GPU ids {ray.get_gpu_ids()}"

    def run(self, parcel: list[Any], block: Block) -> tuple[Block, Arrays]:
        """The parcel's reference comes in a list, so that Ray does not fetch it for every block."""
        if self._held is None or self._held[0] != parcel[0]:
            self._held = None
            self._held = parcel[0], self._unpacker.unpack(ray.get(parcel[0]))
            # A user's module may have changed them as it was imported.
            use_repeatable_kernels()
        return block, run_block(self._held[1], block, self._device)


class RayPool:
    def __init__(self, compute: Compute, address: str | None, cores: int, progress: Progress) -> None:
        self._progress, self._packer, self._stack = progress, Packer(), ExitStack()
        self._starting: dict[Any, Any] = {}
        self._ready: list[Any] = []
        try:
            with progress.stage("Joining Ray" if address or ray.is_initialized() else "Starting Ray"):
                cpus = cores if compute.workers == "auto" else compute.workers
                self._local = self._stack.enter_context(ray_session(address, cpus))
            self._stack.callback(self._kill_actors)
            count, gpus = placement(compute, ray.cluster_resources())
            # Ray restarts a lost actor. Its own retry of a block would wait for that, for ever if the node is gone.
            worker: Any = ray.remote(num_cpus=1, num_gpus=gpus, max_restarts=-1)(TrialWorker)
            self._await([worker.remote(compute.device == "cuda") for _ in range(count)])
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self, everyone: bool = False) -> None:
        """For all the actors of a local Ray; on a cluster for one, and the others join as they find room."""
        while self._starting and (everyone or self._local or not self._ready):
            self._admit(_PATIENCE_S)

    def run(self, experiment: Experiment, blocks: Sequence[Block]) -> Iterator[tuple[Block, Arrays]]:
        parcel = [ray.put(self._packer.pack(experiment))]
        left, losses = dict.fromkeys(blocks), Counter[Block]()
        while left:
            while not self._ready:
                self._admit(_PATIENCE_S)
            pool = ActorPool(self._ready)
            try:
                with _errors_as_here():
                    for block, arrays in pool.map_unordered(lambda actor, one: actor.run.remote(parcel, one), [*left]):
                        del left[block]
                        yield block, arrays
                        for actor in self._admit(0):
                            pool.push(actor)
            except _LOST as error:
                # The pool does not say which block was lost. One that kills its actor soon comes first of those left.
                losses[first := next(iter(left))] += 1
                if losses[first] >= _MOST_LOSSES:
                    raise AuditError(
                        f"Ray actors keep dying on the same trials, perhaps out of memory: {error}"
                    ) from None
                self._progress.say("A Ray actor was lost. Its trials will be run again.", logging.WARNING)
                self._await(self._ready)

    def close(self) -> None:
        self._stack.close()

    def _await(self, actors: list[Any]) -> None:
        """Each gets blocks once it answers, so that none waits at an actor for which Ray has no room."""
        self._starting |= {actor.describe.options(max_task_retries=-1).remote(): actor for actor in actors}
        self._ready = []

    def _admit(self, patience_s: float) -> list[Any]:
        """The actors that have answered since the last call."""
        if patience_s and not ray.wait([*self._starting], timeout=patience_s)[0]:
            raise AuditError(f"Ray could start no actor in {patience_s} s. Free a CPU, or set compute.workers = 0.")
        known = len(self._ready)
        for answer in ray.wait([*self._starting], num_returns=len(self._starting), timeout=0)[0]:
            try:
                with _errors_as_here():
                    logger.info("Ray actor ready: %s", ray.get(answer))
                self._ready.append(self._starting.pop(answer))
            except _LOST as error:
                ray.kill(self._starting.pop(answer))
                if not self._ready and not self._starting:
                    raise AuditError(f"Ray actors cannot start. Is fedsemi installed on every node? {error}") from None
                logger.warning("A Ray actor cannot start: %s", error)
        return self._ready[known:]

    def _kill_actors(self) -> None:
        for actor in (*self._ready, *self._starting.values()):
            ray.kill(actor)


def placement(compute: Compute, resources: dict[str, float]) -> tuple[int, float]:
    """The number of actors, and each one's share of a GPU."""
    cpus, gpus = (
        max(int(resources.get("CPU", 1)), 1),
        0.0 if compute.device == "cpu" else resources.get("GPU", 0.0),
    )
    share = compute.gpus_per_worker
    if not gpus:
        if share or compute.device == "cuda":
            key = "gpus_per_worker" if share else "device"
            raise InputError(f"compute.{key}: Ray has no GPU to give. Remove this key.")
        return cpus if compute.workers == "auto" else compute.workers, 0.0
    if share is None:
        count = min(int(gpus), cpus) if compute.workers == "auto" else compute.workers
        # An actor's share cannot straddle two GPUs, and Ray counts in ten-thousandths.
        return count, math.floor(10_000 / math.ceil(count / gpus)) / 10_000
    room = int(gpus) * int(1 / share + 1e-9)
    if compute.workers != "auto" and compute.workers > room:
        raise InputError(
            f"compute.workers: Ray's {gpus:g} GPUs have room for {room} actors at {share:g} each. Lower one of the two."
        )
    return min(room, cpus) if compute.workers == "auto" else compute.workers, share


@contextmanager
def _errors_as_here() -> Iterator[None]:
    """An actor's error is raised as it would have been in this process."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, InputError | AuditError):
            raise error.cause from None
        raise AuditError(f"A Ray actor failed:\n{Text.from_ansi(str(error)).plain}") from None
    except _LOST:
        raise
    except RayError as error:
        raise AuditError(f"Ray failed: {error}\nRepeat the command to resume.") from None

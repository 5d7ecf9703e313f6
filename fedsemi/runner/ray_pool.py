"""Ray actors that hold an experiment and take blocks of its trials. A lost actor's blocks go to the others."""

import logging
import math
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.threads import work_on_one_thread
from fedsemi.core.workspace import Arrays, Experiment
from fedsemi.runner.blocks import Block, run_block
from fedsemi.runner.progress import Progress, logger
from fedsemi.runner.ray_start import ray_session
from fedsemi.runner.shipping import Packer, Unpacker
from fedsemi.scenario.schema import Compute

# A second block waits at each actor, so that none idles while its result travels.
_QUEUED = 2
_MOST_LOSSES = 4
_PATIENCE_S = 600


class TrialWorker:
    def __init__(self, needs_gpu: bool) -> None:
        os.environ["HOME"] = os.environ.get("FEDSEMI_HOME", os.environ.get("HOME", ""))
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

    def run(self, parcel: list[Any], block: Block) -> Arrays:
        """The parcel's reference comes in a list, so that Ray does not fetch it for every block."""
        if self._held is None or self._held[0] != parcel[0]:
            self._held = None
            self._held = parcel[0], self._unpacker.unpack(ray.get(parcel[0]))
        return run_block(self._held[1], block, self._device)


class RayPool:
    def __init__(self, compute: Compute, address: str | None, cores: int, progress: Progress) -> None:
        self._progress, self._packer, self._stack = progress, Packer(), ExitStack()
        self._starting: dict[Any, Any] = {}
        self._ready: list[Any] = []
        self._failed_starts = 0
        try:
            with progress.stage("Joining Ray" if address or ray.is_initialized() else "Starting Ray"):
                cpus = cores if compute.workers == "auto" else compute.workers
                self._local = self._stack.enter_context(ray_session(address, cpus))
            self._stack.callback(self._kill_actors)
            count, gpus = placement(compute, ray.cluster_resources())
            self._actor_class = ray.remote(num_cpus=1, num_gpus=gpus)(TrialWorker)
            self._needs_gpu = compute.device == "cuda"
            for _ in range(count):
                self._add_actor()
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self, everyone: bool = False) -> None:
        """For all the actors of a local Ray; on a cluster for one, and the others join as they find room."""
        while self._starting and (everyone or self._local or not self._ready):
            self._admit(self._wait(list(self._starting)))

    def run(self, experiment: Experiment, blocks: Sequence[Block]) -> Iterator[tuple[Block, Arrays]]:
        parcel = ray.put(self._packer.pack(experiment))
        queue, losses = deque(blocks), Counter[Block]()
        running: dict[Any, tuple[Any, Block]] = {}
        while queue or running:
            load = Counter(actor for actor, _ in running.values())
            for depth in range(_QUEUED):
                for actor in self._ready:
                    # The last blocks go only to idle actors, so that all finish together.
                    if len(queue) > depth * len(self._ready) and load[actor] <= depth:
                        block = queue.popleft()
                        running[actor.run.remote([parcel], block)] = actor, block
                        load[actor] += 1
            finished = self._wait([*running, *self._starting], patient=bool(running))
            if finished in self._starting:
                self._admit(finished)
                continue
            actor, block = running.pop(finished)
            try:
                arrays = _outcome(finished)
            except (RayActorError, OutOfMemoryError) as error:
                losses[block] += 1
                if losses[block] >= _MOST_LOSSES:
                    raise AuditError(
                        f"Ray actors keep dying on the same trials, perhaps out of memory: {error}"
                    ) from None
                queue.appendleft(block)
                self._replace(actor)
            else:
                yield block, arrays

    def close(self) -> None:
        self._stack.close()

    def _add_actor(self) -> None:
        actor: Any = self._actor_class.remote(self._needs_gpu)
        self._starting[actor.describe.remote()] = actor

    def _admit(self, greeting: Any) -> None:
        actor = self._starting.pop(greeting)
        try:
            logger.info("Ray actor ready: %s", _outcome(greeting))
        except (RayActorError, OutOfMemoryError) as error:
            self._failed_starts += 1
            if self._failed_starts >= _MOST_LOSSES and not self._ready:
                raise AuditError(f"Ray actors cannot start. Is fedsemi installed on every node? {error}") from None
            self._add_actor()
        else:
            self._ready.append(actor)

    def _replace(self, actor: Any) -> None:
        if actor in self._ready:
            self._progress.say("A Ray actor was lost. Its trials will be run again.", logging.WARNING)
            self._ready.remove(actor)
            ray.kill(actor)
            self._add_actor()

    def _wait(self, references: list[Any], patient: bool = False) -> Any:
        finished, _ = ray.wait(references, timeout=None if patient else _PATIENCE_S)
        if not finished:
            raise AuditError(
                f"Ray found no room for an actor in {_PATIENCE_S} s. Free a CPU, or set compute.workers = 0."
            )
        return finished[0]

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


def _outcome(reference: Any) -> Any:
    """A task's value, or the error that it raised as it would have been raised here."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, InputError | AuditError):
            raise error.cause from None
        raise AuditError(f"A Ray actor failed:\n{error.traceback_str}") from None
    except (RayActorError, OutOfMemoryError):
        raise
    except RayError as error:
        raise AuditError(f"Ray failed: {error}\nRepeat the command to resume.") from None

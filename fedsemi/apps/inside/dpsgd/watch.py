"""Seeing each step of an Opacus optimiser before it is taken, with the batch that it is for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from opacus import PrivacyEngine
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fedsemi.apps.inside.loops import around
from fedsemi.core.errors import AuditError

# Batches that no step used, such as those of an evaluation, are forgotten.
_MOST_PENDING = 1024


@dataclass(frozen=True, eq=False)
class Batch:
    dataset: Any
    sampler: Any
    epoch: int
    place: int
    """In its epoch. The parts into which a `BatchMemoryManager` splits one share it."""
    indices: list[int]


@dataclass(frozen=True, eq=False)
class Made:
    """What `make_private` was given, and returned."""

    given: DataLoader[Any]
    returned: DataLoader[Any]


@dataclass(frozen=True, eq=False)
class Step:
    optimizer: Any
    rows: int
    """Of its last physical batch."""
    batches: list[Batch]
    """Empty where its rows are not those that a DataLoader gave."""
    ghost: Any
    """Under ghost clipping, the loss whose `backward` clips."""
    made: Made | None


class Derived(int):
    """An optimiser's expected batch size, as long as the app has not set another."""


class Listener:
    def stepping(self, step: Step) -> None:
        """Before a step that adds noise."""

    def stepped(self, optimizer: Any) -> None:
        """After it."""

    def batch_for(self, indices: list[int]) -> list[int]:
        """In place of what a sampler drew."""
        return indices

    def kept(self, indices: list[int]) -> Tensor | None:
        """A factor for each row's gradient."""
        return None


class Watch:
    """One for a process. It patches classes, so it also sees what the app imported earlier."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._paused, self._epochs = listener, False, count()
        self._patched: set[type] = set()
        self._made: WeakKeyDictionary[Any, Made] = WeakKeyDictionary()
        self.forget()
        around(DPOptimizer, "__init__", self._optimizer_made)
        around(DPTensorFastGradientClipping, "__init__", self._loss_made)
        around(PrivacyEngine, "make_private", self._make_private)
        around(DataLoader, "__iter__", self._iterate)
        around(_BaseDataLoaderIter, "_next_index", self._next_index)

    def forget(self) -> None:
        """Between two calls of a client."""
        self.optimizers: dict[int, Any] = {}
        self._pending: list[Batch] = []
        self._parts: list[Batch] | None = []
        self._ghost: Any = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _optimizer_made(self, original: Any, optimizer: Any, /, *arguments: Any, **options: Any) -> None:
        original(optimizer, *arguments, **options)
        self.optimizers[id(optimizer)] = optimizer
        self._patch(type(optimizer), "step", self._step)

    def _loss_made(self, original: Any, loss: Any, /, *arguments: Any, **options: Any) -> None:
        original(loss, *arguments, **options)
        self._patch(type(loss), "backward", self._backward)

    def _patch(self, kind: type, name: str, wrapper: Callable[..., Any]) -> None:
        """A subclass of the app's may never call the method of Opacus's."""
        if kind not in self._patched:
            self._patched.add(kind)
            original = getattr(kind, name)

            @wraps(original)
            def watched(*arguments: Any, **options: Any) -> Any:
                return original(*arguments, **options) if self._paused else wrapper(original, *arguments, **options)

            setattr(kind, name, watched)

    def _make_private(self, original: Any, engine: Any, /, **options: Any) -> Any:
        _, optimizer, *_, loader = made = original(engine, **options)
        self._made[optimizer] = Made(options["data_loader"], loader)
        if type(optimizer.expected_batch_size) is int:
            optimizer.expected_batch_size = Derived(optimizer.expected_batch_size)
        return made

    def _iterate(self, original: Any, loader: Any) -> Any:
        # Workers do not survive a fork, and they draw batches ahead of the step.
        loader.num_workers = loader.timeout = 0
        iterator = original(loader)
        iterator.fedsemi_place = [next(self._epochs), 0]
        return iterator

    def _next_index(self, original: Any, iterator: Any) -> Any:
        indices, sampler, dataset = original(iterator), iterator._index_sampler, iterator._dataset
        if self._paused or not iterator._auto_collation or isinstance(dataset, IterableDataset):
            return indices
        (epoch, place), splits = iterator.fedsemi_place, isinstance(sampler, BatchSplittingSampler)
        iterator.fedsemi_place[1] += not (splits and sampler.optimizer._step_skip_queue[-1])
        indices = self._listener.batch_for(indices)
        self._pending.append(Batch(dataset, sampler.sampler if splits else sampler, epoch, place, indices))
        del self._pending[:-_MOST_PENDING]
        return indices

    def _backward(self, original: Any, loss: Any) -> Any:
        self._ghost, rows = loss, len(loss.loss_per_sample)
        if (kept := self._kept(self._matching(rows), rows)) is not None:
            loss.loss_per_sample = loss.loss_per_sample * kept
        with self.paused():
            return original(loss)

    def _step(self, original: Any, optimizer: Any, /, *arguments: Any, **options: Any) -> Any:
        if closure := next(iter((*arguments, options.get("closure"))), None):
            with torch.enable_grad():
                loss = closure()
            arguments, options = (lambda: loss,), {}
        self.optimizers[id(optimizer)] = optimizer
        ghost, self._ghost = self._ghost, None
        rows = _rows(optimizer, ghost)
        batches = self._matching(rows)
        if batches:
            del self._pending[: self._pending.index(batches[-1]) + 1]
        if not ghost and (kept := self._kept(batches, rows)) is not None:
            for parameter, sample in zip(optimizer.params, optimizer.grad_samples, strict=True):
                parts = parameter.grad_sample if isinstance(parameter.grad_sample, list) else None
                masked = sample * kept.view(-1, *[1] * parameter.dim())
                parameter.grad_sample = list(masked.split(list(map(len, parts)))) if parts else masked
        self._parts = self._parts + batches if batches and self._parts is not None else None
        with self.paused():
            if optimizer._check_skip_next_step(pop_next=False):
                return original(optimizer, *arguments, **options)
            step, self._parts = Step(optimizer, rows, self._parts or [], ghost, self._made.get(optimizer)), []
            self._listener.stepping(step)
            outcome = original(optimizer, *arguments, **options)
            self._listener.stepped(optimizer)
            return outcome

    def _matching(self, rows: int) -> list[Batch]:
        """The batches that these rows are: one, though a later may have been fetched ahead, or all accumulated."""
        latest = [batch for batch in self._pending if batch.epoch == self._pending[-1].epoch]
        if sum(len(batch.indices) for batch in latest) == rows:
            return latest
        return [batch for batch in (*latest, *self._pending[::-1]) if len(batch.indices) == rows][:1]

    def _kept(self, batches: list[Batch], rows: int) -> Tensor | None:
        return self._listener.kept([index for batch in batches for index in batch.indices] or [-1] * rows)


def _rows(optimizer: Any, ghost: Any) -> int:
    if not isinstance(optimizer, DPOptimizerFastGradientClipping):
        return len(optimizer._get_flat_grad_sample(optimizer.params[0]))
    if ghost is None:
        raise AuditError(
            "Your code trains with ghost clipping, but not on the loss of the criterion that make_private returns. "
            "That loss does the clipping, so nothing is clipped, and no ε holds. Use that criterion."
        )
    return len(ghost.loss_per_sample)

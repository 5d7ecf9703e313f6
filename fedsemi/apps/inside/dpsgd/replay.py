"""Replaying one step of the app's own optimiser. The release is the gradient that it hands to the one inside."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from opacus.optimizers import DPOptimizer

from fedsemi.apps.dpsgd.protocol import Fit, Probed
from fedsemi.apps.inside import streams
from fedsemi.apps.inside.dpsgd.entries import entry_for
from fedsemi.apps.inside.dpsgd.forks import in_fork
from fedsemi.apps.inside.dpsgd.watch import Step
from fedsemi.apps.protocol import Name, StepReplays
from fedsemi.core.errors import AuditError
from fedsemi.diagnosis.replayed import Vector
from fedsemi.stats.cosine import LEAST_DIMENSIONS

# The canary is this many times the longest real gradient. A clip norm beyond it never acts.
_LONGER = 1e3
_LEAST_GRADIENT = 1e-2
# Of a release: more than rounding leaves.
_SAME = 1e-3
# Tensors whose gains differ by less are clipped together. One of fewer coordinates has noise whose length varies too
# much to be given its full weight.
_UNEVEN, _STEADY_COORDINATES = 1.05, 40
# A step with no noise has this shift.
_LARGEST_SHIFT = 1e3
_GRADIENTS = ("grad", "grad_sample", "summed_grad", "_norm_sample")
_LIBRARIES = {"torch", "opacus", "numpy", "fedsemi", *sys.stdlib_module_names}
_MOST_PROBES, _TRACED = 8, 16


class Replays:
    """Of one step. Only what Opacus's own code changes is undone, so any other code must run in a fork."""

    def __init__(self, step: Step, held: streams.Held) -> None:
        self._step, self._libraries_held, self._entry = step, held, entry_for(step)
        self._inner = step.optimizer
        while isinstance(self._inner, DPOptimizer):
            self._inner = self._inner.original_optimizer

    def fit(self) -> Fit:
        return in_fork(self._fit)

    def rough_shift(self) -> float:
        """From one fork."""
        return float(in_fork(lambda: self._probed(self._first_fit(), False, _at_once)).shifts[0])

    def own_noise(self) -> bytes | None:
        return in_fork(lambda: self._probed(self._first_fit(), True, _at_once)).noise

    def probed(self, fit: Fit, with_noise: bool = False) -> Probed:
        if not fit.own_code:
            with self._undone():
                return self._probed(fit, with_noise, _at_once)
        return in_fork(lambda: self._probed(fit, with_noise, self._apart))

    def releases(self, jobs: StepReplays) -> Vector:
        def of(places: range) -> Vector:
            sent = [None] * len(jobs.names) if jobs.directions is None else jobs.directions
            return np.stack([self._release(jobs.fit, sent[at], jobs.names[at], jobs.copies) for at in places])

        places = range(len(jobs.names))
        if not jobs.fit.own_code:
            with self._undone():
                return of(places)
        if not jobs.fit.leaves_traces and (together := self._together(of, places)) is not None:
            return together
        return np.concatenate([self._apart(partial(of, range(place, place + 1))) for place in places])

    def _together(self, releases: Callable[[range], Vector], places: range) -> Vector | None:
        """In one fork, unless the last replay shows traces of the others. Noise that follows no seed shows none."""
        together, last = self._apart(partial(releases, places)), partial(releases, places[-1:])
        if len(places) == 1 or _same(together[-1:], alone := self._apart(last)) or not _same(alone, self._apart(last)):
            return together
        return None

    def _first_fit(self) -> Fit:
        entry = self._entry
        if sum(entry.sizes) < LEAST_DIMENSIONS:
            raise AuditError(
                f"A record-level audit needs {LEAST_DIMENSIONS} values that a canary can enter, and your model has "
                f"{sum(entry.sizes)}."
            )
        longest, values = max(entry.longest(), _LEAST_GRADIENT), sum(one.numel() for one in entry.parameters)
        rows, backward = max(self._step.rows, 2), bool(self._step.ghost)
        return Fit(entry.sizes, values, _LONGER * longest, True, rows, own_code=True, backward=backward)

    def _fit(self) -> Fit:
        fit, packages = self._first_fit(), set[str]()
        direction = _direction(sum(fit.sizes))

        def nulls(places: range) -> Vector:
            return np.stack([self._release(fit, None, ("traces", place)) for place in places])

        def packages_run() -> set[str]:
            sys.setprofile(lambda frame, *_: packages.add(frame.f_globals.get("__name__", "").partition(".")[0]))
            nulls(range(1))
            return packages

        def pair(fit: Fit) -> tuple[Vector, Vector]:
            run = self._apart if fit.own_code else _at_once
            null, present = (run(partial(self._release, fit, sent, _probe(fit))) for sent in (None, direction))
            return null, present - null

        if self._apart(packages_run) <= _LIBRARIES:
            fit = replace(fit, own_code=False)
        else:
            fit = replace(fit, leaves_traces=self._together(nulls, range(_TRACED)) is None)
        while not (found := pair(fit))[1].any() and fit.probe < _MOST_PROBES:
            fit = replace(fit, probe=fit.probe + 1)
        null, response = found
        # Code that needs a larger batch may raise anything.
        with suppress(Exception):
            few = pair(replace(fit, rows=1))
            scale = max(map(_length, found)) / max(*map(_length, few), 1e-30)
            if _same(null, few[0] * scale) and _same(null + response, (few[0] + few[1]) * scale):
                fit, (null, response) = replace(fit, rows=1), few
        if _length(pair(replace(fit, length=8 * fit.length))[1]) > 2 * _length(response):
            return replace(fit, length=fit.length / _LONGER, clipped=False)
        return replace(fit, weights=_weights(response, direction, fit.sizes))

    def _apart[Answer](self, work: Callable[[], Answer]) -> Answer:
        # Found once, and not in every fork.
        _ = self._held
        return in_fork(work)

    def _probed(self, fit: Fit, with_noise: bool, run: Callable[[Callable[[], Vector]], Vector]) -> Probed:
        direction = _direction(sum(fit.sizes))
        own = run(partial(self._release, fit, None, None)) if with_noise else np.zeros(1)
        null = run(partial(self._release, fit, None, _probe(fit)))
        response = self._release(fit, direction, _probe(fit)) - null
        clipped = (getattr(one, "summed_grad", None) for one in self._entry.parameters)
        sensitivity = math.hypot(*(float(one.norm()) for one in clipped if one is not None))
        starts = np.cumsum([0, *fit.sizes[:-1]])
        sums = np.add.reduceat(np.stack([response * direction, direction**2, null**2]), starts, 1, dtype=float)
        sums, sizes = np.column_stack([sums.sum(1), sums]), np.array([sum(fit.sizes), *fit.sizes])
        with np.errstate(all="ignore"):
            shifts = np.nan_to_num(sums[0] / sums[1] / np.sqrt(sums[2] / sizes)).clip(0, _LARGEST_SHIFT)
        # The same draws may be scaled otherwise.
        noise = (
            np.packbits(own[:512] > 0).tobytes() + (own[:4] / _length(own)).astype("f2").tobytes()
            if own.any()
            else None
        )
        return Probed(shifts[sizes >= LEAST_DIMENSIONS].astype("f4"), sensitivity, noise)

    def _release(self, fit: Fit, direction: Vector | None, name: Name | None, copies: int = 1) -> Vector:
        """With no name, the noise is that which the step itself would draw."""
        optimizer, entry, released = self._step.optimizer, self._entry, []
        settings = [(one, dict(vars(one))) for one in (optimizer, self._inner, *entry.holders)]
        for one in (optimizer, *entry.holders):
            vars(one).update({key: _copied(value) for key, value in vars(one).items() if key[0] != "_"})
        optimizer._step_skip_queue, optimizer._is_last_step_skipped = [], False
        if getattr(optimizer.step_hook, "__module__", "").startswith("opacus."):
            optimizer.step_hook = None
        self._inner.step = lambda *_, **__: released.append(entry.release())
        if name and fit.own_code:
            self._held.reseed(name)
            streams.reseed(name)
        elif name:
            optimizer.generator = None
            streams.reseed_torch(name)
        try:
            entry.enter(
                None if direction is None else direction * np.float32(fit.length), copies, max(fit.rows, copies)
            )
            type(optimizer).step(optimizer)
        finally:
            for one, before in settings:
                vars(one).clear()
                vars(one).update(before)
        release = released[0].detach().float().numpy() if released else np.zeros(sum(fit.sizes), "f4")
        return release if fit.weights is None else release * fit.weights

    @cached_property
    def _held(self) -> streams.Held:
        return streams.Held(self._libraries_held)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        gradients = [(one, key, getattr(one, key, None)) for one in self._entry.parameters for key in _GRADIENTS]
        states = [(one, one.get_state()) for one in (torch.default_generator, self._step.optimizer.generator) if one]
        try:
            yield
        finally:
            for parameter, key, value in gradients:
                setattr(parameter, key, value)
            for generator, state in states:
                generator.set_state(state)


def _probe(fit: Fit) -> Name:
    return "probe", fit.probe


def _at_once(work: Callable[[], Vector]) -> Vector:
    return work()


def _copied(value: Any) -> Any:
    """Adaptive clipping changes its norm in place."""
    return value.clone() if type(value) is torch.Tensor else copy(value) if type(value) is list else value


@cache
def _direction(size: int) -> Vector:
    """Even over the coordinates, so that each tensor's gain is measured alike."""
    return (np.random.default_rng(size).choice([-1, 1], size) / math.sqrt(size)).astype("f4")


def _weights(response: Vector, direction: Vector, sizes: list[int]) -> Vector | None:
    """Per-layer clipping lets a small tensor carry as much of the canary as a large one."""
    counts = np.array(sizes)
    gains = np.add.reduceat(response * direction, np.cumsum(counts) - counts, dtype=float) / counts
    if not 0 < _UNEVEN * gains.min() < gains.max():
        return None
    weights = np.maximum(gains * np.minimum(counts / _STEADY_COORDINATES, 1), gains.min())
    return np.repeat(weights / weights.max(), counts).astype("f4")


def _length(vector: Vector) -> float:
    return float(np.linalg.norm(vector.astype(float)))


def _same(one: Vector, other: Vector) -> bool:
    return _length(np.nan_to_num(one - other)) <= _SAME * _length(np.nan_to_num(one))

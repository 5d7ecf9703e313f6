"""Whether all that a client replies follows from what it received and from the steps of Opacus's optimisers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsemi.apps.protocol import Model
from fedsemi.diagnosis.replayed import Vector

# A tensor is known by about so many of its values. Training on raw records moves nearly all.
_SAMPLED = 256
# Of a tensor's length: what rounding may leave, in single precision or finer.
_ROUNDING = 1e-6


@dataclass(eq=False)
class _Trained:
    parameter: Any
    first: Vector
    last: Vector
    clean: bool
    """Whether it began at known values, and nothing but those steps has moved it."""


class Provenance:
    """Of one client."""

    def __init__(self) -> None:
        self._trained: dict[int, _Trained] = {}
        self._kept: list[Vector] = []
        self._received: Model = {}

    def begin(self, received: Model) -> None:
        self._received = {name: _sample(values) for name, values in received.items()}

    def before_step(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            values = _sample_of(parameter)
            if trained := self._trained.get(id(parameter)):
                trained.clean &= np.array_equal(values, trained.last, equal_nan=True)
                continue
            known = (*self._received.values(), *self._kept, *(one.last for one in self._trained.values() if one.clean))
            clean = any(one.shape == values.shape and np.allclose(one, values, 1e-3, 1e-7) for one in known)
            self._trained[id(parameter)] = _Trained(parameter, values, values, clean)

    def after_step(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            if trained := self._trained.get(id(parameter)):
                trained.last = _sample_of(parameter)

    def unexplained(self, replied: Iterable[tuple[str, Vector]]) -> Iterator[str]:
        """An array may be the weights, their change, or any other mix of what was received and what was trained."""
        clean = [one for one in self._trained.values() if one.clean]
        for name, values in replied:
            real = values.dtype.kind == "f"
            # A single whole number is a count, as a batch norm's of its batches.
            if not np.can_cast(values.dtype, float) or values.size <= (not real):
                continue
            sample, rounding = _sample(values), max(float(np.finfo(values.dtype).eps) if real else 0.0, _ROUNDING)
            received = [one for one in [self._received.get(name)] if one is not None and one.shape == sample.shape]
            if _is_mix(sample, received, rounding):
                continue
            alike = (one for one in clean if one.parameter.numel() == values.size)
            if source := next(
                (one for one in alike if _is_mix(sample, [one.first, one.last, *received], rounding)), None
            ):
                # The next array most likely is the next parameter's.
                clean.append(clean.pop(clean.index(source)))
            else:
                yield name

    def end(self) -> None:
        """A client may go on from its own model in its next round."""
        self._kept = [one.last for one in self._trained.values() if one.clean] or self._kept
        self._trained, self._received = {}, {}


def _sample(values: Vector) -> Vector:
    return values.reshape(-1)[:: _stride(values.size)].astype(float)


def _sample_of(parameter: Any) -> Vector:
    return np.array(parameter.detach().reshape(-1)[:: _stride(parameter.numel())].double().numpy())


def _stride(size: int) -> int:
    """Odd, so that it seldom keeps to one column."""
    return size // _SAMPLED | 1


def _is_mix(values: Vector, parts: list[Vector], rounding: float) -> bool:
    if not values.any():
        return True
    if not parts or not all(np.isfinite(one).all() for one in (values, *parts)):
        return False
    basis = np.column_stack(parts)
    factors = np.linalg.lstsq(basis, values, rcond=_ROUNDING)[0]
    return bool(np.linalg.norm(basis @ factors - values) <= rounding * np.linalg.norm(np.abs(basis) @ np.abs(factors)))

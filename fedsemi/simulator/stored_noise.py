"""Noise that a plug-in draws once and keeps outside its memory. Every replay would share it, and see none."""

import sys
from dataclasses import fields, replace
from importlib.util import module_from_spec
from operator import attrgetter

import torch
from torch import Tensor

from fedsemi.core.errors import InputError
from fedsemi.core.mechanism import Mechanism
from fedsemi.core.sampling import Cohort
from fedsemi.core.updates import Updates
from fedsemi.core.usercode import users_code_in
from fedsemi.simulator.system import State, Streams, System


def refuse_stored_noise(system: System, start: State) -> None:
    """A round of null updates that repeats with its seed must also do so after a fresh start of the mechanism."""

    def send(state: State, cohort: Cohort, streams: Streams) -> list[Updates]:
        return [Updates.null(cohort.replied, torch.ones_like(cohort.clients))]

    def null_round(mechanism: Mechanism, seed: int) -> Tensor:
        rng = system.rng("fresh start", seed)
        state = replace(start, mechanism=mechanism.initial_memory(start.parameters, rng.child("initial memory")))
        return next(replace(system, mechanism=mechanism).play(state, 1, 1, send, rng)).parameters

    mechanism = system.mechanism
    with users_code_in(mechanism):
        first = null_round(mechanism, 0)
        if not torch.equal(first, null_round(mechanism, 0)):
            return
        ignores_seed = mechanism.noise_multiplier > 0 and torch.equal(first, null_round(mechanism, 1))
        fresh = _from_its_module_anew(mechanism) if ignores_seed else replace(mechanism)
        if not torch.equal(first, null_round(fresh, 0)):
            raise InputError(
                f"privacy.mechanism: {type(mechanism).__name__} keeps noise that it drew once, in itself or in its "
                "module. Every replay would share that, which could refute a sound mechanism. Draw from `rng`, and "
                "keep what is drawn ahead in the memory."
            )


def _from_its_module_anew(mechanism: Mechanism) -> Mechanism:
    kind = type(mechanism)
    spec = getattr(sys.modules.get(kind.__module__), "__spec__", None)
    if spec is None or spec.loader is None or "<locals>" in kind.__qualname__ or kind.__module__ == "__main__":
        return replace(mechanism)
    module = module_from_spec(spec)
    # From its source, so that no bytecode is written into the user's folder.
    exec(compile(spec.loader.get_source(spec.name), spec.origin, "exec"), vars(module))
    values = {field.name: getattr(mechanism, field.name) for field in fields(mechanism)}
    fresh: Mechanism = attrgetter(kind.__qualname__)(module)(**values)
    return fresh

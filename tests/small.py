"""A small system for tests to vary."""

import torch

from fedsemi.runner.inputs import InputCache
from fedsemi.runner.parts import Parts
from fedsemi.scenario.catalog import ATTACKS, method_of
from fedsemi.scenario.load import read_draft

CPU = torch.device("cpu")
SMALL = {
    "data": {"source": "digits", "clients": 30},
    "training": {"rounds": 4, "batch_size": 20, "learning_rate": 0.5},
    "audit": {"attacks": ["semi"], "trials": 2000, "reference_size": 60},
    "compute": {"workers": 0, "device": "cpu"},
}
# With 84 parameters, trials cost next to nothing.
TINY = {"data.source": "synthetic", "data.rows": 2000, "data.classes": 4}
SCORED_ATTACKS = [name for name in ATTACKS if not method_of(name)]
_CACHE = InputCache()


def small_parts(overrides=None):
    return Parts.of(read_draft(SMALL).overridden(overrides or {}).validated(), "the test", _CACHE)


def small_subject(overrides=None):
    return small_parts(overrides).subject


def small_federation(overrides=None):
    """The system with its clients' data, and its state before round 1."""
    subject = small_subject(overrides)
    federation = subject.federation(CPU)
    return federation, subject.initial_state(federation)


def small_system(overrides=None):
    federation, state = small_federation(overrides)
    return federation.system, state

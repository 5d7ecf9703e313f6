"""A small system for tests to vary."""

import torch

from fedsemi.simulator.evaluation import starting_parameters
from fedsemi.simulator.system import System
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.plan import subject_of
from fedsemi.scenario.load import read_draft

CPU = torch.device("cpu")
SMALL = {
    "data": {"source": "digits", "clients": 30},
    "training": {"rounds": 4, "batch_size": 20, "learning_rate": 0.5},
    "audit": {"trials": 2000, "reference_size": 60},
    "compute": {"workers": 0, "device": "cpu"},
}
# With 84 parameters, trials cost next to nothing.
TINY = {"data.source": "synthetic", "data.rows": 2000, "data.classes": 4}
_CACHE = InputCache()


def small_subject(overrides=None):
    return subject_of(read_draft(SMALL).overridden(overrides or {}).validated(), "the test", _CACHE)


def small_system(overrides=None):
    """The system and its state before round 1."""
    subject = small_subject(overrides)
    system = System.of(subject.mechanism, subject.inputs.model, subject.inputs.split, CPU)
    return system, system.initial_state(starting_parameters(system, subject.inputs.split.reference))

"""Settings that single precision cannot carry. They are refused, since the audit would measure its own rounding."""

import math
from typing import Any

import torch
from torch.linalg import vector_norm

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.mechanism import NORM_RANGE
from fedsemi.core.rng import Rng
from fedsemi.core.subject import NOISY_DIVERGED_FACTOR, Quality
from fedsemi.simulator.optimisers import FedAvg
from fedsemi.simulator.system import State

_FLOAT32 = (1e-38, 3e38)
_RANGES = {
    "privacy.clip_norm": NORM_RANGE,
    "privacy.count_noise": NORM_RANGE,
    "privacy.clip_learning_rate": NORM_RANGE,
    "server.adaptivity": NORM_RANGE,
    "server.learning_rate": _FLOAT32,
    "training.learning_rate": _FLOAT32,
}
# Rounding of this share of a step adds a quarter to the noise's variance. Beyond it the attack soon sees nothing.
_MOST_ROUNDED = 0.5
# So many weights show the rounding as well as all do.
_SAMPLED_WEIGHTS = 2**20
# Under this much noise a cohort's updates hardly count in a step, so the noise is what wrecks a model.
_DROWNING_NOISE = 100


def check_ranges(settings: dict[str, Any]) -> None:
    """`settings` are by dotted key."""
    for key, (least, most) in _RANGES.items():
        if key in settings and not least <= settings[key] <= most:
            raise InputError(
                f"{key}: {settings[key]:g} is too {'small' if settings[key] < least else 'large'} for training in "
                f"single precision. Use a value from {least:g} to {most:g}."
            )


def check_step_is_seen(optimiser: FedAvg, state: State, deviation: float, rng: Rng) -> None:
    """The noise and one client add so much to each value of the server's mean update. It has to show in the model."""
    sample = slice(None, None, math.ceil(state.parameters.shape[1] / _SAMPLED_WEIGHTS))
    parameters, memory = state.parameters[:, sample], {name: part[:, sample] for name, part in state.optimiser.items()}
    mean = rng.normal(*parameters.shape).mul_(deviation)
    moved, unmoved = (optimiser.direction(part, memory)[0] for part in (mean.clone(), torch.zeros_like(mean)))
    step = (moved - unmoved) * optimiser.settings.learning_rate
    size, rounded = (vector_norm(part.double()) for part in (step, (parameters + step) - parameters - step))
    if rounded >= _MOST_ROUNDED * size:
        raise AuditError(
            f"The noise and one client move each weight by about {float(size) / step.numel() ** 0.5:.1g}, which is "
            f"lost in rounding beside weights of up to {float(parameters.abs().max()):.2g}, so the audit could see "
            "nothing. Unless training diverged, raise privacy.clip_norm or server.learning_rate"
            f"{', or lower server.adaptivity' if len(memory) > 1 else ''}; under dp-sgd, training.learning_rate too."
        )


def check_not_drowned(noise_multiplier: float, first: Quality, last: Quality) -> None:
    if noise_multiplier >= _DROWNING_NOISE and last.has_diverged_from(first, NOISY_DIVERGED_FACTOR):
        raise AuditError(
            f"Training diverged under noise of {noise_multiplier:g} times the clip norm: the test loss rose from "
            f"{first.loss:.3g} to {last.loss:.3g}. Lower privacy.noise_multiplier, or raise privacy.target_epsilon. "
            "privacy.clip_norm and server.learning_rate scale the noise too."
        )

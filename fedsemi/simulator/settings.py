"""The `[server]`, `[mean]` and `[privacy]` tables."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fedsemi.core.settings import Count, Positive, Probability, Share, Table, Whole
from fedsemi.simulator.mechanisms.adaptive import AdaptiveOptions
from fedsemi.simulator.mechanisms.banded import BandedOptions
from fedsemi.simulator.mechanisms.skellam import SkellamOptions

_MOMENTS = {"fedavg": 0, "fedavgm": 1}
# The buffers of `blt`, the nodes of `ftrl`'s tree over some tens of rounds, or a few bands.
_NOISE_VECTORS = 4


class Server(Table):
    """The server's optimiser, applied after the noise (Reddi et al. 2021, without bias correction)."""

    optimizer: Literal["fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad"] = "fedavg"
    """The update rule."""
    learning_rate: Positive = 1.0
    """By default 0.2 for `fedavgm`, 0.03 for `fedadam` and `fedyogi`, and 0.1 for `fedadagrad`."""
    momentum: Share = 0.9
    """β₁. By default 0 for `fedadagrad`."""
    beta2: Probability = 0.99
    """β₂ of `fedadam` and `fedyogi`."""
    adaptivity: Positive = 1e-3
    """Added to the root of the second moment, which starts at its square."""

    def hides_state(self, correlated_noise: bool, release_every: int) -> bool:
        """Whether the server carries something over that the released models are too sparse to recover."""
        return (self.optimizer != "fedavg" or correlated_noise) and release_every > 1


def server_vectors(server: Server, correlated_noise: bool) -> int:
    """About how many vectors of the model's size the server carries from round to round."""
    return _MOMENTS.get(server.optimizer, 2) + _NOISE_VECTORS * correlated_noise


class Mean(Table):
    """The `mean` game: a running mean of standard Gaussian batches, released `training.rounds` times."""

    dimension: Annotated[Count, Field(le=100_000)] = 10
    """d."""
    batch_size: Annotated[Whole, Field(ge=2, le=100_000)] = 10
    """n, the draws in each round."""
    mahalanobis: Annotated[float, Field(ge=0, le=1e9)] = 25.0
    """m, the target's squared Mahalanobis distance from the mean."""


class _AnyMechanism(Table):
    mechanism: str = "central"
    """`none`, `central`, `adaptive`, `local`, `distributed`, `skellam`, `ftrl`, `blt`, `banded`, `dp-sgd` (record
    level), or a [plug-in](plugins.md) as `module:name`."""
    clip_norm: Positive = 0.5
    """The bound on an update's norm, or on a gradient's under `dp-sgd`. Where `adaptive` starts."""
    noise_multiplier: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """Noise over clip norm: 1 unless `target_epsilon` is given. 0 clips and claims nothing."""
    target_epsilon: Annotated[float, Field(ge=1e-3, allow_inf_nan=True)] | None = None
    """The whole run's ε, from which the noise multiplier is found. `inf` means no noise."""
    delta: Annotated[float, Field(ge=1e-12, lt=1)] = 1e-5
    """The δ at which every ε is stated."""
    neighbours: Literal["add-remove", "replace"] = "add-remove"
    """The neighbouring relation."""
    epsilon: Positive | None = None
    """A bare (ε, δ) claim on your own Flower code, in place of a noise multiplier."""
    unit: Literal["client", "record"] | None = None
    """What the claim on your own Flower code protects. By default a [`record`](record-level.md) where its clients
    train with Opacus, and otherwise a `client`."""
    covers: Literal["run", "round"] = "run"
    """What a bare `epsilon` covers."""
    options: dict[str, Any] = Field(default={})
    """A plug-in mechanism's own settings."""


class MechanismOptions(BandedOptions, SkellamOptions, AdaptiveOptions):
    """The built-in mechanisms' own settings, which are keys of `[privacy]` itself."""


class Privacy(MechanismOptions, _AnyMechanism):
    """The mechanism, and with it the claim."""

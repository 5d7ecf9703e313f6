"""What the auditor learns before any trial, from the trunk's models and from its own reference data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from torch import Tensor

from fedsemi.audit.canary import Canary, unit_training, unit_weights
from fedsemi.core.gaussian import GaussianPair, Spectrum
from fedsemi.core.insertion import released_rounds
from fedsemi.audit.law import RoundLaw
from fedsemi.data.dataset import Rows
from fedsemi.data.partition import Partition
from fedsemi.data.split import Split
from fedsemi.simulator.batches import Shards
from fedsemi.simulator.honest import train_many
from fedsemi.simulator.local import everyone
from fedsemi.simulator.precision import check_step_is_seen
from fedsemi.simulator.system import State, System
from fedsemi.core.updates import norms_of
from fedsemi.seeds import numpy_rng

# A direction in which the honest sum adds less than this share to the noise's variance is not worth tracking.
_NEGLIGIBLE = 0.003
_REFERENCE_VALUES = 2**28
_LEAST_REFERENCE = 300


@dataclass(frozen=True)
class Reference:
    """The units of mock clients, or of reference records, before one round."""

    mean: Tensor
    deviations: Tensor
    """From the mean. `covariance` takes over their memory."""
    largest_norm: float
    """Before clipping."""
    law: RoundLaw

    @cached_property
    def covariance(self) -> Spectrum:
        return Spectrum.of_rows(self.deviations.div_(max(len(self.deviations) - 1, 1) ** 0.5))

    @cached_property
    def honest_spread(self) -> Spectrum:
        """The honest sum's covariance over `law.spread`."""
        law = self.law
        spectrum = self.covariance.shrunk(len(self.deviations)).above(_NEGLIGIBLE * law.noise / law.spread)
        return spectrum.plus(self.mean * (law.mean_spread / law.spread) ** 0.5) if law.mean_spread else spectrum

    def pair(self, rounds: int = 1, noise_draws: int = 1, stand_in: bool = False) -> GaussianPair:
        """For the sum over `rounds` rounds. With `stand_in`, an honest unit takes the absent canary's place."""
        spread = rounds * self.law.spread
        absent = spread + stand_in * self.law.canary_units
        return GaussianPair(self.honest_spread, absent, spread, noise_draws * self.law.noise)


class Study:
    def __init__(
        self, system: System, split: Split, state_after: Callable[[int], State], threads: int, revisits: bool
    ) -> None:
        """With `revisits`, references are kept as far as memory allows; without, only the latest is."""
        self.system, self.split, self.threads = system, split, threads
        self.state_after = lru_cache(maxsize=2)(state_after)
        self.scenario = system.scenario
        size = reference_size(self.scenario.audit.reference_size, system.model.size)
        self._mocks = self.mocks(split.reference, size, "reference")
        self._kept = max(_REFERENCE_VALUES // (len(self._mocks) * system.model.size), 1) if revisits else 1
        self._references: dict[int, Reference] = {}

    def seen_before(self, round_: int) -> State:
        """The trunk at the last release before this round."""
        return self.state_after(released_rounds(self.scenario, round_, round_)[0])

    def mocks(self, pool: Rows, count: int, purpose: str) -> Shards:
        """Mock clients from `pool`; under DP-SGD, as many of its records as it has."""
        rng = numpy_rng(self.scenario.seed, "mocks", purpose)
        if not self.scenario.record_level:
            return self.system.clients.dealt(self.split.mock_clients(pool, count, rng))
        records = rng.permutation(pool)[:count]
        return self.system.clients.dealt(Partition(records, np.arange(len(records) + 1)))

    def units(self, round_: int, shards: Shards, members: Tensor) -> tuple[Tensor, float]:
        """The clipped units of these members before this round, and their largest norm before clipping."""
        system, state = self.system, self.seen_before(round_)
        table = train_many(system, unit_training(system), state, shards, members, self.threads, None)
        largest = float(norms_of(table).max())
        return table.mul_(unit_weights(system, table, shards.sizes[members], state.mechanism)), largest

    def reference(self, round_: int) -> Reference:
        state = self.seen_before(round_)
        if state.round not in self._references:
            # Made room for first: for a large model, one reference is most of the memory in use.
            if len(self._references) >= self._kept:
                self._references.popitem()
            table, largest = self.units(round_, self._mocks, everyone(self._mocks))
            mean = table.mean(0, keepdim=True)
            law = RoundLaw.of(self.system, state.mechanism)
            self._check_precision(state, law)
            self._references[state.round] = Reference(mean, table.sub_(mean), largest, law)
        return self._references[state.round]

    def _check_precision(self, state: State, law: RoundLaw) -> None:
        system = self.system
        if self.scenario.privacy.mechanism != "none":
            variance = law.noise + float(system.mechanism.clip_norm(state.mechanism)) ** 2 / system.model.size
            mean = system.rng("precision").normal(1, system.model.size).mul_(variance**0.5 / law.gain)
            check_step_is_seen(system.optimiser, state.optimiser, state.parameters, mean)

    def canary_unit(self, canary: Canary, round_: int) -> Tensor:
        state = self.seen_before(round_)
        return canary.clipped_units(self.system, state.parameters, state.mechanism)

    def distances(self, units: Tensor, round_: int) -> Tensor:
        """How far each unit stands out of this round's sum, as a squared Mahalanobis distance."""
        reference = self.reference(round_)
        replaces = self.scenario.replaces
        return reference.pair().distance(units - reference.mean if replaces else units)


def reference_size(wanted: int, parameters: int) -> int:
    return min(wanted, max(_REFERENCE_VALUES // parameters, _LEAST_REFERENCE))

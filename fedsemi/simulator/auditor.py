"""What the auditor of the simulator knows: the algorithm, the run's saved states, and the reference share alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.func import functional_call

from fedsemi.core.auditor import BARE, Auditor, Contribution, StepSums
from fedsemi.core.mechanism import Window
from fedsemi.core.reference import Reference, RoundLaw
from fedsemi.core.releases import Releases
from fedsemi.core.shards import Shards
from fedsemi.core.updates import Updates, norms_of
from fedsemi.core.usercode import is_plugin, users_code_in
from fedsemi.models.pretrained import Tokeniser
from fedsemi.simulator.auditing_client import unclipped_update
from fedsemi.simulator.costs import REFERENCE_VALUES
from fedsemi.simulator.honest import train_many
from fedsemi.simulator.local import losses
from fedsemi.simulator.precision import check_step_is_seen
from fedsemi.simulator.stages import Stage
from fedsemi.simulator.system import State
from fedsemi.simulator.units import ClientLevel

# Differentiating through more local steps costs memory and finds no better canary.
_MOST_UNROLLED_STEPS = 5
# Their variance then has the eight degrees of freedom that `BARE` counts on.
_PROBES = 9


class SimulatorAuditor(Auditor):
    def __init__(
        self,
        unit: ClientLevel,
        state_after: Callable[[int], State],
        mocks: Shards,
        classes: int | None,
        release_every: int,
        threads: int,
        revisits: bool,
        tokeniser: Tokeniser | None,
        stage: Stage,
    ) -> None:
        """With `revisits`, references are kept as far as memory allows; without, only the latest is."""
        system = self._system = unit.system
        self._unit, self._state_after, self._mocks, self._threads = unit, state_after, mocks, threads
        self._tokeniser, self._stage = tokeniser, stage
        self._kept = max(REFERENCE_VALUES // (len(mocks) * system.model.size), 1) if revisits else 1
        self._references: dict[int, Reference] = {}
        mechanism, server = system.mechanism, system.optimiser.settings
        self.seed, self.dimensions, self.rounds = system.seed, system.model.size, mechanism.training.rounds
        self.device, self.classes, self.release_every = system.device, classes, release_every
        self.replaces, self.server_rate = mechanism.replaces, server.learning_rate
        self.hides_state = server.hides_state(mechanism.correlated, release_every)
        self.canary_rows = unit.canary_rows
        self.cohort_size, self.sampling_rate = system.sampler.size, system.sampler.rate * (1 - system.sampler.dropout)

    def model_after(self, round_: int) -> Tensor:
        return self._state_after(round_).parameters

    def clip_norm(self, round_: int) -> float:
        return float(self._system.mechanism.current_clip_norm(self._seen_before(round_).mechanism))

    def bare_coordinates(self, round_: int) -> Tensor | None:
        system, state, rng = self._system, self._state_after(round_ - 1), self.rng("bare coordinates")
        if not is_plugin(type(system.mechanism)):
            return None
        seats = torch.ones(_PROBES, system.sampler.size, dtype=torch.long, device=self.device)
        nulls = Updates.null(seats.bool(), seats * self.canary_rows)
        with users_code_in(system.mechanism):
            sums = system.mechanism.contribute([nulls], self.dimensions, state.mechanism, [rng])
            variances = system.mechanism.release(sums, round_, state.mechanism, rng).mean.var(0)
        bare = variances < BARE * variances.mean()
        return bare if bare.any() else None

    def chance(self, round_: int, client: int | None = None) -> float:
        return self._system.sampler.chance(int(self._unit.hosts[0]) if client is None else client, round_)

    def windows(self, round_: int) -> list[Window]:
        return self._system.mechanism.windows(round_)

    def dilution(self, weight: float) -> float:
        return self._system.mechanism.dilution(weight)

    def sums(self, released: Sequence[int], steps: set[int], gain: float) -> Callable[[Releases], StepSums]:
        # The optimiser's memory follows from the earlier models, but only if all were released.
        if self.release_every == 1 and (memory := self._state_after(released[0]).optimiser):
            return self._system.optimiser.undone(memory, steps, gain)
        return super().sums(released, steps, gain)

    def reference(self, round_: int) -> Reference:
        state, mocks = self._seen_before(round_), self._mocks
        if state.round not in self._references:
            # Made room for first: for a large model, one reference is most of the memory in use.
            if len(self._references) >= self._kept:
                self._references.popitem()
            table = self.updates(state.parameters, mocks, mocks.everyone)
            largest = float(norms_of(table).max())
            mean = table.mul_(self.weights(round_, table, mocks.sizes)).mean(0, keepdim=True)
            self._references[state.round] = Reference(mean, table.sub_(mean), largest, self.law(round_))
        return self._references[state.round]

    def law(self, round_: int) -> RoundLaw:
        """It refuses a round whose step is lost in rounding."""
        system, state = self._system, self._seen_before(round_)
        law = self._unit.law(round_, state.mechanism)
        if system.mechanism.private:
            variance = law.noise + self.clip_norm(round_) ** 2 / self.dimensions
            check_step_is_seen(system.optimiser, state, variance**0.5 / law.gain, self.rng("precision"))
        return law

    def reference_rows(self) -> tuple[Tensor, Tensor]:
        return self._mocks.features, self._mocks.labels

    def tokenised(self, text: str) -> tuple[Tensor, Tensor]:
        features, labels = self._tokeniser.row(text) if self._tokeniser else super().tokenised(text)
        return features.to(self.device), labels.to(self.device)

    def clipped_update(self, canary: Contribution, round_: int) -> Callable[[Tensor], Tensor]:
        unit, memory = self._unit, self._seen_before(round_).mechanism

        def at(models: Tensor) -> Tensor:
            updates = unclipped_update(canary, unit.training, models)
            return updates * unit.weights(updates, torch.full((1,), unit.rows_of(canary), device=models.device), memory)

        return at

    def updates(self, models: Tensor, shards: Shards, members: Tensor) -> Tensor:
        return train_many(self._unit.training, models, shards, members, self._threads, stage=self._stage)

    def weights(self, round_: int, updates: Tensor, rows: Tensor) -> Tensor:
        return self._unit.weights(updates, rows, self._seen_before(round_).mechanism)

    def differentiable_update(self, round_: int, labels: Tensor) -> Callable[[Tensor], Tensor]:
        model, local, start = self._system.model, self._unit.training, self.model_before(round_)
        module, whole = model.instance(start[0]).eval(), local.schedule.steps(self.canary_rows)
        steps = min(whole, _MOST_UNROLLED_STEPS)
        rows = torch.full((1,), self.canary_rows, device=self.device)

        def update_of(features: Tensor) -> Tensor:
            update = torch.zeros_like(start, requires_grad=True)
            for _ in range(steps):
                outputs = functional_call(module, model.named((start + update)[0]), features)
                (gradient,) = torch.autograd.grad(model.loss(outputs, labels).sum(), update, create_graph=True)
                update = update - local.learning_rate * whole / steps * (gradient + local.proximal_mu * update)
            return update * self.weights(round_, update, rows)

        return update_of

    def outputs(self, models: Tensor, features: Tensor) -> Tensor:
        return self._system.local.trainer.outputs(models, features)

    def losses(self, data: Shards) -> Callable[[Tensor], Tensor]:
        # The closure travels to Ray's actors, so it holds no more than it needs.
        model, trainer = self._system.model, self._system.local.trainer
        return lambda models: losses(model, trainer, models, data.features, data.labels)

    def _seen_before(self, round_: int) -> State:
        return self._state_after(self.released(round_, round_)[0])

"""The built-in system: its parts, and the server's side of a round."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.data.split import Split
from fedsemi.simulator.batches import Shards
from fedsemi.core.kernels import use_repeatable_kernels
from fedsemi.simulator.local import LocalTraining, Schedule, fastest_trainer
from fedsemi.simulator.mechanisms.base import Mechanism, Sums
from fedsemi.models.model import Model
from fedsemi.simulator.optimisers import OPTIMISERS, FedAvg, Memory
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort, Sampler
from fedsemi.core.updates import Updates
from fedsemi.scenario.schema import Scenario


@dataclass(frozen=True)
class State:
    """The server after `round` rounds. Each tensor has a leading dimension of one, or of the trials."""

    round: int
    parameters: Tensor
    mechanism: Memory
    optimiser: Memory


@dataclass(frozen=True)
class System:
    model: Model
    clients: Shards
    local: LocalTraining
    mechanism: Mechanism
    optimiser: FedAvg

    @classmethod
    def of(cls, mechanism: Mechanism, model: Model, split: Split, device: torch.device) -> "System":
        scenario = mechanism.scenario
        table = Shards.single(*(torch.as_tensor(array, device=device) for array in (split.features, split.labels)))
        model = model.on(device)
        # Again, since a user's module may have changed them as it was imported.
        use_repeatable_kernels()
        schedule = Schedule.of(scenario.training)
        local = LocalTraining(fastest_trainer(model), schedule, scenario.training.learning_rate, mechanism.step_privacy)
        optimiser = OPTIMISERS[scenario.server.optimizer](scenario.server)
        return cls(model, table.dealt(split.clients), local, mechanism, optimiser)

    @property
    def scenario(self) -> Scenario:
        return self.mechanism.scenario

    @property
    def sampler(self) -> Sampler:
        return self.mechanism.sampler

    @property
    def device(self) -> torch.device:
        return self.clients.rows.device

    def rng(self, *name: str | int) -> Rng:
        return Rng(self.device, self.scenario.seed, *name)

    def initial_state(self, parameters: Tensor) -> State:
        memories = (part.initial_memory(parameters) for part in (self.mechanism, self.optimiser))
        return State(0, parameters, *memories)

    def play(
        self, state: State, last: int, trials: int, send: Callable[[State, Cohort], list[Updates]], rng: Rng
    ) -> Iterator[State]:
        """The states after each round up to `last`. `send` gives what a round's cohort sends."""
        while state.round < last:
            groups = send(state, self.sampler.draw(state.round + 1, trials, rng))
            sums = self.mechanism.contribute(groups, self.model.size, state.mechanism, rng)
            state = self.finish_round(state, sums, rng)
            yield state

    def finish_round(self, state: State, sums: Sums, rng: Rng) -> State:
        """Noise the clients' sums and take the server's step."""
        release = self.mechanism.release(sums, state.round + 1, state.mechanism, rng)
        direction, memory = self.optimiser.direction(release.mean, state.optimiser)
        rate = self.optimiser.settings.learning_rate
        parameters = torch.add(state.parameters, direction, alpha=rate, out=release.mean)
        if release.aborted is not None:
            aborted = release.aborted[:, None]
            parameters = torch.where(aborted, state.parameters, parameters)
            memory = {name: torch.where(aborted, state.optimiser[name], new) for name, new in memory.items()}
        return State(state.round + 1, parameters, release.memory, memory)

"""The simulated algorithm: its parts, and the server's side of a round. It holds no data."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsemi.core.kernels import use_repeatable_kernels
from fedsemi.core.mechanism import Mechanism, Memory, Sums
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort, Sampler
from fedsemi.core.updates import Updates
from fedsemi.core.usercode import is_plugin, users_code_in
from fedsemi.models.model import Model
from fedsemi.simulator.local import LocalTraining, fastest_trainer
from fedsemi.simulator.optimisers import OPTIMISERS, FedAvg
from fedsemi.simulator.settings import Server


@dataclass(frozen=True)
class State:
    """The server after `round` rounds. Each tensor has a leading dimension of one, or of the trials."""

    round: int
    parameters: Tensor
    mechanism: Memory
    optimiser: Memory


class Streams:
    """One for each role in a replay, so that what the canary does moves nobody else's draws."""

    def __init__(self, rng: Rng) -> None:
        self.sampling, self.honest, self.auditing, self.server = map(
            rng.child, ("sampling", "honest", "auditing", "server")
        )


# What a round's cohort sends: the honest clients' updates, and then any of the auditor's.
Send = Callable[[State, Cohort, Streams], list[Updates]]


@dataclass(frozen=True)
class System:
    model: Model
    local: LocalTraining
    mechanism: Mechanism
    optimiser: FedAvg
    seed: int

    @classmethod
    def of(cls, mechanism: Mechanism, model: Model, server: Server, seed: int, device: torch.device) -> "System":
        model, training = model.on(device), mechanism.training
        # Again, since a user's module may have changed them as it was imported.
        use_repeatable_kernels()
        local = LocalTraining(
            fastest_trainer(model, mechanism.step_privacy is not None, device.type),
            training.schedule,
            training.learning_rate,
            mechanism.step_privacy,
            training.proximal_mu,
        )
        return cls(model, local, mechanism, OPTIMISERS[server.optimizer](server), seed)

    @property
    def sampler(self) -> Sampler:
        return self.mechanism.sampler

    @property
    def device(self) -> torch.device:
        return next(self.model.module.parameters()).device

    def rng(self, *name: str | int) -> Rng:
        return Rng(self.device, self.seed, *name)

    def initial_state(self, parameters: Tensor) -> State:
        memory = self.mechanism.initial_memory(parameters, self.rng("initial memory"))
        return State(0, parameters, memory, self.optimiser.initial_memory(parameters))

    def play(self, state: State, last: int, trials: int, send: Send, rng: Rng) -> Iterator[State]:
        """The states after each round up to `last`."""
        streams = Streams(rng)
        while state.round < last:
            groups = send(state, self.sampler.draw(state.round + 1, trials, streams.sampling), streams)
            rngs = (streams.honest, streams.auditing)
            sums = self.mechanism.contribute(groups, self.model.size, state.mechanism, rngs)
            state = self.finish_round(state, sums, streams.server)
            yield state

    def finish_round(self, state: State, sums: Sums, rng: Rng) -> State:
        """Noise the clients' sums and take the server's step."""
        with users_code_in(self.mechanism):
            release = self.mechanism.release(sums, state.round + 1, state.mechanism, rng)
        direction, memory = self.optimiser.direction(release.mean.float(), state.optimiser)
        # The mean is still in the cache, but a mechanism with a memory may have kept it.
        spare = None if release.memory or is_plugin(type(self.mechanism)) else release.mean
        parameters = torch.add(state.parameters, direction, alpha=self.optimiser.settings.learning_rate, out=spare)
        if release.aborted is not None:
            aborted = release.aborted[:, None]
            parameters = torch.where(aborted, state.parameters, parameters)
            memory = {name: torch.where(aborted, state.optimiser[name], new) for name, new in memory.items()}
        return State(state.round + 1, parameters, release.memory, memory)

    def keeps_secrets(self, state: State) -> bool:
        return self.mechanism.secret_memory and bool(state.mechanism)

    def with_fresh_secrets(self, state: State, trials: int, send: Send, rng: Rng) -> State:
        """Noise that a mechanism drew ahead would be the same in every replay of a saved state, and look like none.

        So each trial gets a memory of its own, from rounds up to this one in which `send` stands in for the clients.
        """
        if not self.keeps_secrets(state):
            return state
        drawn = rng.child("initial memory")
        memories = [self.mechanism.initial_memory(state.parameters, drawn) for _ in range(trials)]
        memory = {name: torch.cat([each[name] for each in memories]) for name in memories[0]}
        first = State(0, state.parameters, memory, state.optimiser)
        (last,) = deque(self.play(first, state.round, trials, send, rng.child("earlier rounds")), 1) or [first]
        return replace(state, mechanism=last.mechanism)

"""The training run, one client's message at a time. Flower carries these messages for all but large models."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from fedsemi.core.mechanism import Sums
from fedsemi.core.shards import Shards
from fedsemi.core.threads import in_threads
from fedsemi.core.updates import Updates
from fedsemi.core.workspace import Advance
from fedsemi.simulator.system import State, System

# Flower copies a model four times for each client. Past this size, that takes longer than the client's training may.
_MOST_IN_A_MESSAGE = 2**20


@dataclass(frozen=True)
class Federation:
    """The algorithm with the clients' data."""

    system: System
    clients: Shards
    threads: int = 1
    """On so many, a cohort's clients train side by side."""
    advance: Advance | None = None
    """Told each share of a round that is done."""

    def cohort(self, round_: int) -> list[int]:
        """Those who reply, in the order in which their messages are added."""
        cohort = self.system.sampler.draw(round_, 1, self.system.rng("training cohort", round_))
        return sorted(cohort.clients[cohort.replied].tolist())

    def config(self, state: State) -> dict[str, float]:
        """Of the mechanism's memory, all that clients may see."""
        return {name: float(state.mechanism[name]) for name in self.system.mechanism.sent_to_clients}

    def message(self, client: int, round_: int, parameters: Tensor, config: dict[str, float]) -> Sums:
        system, rng = self.system, self.system.rng("training client", round_, client)
        memory = {name: parameters.new_tensor([[value]]) for name, value in config.items()}
        seat = torch.tensor([[client]], device=system.device)
        table = system.local.updates(parameters, self.clients, seat[0], rng)
        updates = Updates.packed(table, torch.ones_like(seat, dtype=torch.bool), self.clients.sizes[seat])
        return system.mechanism.contribute([updates], system.model.size, memory, [rng])

    def finish_round(self, state: State, messages: Iterable[Sums]) -> State:
        """Each message is added as it comes, so that a cohort's are never held at once."""
        total = Sums(torch.zeros_like(state.parameters), state.parameters.new_zeros(1))
        expected = len(self.cohort(state.round + 1)) if self.advance else 0
        for message in messages:
            total.vector.add_(message.vector)
            total.tally.add_(message.tally)
            del message
            if self.advance:
                self.advance(1 / expected)
        if self.advance and not expected:
            self.advance(1)
        return self.system.finish_round(state, total, self.system.rng("training server", state.round + 1))

    def train(self, state: State, on_round: Callable[[State], None]) -> None:
        """From `state` to the last round. GPU images have no Flower, and the models are the same without it."""
        if self.system.model.size <= _MOST_IN_A_MESSAGE and find_spec("flwr"):
            from fedsemi.simulator.flower.strategy import train_through_flower

            return train_through_flower(self, state, on_round)
        while state.round < self.system.mechanism.training.rounds:
            on_round(state := self.next_state(state))

    def next_state(self, state: State) -> State:
        round_, config = state.round + 1, self.config(state)
        messages = in_threads(
            lambda client: self.message(client, round_, state.parameters, config), self.cohort(round_), self.threads
        )
        return self.finish_round(state, messages)

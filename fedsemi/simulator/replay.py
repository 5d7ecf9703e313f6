"""The simulator's rounds, run many times at once from a saved state, with or without the canary."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from fedsemi.core.insertion import Insertion
from fedsemi.core.releases import Releases
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.core.updates import Updates
from fedsemi.core.workspace import batch_size_for
from fedsemi.simulator.auditing_client import AuditingClient
from fedsemi.simulator.honest import HonestClients
from fedsemi.simulator.system import Send, State, Streams, System


@dataclass(frozen=True)
class RoundsReplay:
    system: System
    start: State
    released: Sequence[int]
    honest: Mapping[int, HonestClients]
    auditing: AuditingClient
    insertion: Insertion
    earlier: Send
    """What is sent before `start`, where a mechanism's secrets have to be drawn anew."""
    tensors: int
    """The parameter vectors that one trial keeps."""

    def batch_size(self, device_type: str) -> int:
        return batch_size_for(self.system.model.size, device_type, self.tensors)

    def run(self, present: bool, trials: int, rng: Rng) -> tuple[Releases, Tensor | None]:
        models, place = self.one_by_one(present, trials, rng)
        return Releases(self.released, list(models)), place

    def one_by_one(self, present: bool, trials: int, rng: Rng) -> tuple[Iterator[Tensor], Tensor | None]:
        """Like `run`, but each round is played only as its model is asked for."""
        rounds = self.insertion.rounds
        place = None if self.insertion.kind == "sampled" else rng.child("round").integers(len(rounds), trials)

        def send(state: State, cohort: Cohort, streams: Streams) -> list[Updates]:
            round_ = state.round + 1
            honest = self.honest[round_]
            if place is None:
                cohort, seat = self.auditing.sampled_seat(cohort)
            elif round_ in rounds:
                seated = (place == rounds.index(round_)) | (self.insertion.kind == "each")
                cohort, seat = self.auditing.certain_seat(cohort, seated, streams.sampling)
            else:
                return [honest.updates(state, cohort, streams.honest)]
            return [
                honest.updates(state, cohort, streams.honest),
                self.auditing.updates(state, seat, present, honest, streams.auditing),
            ]

        seen = set(self.released)
        start = self.system.with_fresh_secrets(self.start, trials, self.earlier, rng)
        states = self.system.play(start, self.released[-1], trials, send, rng)
        return chain([start.parameters], (state.parameters for state in states if state.round in seen)), place

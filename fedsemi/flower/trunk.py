"""The one real training run of a user's program, and what replays need of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedsemi.core.errors import AuditError
from fedsemi.flower import streams
from fedsemi.flower.checkpoint import Checkpoint, sort_slots
from fedsemi.flower.clients import kind_of, trains
from fedsemi.flower.deployment import Deployment, Population
from fedsemi.flower.launch import Launch
from fedsemi.flower.records import Layout, copied_message


@dataclass(frozen=True)
class Start:
    """The server and the clients just before a round."""

    round: int
    checkpoint: Checkpoint
    states: dict[int, RecordDict]
    population: Population
    layout: Layout

    @classmethod
    def first(cls, launch: Launch) -> "Start":
        return cls(1, launch.checkpoint(), launch.states, launch.population, Layout.of(launch.program.arrays))


@dataclass
class Trunk:
    starts: dict[int, Start] = field(default_factory=dict)
    sent: dict[int, dict[str, Message]] = field(default_factory=dict)
    """For each round of `starts`, a message of each kind: that round's first, or else one from another round."""


class _Watched(Deployment):
    latest: dict[str, Message]
    seen: set[str]

    def answer(self, message: Message, context: Context, bare: ClientAppCallable | None = None) -> Message:
        kind = kind_of(message)
        if kind not in self.seen and self.function_for(kind):
            self.seen.add(kind)
            self.latest[kind] = copied_message(message)
        return super().answer(message, context, bare)


def run_trunk(
    launch: Launch,
    functions: dict[str, ClientAppCallable],
    rounds: int,
    audited: Collection[int],
    name: streams.Name,
    on_model: Callable[[int, ArrayRecord], None],
) -> Trunk:
    """`functions` are the clients' where the program has none. The launch's global generators carry on."""
    program, first = launch.program, Start.first(launch)
    trunk, grid = Trunk({1: first}), _Watched(launch.population, name, launch.states)
    grid.functions, grid.latest, aggregated = functions, {}, False
    on_model(0, program.arrays)
    for round_ in range(1, rounds + 1):
        if round_ in audited and round_ > 1:
            trunk.starts[round_] = replace(
                first, round=round_, checkpoint=launch.checkpoint(), states=grid.client_states()
            )
        grid.seen = set()
        outcome = grid.play(program, round_)
        if outcome.errors and not outcome.replies:
            raise AuditError(f"Every client replied with an error in round {round_}: {outcome.errors[0]}")
        if not np.isfinite(first.layout.released(program.arrays, round_)).all():
            raise AuditError(
                f"Training diverged: the global model after round {round_} is no longer finite, so there is no "
                "bound to report. Lower the learning rates."
            )
        aggregated |= outcome.aggregated
        if round_ in trunk.starts:
            trunk.sent[round_] = dict(grid.latest)
        on_model(round_, program.arrays)
    if not any(map(trains, grid.latest)):
        raise AuditError(f"Your strategy asked no client to train in {rounds} rounds, so there is nothing to audit.")
    if not aggregated:
        raise AuditError(f"Your strategy's aggregate_train returned no arrays in any of {rounds} rounds.")
    _, caches = sort_slots(launch.modules, program.arrays.count_bytes())
    for round_, start in trunk.starts.items():
        trunk.starts[round_] = replace(start, checkpoint=replace(start.checkpoint, caches=caches))
        trunk.sent[round_] = grid.latest | trunk.sent[round_]
    return trunk

"""Hands each attack what it declares that it observes, and reduces a batch of releases to scores."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from fedsemi.audit.canary import Canary
from fedsemi.core.insertion import Insertion
from fedsemi.audit.study import Study
from fedsemi.simulator.local import losses
from fedsemi.simulator.system import System
from fedsemi.scenario.catalog import ATTACKS, load_named

HIT_SUFFIX = ".names_round"
Test = TypeVar("Test")


@dataclass(frozen=True)
class Releases:
    """What is seen after each of `rounds`: models, or the canary's losses. The first is where trials start."""

    rounds: Sequence[int]
    values: Sequence[Tensor]

    def around(self, round_: int) -> tuple[Tensor, Tensor]:
        step = step_of(self.rounds, round_)
        return self.values[step], self.values[step + 1]

    def ends(self) -> "Releases":
        """The initial model is public, so it goes with the last."""
        return Releases([self.rounds[0], self.rounds[-1]], [self.values[0], self.values[-1]])


def step_of(released: Sequence[int], round_: int) -> int:
    """The step, from one release to the next, that holds this round."""
    return bisect_left(released, round_) - 1


@dataclass(frozen=True)
class Briefing:
    """What an attack may prepare from. It holds nothing of any trial."""

    study: Study
    canary: Canary
    released: Sequence[int]
    own_models: bool
    """Whether trials reach the canary's round with models of their own, not the trunk's."""

    def at_each_model(self, round_: int, make: Callable[[Tensor], Test]) -> Callable[[Tensor], Test]:
        """From the models before a round to `make` of the canary's clipped unit. Done once where it can be."""
        if not self.own_models or self.canary.vector is not None:
            test = make(self.study.canary_unit(self.canary, round_))
            return lambda models: test
        system, canary, memory = self.study.system, self.canary, self.study.seen_before(round_).mechanism
        return lambda models: make(canary.clipped_units(system, models, memory))


# From releases to trials × rounds.
Evidence = Callable[[Releases], Tensor]


@dataclass(frozen=True)
class Attack:
    """Evidence on each round that the canary may be in, and how to make one score of it."""

    prepare: Callable[[Briefing, Sequence[int]], Evidence]
    combine: Callable[[Tensor], Tensor] | None = None
    """For an attack that is not told the round. If it leaves trials × features, a score is fitted to those."""
    names_round: bool = False

    def scores(self, name: str, evidence: Tensor, place: Tensor | None) -> dict[str, Tensor]:
        """`place` is each trial's column of τ; None for a client that returns, whose evidence adds up."""
        if self.combine is None:
            return {name: evidence.sum(1) if place is None else evidence.gather(1, place[:, None])[:, 0]}
        scores = {name: self.combine(evidence)}
        if self.names_round and place is not None:
            scores[name + HIT_SUFFIX] = evidence.argmax(1) == place
        return scores


def named_attack(name: str) -> Attack:
    attack: Attack = load_named("audit.attacks", ATTACKS[name].code)
    return attack


class Observer:
    def __init__(self, briefing: Briefing, insertion: Insertion, attacks: dict[str, Attack]) -> None:
        self._system, self._canary = briefing.study.system, briefing.canary
        self._insertion, self._attacks = insertion, attacks
        every_round = tuple(range(1, briefing.released[-1] + 1))
        self._keys = {
            name: (attack.prepare, insertion.rounds if ATTACKS[name].knows_round else every_round)
            for name, attack in attacks.items()
        }
        self._evidence = {key: key[0](briefing, key[1]) for key in dict.fromkeys(self._keys.values())}

    def scores(self, models: Releases, place: Tensor | None) -> dict[str, Tensor]:
        """All attacks score the same trials. `place` is each trial's position among the insertion's rounds."""
        views, evidence = {"weights": models}, {}
        scores: dict[str, Tensor] = {}
        for name, attack in self._attacks.items():
            spec, key = ATTACKS[name], self._keys[name]
            if spec.observes not in views:
                views["losses"] = _canary_losses(self._system, self._canary, models)
            if key not in evidence:
                view = views[spec.observes]
                evidence[key] = self._evidence[key](view.ends() if spec.snapshots == "last" else view)
            column = place
            if place is not None and not spec.knows_round:
                column = place.new_tensor(self._insertion.rounds)[place] - 1
            scores |= attack.scores(name, evidence[key], column)
        return scores


def by_round(columns: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*columns), 1)


def _canary_losses(system: System, canary: Canary, models: Releases) -> Releases:
    assert canary.data is not None
    rows = (canary.data.features, canary.data.labels)
    return Releases(
        models.rounds, [losses(system.model, system.local.trainer, model, *rows) for model in models.values]
    )

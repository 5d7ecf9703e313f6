"""The `Attack` interface: it turns what its observer sees into scores. A higher score means "canary present"."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.part import Part
from fedsemi.core.releases import Releases
from fedsemi.core.view import View

Scorer = Callable[[Releases], Tensor]


@dataclass(frozen=True)
class Observer:
    """What an attack may prepare from. It holds nothing of any trial."""

    auditor: Auditor
    canary: Contribution
    released: Sequence[int]
    """The rounds after which each trial shows a model."""
    own_models: bool = False
    """Whether trials reach the canary's round with models of their own, not the training run's."""
    sampled: bool = False
    """Whether the auditing client is eligible in every round."""

    def canary_update(self, round_: int) -> Tensor:
        return self.auditor.canary_update(self.canary, round_)

    def at_each_model[Test](self, round_: int, make: Callable[[Tensor], Test]) -> Callable[[Tensor], Test]:
        """From the models before a round to `make` of the canary's clipped update. Done once where it can be."""
        if not self.own_models or self.canary.update is not None:
            test = make(self.canary_update(round_))
            return lambda models: test
        update_at = self.auditor.clipped_update(self.canary, round_)
        return lambda models: make(update_at(models))


class Attack(Part):
    """Override `scorer`, or `prepare` where the rounds are not scored one by one."""

    view: ClassVar[View] = View()
    """A plug-in's. Those of the built-in attacks stand in the catalog, where reading them needs no torch."""
    names_round: ClassVar[bool] = False
    """Whether its highest score among the rounds is a guess at τ."""
    prepared_like: "ClassVar[type[Attack] | None]" = None
    """An attack whose `prepare` gives the same, so that the two share that work. Subclasses do not inherit it."""

    def scorer(self, observer: Observer, round_: int) -> Scorer:
        """From releases to one score for each trial, if the canary may be in this round."""
        raise NotImplementedError("An attack has to override scorer or prepare.")

    def prepare(self, observer: Observer, rounds: Sequence[int]) -> Scorer:
        """From releases to trials × rounds."""
        scorers = [self.scorer(observer, round_) for round_ in rounds]
        return lambda seen: by_round([scorer(seen) for scorer in scorers])

    def combine(self, scores: Tensor) -> Tensor:
        """For an attack that is not told the round: from what `prepare` gives to one score for each trial."""
        return scores.amax(1)


def by_round(columns: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*columns), 1)

"""Hands each attack what it declares that it observes, and reduces a batch of releases to scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedsemi.core.attack import Attack, Observer, Scorer
from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.insertion import Insertion
from fedsemi.core.releases import Releases
from fedsemi.core.usercode import is_plugin, users_code_in
from fedsemi.core.view import View

HIT_SUFFIX = ".names_round"
# Batches of two sizes may add up in another order, which moves a score by less than this share.
_ROUNDING = 1e-3


class ChosenAttack(NamedTuple):
    name: str
    attack: Attack
    view: View


class Scoring:
    """All attacks score the same trials."""

    def __init__(self, observer: Observer, insertion: Insertion, attacks: list[ChosenAttack]) -> None:
        self._insertion, self._attacks, self._losses = insertion, attacks, None
        self._start: tuple[Tensor, Tensor] | None = None
        if blind := [name for name, _, view in attacks if view.observes == "losses"]:
            if observer.canary.data is None:
                raise InputError(f'audit.attacks: "{blind[0]}" needs the canary\'s loss, and this canary has no data.')
            self._losses = observer.auditor.losses(observer.canary.data)
        every_round = tuple(range(1, observer.released[-1] + 1))
        self._scorers: list[Scorer] = []
        self._untried = {name for name, attack, _ in attacks if is_plugin(type(attack))}
        shared: dict[object, Scorer] = {}
        for _, attack, view in attacks:
            rounds = insertion.rounds if view.knows_round else every_round
            key = (vars(type(attack)).get("prepared_like") or type(attack), view.observes, view.snapshots, rounds)
            if key not in shared:
                with users_code_in(attack):
                    shared[key] = attack.prepare(observer, rounds)
            self._scorers.append(shared[key])

    def __call__(self, models: Releases, place: Tensor | None) -> dict[str, Tensor]:
        """`place` is each trial's position among the insertion's rounds; None where evidence on all adds up."""
        scores = self._scores(models, place)
        if self._untried and (half := len(models.values[-1]) // 2):
            fewer = Releases(models.rounds, [values[:half] for values in models.values])
            again = self._scores(fewer, None if place is None else place[:half])
            for name in self._untried:
                whole, part = scores[name][:half].double(), again[name].double()
                if (whole - part).abs().max() > _ROUNDING * whole.abs().max():
                    raise AuditError(
                        f'The attack "{name}" scores a trial differently beside other trials, or at random. Trials '
                        "would not be independent, so a bound could be too high. Score each from its own row alone."
                    )
            self._untried = set()
        return scores

    def _scores(self, models: Releases, place: Tensor | None) -> dict[str, Tensor]:
        seen, by_scorer, scores = {"weights": models}, {}, {}
        if self._losses:
            first, *later = models.values
            # Every batch starts from the same model, whose pass costs a language model as much as a trial's.
            if self._start is None or self._start[0] is not first:
                self._start = first, self._losses(first)
            seen["losses"] = Releases(models.rounds, [self._start[1], *map(self._losses, later)])
        trials = len(models.values[-1])
        for (name, attack, view), scorer in zip(self._attacks, self._scorers, strict=True):
            with users_code_in(attack):
                if scorer not in by_scorer:
                    by_scorer[scorer] = scorer(
                        seen[view.observes].ends() if view.snapshots == "last" else seen[view.observes]
                    )
                by_round = by_scorer[scorer]
                if len(by_round) != trials:
                    raise AuditError(f'The attack "{name}" gave {len(by_round)} scores for {trials} trials.')
                if not view.knows_round:
                    scores[name] = attack.combine(by_round)
                elif place is None:
                    scores[name] = by_round.sum(1)
                else:
                    scores[name] = by_round[torch.arange(trials, device=place.device), place]
            if attack.names_round and place is not None:
                scores[name + HIT_SUFFIX] = by_round.argmax(1) == place.new_tensor(self._insertion.rounds)[place] - 1
        return scores

"""SeMI for DP-FL: the likelihood ratio of a round's noisy sum, with all that the observer knows in its covariance."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from fedsemi.core.attack import Attack, Observer, Scorer, by_round
from fedsemi.core.auditor import StepSums
from fedsemi.core.gaussian import GaussianPair
from fedsemi.core.releases import Releases, weighted_sum


class Semi(Attack):
    def prepare(self, observer: Observer, rounds: Sequence[int]) -> Scorer:
        auditor = observer.auditor
        if auditor.hides_state and len(rounds) == 1 < auditor.rounds:
            (direction,) = auditor.reference(rounds[0]).pair().solve(observer.canary_update(rounds[0]))
            return lambda seen: step_features(seen, direction)[:, None]
        tests = {round_: _round_test(observer, round_) for round_ in rounds}
        wanted = {step for steps, _ in tests.values() for step in steps}
        sums_of = auditor.sums(observer.released, wanted, auditor.reference(rounds[-1]).law.gain)

        def log_ratios(seen: Releases) -> Tensor:
            sums = sums_of(seen)
            return by_round([test(sums, seen.around(round_)[0]) for round_, (_, test) in tests.items()])

        return log_ratios


class SemiMax(Semi):
    names_round = True
    prepared_like = Semi


class SemiUniform(Semi):
    prepared_like = Semi

    def combine(self, scores: Tensor) -> Tensor:
        return scores.logsumexp(1) - math.log(scores.shape[1])


@dataclass(frozen=True)
class WindowLaw:
    """Of a weighted sum of steps that holds the canary's round and has noise of its own."""

    steps: dict[int, float]
    signal: float
    """The weight of the canary's round."""
    centre: Tensor
    pair: GaussianPair


def step_features(seen: Releases, direction: Tensor) -> Tensor:
    """Where the server's state cannot be undone, a score is fitted to these.

    Each step's projection on `direction`, then its squared norm: some faults change only the noise's scale.
    """
    steps = [after - before for before, after in pairwise(seen.values)]
    return torch.stack([step @ direction for step in steps] + [step.square().sum(1) for step in steps], 1)


def predicted_distance(observer: Observer, round_: int) -> float:
    """The squared Mahalanobis distance between the two worlds, if the canary is in this round."""
    shift = _shift(observer, round_)(observer.canary_update(round_))
    return sum(float(window.pair.distance(window.signal * shift)) for window in window_laws(observer, round_))


def window_laws(observer: Observer, round_: int) -> list[WindowLaw]:
    reference = observer.auditor.reference(round_)
    absent = reference.law.canary_updates * _absent_update(observer, round_)
    laws = []
    for window, steps in observer.auditor.seen_windows(observer.released, round_):
        weights = [
            weight for at, weight in zip(window.rounds, window.weights, strict=True) if at > observer.released[0]
        ]
        signal, pair = (
            window.weight(round_),
            reference.pair(math.sumprod(weights, weights), window.noise, _stands_in(observer)),
        )
        laws.append(
            WindowLaw(steps, signal, sum(weights) * reference.law.honest * reference.mean + signal * absent, pair)
        )
    return laws


def mixed(log_ratio: Tensor, chance: float, mirror_distance: Tensor | None = None) -> Tensor:
    """log(1 − q + q·LR), for a canary that is in the round with probability q.

    Where the absent world sends the opposite update, the same term for that update is taken off.
    """
    missing = log_ratio.new_tensor(math.log1p(-chance) if chance < 1 else -math.inf)
    present = torch.logaddexp(log_ratio + math.log(chance), missing)
    return present if mirror_distance is None else present - mixed(-log_ratio - mirror_distance, chance)


def _round_test(observer: Observer, round_: int) -> tuple[set[int], Callable[[StepSums, Tensor], Tensor]]:
    """The steps that bear on this round, and the test on their sums and on the models before it."""
    chance = observer.auditor.chance(round_, observer.canary.client) if observer.sampled else 1.0
    if chance == 0:
        return set(), lambda sums, models: models.new_zeros(1)
    windows, shift = window_laws(observer, round_), _shift(observer, round_)
    mirrored = observer.sampled and observer.auditor.replaces and not _stands_in(observer)

    def make(update: Tensor) -> Callable[[StepSums], Tensor]:
        ratios = [(one.steps, one.pair.log_ratio(one.signal * shift(update), one.centre)) for one in windows]
        distance = _total(ratio.distance for _, ratio in ratios) if mirrored else None

        def test(sums: StepSums) -> Tensor:
            log_ratio = _total(ratio(weighted_sum(sums, steps)) for steps, ratio in ratios)
            return mixed(log_ratio, chance, distance) if chance < 1 else log_ratio

        return test

    test_at = observer.at_each_model(round_, make)
    return {step for window in windows for step in window.steps}, lambda sums, models: test_at(models)(sums)


def _total(tensors: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, tensors)


def _shift(observer: Observer, round_: int) -> Callable[[Tensor], Tensor]:
    copies, absent = observer.auditor.reference(round_).law.canary_updates, _absent_update(observer, round_)
    return lambda update: copies * (update - absent)


def _absent_update(observer: Observer, round_: int) -> Tensor | float:
    if _stands_in(observer):
        return observer.auditor.reference(round_).mean
    if observer.auditor.replaces and not observer.sampled:
        return -observer.canary_update(round_)
    return 0.0


def _stands_in(observer: Observer) -> bool:
    return observer.auditor.replaces and observer.canary.update is None

"""SeMI for DP-FL: the likelihood ratio of a round's noisy sum, with all that the observer knows in its covariance."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fedsemi.audit.auditor import returning_client
from fedsemi.core.gaussian import GaussianPair
from fedsemi.audit.observer import Attack, Briefing, Evidence, Releases, by_round, step_of

# By step, the noisy sum that the observer recovers.
Sums = dict[int, Tensor]


@dataclass(frozen=True)
class Window:
    """Steps whose sum holds the canary's round and has noise of its own."""

    steps: range
    centre: Tensor
    pair: GaussianPair


def log_ratios(briefing: Briefing, rounds: Sequence[int]) -> Evidence:
    tests = {round_: _round_test(briefing, round_) for round_ in rounds}
    wanted = {step for steps, _ in tests.values() for step in steps}
    sums_of = step_sums(briefing, wanted, briefing.study.reference(rounds[-1]).law.gain)

    def evidence(seen: Releases) -> Tensor:
        sums = sums_of(seen)
        return by_round([test(sums, seen.around(round_)[0]) for round_, (_, test) in tests.items()])

    return evidence


def predicted_distance(briefing: Briefing, round_: int) -> float:
    """The squared Mahalanobis distance between the two worlds, if the canary is in this round."""
    shift = _shift(briefing, round_)(briefing.study.canary_unit(briefing.canary, round_))
    return sum(float(window.pair.distance(shift)) for window in windows(briefing, round_))


def step_sums(briefing: Briefing, wanted: set[int], gain: float) -> Callable[[Releases], Sums]:
    """From releases to the noisy sums behind the wanted steps, with the server's optimiser undone."""
    optimiser, last = briefing.study.system.optimiser, max(wanted)
    rate = optimiser.settings.learning_rate
    # The optimiser's memory follows from the earlier models, but only if all were released.
    dense = briefing.study.scenario.audit.release_every == 1
    first_memory = briefing.study.state_after(briefing.released[0]).optimiser if dense else {}

    def sums_of(seen: Releases) -> Sums:
        if not first_memory:
            return {step: (seen.values[step + 1] - seen.values[step]).mul_(gain / rate) for step in wanted}
        sums, memory = {}, first_memory
        for step in range(last + 1):
            mean = optimiser.undo((seen.values[step + 1] - seen.values[step]).div_(rate), memory)
            if step < last:
                memory = optimiser.direction(mean, memory)[1]
            if step in wanted:
                sums[step] = mean.mul_(gain)
        return sums

    return sums_of


def windows(briefing: Briefing, round_: int) -> list[Window]:
    study, released = briefing.study, briefing.released
    reference, step = study.reference(round_), step_of(released, round_)
    if study.scenario.audit.release_every > 1:
        gap = released[step + 1] - released[step]
        spans = [(range(step, step + 1), gap, gap)]
    else:
        seen = [span for span in study.system.mechanism.windows(round_) if span[-1] <= released[-1]]
        steps = [range(max(span[0] - 1 - released[0], 0), span[-1] - released[0]) for span in seen]
        spans = [(span, len(span), 1) for span in steps]
    absent = reference.law.canary_units * _absent_unit(briefing, round_)
    return [
        Window(
            steps,
            rounds * reference.law.honest * reference.mean + absent,
            reference.pair(rounds, draws, _stands_in(briefing)),
        )
        for steps, rounds, draws in spans
    ]


def mixed(log_ratio: Tensor, chance: float, mirror_distance: Tensor | None = None) -> Tensor:
    """log(1 − q + q·LR), for a canary that is in the round with probability q.

    Where the absent world sends the opposite update, the same term for that update is taken off.
    """
    missing = log_ratio.new_tensor(math.log1p(-chance) if chance < 1 else -math.inf)
    present = torch.logaddexp(log_ratio + math.log(chance), missing)
    return present if mirror_distance is None else present - mixed(-log_ratio - mirror_distance, chance)


def _round_test(briefing: Briefing, round_: int) -> tuple[set[int], Callable[[Sums, Tensor], Tensor]]:
    """The steps that bear on this round, and the test on their sums and on the models before it."""
    system = briefing.study.system
    chance = system.sampler.chance(returning_client(system), round_) if system.scenario.sampled else 1.0
    if chance == 0:
        return set(), lambda sums, models: models.new_zeros(1)
    spans, shift = windows(briefing, round_), _shift(briefing, round_)
    mirrored = system.scenario.sampled and briefing.study.scenario.replaces and not _stands_in(briefing)

    def make(unit: Tensor) -> Callable[[Sums], Tensor]:
        ratios = {span.steps: span.pair.log_ratio(shift(unit), span.centre) for span in spans}
        distance = total(ratio.distance for ratio in ratios.values()) if mirrored else None

        def test(sums: Sums) -> Tensor:
            log_ratio = total(ratio(total(sums[step] for step in steps)) for steps, ratio in ratios.items())
            return mixed(log_ratio, chance, distance) if chance < 1 else log_ratio

        return test

    test_at = briefing.at_each_model(round_, make)
    return {step for span in spans for step in span.steps}, lambda sums, models: test_at(models)(sums)


def total(tensors: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, tensors)


def _shift(briefing: Briefing, round_: int) -> Callable[[Tensor], Tensor]:
    copies, absent = briefing.study.reference(round_).law.canary_units, _absent_unit(briefing, round_)
    return lambda unit: copies * (unit - absent)


def _absent_unit(briefing: Briefing, round_: int) -> Tensor | float:
    if _stands_in(briefing):
        return briefing.study.reference(round_).mean
    if briefing.study.scenario.replaces and not briefing.study.scenario.sampled:
        return -briefing.study.canary_unit(briefing.canary, round_)
    return 0.0


def _stands_in(briefing: Briefing) -> bool:
    return briefing.study.scenario.replaces and briefing.canary.vector is None


SEMI = Attack(log_ratios)
SEMI_MAX = Attack(log_ratios, lambda ratios: ratios.amax(1), names_round=True)
SEMI_UNIF = Attack(log_ratios, lambda ratios: ratios.logsumexp(1) - math.log(ratios.shape[1]))

"""SeMI as published (arXiv:2602.16596): the target replaces one of n draws, and the DP noise is not modelled."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fedsemi.core.gaussian import GaussianPair, Spectrum
from fedsemi.audit.observer import Attack, Briefing, Evidence, Releases, by_round, step_of

_RIDGE = 1e-3


def replacement_pair(covariance: Spectrum, draws: float) -> GaussianPair:
    """For the centred sum of `draws` draws, in the present world with the target in place of one."""
    return GaussianPair(covariance, absent=draws, present=draws - 1)


def _log_ratios(briefing: Briefing, rounds: Sequence[int]) -> Evidence:
    columns = [_round_ratio(briefing, round_) for round_ in rounds]
    return lambda seen: by_round([column(seen) for column in columns])


def _round_ratio(briefing: Briefing, round_: int) -> Evidence:
    system, reference = briefing.study.system, briefing.study.reference(round_)
    law, mean, step = reference.law, reference.mean, step_of(briefing.released, round_)
    units = law.honest + (not system.local.privacy and system.sampler.scheme != "poisson")
    draws = max(units * (briefing.released[step + 1] - briefing.released[step]), 2)
    pair = replacement_pair(replace(reference.covariance, floor=_RIDGE), draws)
    gain = law.gain / system.optimiser.settings.learning_rate
    test_at = briefing.at_each_model(round_, lambda unit: pair.log_ratio(unit - mean, draws * mean))

    def column(seen: Releases) -> Tensor:
        before, after = seen.around(round_)
        return test_at(before)((after - before).mul_(gain))

    return column


SEMI_PAPER = Attack(_log_ratios)

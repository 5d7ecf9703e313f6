"""White-box membership inference on the last model alone, which takes the whole run as one step."""

from collections.abc import Sequence

import torch

from fedsemi.audit.observer import Attack, Briefing, Evidence


def _log_ratio(briefing: Briefing, rounds: Sequence[int]) -> Evidence:
    study, last = briefing.study, rounds[-1]
    reference = study.reference(last)
    unit = sum((study.canary_unit(briefing.canary, round_) for round_ in rounds), torch.zeros_like(reference.mean))
    unit /= len(rounds)
    if study.scenario.replaces and briefing.canary.vector is None:
        unit -= reference.mean
    ratio = reference.pair(last, last).log_ratio(reference.law.canary_units * unit)
    centre = study.state_after(last).parameters
    gain = reference.law.gain / study.scenario.server.learning_rate
    return lambda seen: ratio((seen.values[-1] - centre).mul_(gain))


FINAL = Attack(_log_ratio, lambda ratio: ratio)

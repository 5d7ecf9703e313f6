"""LiRA (Carlini et al. 2022): two Gaussians on the last model's confidence.

Calibration trials are its shadow models.
"""

from collections.abc import Sequence

from torch import Tensor

from fedsemi.audit.observer import Attack, Briefing, Evidence, Releases


def _confidences(briefing: Briefing, rounds: Sequence[int]) -> Evidence:
    classifies = briefing.study.split.classes is not None

    def evidence(seen: Releases) -> Tensor:
        losses = seen.values[-1].clamp(min=1e-300)
        # The logit of p = exp(−loss). A regression has no p, and its log loss plays the same part.
        return -losses - losses.neg().expm1().neg().log() if classifies else -losses.log()

    return evidence


LIRA = Attack(_confidences, lambda confidences: confidences.mean(1, keepdim=True))

"""LiRA (Carlini et al. 2022): two Gaussians on the last model's confidence.

Calibration trials are its shadow models.
"""

from collections.abc import Sequence

from torch import Tensor

from fedsemi.core.attack import Attack, Observer, Scorer
from fedsemi.core.releases import Releases


class Lira(Attack):
    def prepare(self, observer: Observer, rounds: Sequence[int]) -> Scorer:
        classifies = observer.auditor.classes is not None

        def confidences(seen: Releases) -> Tensor:
            losses = seen.values[-1].clamp(min=1e-300)
            # The logit of p = exp(−loss). A regression has no p, and its log loss plays the same part.
            return -losses - losses.neg().expm1().neg().log() if classifies else -losses.log()

        return confidences

    def combine(self, scores: Tensor) -> Tensor:
        return scores.mean(1, keepdim=True)

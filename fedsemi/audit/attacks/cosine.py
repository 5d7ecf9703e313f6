"""The cosine between the model's step and the canary's update, as earlier audits of FL use it."""

from functools import partial

from torch import Tensor
from torch.linalg import vecdot, vector_norm

from fedsemi.core.attack import Attack, Observer, Scorer
from fedsemi.core.releases import Releases


class Cosine(Attack):
    def scorer(self, observer: Observer, round_: int) -> Scorer:
        test_at = observer.at_each_model(round_, lambda update: partial(_cosine, update))

        def score(seen: Releases) -> Tensor:
            before, after = seen.around(round_)
            return test_at(before)(after - before)

        return score


def _cosine(update: Tensor, steps: Tensor) -> Tensor:
    return vecdot(steps, update) / (vector_norm(steps, dim=1) * vector_norm(update, dim=1)).clamp_(min=1e-37)

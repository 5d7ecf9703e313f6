"""SeMI as published (arXiv:2602.16596): the target replaces one of n draws, and the DP noise is not modelled."""

from dataclasses import replace

from torch import Tensor

from fedsemi.core.attack import Attack, Observer, Scorer
from fedsemi.core.gaussian import GaussianPair
from fedsemi.core.releases import Releases, step_of

# The paper's.
_RIDGE = 1e-3


class SemiPaper(Attack):
    def scorer(self, observer: Observer, round_: int) -> Scorer:
        reference, released = observer.auditor.reference(round_), observer.released
        law, mean, step = reference.law, reference.mean, step_of(released, round_)
        draws = max(law.updates * (released[step + 1] - released[step]), 2)
        pair = GaussianPair.of_replacement(replace(reference.covariance, floor=_RIDGE), draws)
        gain = law.gain / observer.auditor.server_rate
        test_at = observer.at_each_model(round_, lambda update: pair.log_ratio(update - mean, draws * mean))

        def score(seen: Releases) -> Tensor:
            before, after = seen.around(round_)
            return test_at(before)((after - before).mul_(gain))

        return score

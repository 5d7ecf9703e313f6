"""Attacks on the canary's loss: at τ, at its sharpest drop, or from first to last (Jagielski et al. 2023).

They differ in their view alone: with every model or the last, and told the round or not.
"""

from fedsemi.core.attack import Attack, Observer, Scorer

# Jagielski et al.'s constant, which keeps a ratio of two tiny losses from swinging.
_DAMPING = 0.0005


class LossDifference(Attack):
    def scorer(self, observer: Observer, round_: int) -> Scorer:
        return lambda seen: seen.around(round_)[0].mean(1) - seen.around(round_)[1].mean(1)


class LossRatio(Attack):
    def scorer(self, observer: Observer, round_: int) -> Scorer:
        return lambda seen: (_DAMPING + seen.around(round_)[0].mean(1)) / (_DAMPING + seen.around(round_)[1].mean(1))

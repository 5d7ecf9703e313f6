"""Sound programs that an aimed audit could accuse, each with the claim that it just meets."""

from fedsemi.stats.curves import Gaussian

TWO_TURNS = Gaussian(2**0.5).epsilon(1e-5)
TRAPS = {
    # A release of zeros has no cosine. It has enough rounds that no seed skips them all.
    "SkipsRounds": {"training.rounds": 12},
    # The noise is drawn before the replay begins.
    "DrawsAhead": {"training.rounds": 3, "audit.rounds": [2]},
    # A budget looks unspent if the canary never took part.
    "Budget": {"training.rounds": 5, "privacy.epsilon": TWO_TURNS},
    "SampledBudget": {"training.rounds": 10, "privacy.epsilon": TWO_TURNS},
    # One hidden turn in ten rounds is not a tenth of a chance in each.
    "OneHiddenTurn": {"training.rounds": 10, "privacy.epsilon": 2.19},
    # The best-protected round is hard to find where noise cannot be replayed.
    "Unreplayable": {"training.rounds": 2, "privacy.epsilon": TWO_TURNS},
}

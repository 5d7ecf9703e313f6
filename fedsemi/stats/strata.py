"""Where an aimed audit's pairs are aimed. Any strata give a valid bound; these choices only make it tight."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from fedsemi.stats import Floats
from fedsemi.stats.cosine import null_score
from fedsemi.stats.curves import Gaussian

# 2⁶⁴ over the golden ratio. Its multiples spread evenly, and integers give the same schedule on every machine.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Outside this range of shifts the best plan hardly changes.
_SHIFTS = (0.05, 30.0)
# A δ of 0 has no event to aim at; and rarer events than this are past what a float32 sampler draws faithfully.
_LEAST_DELTA = 1e-20
# A stratum's width in scores, and the wider one for budgets that could not fill so many strata.
_WIDTH, _WIDE, _FEW_PAIRS = 0.4, 0.8, 600
# Beside a composition, the single step gets this share of the pairs, or this many if that is more, up to a limit.
_STEP_SHARE, _STEP_PAIRS, _MOST_STEP_SHARE = 0.25, 120, 0.75
# Alone, it leaves some for the rest of the curve: all that is left of the bound where noise cannot be replayed.
_LONE_STEP_SHARE = 0.8


@dataclass(frozen=True)
class Strata:
    """Stratum i holds the null tail probabilities in (edges[i + 1], edges[i]], and gets shares[i] of the pairs."""

    edges: tuple[float, ...]
    shares: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("edges", "shares"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if self.edges[:1] != (1,) or self.edges[-1] != 0 or not np.all(np.diff(self.edges) < 0):
            raise ValueError(f"The edges of strata should fall from 1 to 0; got {self.edges}.")
        if len(self.shares) != len(self.edges) - 1 or min(self.shares) < 0 or not math.isclose(sum(self.shares), 1):
            raise ValueError(f"Each stratum needs a share, and they should add up to 1; got {self.shares}.")

    def of(self, first: int, count: int) -> NDArray[np.intp]:
        """The strata of pairs number `first`, `first` + 1, …, counted from 0."""
        numbers = np.arange(first + 1, first + count + 1, dtype=np.uint64)
        places = (numbers * _GOLDEN >> np.uint64(11)) / 2.0**53
        ends = np.cumsum(self.shares)
        return np.searchsorted(ends / ends[-1], places, side="right")

    def draw(self, first: int, uniforms: ArrayLike) -> Floats:
        """The absent scores of pairs number `first`, `first` + 1, …, from independent uniforms on [0, 1)."""
        places = np.asarray(uniforms, dtype=np.float64)
        edges, which = np.array(self.edges), self.of(first, len(places))
        tails = edges[which] - places * (edges[which] - edges[which + 1])
        return -special.ndtri(np.clip(tails, np.finfo(float).tiny, np.nextafter(1, 0)))


@dataclass(frozen=True)
class Goal:
    """The bounds wanted from one set of pairs: of a `single` step, of `steps` composed (0 for none), or both."""

    single: bool = True
    steps: int = 0
    rate: float = 1.0
    seen: bool = False
    """Whether the observer sees in which steps the canary takes part."""


def plan_strata(pairs: int, delta: float, dimensions: int, shift: float, goal: Goal) -> Strata:
    """The best strata if the step is about Gaussian, with `shift` between a pair's two scores."""
    delta = max(delta, _LEAST_DELTA)
    # Past a point the score cannot rise, so a larger shift says nothing more.
    largest = min(_SHIFTS[1], float(null_score(1.0, dimensions)))
    mu = 1.0 if math.isnan(shift) else min(max(shift, _SHIFTS[0]), largest)
    # The absent score whose present one is the threshold that decides a single step's ε.
    aim = max(Gaussian(mu).epsilon(delta) / mu - mu / 2, _WIDE)
    width = aim / round(aim / (_WIDTH if pairs >= _FEW_PAIRS else _WIDE))

    composed = goal.steps > 0 and goal.rate > 0
    run = goal if composed else Goal(steps=1)
    # An event in one step matters down to a chance of δ over the whole run.
    reach = max(aim, -special.ndtri(min(delta / (run.steps * run.rate), 0.5)))
    scores = width * np.arange(round(reach / width) + 1)
    edges = np.concatenate([[1.0], special.ndtr(-scores), [0.0]])
    spread = _composition_shares(scores, mu, delta, run) if composed else np.full(len(edges) - 1, 1 / (len(edges) - 1))

    aimed = np.where(np.arange(len(spread)) > round(aim / width), -np.diff(edges), 0.0)
    share = 0.0
    if goal.single or not composed:
        least, most = (_STEP_SHARE, _MOST_STEP_SHARE) if composed else (_LONE_STEP_SHARE, 1.0)
        share = min(max(_STEP_PAIRS / max(pairs, 1), least), most)
    return Strata(tuple(edges), tuple(share * aimed / aimed.sum() + (1 - share) * spread))


def _composition_shares(inner: Floats, mu: float, delta: float, goal: Goal) -> Floats:
    """Shares for the strata that the scores `inner` divide.

    A run's δ follows E[Lᵗ] of a step's likelihood ratio L, at Chernoff's best t. The bound gives up a fixed number
    of pairs at each threshold, which lowers that by (dLᵗ/du)·φ(u)/density(u). So the density goes as the root of
    the numerator.
    """
    u = np.arange(-4, inner[-1] + _WIDTH, 0.02)
    log_null = special.log_softmax(-(u**2) / 2)
    hidden, seen = (1.0, goal.rate) if goal.seen else (goal.rate, 1.0)
    with np.errstate(divide="ignore"):
        log_out, log_unseen = np.log1p(-hidden), np.log1p(-seen)
    log_in = math.log(hidden) + mu * (u + mu / 2)
    loss = np.logaddexp(log_out, log_in)
    loss_if_out = np.logaddexp(log_out, log_in - mu**2)

    tilts = np.geomspace(1e-3, 1e3, 60)[:, None]
    moment = np.logaddexp(
        math.log(hidden) + special.logsumexp(log_null + tilts * loss, axis=1),
        log_out + special.logsumexp(log_null + tilts * loss_if_out, axis=1),
    )
    cumulant = goal.steps * np.logaddexp(log_unseen, math.log(seen) + moment)
    tilt = tilts[np.argmin((cumulant - math.log(delta)) / tilts[:, 0]), 0]

    density = special.softmax((log_null + (tilt - 1) * loss + log_in) / 2)
    return np.bincount(np.searchsorted(inner, u), density, len(inner) + 1)

"""How an app's server draws the auditing client, measured over fresh starts. A saved state may hold a schedule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from fedsemi.apps.protocol import Attend, Start, Way
from fedsemi.apps.replays import App
from fedsemi.core.subject import Participation, Rate
from fedsemi.stats.accounting import GaussianReleases

_MOST_STARTS, _LEAST_STARTS, _SECONDS = 16, 4, 1.5
# Counts that lie this many standard errors apart are not of one rate.
_STANDARD_ERRORS = 4.0
# The chance that a client is seated more often in an audit than the app seats it.
_RATE_ERROR = 1e-5
# Turns whose number varies this many times more than that of independent ones come together.
_CLUSTERED = 1.5
Cohorts = Sequence[set[int]]


def lower_rate(rate: Rate) -> float:
    return float(stats.beta.ppf(_RATE_ERROR, rate.hits, rate.draws - rate.hits + 1)) if rate.hits else 1e-9


@dataclass(frozen=True)
class Attendance:
    runs: list[Cohorts]
    nodes: int
    afresh: bool
    """Whether each cohort depends on nothing but the randomness that is drawn for it."""

    @classmethod
    def of(cls, app: App, way: Way) -> "Attendance":
        rounds, stored = app.survey.rounds, Way(sends_weights=way.sends_weights)

        def job(start: int, like_first: int | None = None) -> Attend:
            """With `like_first`, every second round has the randomness that it had in the first run."""
            names = [(app.seed, "attend", start * (at % 2 != like_first), at) for at in range(rounds)]
            return Attend(Start((app.seed, "attend", start), stored), names)

        starts = int(np.clip(_SECONDS / (rounds * app.round_seconds + 0.05), _LEAST_STARTS, _MOST_STARTS))
        even, odd, *runs = app.paused_runs.attend([job(starts, 0), job(starts + 1, 1), *map(job, range(starts))])
        # A loop of the app's own has drawn a round's cohort by the time that the round is seen to begin.
        early = int(not app.survey.looped)
        afresh = all((even, odd)[(at - early) % 2][at] == runs[0][at] for at in range(early, rounds))
        return cls(list(runs), app.installed.federation.nodes, afresh)

    def participation(self, host: int, remembered: bool = False) -> Participation:
        """Unless cohorts are drawn afresh, and nothing is `remembered` of earlier turns, only one turn is counted."""
        if all(run == self.runs[0] for run in self.runs):
            turns = [round_ for round_, cohort in enumerate(self.runs[0], 1) if host in cohort]
            return Participation(turns or [next(at for at, cohort in enumerate(self.runs[0], 1) if cohort)])
        sizes = np.array([[len(cohort) for cohort in run] for run in self.runs])
        hosts = np.array([[host in cohort for cohort in run] for run in self.runs])
        rounds = np.flatnonzero(sizes.any(0))
        rate = self._rate(sizes[:, rounds], hosts[:, rounds])
        return Participation((rounds + 1).tolist()[: None if self.afresh and not remembered else 1], rate)

    def rough_epsilon(self, signal: float, rate: Rate, delta: float, budget: int | None) -> float:
        """Of all of a client's turns, if each shows so many standard deviations. It is no bound."""
        seats = ([node for cohort in run for node in cohort] for run in self.runs)
        turns, rounds = (
            np.array([np.bincount(np.array(one, int), minlength=self.nodes) for one in seats]),
            len(self.runs[0]),
        )
        found = GaussianReleases(1 / signal, min(int(turns.max()), budget or rounds)).epsilon(delta)
        if turns.var() > _CLUSTERED * turns.mean() * (1 - turns.mean() / rounds):
            return found
        return min(found, GaussianReleases(1 / signal, rounds, lower_rate(rate)).epsilon(delta))

    def _rate(self, sizes: np.ndarray, hosts: np.ndarray) -> Rate:
        """All nodes' turns are counted, unless the host's own, or those of some rounds, are clearly fewer."""
        error = max(float(sizes.var(0, ddof=1).mean()) / len(sizes), 1e-12) ** 0.5
        lowest = sizes.mean(0) <= sizes.mean(0).min() + 2 * _STANDARD_ERRORS * error
        sizes, hosts = sizes[:, lowest], hosts[:, lowest]
        share = float(sizes.mean()) / self.nodes
        if hosts.sum() < hosts.size * share - _STANDARD_ERRORS * (hosts.size * share * (1 - share)) ** 0.5:
            return Rate(int(hosts.sum()), hosts.size)
        # Nodes that tend to come together are fewer independent draws.
        together = max(float(sizes.var()) / max(self.nodes * share * (1 - share), 1e-12), 1.0)
        draws = int(sizes.size * self.nodes / together)
        return Rate(int(share * draws), draws)

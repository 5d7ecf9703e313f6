"""What an aimed audit settles before it counts a pair: the rounds, their aims and strata, and the run's groups."""

from dataclasses import dataclass

import numpy as np

from fedsemi.audit.methods.aimed.aim import Aim
from fedsemi.audit.methods.aimed.calibration import UNAIMED, Calibration, calibrate, shifts
from fedsemi.audit.methods.aimed.pairs import pair_seconds
from fedsemi.core.claims import Sees
from fedsemi.core.records import Record
from fedsemi.core.subject import Participation, Rate, Step, TrainingRun
from fedsemi.core.workspace import SECONDS_PER_VALUE, Workspace
from fedsemi.stats.grouping import Group, group_steps
from fedsemi.stats.strata import Goal, Strata, plan_strata

# More pairs than these add under a hundredth to any bound; fewer lose over a twentieth of a round's.
MOST_DEFAULT_PAIRS, _LEAST_DEFAULT_PAIRS = 4_000, 128
# Between those, the pairs get about as many seconds of a core as independent trials do by default.
_DEFAULT_SECONDS = 8.0
# With the same seeds in every round, a few pairs show a change in the noise or the clipping.
_SCAN_PAIRS, _DEAR_SCAN_PAIRS = 4, 2
# Rounds that a scan of this length cannot reach are left out of the run's bound, which only lowers it.
_SCAN_SECONDS = 60.0
# Calibrating on pairs that cost more takes seconds, and shows its progress.
_SHOWN_PAIR_SECONDS = 0.1
# Shifts that agree to this share differ by rounding alone.
_SAME = 1e-4
# By this factor a round must leak more than the predicted one to take its place.
_WEAKER = 1.01


class Target(Record):
    """One set of pairs."""

    round: int
    """0 for the whole run."""
    returning: bool
    aim: Aim
    strata: Strata
    share: float = 1.0
    """Of the budget."""


class RunGroup(Record):
    rounds: list[int]
    target: Target
    """The best-protected of them."""


class Plan(Record):
    default_pairs: int
    participation: Participation
    rows: list[Target]
    groups: list[RunGroup]
    replayable: bool
    whole: Target | None = None
    """The run as one step, in place of groups."""


@dataclass(frozen=True)
class Planner:
    run: TrainingRun
    workspace: Workspace
    observer: Sees
    delta: float
    pairs: int | None

    def plan(self, rounds: list[int], composes: bool, may_move: bool) -> Plan:
        """A row for each of `rounds`. With `may_move`, the one round gives way to any that the scan finds weaker."""
        run, taking_part = self.run, self.run.participation(self.observer)
        eligible = list(taking_part.rounds)
        usual = rounds[0] if rounds else eligible[len(eligible) // 2]
        step = run.step(usual, self.observer, not rounds)
        default = default_pairs(pair_seconds(step), max(len(rounds), 1))
        default = run.default_pairs(pair_seconds(step) * max(len(rounds), 1), composes) or default
        may_move = may_move and not run.finds_weakest
        pairs, first = self.pairs or default, self._calibrate(step, usual)

        whole = self._whole(pairs, default) if composes else None
        composes = composes and whole is None
        scanned: list[int] = []
        scan, groups = np.zeros((0, 0)), []
        if eligible and (composes or may_move):
            scanned, scan = self._scan(eligible, first.aim)
        means = dict(zip(scanned, scan.mean(1).tolist() if scanned else [], strict=True))
        if may_move and first.replayable and usual in means and max(means.values()) > _WEAKER * abs(means[usual]):
            rounds = [max(means, key=means.__getitem__)]
        if composes and scanned:
            groups = group_steps(scan, pairs, replayable=first.replayable, rate=_hidden_rate(taking_part))

        rows, run_groups, shared = [], [], self._shared(groups, scanned, means, rounds)
        for round_ in rounds:
            own = first if round_ == usual else self._calibrate(run.step(round_, self.observer, False), round_)
            goal = _goal(taking_part, len(shared[round_].steps) if round_ in shared else 0, row=True)
            rows.append(self._target(round_, False, own.aim, own.shift, pairs, goal, step))
            if round_ in shared:
                run_groups.append(RunGroup(rounds=[scanned[at] for at in shared[round_].steps], target=rows[-1]))
        for group in groups:
            if group not in shared.values():
                goal, own_pairs = _goal(taking_part, len(scanned), row=False), round(group.share * pairs)
                target = self._target(
                    scanned[group.member],
                    True,
                    first.aim,
                    None if first.shift is None else group.shift,
                    own_pairs,
                    goal,
                    step,
                )
                target = target.model_copy(update={"share": group.share})
                run_groups.append(RunGroup(rounds=[scanned[at] for at in group.steps], target=target))
        return Plan(
            default_pairs=default,
            participation=taking_part,
            rows=rows,
            groups=run_groups,
            replayable=first.replayable,
            whole=whole,
        )

    def _whole(self, pairs: int, default: int) -> Target | None:
        if (step := self.run.whole_run(self.observer)) is None:
            return None
        own = self._calibrate(step, 0)
        affordable = max(_DEFAULT_SECONDS / pair_seconds(step), _LEAST_DEFAULT_PAIRS)
        share = 1.0 if self.pairs else min(affordable / default, 1.0)
        goal = _goal(Participation([]), 0, row=True)
        target = self._target(0, False, own.aim, own.shift, round(share * pairs), goal, step)
        return target.model_copy(update={"share": share})

    def _calibrate(self, step: Step, round_: int) -> Calibration:
        rng = self.run.auditor.rng("calibration pairs", round_)
        if pair_seconds(step) < _SHOWN_PAIR_SECONDS:
            return calibrate(step, rng)
        with self.workspace.stage("Calibrating the aimed attack", 1) as advance:
            return calibrate(step, rng, advance)

    def _scan(self, rounds: list[int], aim: Aim) -> tuple[list[int], np.ndarray]:
        run, rng = self.run, self.run.auditor.rng("scan")
        step = run.step(rounds[len(rounds) // 2], self.observer, True)
        seconds = pair_seconds(step)
        pairs = _SCAN_PAIRS if _SCAN_PAIRS * seconds * len(rounds) < _DEFAULT_SECONDS / 4 else _DEAR_SCAN_PAIRS
        # A large model's vectors do not shorten the scan below the pairs that are counted.
        allowed = max(_SCAN_SECONDS, _LEAST_DEFAULT_PAIRS * 3 * SECONDS_PER_VALUE * sum(step.sizes))
        reach = int(np.clip(allowed / (pairs * seconds), 1, len(rounds)))
        rounds, found = [rounds[at] for at in np.linspace(0, len(rounds) - 1, reach).round().astype(int)], []
        with self.workspace.stage(f"Scanning {len(rounds):,} rounds", len(rounds)) as advance:
            for round_ in rounds:
                found.append(shifts(run.step(round_, self.observer, True), aim, pairs, rng))
                advance(1)
        return rounds, np.array(found)

    def _shared(
        self, groups: list[Group], scanned: list[int], means: dict[int, float], rounds: list[int]
    ) -> dict[int, Group]:
        """By a row's round, the group that its pairs can certify too: it is as well protected as any member."""
        shared = {}
        for group in () if self.run.remembers_canary else groups:
            least, members = means[scanned[group.member]], {scanned[at] for at in group.steps}
            equal = [at for at in rounds if at in members and means[at] <= least + _SAME * abs(least)]
            if equal:
                shared[equal[0]] = group
        return shared

    def _target(
        self, round_: int, returning: bool, aim: Aim, shift: float | None, pairs: int, goal: Goal, like: Step
    ) -> Target:
        dimensions = aim.dimensions(sum(like.sizes))
        strata = UNAIMED if shift is None else plan_strata(pairs, self.delta, dimensions, shift, goal)
        return Target(round=round_, returning=returning, aim=aim, strata=strata)


def default_pairs(seconds: float, rows: int) -> int:
    """For each of so many rows, if a pair costs so much."""
    return int(np.clip(_DEFAULT_SECONDS / seconds / rows, _LEAST_DEFAULT_PAIRS, MOST_DEFAULT_PAIRS))


def _goal(taking_part: Participation, rounds: int, row: bool) -> Goal:
    """For pairs that serve a row, so many composed rounds, or both."""
    if taking_part.in_one_step:
        return Goal(row, rounds, _share(taking_part.rate), taking_part.seen)
    expected_rounds = max(round(rounds * _share(taking_part.rate)), 1)
    return Goal(False, taking_part.steps * (1 if row else expected_rounds), _share(taking_part.step_rate))


def _hidden_rate(taking_part: Participation) -> float:
    return _share(taking_part.step_rate) * (1.0 if taking_part.seen else _share(taking_part.rate))


def _share(rate: Rate | None) -> float:
    return rate.hits / rate.draws if rate else 1.0

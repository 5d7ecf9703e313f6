"""The aimed method for a subject whose steps may differ within a round, and which scans them itself."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from fedsemi.audit.methods.aimed.calibration import UNAIMED, calibrate
from fedsemi.audit.methods.aimed.method import NAME, PLOTTED_PREFIXES, UNREPLAYABLE, Aimed
from fedsemi.audit.methods.aimed.pairs import AimedPairs, pair_seconds
from fedsemi.audit.methods.aimed.plan import MOST_DEFAULT_PAIRS, Target
from fedsemi.audit.methods.aimed.statistics import Composed
from fedsemi.core.insertion import round_name
from fedsemi.core.method import Evidence, MayStop
from fedsemi.core.records import Record
from fedsemi.core.subject import Rate, Step, TrainingRun
from fedsemi.core.workspace import Arrays, Job, Workspace
from fedsemi.stats import Floats
from fedsemi.stats.certified import Pairs
from fedsemi.stats.composition import RATE_SHARE, Certain, Hidden, HiddenPlace, Nested, Steps, composed_epsilon
from fedsemi.stats.grouping import group_steps
from fedsemi.stats.loss_sum import repeated
from fedsemi.stats.strata import Goal, plan_strata


@dataclass(frozen=True)
class Draw:
    """One chance for the canary to take part, unseen, and independent of all others."""

    round: int
    rate: Rate | None
    """None if it is certain."""
    places: int = 1
    """The steps, in one of which it then is."""


@dataclass(frozen=True)
class Scan:
    draws: list[Draw]
    steps: list[int]
    """For each draw, the best-protected of its steps."""
    shifts: Floats
    """Draws × probes, as `group_steps` takes them."""
    chance: float = 1.0
    """That a run holds all these draws. The observer sees whether it does."""


@runtime_checkable
class SteppedRun(Protocol):
    def scan(self, round_: int | None) -> Scan:
        """Of one round, or of the whole run."""

    def step_number(self, number: int) -> Step:
        """It is quickest to ask for them in order."""


class _Group(Record):
    step: int
    target: Target
    draws: list[tuple[Draw, int]]
    """Each with its count."""


class _Plan(Record):
    default_pairs: int
    groups: list[_Group]
    replayable: bool
    chance: float


@dataclass(frozen=True)
class _Given(Composed):
    """Of steps that a run holds only with some chance. An (ε, δ) for the run gives (ε, δ/chance) for them."""

    chance: float

    def epsilon(self, delta: float, level: float) -> float:
        return super().epsilon(min(delta / self.chance, 1.0), level)


class StepwiseAimed(Aimed):
    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[list[Evidence]]:
        by_round = self.claim.covers == "round"
        for round_ in [one.round for one in self.insertions.chosen(run, workspace)] if by_round else [None]:
            yield [self._evidence(round_, run, workspace)]

    def _evidence(self, round_: int | None, run: TrainingRun, workspace: Workspace) -> Evidence:
        name = f"{NAME} in {round_name(round_)}"
        plan = _Plan.model_validate(workspace.chosen_once(name, lambda: self._planned(round_, run)))
        counted = [self._counted(group, plan, round_, run, workspace) for group in plan.groups]
        delta, last = min(self.claim.delta / plan.chance, 1.0), run.auditor.rounds

        def until(end: int) -> list[Steps]:
            """Every way is kept, so that the bounds of all ends hold at once."""
            found = []
            for group, pairs in zip(plan.groups, counted, strict=True):
                counts = Counter[Any]()
                for draw, count in group.draws:
                    counts[_way(draw)] += count * (draw.round <= end)
                found += [Steps([pairs], count, way) for way, count in counts.items()]
            return found

        def by_round(level: float) -> Arrays:
            ends = np.unique(np.linspace(last, 1, PLOTTED_PREFIXES).round().astype(int))
            return {
                f"{NAME}.rounds": ends,
                f"{NAME}.certified": np.array([composed_epsilon(until(end), delta, level) for end in ends]),
                f"{NAME}.claimed": np.array([run.claimed_epsilon(int(end)) for end in ends], dtype=float),
            }

        def curve(level: float) -> Arrays:
            """Of the steps that leak most, which is no higher than that of all."""
            found = []
            for steps in (groups := until(last)):
                step = steps.pairs[0].curve((1 - RATE_SHARE) * level / len(counted))
                found.append(repeated(steps.participation.apply(step, RATE_SHARE * level / len(groups)), steps.count))
            best = max(found, key=lambda one: one.epsilon(delta))
            return {f"{NAME}.fpr": best.fpr, f"{NAME}.tpr": best.tpr}

        draws = [(draw, count) for group in plan.groups for draw, count in group.draws if _share(draw)]
        composed = {"composed_steps": sum(draw.places * count for draw, count in draws)}
        return Evidence(
            NAME,
            round_,
            _Given(until(last), self.claim.epsilon, delta, plan.chance),
            {},
            self.observer,
            figures=composed,
            training={} if round_ else composed,
            plotted=curve if round_ else by_round,
            notes=[] if plan.replayable else [UNREPLAYABLE],
            bounds_run=not round_,
        )

    def _planned(self, round_: int | None, run: TrainingRun) -> dict[str, Any]:
        assert isinstance(run, SteppedRun)
        scan, rng = run.scan(round_), run.auditor.rng("calibration pairs")
        first, rate = run.step_number(scan.steps[0]), float(np.mean([_share(draw) for draw in scan.draws]))
        default = run.default_pairs(pair_seconds(first) * self.rows, True) or MOST_DEFAULT_PAIRS
        pairs, groups = self.pairs or default, []
        with torch.no_grad():
            usual = calibrate(first, rng)
            found = group_steps(scan.shifts, pairs, replayable=usual.replayable, rate=rate)
            for group in sorted(found, key=lambda group: scan.steps[group.member]):
                step = run.step_number(number := scan.steps[group.member])
                own = usual if number == scan.steps[0] else calibrate(step, rng)
                draws = [scan.draws[at] for at in group.steps]
                goal = Goal(False, sum(draw.places for draw in scan.draws), float(np.mean(list(map(_share, draws)))))
                size, count = own.aim.dimensions(sum(step.sizes)), round(group.share * pairs)
                strata = UNAIMED if own.shift is None else plan_strata(count, self.claim.delta, size, own.shift, goal)
                target = Target(round=round_ or 0, returning=True, aim=own.aim, strata=strata, share=group.share)
                groups.append(_Group(step=number, target=target, draws=list(Counter(draws).items())))
        plan = _Plan(default_pairs=default, groups=groups, replayable=usual.replayable, chance=scan.chance)
        return plan.model_dump(mode="json")

    def _counted(self, group: _Group, plan: _Plan, round_: int | None, run: TrainingRun, workspace: Workspace) -> Pairs:
        assert isinstance(run, SteppedRun)
        target, step = group.target, run.step_number(group.step)
        count = max(round(target.share * (self.pairs or plan.default_pairs)), 1)
        experiment = AimedPairs(step, target.aim, target.strata)
        job = Job(round_name(round_), f"step{group.step + 1}", lambda: experiment, pair_seconds(step), run.threadsafe)
        scores = workspace.complete(job, count, f"{count:,} aimed pairs at step {group.step + 1:,}")
        return Pairs(target.strata, scores["absent"], scores["present"], experiment.dimensions)


def _way(draw: Draw) -> Certain | Hidden | Nested:
    drawn = Hidden(draw.rate.hits, draw.rate.draws) if draw.rate else Certain()
    return drawn if draw.places == 1 else Nested(drawn, 1, HiddenPlace(draw.places))


def _share(draw: Draw) -> float:
    """Of steps that hold the canary."""
    return (draw.rate.hits / draw.rate.draws if draw.rate else 1.0) / draw.places

"""The aimed method: it plans, runs the pairs, and gives a row for each round and a bound on the whole run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedsemi.audit.methods.aimed.pairs import AimedPairs, pair_seconds
from fedsemi.audit.methods.aimed.plan import MOST_DEFAULT_PAIRS, Plan, Planner, Target
from fedsemi.audit.methods.aimed.statistics import Composed, OneStep, in_a_round, is_steady
from fedsemi.audit.methods.insertions import Insertions
from fedsemi.core.claims import Sees
from fedsemi.core.insertion import round_name
from fedsemi.core.method import Evidence, MayStop
from fedsemi.core.records import Claim
from fedsemi.core.subject import TrainingRun
from fedsemi.core.workspace import Arrays, Job, Workspace
from fedsemi.stats.certified import Pairs
from fedsemi.stats.composition import RATE_SHARE, Certain, Steps, composed_by_step

NAME = "aimed"
# Enough for a smooth line, and each costs a run of the accountant.
PLOTTED_PREFIXES = 6
UNREPLAYABLE = (
    "The noise does not follow a replay's seed, so the aimed bound is valid but weak, and only the rounds that were "
    "themselves certified are composed."
)


@dataclass(frozen=True)
class Aimed:
    claim: Claim
    run_epsilon: float | None
    """What is claimed for the whole run."""
    insertions: Insertions
    observer: Sees
    pairs: int | None

    @property
    def rows(self) -> int:
        return 1 if self.claim.covers == "run" else len(self.insertions)

    @property
    def tests_run(self) -> bool:
        return self.claim.covers == "round" and self.run_epsilon is not None

    @property
    def work(self) -> dict[str, Any]:
        return {"pairs": self.pairs or f"up to {MOST_DEFAULT_PAIRS:,}", "observer": self.observer}

    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[list[Evidence]]:
        plan = Plan.model_validate(workspace.chosen_once(NAME, lambda: self._plan(run, workspace)))
        counted: dict[tuple[int, bool], Pairs] = {}

        def pairs_at(target: Target, later: int = 0) -> Pairs:
            if (key := (target.round, target.returning)) not in counted:
                counted[key] = self._pairs(target, plan, run, workspace, later)
            return counted[key]

        for place, target in enumerate(plan.rows, 1):
            yield [self._round(target.round, pairs_at(target, len(plan.rows) - place), plan)]
        if plan.whole:
            yield [self._whole(pairs_at(plan.whole), run)]
        elif plan.groups:
            if run.remembers_canary:
                plan = _without_doubtful_rounds(plan, [is_steady(pairs_at(one.target)) for one in plan.groups])
            way = in_a_round(plan.participation)
            yield [self._run([Steps([pairs_at(one.target)], len(one.rounds), way) for one in plan.groups], plan, run)]

    def _plan(self, run: TrainingRun, workspace: Workspace) -> dict[str, Any]:
        by_round = self.claim.covers == "round"
        rounds = [one.rounds[0] for one in self.insertions.chosen(run, workspace)] if by_round else []
        planner = Planner(run, workspace, self.observer, self.claim.delta, self.pairs)
        with torch.no_grad():
            plan = planner.plan(rounds, self.tests_run or not by_round, by_round and self.insertions.planned is None)
        return plan.model_dump(mode="json")

    def _pairs(self, target: Target, plan: Plan, run: TrainingRun, workspace: Workspace, later: int) -> Pairs:
        count = max(round(target.share * (self.pairs or plan.default_pairs)), 1)
        step = run.step(target.round, self.observer, target.returning) if target.round else run.whole_run(self.observer)
        assert step is not None
        folder, where = round_name(target.round or None), f"round {target.round}" if target.round else "the whole run"
        experiment, purpose = AimedPairs(step, target.aim, target.strata), "returning" if target.returning else "pairs"
        job = Job(folder, purpose, lambda: experiment, pair_seconds(step), run.threadsafe, run.heavy)
        scores = workspace.complete(job, count, f"{count:,} aimed pairs in {where}", later * count)
        return Pairs(target.strata, scores["absent"], scores["present"], experiment.dimensions)

    def _round(self, round_: int, pairs: Pairs, plan: Plan) -> Evidence:
        taking_part, way = plan.participation, in_a_round(plan.participation, certain=True)
        composed = Composed([Steps([pairs], 1, way)], self.claim.epsilon, self.claim.delta)

        def curve(level: float) -> Arrays:
            share = RATE_SHARE if way.rates else 0.0
            certified = way.apply(pairs.curve((1 - share) * level), share * level)
            return {f"{NAME}.fpr": certified.fpr, f"{NAME}.tpr": certified.tpr}

        return Evidence(
            NAME,
            round_,
            OneStep(pairs) if taking_part.in_one_step else composed,
            {f"{NAME}.pairs": np.column_stack([pairs.absent, pairs.present])},
            self.observer,
            figures={"composed_steps": None if taking_part.in_one_step else taking_part.steps},
            plotted=curve,
            notes=[] if plan.replayable else [UNREPLAYABLE],
        )

    def _whole(self, pairs: Pairs, run: TrainingRun) -> Evidence:
        claimed = self.run_epsilon if self.tests_run else self.claim.epsilon
        # Like any bound on the run, it tests the run's ε: the curve at hand may be that of one round.
        statistics = Composed([Steps([pairs], 1, Certain())], claimed, self.claim.delta)

        def at_the_end(level: float) -> Arrays:
            return {
                f"{NAME}.rounds": np.array([run.auditor.rounds]),
                f"{NAME}.certified": np.array([statistics.epsilon(self.claim.delta, level)]),
                f"{NAME}.claimed": np.array([claimed], dtype=float),
            }

        return Evidence(NAME, None, statistics, {}, self.observer, plotted=at_the_end, bounds_run=True)

    def _run(self, groups: list[Steps], plan: Plan, run: TrainingRun) -> Evidence:
        delta, last = self.claim.delta, run.auditor.rounds
        steps = plan.participation.steps * sum(group.count for group in groups)

        def by_round(level: float) -> Arrays:
            order = np.full(last, -1)
            for number, group in enumerate(plan.groups):
                order[np.array(group.rounds) - 1] = number
            rounds, certified = np.array(composed_by_step(groups, delta, level, order.tolist(), PLOTTED_PREFIXES)).T
            claimed = [self.run_epsilon if end == last else run.claimed_epsilon(int(end)) for end in rounds]
            return {
                f"{NAME}.rounds": rounds.astype(int),
                f"{NAME}.certified": certified,
                f"{NAME}.claimed": np.array(claimed, dtype=float),
            }

        return Evidence(
            NAME,
            None,
            Composed(groups, self.run_epsilon if self.tests_run else self.claim.epsilon, delta),
            {},
            self.observer,
            figures={"composed_steps": steps},
            training={"composed_steps": steps},
            plotted=by_round,
            notes=[] if plan.replayable else [UNREPLAYABLE],
            bounds_run=True,
        )


def _without_doubtful_rounds(plan: Plan, steady: list[bool]) -> Plan:
    """Where a step leaks more on some seeds than on others, the subject's memory may decide which rounds do, as when
    it spends its budget in one secret round. Those rounds are not independent, so only one of them is composed.

    That looks at counted pairs, but can only lower the bound.
    """
    groups = [group for group, kept in zip(plan.groups, steady, strict=True) if kept]
    if not all(steady):
        first = plan.groups[steady.index(False)]
        groups.append(first.model_copy(update={"rounds": [first.target.round]}))
    return plan.model_copy(update={"groups": groups})

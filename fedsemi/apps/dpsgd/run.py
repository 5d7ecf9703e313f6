"""An app that has trained with Opacus, as the auditor of one record sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import stats

from fedsemi.apps.attendance import Attendance, lower_rate
from fedsemi.apps.dpsgd.claims import host_of
from fedsemi.apps.dpsgd.draws import ClientSteps, in_quietest_turns, leak_by_round
from fedsemi.apps.dpsgd.findings import Diagnosis
from fedsemi.apps.dpsgd.protocol import Opening, Watched
from fedsemi.apps.dpsgd.steps import OptimiserStep
from fedsemi.apps.dpsgd.trials import BLOCK, RecordTrials
from fedsemi.apps.protocol import Follow, Open, Redraw, Start, Way
from fedsemi.apps.replays import App
from fedsemi.apps.run import affordable_pairs
from fedsemi.audit.methods.aimed.stepwise import Draw, Scan
from fedsemi.audit.methods.preparation import Prepared
from fedsemi.core.auditor import Auditor
from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.insertion import Insertion
from fedsemi.core.records import Claim
from fedsemi.core.subject import Assessment, Rate, TrainingRun
from fedsemi.core.workspace import BLOCK_SECONDS, Workspace

# Pairs get about so many seconds of a core. With fewer than are needed, a composed bound loses a tenth.
_PAIR_SECONDS, _NEEDED_PAIRS = 10.0, 1500
# Of a client that is drawn at random, the turns that it has at least with this chance are composed.
_USUAL_CHANCE = 0.25
_NOISED_ELSEWHERE = (
    "Your optimiser adds no noise, and the global models have some. It is added after the steps, where a record-level "
    'audit cannot aim at it. To test a claim for whole clients, set privacy.unit = "client".'
)


@dataclass
class RecordRun(TrainingRun):
    app: App
    watched: Watched
    claim: Claim
    conditional: bool
    """Whether the claim is for the turns that clients happened to have, as an accountant's is."""
    workspace: Workspace
    _steps: dict[int, OptimiserStep] = field(default_factory=dict)
    seconds = BLOCK_SECONDS / BLOCK

    def __post_init__(self) -> None:
        self.auditor = Auditor()
        self.auditor.seed, self.auditor.rounds = self.app.seed, self.app.survey.rounds
        self.auditor.device = torch.device("cpu")
        self._host = host_of(self.watched, self.claim.covers, self.claim.delta if self.claim.source == "app" else None)

    # Aimed pairs

    def scan(self, round_: int | None) -> Scan:
        self._refuse_if_idle(round_)
        scan = self._client.scan(round_)
        if self._noised_elsewhere:
            return Scan([Draw(scan.draws[0].round, Rate(0, 1))], scan.steps[:1], scan.shifts[:1])
        if not self._seats:
            return scan
        turns = np.arange(1, len(leak_by_round(scan)) + 1)
        chances = stats.binom.sf(turns - 1, *self._seats)
        count = max(int((chances >= _USUAL_CHANCE).sum()), 1)
        return in_quietest_turns(scan, count, float(chances[count - 1]))

    def step_number(self, number: int) -> OptimiserStep:
        if number not in self._steps:
            client = self._client
            step = OptimiserStep(self.app, self._scanned[0], number, client.steps[number].fit, client.copies(number))
            self._steps[number] = step.settled(self.auditor.rng("settling"))
        return self._steps[number]

    def default_pairs(self, seconds: float, composes: bool) -> int:
        return affordable_pairs(seconds, _PAIR_SECONDS, _NEEDED_PAIRS)

    def claimed_epsilon(self, rounds: int) -> float | None:
        return self.claim.epsilon if rounds == self.auditor.rounds else None

    # Independent trials

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        """Of the weakest round alone, for someone who sees every step."""
        rounds = sorted({step.round for step in self._client.steps})
        leaks = {round_: sum(leak_by_round(self._client.scan(round_)).values()) for round_ in rounds}
        weakest = max(leaks, key=leaks.__getitem__)
        return {weakest: leaks[weakest]}

    def prepare(self, insertion: Insertion) -> Prepared:
        self._refuse_if_idle(insertion.round)
        return Prepared(self._trials(insertion.rounds[0]))

    def _trials(self, round_: int) -> RecordTrials:
        sources = list(self._client.on_same_records(round_).values())
        indices = [index for one in sources for index in (one.draws.favoured, *one.first) if index is not None]
        cut = all(step.fit.rows == 1 for step in self._client.steps)
        # Where batches cannot be measured, the record is in none.
        rate = bool(indices) * (self._seats[1] if self._seats else 1.0)
        return RecordTrials.of(self.app, round_, self._host, next(iter(indices), 0), cut, rate)

    # Findings

    def assessment(self, refuted: bool, rounds: list[int], bound: float) -> Assessment:
        round_ = rounds[0] if self.claim.covers == "round" else None

        def shift_at(number: int) -> float:
            return self.step_number(number).shift(self.auditor.rng("shift"))

        found = Diagnosis(
            self.claim, self.watched, self._host, self._client, round_, self._openings, self._unsteady(), shift_at
        )
        notes = list(found.notes())
        if self._seats:
            notes.append("Clients are drawn at random, so only the turns that one is likely to have are composed.")
        return Assessment(
            list(found.findings(refuted, bound)), notes, _NOISED_ELSEWHERE if self._noised_elsewhere else found.doubt
        )

    def _unsteady(self) -> str | None:
        """A schedule is the same on other batches. Settings that never change need no second run."""
        follow, steps = self._scanned[0], self._client.steps
        if len({step.settings for step in steps}) == 1:
            return None
        again = self._answer(Redraw(follow.start, follow.host, follow.steps))
        for step, (round_, settings) in zip(steps, again, strict=False):
            # Code that skips empty batches takes another number of steps.
            if round_ != step.round:
                break
            if changed := step.settings ^ settings:
                return str(min(changed)[0])
        return None

    # The scan

    @property
    def _client(self) -> ClientSteps:
        return self._scanned[1]

    @cached_property
    def _scanned(self) -> tuple[Follow, ClientSteps]:
        """The other clients train too only where that changes this one's steps, as state that they share may."""
        real = self.watched.clients[self._host]
        for live in (False, True):
            start = Start((self.app.seed, "run"), Way(live=live, sends_weights=self.app.survey.sends_weights))
            with self.workspace.stage(f"Scanning the {len(real.rounds):,} steps of one client"):
                steps = self._answer(follow := Follow(start, self._host, len(real.rounds)))
            if [(one.round, one.setting) for one in steps] == list(zip(real.rounds, real.settings, strict=True)):
                return follow, ClientSteps(steps, (self._openings[0].records, self._openings[1].records))
        raise AuditError(
            f"Run again with the same seeds, your code takes other steps on partition {self._host}, so they cannot be "
            "replayed. Make its rounds, steps and noise multipliers independent of the clock and of outside files."
        )

    @cached_property
    def _openings(self) -> tuple[Opening, Opening]:
        way = Way(sends_weights=self.app.survey.sends_weights)
        starts = (Start((self.app.seed, "seeds", start), way, None, True) for start in range(2))
        first, second = (self._answer(Open(start, self._host, 1)) for start in starts)
        return first, second

    def _answer(self, follow: Follow) -> Any:
        return self.app.paused_runs.answer(follow, f"another start, for the steps of partition {self._host}")

    def _refuse_if_idle(self, round_: int | None) -> None:
        rounds = sorted(self.watched.clients[self._host].leak)
        if round_ and round_ not in rounds:
            raise InputError(
                f"audit.rounds: the audited client, partition {self._host}, does not train in round {round_}. Choose "
                f'among {rounds}, or use "auto".'
            )

    @cached_property
    def _noised_elsewhere(self) -> bool:
        steps = self._client.steps
        silent = not any(step.setting or (step.probed and step.probed.noise) for step in steps)
        return silent and self._trials(steps[0].round).is_noised

    @cached_property
    def _seats(self) -> tuple[int, float] | None:
        """Where a claim may count on clients being drawn at random: the rounds, and a lower limit on the rate."""
        if (
            self.conditional
            or self.claim.covers == "round"
            or self.app.survey.cohort >= self.app.installed.federation.nodes
        ):
            return None
        found = Attendance.of(self.app, Way(sends_weights=self.app.survey.sends_weights)).participation(self._host)
        return (len(found.rounds), lower_rate(found.rate)) if found.rate else None

"""An app that has trained, as the auditor sees it. Probes choose how each of its rounds is attacked."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from fedsemi.apps.attendance import Attendance, lower_rate
from fedsemi.apps.entry import OUTSIDE_TRAIN, Entering, entering, sends_weights
from fedsemi.apps.protocol import Start, Way
from fedsemi.apps.replays import App, AppRound, AppStep, AppTrials
from fedsemi.audit.methods.preparation import Prepared
from fedsemi.core.auditor import Auditor
from fedsemi.core.claims import Sees
from fedsemi.core.insertion import Insertion
from fedsemi.core.records import Finding
from fedsemi.core.subject import Assessment, Description, Participation, Quality, TrainingRun
from fedsemi.core.workspace import BLOCK_SECONDS
from fedsemi.diagnosis.findings import Diagnosis, allowed_signal
from fedsemi.diagnosis.horizon import CERTAIN
from fedsemi.diagnosis.probes import IdleRoundError, Probes, Setting
from fedsemi.diagnosis.replayed import Sending
from fedsemi.diagnosis.schedule import LOOK_AHEAD, scanned_rounds, suspect_rounds

_RETURNS = 16
# Past the error of the probes.
_CLEARLY_PAST = 1.1
_QUIET = Sending(nudged=True)
_CPU = torch.device("cpu")
# By whether rounds are composed: the seconds of a core that pairs get, and the pairs that a tight bound needs.
_PAIR_BUDGETS = {False: (1.0, 192), True: (8.0, 1500)}
# The length of so few coordinates' noise varies, which takes twice the pairs to see past.
_FEW_COORDINATES = 2048
# Even that many give way, down to the fewest that say much, where they would take longer than this.
_LONGEST_SECONDS, _FEWEST_PAIRS, _MOST_PAIRS = 150.0, 128, 4000


@dataclass(frozen=True)
class Attack:
    """What the scenario says of how to attack."""

    setting: Setting
    trusted: bool
    """Whether the train function is known neither to clip nor to add noise."""
    promised: bool
    """Whether a wrapper or mod of Flower's claims to clip."""
    weight: int | None
    horizon: int | None


@dataclass
class AppRun(TrainingRun):
    app: App
    description: Description
    attack: Attack
    qualities: dict[int, Quality]
    _diagnosed: dict[tuple[int, Sees], Diagnosis] = field(default_factory=dict)
    _steps: dict[tuple[int, Sees, bool], AppStep] = field(default_factory=dict)
    finds_weakest = True

    def __post_init__(self) -> None:
        self.auditor = Auditor()
        self.auditor.seed, self.auditor.rounds, self.auditor.device = self.app.seed, self.app.survey.rounds, _CPU

    def quality(self, round_: int) -> Quality | None:
        return self.qualities.get(round_)

    # Independent trials

    @property
    def seconds(self) -> float:
        return BLOCK_SECONDS / _replayed_of(self._usual).batch_size(1)

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        """Of the weakest round alone. Probing in full is slow, so a quick scan picks the rounds that get it."""
        best = self._usual
        replayed, bar = _replayed_of(best), 1.015 * best.signal

        def scanned(round_: int) -> AppRound:
            advance()
            return replace(replayed, round=round_, reach=self._reach(round_, replayed.way), fresh=False)

        rounds = scanned_rounds(self.app.survey.rounds, replayed.seconds) if best.signal < CERTAIN else []
        for suspect in suspect_rounds(best.probes, best.choice.best.canary, rounds, scanned):
            with suppress(IdleRoundError):
                if (rival := self._diagnosis(suspect, self._observer)).signal > bar:
                    best, bar = rival, rival.signal
        return {best.probes.replayed.round: best.signal**2}

    def prepare(self, insertion: Insertion) -> Prepared:
        diagnosis = self._diagnosis(insertion.rounds[0], "models")
        replayed, trial, horizon = _replayed_of(diagnosis), diagnosis.trial, diagnosis.horizon
        rounds = replayed.reach if self.attack.horizon else max(len(horizon.weights), trial.rounds)
        measured, probes = trial.measured, diagnosis.probes
        trials = AppTrials(
            replayed,
            measured.canary,
            probes.quiet,
            measured.direction,
            horizon,
            rounds,
            self._rate,
            probes.noise.bounded,
        )
        return Prepared(trials, trial.mu**2 if trial.mu < 5 * CERTAIN and self._rate == 1 else None)

    # Aimed pairs

    def default_pairs(self, seconds: float, composes: bool) -> int:
        budget, needed = _PAIR_BUDGETS[composes]
        needed *= 2 if self.app.survey.layout.size < _FEW_COORDINATES and not composes else 1
        return affordable_pairs(seconds, budget, needed)

    def step(self, round_: int, observer: Sees, returning: bool) -> AppStep:
        if (key := (round_, observer, returning)) not in self._steps:
            self._steps[key] = self._step(*key)
        return self._steps[key]

    def _step(self, round_: int, observer: Sees, returning: bool) -> AppStep:
        usual = self._diagnosed.get((round_, observer)) or self._diagnosis(self._usual.probes.replayed.round, observer)
        replayed, quiet, spread = _replayed_of(usual), usual.probes.quiet, usual.choice.spread.canary
        if round_ != replayed.round or (returning and round_ > 1):
            reach = min(self._reach(round_, replayed.way), len(usual.horizon.weights))
            replayed = replace(replayed, round=round_, reach=reach, returning=self._returning if returning else None)
            replayed = replayed.settled(quiet, 1)
        return AppStep(replayed, quiet, spread.length, usual.horizon)

    def participation(self, observer: Sees) -> Participation:
        if self.description.claim.covers == "round":
            # Nothing is composed, and the claim is for a client that is certainly in the round.
            return Participation(list(range(1, self.app.survey.rounds + 1)))
        host, idleness = self._usual.probes.quiet.host, self.app.survey.idleness
        found = self._attendance.participation(host)
        if found.rate and len(found.rounds) > 1 and self._remembers_turns(found.rounds[-1]):
            found = self._attendance.participation(host, remembered=True)
        # Whenever a client is drawn, it cannot have spent a budget in fewer rounds than that has turns.
        active = [round_ for round_ in found.rounds if round_ not in idleness.rounds.get(host, ())]
        rounds = found.rounds[: idleness.budget] if found.rate else active or found.rounds[:1]
        return replace(found, rounds=rounds, seen=observer != "models")

    def _remembers_turns(self, round_: int) -> bool:
        """Under a budget for each client, late seats differ by what their nodes have spent."""
        usual = self._usual
        probes = Probes(
            replace(_replayed_of(usual), round=round_, reach=1, returning=self._returning), usual.probes.setting
        )
        streams, canary = range(_RETURNS), usual.choice.spread.canary
        present, absent = (probes.played(sending, streams) for sending in (canary.present, canary.absent))
        shifts = [
            np.linalg.norm(one.steps - other.steps) for one, other in zip(present, absent, strict=True) if one.seated
        ]
        return bool(min(shifts, default=0) < 0.1 * max(shifts, default=0))

    @cached_property
    def _returning(self) -> Sending:
        """Every client has been sending the canary, since the auditing client may take any node's seat."""
        return replace(self._usual.choice.spread.canary.present, others="copies", others_update=None)

    # Findings

    def assessment(self, refuted: bool, rounds: list[int], bound: float) -> Assessment:
        diagnosed = [self._diagnosis(round_, self._observer) for round_ in rounds] or [self._usual]
        findings = [finding for one in diagnosed for finding in one.findings(refuted)]
        findings += self._fixed_seed()
        if refuted and self.description.claim.covers == "run" and all(one.within_claim for one in diagnosed):
            turns = len(self.participation(self._observer).rounds)
            message = (
                f"One round is within the claim, but a client's turns in {turns} rounds add up to more. Account for "
                "all rounds together, with one accountant, and size the noise for that."
            )
            findings += [Finding(kind="accounting", message=message)] * (turns > 1)
        return Assessment(findings, list(self._notes(diagnosed)), self._doubt(diagnosed))

    def _fixed_seed(self) -> Iterator[Finding]:
        usual = self._usual
        replayed, starts = (
            _replayed_of(usual),
            [Start((self.app.seed, "seeds", at), self._way, None, True) for at in (0, 1)],
        )
        jobs = [replayed.job(usual.probes.quiet, None, len(usual.horizon.weights), start) for start in starts]
        first, second = self.app.paused_runs.replay(starts[0], jobs)
        noise = usual.probes.noise
        if not noise.absent and first.steps.std() > 0.1 * noise.typical > 10 * (first.steps - second.steps).std():
            yield Finding(
                kind="fixed-seed",
                message="Two starts of your code draw the same noise, so its seed is fixed in the source or the "
                "config. Whoever knows it can subtract the noise. The verdict treats it as a secret. Leave the "
                "generator of the noise unseeded.",
            )

    def _notes(self, diagnosed: list[Diagnosis]) -> Iterator[str]:
        survey = self.app.survey
        yield from filter(None, [self._entering.note, self._uncounted_turns])
        if not all(one.probes.paired for one in diagnosed):
            yield "Your code's noise does not follow a replay's seed, so aimed pairs are weak and findings coarse."
        if any(_replayed_of(one).fresh for one in diagnosed):
            yield "The state before the round holds randomness that matters, so each replay starts your code anew."
        if survey.layout.size < survey.parameters:
            yield f"The audit looks at {survey.layout.size:,} of the model's {survey.parameters:,} values."

    def _doubt(self, diagnosed: list[Diagnosis]) -> str | None:
        if any(one.choice.limited for one in diagnosed):
            return (
                "Nothing clips updates, so the canary was no longer than those that your own training gives. A longer "
                f"one would refute the claim. If no data can give one, the claim may hold. {OUTSIDE_TRAIN}"
            )
        if self.app.survey.evaluates_another and self._evaluation_leaks():
            return (
                "Your strategy sends clients another model to evaluate than the one that it releases. Probes find "
                "that it shows more of one client than the claim allows. Make it from released models alone."
            )
        doubts = (self._entering.doubt, *(one.doubt for one in diagnosed), self._doubt_of_turns())
        return next(filter(None, doubts), None)

    @cached_property
    def _uncounted_turns(self) -> str | None:
        """Why a client that is drawn at random has turns that are not composed."""
        if self.description.claim.covers == "round" or self.app.survey.rounds == 1:
            return None
        if not self._attendance.participation(self._usual.probes.quiet.host).rate:
            return None
        if not self._attendance.afresh:
            return "Cohorts are not drawn afresh in each round, so only one of a client's turns is certified."
        if budget := self.app.survey.idleness.budget:
            return f"A client sends nothing after some turns, so no round after round {budget} is composed."
        return None

    def _doubt_of_turns(self) -> str | None:
        claim, usual = self.description.claim, self._usual
        if not self._uncounted_turns or claim.epsilon is None or not usual.signal:
            return None
        rate, idleness = self._attendance.participation(usual.probes.quiet.host).rate, self.app.survey.idleness
        budget = idleness.most_active if idleness.budget else None
        assert rate is not None
        if self._attendance.rough_epsilon(usual.signal / _CLEARLY_PAST, rate, claim.delta, budget) <= claim.epsilon:
            return None
        return (
            f"{self._uncounted_turns} By the probes, the turns that one client has may add up to more than is claimed. "
            "Account for the most turns that a client can have, or draw each cohort afresh."
        )

    def _evaluation_leaks(self) -> bool:
        how = replace(self._entering, way=replace(self._entering.way, evaluated=True))
        for round_ in sorted({1, self.app.survey.rounds}):
            with suppress(IdleRoundError):
                found = self._diagnose(round_, "models", how)
                if found.choice.best.mu > _CLEARLY_PAST * found.allowed:
                    return True
        return False

    # Probes

    @property
    def _observer(self) -> Sees:
        return self.description.claim.observer

    @cached_property
    def _usual(self) -> Diagnosis:
        """Of the first round, which leaves the most rounds to show what is carried over, unless it does nothing."""
        last, errors = self.app.survey.rounds, []
        for round_ in dict.fromkeys([1, max(last * 3 // 4, 1), last]):
            try:
                return self._diagnosis(round_, self._observer)
            except IdleRoundError as error:
                errors.append(error)
        raise errors[0]

    def _diagnosis(self, round_: int, observer: Sees) -> Diagnosis:
        if (round_, observer) not in self._diagnosed:
            self._diagnosed[round_, observer] = self._diagnose(round_, observer, self._entering)
        return self._diagnosed[round_, observer]

    def _diagnose(self, round_: int, observer: Sees, how: Entering) -> Diagnosis:
        way = replace(how.way, message=observer == "messages" and not self.app.aggregates_securely)
        replayed = AppRound(self.app, round_, self._reach(round_, way), way).settled(_QUIET, 2)
        setting = replace(how.setting, cohort=1) if way.message else how.setting
        return Diagnosis.of(replayed, setting, self.description.curve, self._rate)

    def _reach(self, round_: int, way: Way) -> int:
        reach = 1 if way.message or way.evaluated else self.attack.horizon or LOOK_AHEAD + 1
        return max(min(reach, self.app.survey.rounds - round_ + 1), 1)

    @cached_property
    def _way(self) -> Way:
        way = Way(sends_weights=self.app.survey.sends_weights, weight=self.attack.weight)
        return replace(way, sends_weights=sends_weights(AppRound(self.app, self.app.survey.rounds, 1, way)))

    @cached_property
    def _entering(self) -> Entering:
        attack, replayed = self.attack, AppRound(self.app, 1, 1, self._way)
        if attack.trusted:
            return Entering(self._way, attack.setting)
        allowed = allowed_signal(self.description.curve, self._rate)

        def suffices(replaced: Entering) -> bool:
            return math.isfinite(allowed) and self._diagnose(replayed.round, self._observer, replaced).within_claim

        return entering(replayed, attack.setting, attack.promised, min(allowed, CERTAIN), suffices)

    @cached_property
    def _attendance(self) -> Attendance:
        return Attendance.of(self.app, self._way)

    @cached_property
    def _rate(self) -> float:
        """A lower limit on the sampling that a claim on the whole run may count on."""
        if self.description.claim.covers == "round":
            return 1.0
        rate = self._attendance.participation(self.attack.setting.hosts[0]).rate
        return lower_rate(rate) if rate else 1.0


def affordable_pairs(seconds: float, budget: float, needed: int) -> int:
    return int(np.clip(max(budget / seconds, min(needed, _LONGEST_SECONDS / seconds)), _FEWEST_PAIRS, _MOST_PAIRS))


def _replayed_of(diagnosis: Diagnosis) -> AppRound:
    assert isinstance(diagnosis.probes.replayed, AppRound)
    return diagnosis.probes.replayed

"""Replays of one round of an app: for probes, for independent trials, and for aimed pairs."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsemi.apps.paused_runs import PausedRuns
from fedsemi.apps.process import Root
from fedsemi.apps.protocol import Code, Install, Name, Replay, Start, Survey, Way
from fedsemi.audit.attacks.semi import step_features
from fedsemi.core.errors import AuditError
from fedsemi.core.releases import Releases
from fedsemi.core.rng import Rng
from fedsemi.core.workspace import BLOCK_SECONDS, block_size_for
from fedsemi.diagnosis.horizon import Horizon
from fedsemi.diagnosis.probes import Canary
from fedsemi.diagnosis.replayed import Layout, Played, Sending, Vector

# What the parts of a replay cost on an ordinary core, in seconds.
_ROUND_S, _MESSAGE_S, _SECURE_MESSAGE_S, _VALUE_S = 6e-4, 2e-4, 4e-3, 8e-9
_FORK_S, _TORCH_FORK_S, _START_S = 0.01, 0.04, 0.02
_TRAINING_S, _STEP_S = 3e-3, 5e-4
# More messages than this for each client that trains mean secure aggregation.
_PLAIN_MESSAGES = 1.5
_MOST_DRAWS = 8
_LARGEST_BATCH, _BATCH_VALUES = 128, 2**22
# An actor keeps the processes of the latest app that it was sent.
_IN_ACTOR: dict[str, PausedRuns] = {}


@dataclass
class App:
    """An app that has trained. Unpickled in a Ray actor, it starts processes of its own."""

    code: Code
    installed: Install
    seed: int
    _paused_runs: PausedRuns | None = None
    _token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_paused_runs": None}

    @property
    def survey(self) -> Survey:
        return self.installed.survey

    @property
    def aggregates_securely(self) -> bool:
        return self.survey.messages > _PLAIN_MESSAGES * self.survey.cohort

    @property
    def round_seconds(self) -> float:
        survey = self.survey
        messages = survey.messages * (_SECURE_MESSAGE_S if self.aggregates_securely else _MESSAGE_S)
        return _ROUND_S + messages + (survey.messages + 3) * survey.parameters * _VALUE_S

    @property
    def paused_runs(self) -> PausedRuns:
        if self._paused_runs is None:
            if self._token not in _IN_ACTOR:
                _IN_ACTOR.clear()
                _IN_ACTOR[self._token] = PausedRuns(Root(self.code), self.installed)
            return _IN_ACTOR[self._token]
        return self._paused_runs


@dataclass(frozen=True, eq=False)
class AppRound:
    """The `ReplayedRound` of an app."""

    app: App
    round: int
    reach: int
    way: Way
    returning: Sending | None = None
    fresh: bool = False
    """Whether each replay starts the app anew, since its state before the round holds randomness that matters."""
    forked: bool = True

    @property
    def layout(self) -> Layout:
        return self.app.survey.layout

    @property
    def rounding(self) -> float:
        return self.app.survey.rounding

    @property
    def seconds(self) -> float:
        survey, way = self.app.survey, self.way
        trainings = survey.cohort if way.live else float(way.entry != "reply")
        round_ = self.app.round_seconds + trainings * (_TRAINING_S + survey.function.steps * _STEP_S)
        fork = _TORCH_FORK_S if "torch" in survey.libraries else _FORK_S
        return fork + _START_S + self.round * round_ if self.fresh else round_ + fork * self.forked

    def batch_size(self, rounds: int) -> int:
        most = min(_LARGEST_BATCH, max(_BATCH_VALUES // (self.layout.size * rounds), 1))
        return block_size_for(max(self.seconds * rounds, BLOCK_SECONDS / most))

    def settled(self, quiet: Sending, starts: int) -> "AppRound":
        """Replays from one state serve only if a replay's own seed decides its noise, whatever the start."""
        jobs = [(quiet, (self.app.seed, "settling", self.round))]
        (usual,) = replace(self, fresh=False).run(jobs, self.reach)
        started = [
            self.job(*jobs[0], self.reach, Start((self.app.seed, "settling", start), self.way, self.returning))
            for start in range(starts)
        ]
        limit = 0.02 * float(np.sqrt(np.mean(np.square(usual.steps)))) + 4 * self.rounding
        others = (one.steps for one in self.app.paused_runs.replay(self._start, started))
        same = all(np.allclose(steps, usual.steps, 0, limit, equal_nan=True) for steps in others)
        in_place = self.app.paused_runs.rehearses(self._start, self.round)
        return replace(self, fresh=self.app.survey.reads_back or not same, forked=not in_place)

    def play(self, sendings: Sequence[tuple[Sending, int]], rounds: int = 1, metrics: bool = False) -> list[Played]:
        named = [(sending, (self.app.seed, "probe", stream)) for sending, stream in sendings]
        if not metrics:
            return self.run(named, rounds)
        # What a train function reports may be random, so stored replies show better what the server adds.
        way = replace(self.way, entry="reply", live=False, message=False)
        jobs = [Replay(self.round, name, sending, way, metrics=True) for sending, name in named]
        return self.app.paused_runs.replay(self._start, jobs)

    def run(self, sendings: Sequence[tuple[Sending, Name]], rounds: int) -> list[Played]:
        jobs = [
            self.job(sending, name, rounds, Start((*name, "start"), self.way, self.returning) if self.fresh else None)
            for sending, name in sendings
        ]
        return self.app.paused_runs.replay(self._start, jobs)

    def job(self, sending: Sending, name: Name | None, rounds: int, start: Start | None) -> Replay:
        return Replay(self.round, name, sending, self.way, rounds, start=start)

    def counted(self, sendings: Sequence[Sending], rounds: int, horizon: Horizon, rng: Rng) -> Tensor:
        """Replays × rounds × coordinates. A replay that fails is never passed over."""
        name = tuple(rng.child("replays").integers(2**62, 2).tolist())
        played = self.run([(sending, (*name, place)) for place, sending in enumerate(sendings)], rounds)
        # An empty cohort has no seat. It is drawn before the canary is sent, so drawing again favours neither world.
        for again in range(_MOST_DRAWS * self.app.survey.looped):
            if empty := [place for place, one in enumerate(played) if not one.seated and not one.failure]:
                redrawn = self.run([(sendings[place], (*name, place, again)) for place in empty], rounds)
                for place, one in zip(empty, redrawn, strict=True):
                    played[place] = one
        if failure := next((one.failure for one in played if one.failure), None):
            raise AuditError(f"In a replay: {failure}")
        steps = np.stack([one.steps for one in played])
        if horizon.previous and (weight := horizon.weights[0]):
            steps[:, 0] += [horizon.previous / weight * np.broadcast_to(one.previous, steps.shape[2]) for one in played]
        return torch.from_numpy(steps)

    @property
    def _start(self) -> Start:
        return Start((self.app.seed, "run"), self.way, self.returning)


@dataclass(frozen=True)
class AppTrials:
    replayed: AppRound
    canary: Canary
    quiet: Sending
    direction: Vector
    horizon: Horizon
    rounds: int
    rate: float
    """At which the auditing client has a seat. A claim on the whole run may count on sampling."""
    bounded: bool
    """Whether the noise has short tails. The furthest coordinate is then a feature too."""

    def batch_size(self, device_type: str) -> int:
        return self.replayed.batch_size(self.rounds)

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        sending = self.canary.present if present else self.canary.absent
        seated = (rng.child("seats").uniform(trials) < self.rate).tolist()
        steps = self.replayed.counted(
            [sending if seat else self.quiet for seat in seated], self.rounds, self.horizon, rng
        )
        # A release that is no longer finite is itself evidence.
        broken = steps.isfinite().all(2).all(1).logical_not()
        steps[broken] = 0
        models = torch.nn.functional.pad(steps.double().cumsum(1), (0, 0, 1, 0))
        features = step_features(Releases(range(self.rounds + 1), models.unbind(1)), torch.from_numpy(self.direction))
        furthest = [(steps * torch.from_numpy(self.direction).sign()).amax(2)] if self.bounded else []
        return {"semi": torch.column_stack([features, *furthest, broken])}


@dataclass(frozen=True)
class AppStep:
    replayed: AppRound
    quiet: Sending
    length: float
    horizon: Horizon

    @property
    def sizes(self) -> Sequence[int]:
        return self.replayed.layout.sizes

    @property
    def seconds(self) -> float:
        return self.replayed.seconds + (len(self._weights) - 1) * self.replayed.app.round_seconds

    def batch_size(self, device_type: str) -> int:
        return self.replayed.batch_size(len(self._weights))

    def views(self, directions: Tensor | None, pairs: int, rng: Rng) -> Tensor:
        sendings = [self.quiet] * pairs
        if directions is not None:
            updates = (directions * self.length).float().cpu().numpy()
            sendings = [replace(self.quiet, update=update) for update in updates]
        steps = self.replayed.counted(sendings, len(self._weights), self.horizon, rng)
        return torch.einsum("prk,r->pk", steps, torch.tensor(self._weights)).to(rng.device)

    @property
    def _weights(self) -> tuple[float, ...]:
        return self.horizon.weights[: self.replayed.reach]

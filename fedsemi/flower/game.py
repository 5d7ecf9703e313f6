"""The replay game on a user's own Flower program."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from flwr.clientapp.typing import ClientAppCallable
from scipy import optimize
from torch import Tensor

from fedsemi.audit.attacks.semi import step_features
from fedsemi.audit.methods.preparation import Prepared
from fedsemi.core.insertion import Insertion
from fedsemi.core.records import Finding
from fedsemi.core.releases import Releases
from fedsemi.core.rng import Rng
from fedsemi.core.subject import Description, Quality, TrainingRun
from fedsemi.flower.bank import Teller
from fedsemi.flower.canaries import choose, for_odd_noise
from fedsemi.flower.clients import trains
from fedsemi.flower.deployment import running_users_code
from fedsemi.flower.findings import Diagnosis, little_noise, unnoised_metrics
from fedsemi.flower.frozen import Frozen
from fedsemi.flower.horizon import CERTAIN, look_ahead
from fedsemi.flower.live import WITHIN_CLAIM, without_bank
from fedsemi.flower.probes import Canary, IdleRoundError, Probes, as_the_server_reads
from fedsemi.flower.records import Vector
from fedsemi.flower.replay import Replay
from fedsemi.flower.schedule import suspect_rounds, usual_round
from fedsemi.flower.trunk import Start, Trunk
from fedsemi.scenario.own_code import LOOK_AHEAD
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.curves import Gaussian

_BLOCK = 32
_OFF_SCALE = 5 * CERTAIN


@dataclass(frozen=True)
class ReplayExperiment:
    replay: Replay
    canary: Canary
    direction: Vector
    rounds: int

    def batch_size(self, device_type: str) -> int:
        return 4

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        cast, name = self.canary.present if present else self.canary.absent, (rng.seed(), rng.seed())
        with running_users_code(shown=False):
            played = [self.replay.run(cast, self.rounds, (*name, trial)).models for trial in range(trials)]
        models = torch.from_numpy(np.array(played))
        # A release that is no longer finite is itself evidence.
        broken = models.isfinite().all(2).all(1).logical_not()
        models[broken] = 0
        seen = Releases(range(self.rounds + 1), models.unbind(1))
        return {"semi": torch.column_stack([step_features(seen, torch.from_numpy(self.direction)), broken])}


@dataclass(frozen=True)
class _Probed:
    prepared: Prepared
    probes: Probes
    canary: Canary
    signal: float
    """In standard deviations, over the whole horizon."""
    shows_shape: bool
    """Whether the canary is one that noise of another shape gives away, whatever its signal."""
    remarks: list[str]


def _promise(probed: _Probed) -> float:
    return min(probed.signal, _OFF_SCALE) * (1.2 if probed.shows_shape else 1.0)


@contextmanager
def _probing() -> Iterator[None]:
    with running_users_code(shown=False), np.errstate(all="ignore"):
        yield


@dataclass(frozen=True)
class OwnCodeGame(TrainingRun):
    scenario: Scenario
    description: Description
    trunk: Trunk
    functions: dict[str, ClientAppCallable]
    weight: int | None
    relaunch: Callable[[], Start]
    """The program before round 1, started with other randomness than the trunk's."""
    quality_after: Callable[[int], Quality | None]
    say: Callable[[str], None]
    block_size: int = _BLOCK
    threadsafe: bool = False
    _probed: dict[int, _Probed] = field(default_factory=dict)

    def quality(self, round_: int) -> Quality | None:
        return self.quality_after(round_)

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        """Of the weakest round alone. Probing in full is slow, so a quick scan picks the rounds that get it."""
        last, starts = self.scenario.training.rounds, list(self.trunk.starts.values())
        with _probing():
            round_, best = self._first_active(last)
            # A rival must be clearly weaker.
            bar = 1.03 * _promise(best)
            suspects = suspect_rounds(best.probes, best.canary, starts, last, advance) if best.signal < CERTAIN else []
            for suspect in suspects:
                with suppress(IdleRoundError):
                    if _promise(rival := self._probe(suspect)) > bar:
                        round_, best, bar = suspect, rival, _promise(rival)
        self._probed[round_] = best
        return {round_: min(best.signal, _OFF_SCALE) ** 2}

    def prepare(self, insertion: Insertion) -> Prepared:
        (round_,) = insertion.rounds
        with _probing():
            probed = self._probed.pop(round_, None) or self._probe(round_)
        for remark in probed.remarks:
            self.say(remark)
        return probed.prepared

    def _first_active(self, last: int) -> tuple[int, _Probed]:
        """The usual round, unless the program does nothing with its replies."""
        kept, errors = sorted(self.trunk.starts), []
        for round_ in dict.fromkeys([usual_round(last), kept[len(kept) * 3 // 4], last, 1]):
            try:
                return round_, self._probe(round_)
            except IdleRoundError as error:
                errors.append(error)
        raise errors[0]

    def _probe(self, round_: int) -> _Probed:
        scenario, stated = self.scenario, self.scenario.audit.horizon
        teller = Teller(self.trunk.starts[round_], self.trunk.sent[round_], self.functions, scenario.seed)
        reach = min(LOOK_AHEAD + 1 if stated == "auto" else stated, scenario.training.rounds - round_ + 1)
        replay = as_the_server_reads(Replay(teller.start, teller.bank(), self.weight), scenario.seed)
        probes = Probes(replay, scenario.seed, reach)
        choice = choose(probes, scenario)
        best = choice.best
        horizon, allowed = look_ahead(probes, best), self._allowed(probes, best.direction)
        findings: list[Finding] = []
        remarks = []
        trusted = scenario.flower.strategy or scenario.flower.privacy_outside_train
        if live := None if trusted else without_bank(probes, teller, best, horizon.gain, allowed):
            remarks.append(
                "Your train function is random, and the claim may rest on that, so every client trains in every "
                "trial. If it adds no noise and does not clip, flower.privacy_outside_train = true is far faster."
            )
            best, horizon = live.measured, replace(horizon, gain=1.0)
            if self.description.curve and 1.1 * allowed < best.mu < math.inf:
                findings.append(little_noise(live.deviation, allowed / best.mu))
        elif self.description.curve:
            frozen = Frozen(probes, teller, self.trunk.starts[1], self.relaunch)
            if best.mu > WITHIN_CLAIM * allowed:
                frozen.refuse_clients_secrets(best.canary.present.host, scenario.privacy.clip_norm)
            findings += Diagnosis(probes, choice, horizon, scenario, allowed, frozen.in_release()).findings()
            if isinstance(self.description.curve, Gaussian) and best.mu * horizon.gain <= WITHIN_CLAIM * allowed:
                best = for_odd_noise(probes, choice)
        findings += unnoised_metrics(probes, choice.best.canary.present)
        if not probes.paired:
            remarks.append("Your code's noise does not cancel between two replays, so the probes' findings are coarse.")
        canary = best.canary if live else choice.best.canary
        replay, signal = replace(probes.replay, node=self._own_node(teller)), best.mu * horizon.gain
        experiment = ReplayExperiment(
            replay, best.canary, best.direction, horizon.rounds if stated == "auto" else reach
        )
        predicted = signal**2 if signal < _OFF_SCALE and replay.node is None else None
        return _Probed(
            Prepared(experiment, predicted, findings=findings),
            probes,
            canary,
            signal,
            best.canary is not canary,
            remarks,
        )

    def _own_node(self, teller: Teller) -> int | None:
        """A claim on the whole run may count on sampling, so the auditing client then takes its chance."""
        if self.description.curve is None or self.description.claim.covers == "round":
            return None
        return next(message.metadata.dst_node_id for kind, message in teller.sent.items() if trains(kind))

    def _allowed(self, probes: Probes, direction: Vector) -> float:
        """By how many standard deviations of the noise the claim lets a seated client move a release."""
        claim, curve = self.description.claim, self.description.curve
        if claim.epsilon is None:
            return 0.0
        if isinstance(curve, Gaussian):
            return curve.mu
        rate = min(probes.replies / self.scenario.data.clients, 1.0) if claim.covers == "run" else 1.0
        epsilon, delta = claim.epsilon + math.log1p((1 / rate - 1) * -math.expm1(-claim.epsilon)), claim.delta / rate
        mu = optimize.brentq(lambda mu: Gaussian(mu).epsilon(min(delta, 0.5)) - epsilon, 1e-9, 2 * epsilon**0.5 + 10)
        return max(float(mu), epsilon / 2**0.5 * probes.noise.heavy_tailed(direction))

"""A round of a plug-in mechanism, for probes. The server's optimiser is left out, since it follows the noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedsemi.core.errors import AuditError
from fedsemi.core.sampling import Cohort
from fedsemi.core.subject import Assessment
from fedsemi.core.updates import Updates
from fedsemi.diagnosis.findings import Diagnosis
from fedsemi.diagnosis.probes import IdleRoundError, Setting
from fedsemi.diagnosis.replayed import Layout, Played, Sending, Vector
from fedsemi.diagnosis.schedule import LOOK_AHEAD
from fedsemi.simulator.optimisers import FedAvg
from fedsemi.simulator.settings import Server
from fedsemi.simulator.system import State, Streams, System

_MOST_HOSTS = 4


@dataclass(frozen=True)
class MechanismRound:
    system: System
    start: State
    seconds: float
    message: bool
    """Whether the release is what the auditing client sends."""

    @property
    def layout(self) -> Layout:
        return Layout({name: tuple(shape) for name, shape in self.system.model.shapes.items()})

    @property
    def round(self) -> int:
        return self.start.round + 1

    @property
    def reach(self) -> int:
        return 1 if self.message else min(LOOK_AHEAD + 1, self.system.mechanism.training.rounds - self.start.round)

    @property
    def rounding(self) -> float:
        return 3e-7 * self.system.mechanism.clip_norm

    @property
    def cohort(self) -> int:
        return 1 if self.message else max(round(self.system.sampler.expected_replies), 1)

    def play(self, sendings: Sequence[tuple[Sending, int]], rounds: int = 1, metrics: bool = False) -> list[Played]:
        return [self._played(sending, stream, rounds) for sending, stream in sendings]

    def _played(self, sending: Sending, stream: int, rounds: int) -> Played:
        system = replace(self.system, optimiser=FedAvg(Server()))
        rng = system.rng("probe", stream)

        def send(state: State, cohort: Cohort | None, streams: Streams) -> list[Updates]:
            if sending.redrawn:
                streams.honest = rng.child("redrawn", state.round)
            return [self._updates(sending if state.round == self.start.round else Sending(sending.host))]

        start = replace(self.start, parameters=torch.zeros_like(self.start.parameters), optimiser={})
        try:
            start = system.with_fresh_secrets(start, 1, send, rng)
            if self.message:
                streams = Streams(rng)
                groups = send(start, None, streams)
                models = [
                    system.mechanism.contribute(groups, system.model.size, start.mechanism, [streams.honest]).vector
                ]
            else:
                models = [state.parameters for state in system.play(start, start.round + rounds, 1, send, rng)]
        except AuditError as error:
            return Played(np.zeros((rounds, system.model.size)), failure=str(error))
        return Played(torch.cat([start.parameters, *models]).diff(dim=0).cpu().numpy(), replies=self.cohort)

    def _updates(self, sending: Sending) -> Updates:
        system, rows = self.system, self.system.mechanism.client_rows
        sent: list[Vector | None] = [sending.update]
        sent += [
            sending.update if sending.others == "copies" else sending.other(place) for place in range(1, self.cohort)
        ]
        table = np.stack([np.zeros(system.model.size) if one is None else one for one in sent])
        seats = torch.arange(self.cohort, device=system.device)[None]
        sizes = torch.as_tensor([rows[sending.host], *np.resize(rows, self.cohort - 1)], device=system.device)[None]
        return Updates.of(
            torch.as_tensor(table).to(system.device, torch.float32), seats, seats >= sending.silent, sizes
        )


def assess(rounds: list[MechanismRound], refuted: bool) -> Assessment:
    findings, doubts = [], list[str]()
    for replayed in rounds:
        mechanism = replayed.system.mechanism
        hosts = np.argsort(-mechanism.client_rows, kind="stable")[:_MOST_HOSTS].tolist()
        setting = Setting(replayed.system.seed, mechanism.clip_norm, replayed.cohort, mechanism.replaces, hosts)
        claims = mechanism.round_claims(replayed.round) if mechanism.noise_multiplier else []
        try:
            diagnosis = Diagnosis.of(replayed, setting, claims[0].curve() if len(claims) == 1 else None)
        except IdleRoundError:
            continue
        findings += diagnosis.findings(refuted)
        doubts += filter(None, [diagnosis.doubt])
    return Assessment(findings, doubt=next(iter(doubts), None))

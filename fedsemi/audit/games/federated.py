"""The `replay` and `full` games on the built-in system.

They play the same rounds. A replay starts from the trunk and takes honest updates from its banks; the full game
starts from the initial model and trains every client of every trial.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedsemi.audit.attacks.fitted import FITTED_SEMI
from fedsemi.audit.attacks.semi import predicted_distance
from fedsemi.audit.auditor import AuditingClient, returning_client
from fedsemi.audit.canary import Canary
from fedsemi.audit.games.base import Prepared, batch_size_for, block_size_for
from fedsemi.core.insertion import Insertion, released_rounds
from fedsemi.audit.observer import Briefing, Observer, Releases, named_attack
from fedsemi.audit.study import Study
from fedsemi.simulator.evaluation import Quality, evaluate
from fedsemi.simulator.honest import BANK_VALUES, Bank, FreshTraining, HonestClients
from fedsemi.simulator.local import everyone
from fedsemi.simulator.mechanisms.record import RecordLevel
from fedsemi.simulator.precision import check_not_drowned
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Cohort
from fedsemi.simulator.stack_trainer import StackTrainer
from fedsemi.simulator.system import State, System
from fedsemi.core.updates import Updates
from fedsemi.scenario.catalog import ATTACKS, CANARIES, load_named

_HIDDEN_STATE_HORIZON = 10
_PICTURES = 8


@dataclass(frozen=True)
class Rounds:
    """From a saved state, runs the rounds many times with or without the canary, and gives the released models."""

    system: System
    start: State
    released: list[int]
    honest: dict[int, HonestClients]
    auditor: AuditingClient
    insertion: Insertion

    def releases(self, present: bool, trials: int, rng: Rng) -> tuple[Releases, Tensor | None]:
        """With them, each trial's position among the insertion's rounds, unless the auditing client is sampled."""
        rounds = self.insertion.rounds
        place = None if self.insertion.kind == "sampled" else rng.integers(len(rounds), trials)

        def send(state: State, cohort: Cohort) -> list[Updates]:
            round_ = state.round + 1
            honest = self.honest[round_]
            if place is None:
                cohort, seat = self.auditor.sampled_seat(cohort)
            elif round_ in rounds:
                cohort, seat = self.auditor.certain_seat(cohort, place == rounds.index(round_), rng)
            else:
                return [honest.updates(state, cohort, rng)]
            return [
                honest.updates(state, cohort, rng),
                self.auditor.updates(state, seat, present, honest, rng),
            ]

        seen = set(self.released)
        states = self.system.play(self.start, self.released[-1], trials, send, rng)
        models = [self.start.parameters, *(state.parameters for state in states if state.round in seen)]
        return Releases(self.released, models), place


@dataclass(frozen=True)
class RoundsExperiment:
    rounds: Rounds
    observer: Observer
    tensors_per_trial: int

    def batch_size(self, device_type: str) -> int:
        return batch_size_for(self.rounds.system.model.size, device_type, self.tensors_per_trial)

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        return self.observer.scores(*self.rounds.releases(present, trials, rng))


@dataclass(frozen=True)
class FederatedGame:
    study: Study

    @cached_property
    def block_size(self) -> int:
        system, scenario = self.study.system, self.study.scenario
        schedule, rows = system.local.schedule, round(self.study.split.clients.sizes.mean())
        vector = 6e-9 * system.model.size + 2e-6
        step = 1e-10 * min(schedule.batch_size, rows) * system.model.size + (vector if scenario.record_level else 0)
        client = schedule.steps(rows) * (step if isinstance(system.local.trainer, StackTrainer) else 10 * step + 1e-3)
        trained = system.sampler.size if self._full else scenario.record_level
        whole_run = self._full or scenario.sampled
        rounds = scenario.training.rounds if whole_run else len(self._released(Insertion((1,)))) - 1
        return block_size_for(rounds * (vector + trained * client))

    @property
    def threadsafe(self) -> bool:
        return not self.study.system.model.stochastic

    def quality(self, round_: int) -> Quality:
        study, noise = self.study, self.study.system.mechanism.noise_multiplier
        found = evaluate(study.system, study.state_after(round_).parameters, study.split.test, f"after round {round_}")
        if round_ == study.scenario.training.rounds:
            check_not_drowned(noise, self.quality(0).loss, found.loss)
        return found

    def predicted_distances(self, advance: Callable[[], None]) -> dict[int, float]:
        distances = {}
        for round_ in range(1, self.study.scenario.training.rounds + 1):
            distances[round_] = predicted_distance(self._briefing(Insertion((round_,))), round_)
            advance()
        return distances

    def prepare(self, insertion: Insertion) -> Prepared:
        study, briefing = self.study, self._briefing(insertion)
        system, scenario, canary = study.system, study.scenario, briefing.canary
        attacks = {name: named_attack(name) for name in scenario.audit.attacks}
        if "semi" in attacks and scenario.hides_server_state and insertion.kind == "fixed":
            attacks["semi"] = FITTED_SEMI
        observer = Observer(briefing, insertion, attacks)
        distances = [predicted_distance(briefing, round_) for round_ in insertion.spaced()]
        released = list(briefing.released)
        played = range(released[0] + 1, released[-1] + 1)
        honest = {round_: self._honest(round_, insertion, len(played)) for round_ in played}
        rounds = Rounds(
            system,
            study.state_after(released[0]),
            released,
            honest,
            self._auditor(canary, insertion),
            insertion,
        )
        images = canary.data is not None and canary.data.features.dim() == 4
        return Prepared(
            RoundsExperiment(rounds, observer, 2 * len(released) + self._full * 2 * system.sampler.size),
            None if insertion.kind == "sampled" else sum(distances) / len(distances),
            canary.data.features[:_PICTURES].cpu().numpy() if canary.data and images else None,
        )

    @property
    def _full(self) -> bool:
        return self.study.scenario.audit.game == "full"

    def _briefing(self, insertion: Insertion) -> Briefing:
        choose = load_named("audit.canaries", CANARIES[self.study.scenario.canary.kind])
        return Briefing(self.study, choose(self.study, insertion), self._released(insertion), self._full)

    def _released(self, insertion: Insertion) -> list[int]:
        scenario, latest = self.study.scenario, insertion.rounds[-1]
        audit = scenario.audit
        if not all(ATTACKS[name].knows_round for name in audit.attacks):
            last = scenario.training.rounds
        elif audit.horizon != "auto":
            last = latest + audit.horizon - 1
        else:
            last = self.study.system.mechanism.windows(latest)[-1][-1]
            last = max(last, latest + scenario.hides_server_state * (_HIDDEN_STATE_HORIZON - 1))
        return released_rounds(scenario, 1 if self._full else insertion.rounds[0], last)

    def _honest(self, round_: int, insertion: Insertion, banks: int) -> HonestClients:
        system = self.study.system
        sampler = system.sampler
        alone = sampler.scheme != "poisson" and sampler.size == 1 and insertion.round == round_
        # With no honest client to train, there is nothing to bank.
        if self._full or (alone and system.local.privacy):
            return FreshTraining(system)
        most = max(BANK_VALUES // (banks * system.model.size), 2 * sampler.size)
        clients = sampler.possible(round_, system.device)
        return Bank.of(system, self.study.state_after(round_ - 1), clients, most, self.study.threads)

    def _auditor(self, canary: Canary, insertion: Insertion) -> AuditingClient:
        study, system = self.study, self.study.system
        hosts = everyone(system.clients)
        if insertion.kind == "sampled":
            hosts = hosts.new_tensor([returning_client(system)])
        elif isinstance(system.mechanism, RecordLevel):
            hosts = hosts.new_tensor(system.mechanism.hosts)
        anchors = {}
        for round_ in () if self._full else insertion.rounds:
            model = study.state_after(round_ - 1).parameters
            anchors[round_] = model if system.local.privacy else canary.units(system, model)
        return AuditingClient(
            system, canary, hosts, torch.as_tensor(study.split.reference, device=system.device), anchors
        )

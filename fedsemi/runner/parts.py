"""From a scenario to the parts of its audit: the subject, and the methods with their canary and attacks."""

from dataclasses import dataclass, replace
from functools import cached_property

from fedsemi.audit.methods.aimed.method import Aimed
from fedsemi.audit.methods.aimed.stepwise import StepwiseAimed
from fedsemi.audit.methods.clients import ClientTrials
from fedsemi.audit.methods.insertions import Insertions
from fedsemi.audit.methods.one_run import OneRun
from fedsemi.audit.methods.preparation import AuditorsPreparation, Preparation
from fedsemi.audit.methods.trials import IndependentTrials
from fedsemi.audit.scoring import ChosenAttack
from fedsemi.core.canary import Canary
from fedsemi.core.method import Method
from fedsemi.core.notes import Note
from fedsemi.core.subject import Description, Subject, TrainingRun
from fedsemi.results.result import Plan
from fedsemi.runner.clients import client_position
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.simulator import horizon_of, plugin_fingerprints, simulator_of, with_inputs
from fedsemi.scenario.catalog import attack_kind, canary_kind, method_of
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.games import game_of
from fedsemi.scenario.options import options_for
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.unused import idle_notes
from fedsemi.simulator.mean import MeanSubject, Target


@dataclass(frozen=True)
class Parts:
    scenario: Scenario
    """Resolved."""
    subject: Subject
    fixed_canary: Canary | None = None
    """Where the subject brings its own."""
    client: int | None = None
    """The position that `canary.client` means, if it means one."""
    client_names: tuple[str, ...] = ()

    @classmethod
    def of(cls, scenario: Scenario, origin: str, cache: InputCache) -> "Parts":
        """Reads the data, and trains nothing."""
        if not game_of(scenario).federated:
            subject = MeanSubject(scenario.mean, scenario.training.rounds, scenario.privacy.delta, scenario.seed)
            return cls(resolve(scenario), subject, Target(scenario.mean))
        if scenario.flower.in_use:
            from fedsemi.runner.own_code import own_code_subject

            return cls(*own_code_subject(scenario, origin, cache))
        resolved, inputs = with_inputs(scenario, origin, cache)
        if resolved.canary.client is None:
            return cls(resolved, simulator_of(resolved, inputs))
        client = client_position(resolved, inputs.raw_split)
        return cls(resolved, simulator_of(resolved, inputs), None, client, inputs.raw_split.client_names)

    @cached_property
    def description(self) -> Description:
        own = self.subject.description
        return replace(
            own,
            fingerprints=own.fingerprints | plugin_fingerprints(self.scenario),
            notes=[*map(Note, idle_notes(self.scenario)), *own.notes],
        )

    @property
    def methods(self) -> list[Method]:
        """In the order of their rows."""
        own = game_of(self.scenario).method
        wanted = {method_of(name) or own for name in self.scenario.audit.attacks}
        return [make(self) for name, make in _METHODS.items() if name in wanted]

    @property
    def plan(self) -> Plan:
        description, scenario, audit = self.description, self.scenario, self.scenario.audit
        work = {
            "game": audit.game,
            "training_rounds": scenario.training.rounds,
            "insertion_rounds": audit.rounds,
            "attacks": audit.attacks,
        }
        return Plan(
            claim=description.claim,
            training=description.training,
            facts=description.facts,
            work=work | {key: value for method in self.methods for key, value in method.work.items()},
            notes=[note.worded(show_data=True) for note in description.notes],
        )

    @property
    def canary(self) -> Canary:
        kind = canary_kind(self.scenario.canary.kind, self.scenario.base_folder)
        return self.fixed_canary or kind(options_for(self.scenario, "canary", kind))

    @property
    def attacks(self) -> list[ChosenAttack]:
        scenario = self.scenario
        kinds = {
            name: attack_kind(name, scenario.base_folder) for name in scenario.audit.attacks if not method_of(name)
        }
        views = scenario.views
        return [
            ChosenAttack(name, kind(options_for(scenario, "audit", kind)), views[name]) for name, kind in kinds.items()
        ]

    @property
    def insertions(self) -> Insertions:
        scenario = self.scenario

        def preparation_for(run: TrainingRun) -> Preparation:
            if isinstance(run, Preparation):
                return run
            return AuditorsPreparation(run, self.canary, self.attacks, horizon_of(scenario), scenario.sampled)

        return Insertions(game_of(scenario).insertions(scenario), preparation_for, scenario.training.rounds)


def _trials(parts: Parts) -> Method:
    scenario, audit = parts.scenario, parts.scenario.audit
    stop_early = audit.stop_early and parts.description.curve is not None
    names = [attack.name for attack in parts.attacks]
    trials = IndependentTrials(audit, names, parts.insertions, scenario.privacy.delta, scenario.seed, stop_early)
    if scenario.canary.client is None:
        return trials
    rounds, horizon = scenario.audited_rounds, horizon_of(scenario)
    return ClientTrials(trials, parts.attacks, parts.client, rounds, horizon, scenario.sampled)


def _one_run(parts: Parts) -> Method:
    (insertion,) = parts.insertions.planned or []
    return OneRun(parts.canary, parts.scenario.audit.canaries, insertion)


def _aimed(parts: Parts) -> Method:
    audit, claim = parts.scenario.audit, parts.description.claim
    observer = claim.observer if audit.observer == "auto" else audit.observer
    kind = StepwiseAimed if parts.scenario.audits_own_records else Aimed
    return kind(claim, parts.description.training.epsilon, parts.insertions, observer, audit.pairs)


_METHODS = {"trials": _trials, "one-run": _one_run, "aimed": _aimed}

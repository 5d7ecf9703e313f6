"""From a scenario to its subject, and to the work that it calls for."""

from fedsemi.core.insertion import planned_insertions
from fedsemi.core.errors import InputError
from fedsemi.results.result import Plan
from fedsemi.runner.builtin import BuiltinSubject, MeanSubject
from fedsemi.runner.inputs import InputCache, Inputs
from fedsemi.runner.subject import Description, Subject
from fedsemi.scenario import checks
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.load import describe_problems
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.unused import idle_notes


def subject_of(scenario: Scenario, origin: str, cache: InputCache) -> Subject:
    """Reads the data, and trains nothing."""
    if scenario.audit.game == "mean":
        return MeanSubject(Description(resolve(scenario), notes=idle_notes(resolve(scenario))))
    if scenario.flower.in_use:
        from fedsemi.runner.own_code import own_code_subject

        return own_code_subject(scenario, origin, cache)
    return BuiltinSubject(*with_inputs(scenario, origin, cache))


def with_inputs(scenario: Scenario, origin: str, cache: InputCache) -> tuple[Scenario, Inputs]:
    """The data and model, and the scenario resolved with the population that the data has."""
    inputs = cache.load(resolve(scenario))
    return resolved_for(scenario, origin, len(inputs.raw_split.clients) if inputs.raw_split.natural else None), inputs


def resolved_for(scenario: Scenario, origin: str, clients: int | None) -> Scenario:
    resolved = resolve(scenario, clients)
    if found := list(checks.problems(resolved)):
        raise InputError(describe_problems(origin, found))
    return resolved


def insertion_count(scenario: Scenario) -> int:
    return 1 if scenario.audit.rounds == "auto" else len(planned_insertions(scenario))


def plan_of(description: Description) -> Plan:
    scenario = description.scenario
    audit = scenario.audit
    work = {"game": audit.game, "training_rounds": scenario.training.rounds, "insertion_rounds": audit.rounds}
    if audit.game == "one-run":
        counts = {"canaries": audit.canaries}
    else:
        total = 2 * insertion_count(scenario) * (audit.trials + audit.calibration_trials)
        counts = {
            "trials": audit.trials,
            "calibration_trials": audit.calibration_trials,
            "total_trials": total,
        }
    return Plan(
        claim=description.claim,
        training=description.training,
        facts=description.facts,
        work=work | {"attacks": audit.attacks} | counts,
        notes=[*description.notes, *(note.worded(show_data=True) for note in description.data_notes)],
    )

"""From a scenario to a user's app that trains with Opacus, as the subject of a record-level audit."""

from collections.abc import Iterator
from typing import Any

from fedsemi.apps.dpsgd.claims import reported_claim
from fedsemi.apps.dpsgd.protocol import FirstTraining, Reported
from fedsemi.apps.dpsgd.subject import WITHOUT_OPACUS, RealRun
from fedsemi.apps.dpsgd.trials import LEAST_TRIALS, affordable_trials
from fedsemi.apps.protocol import Inspection
from fedsemi.core.errors import InputError
from fedsemi.core.records import Claim, TrainingSummary
from fedsemi.core.subject import Description
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.accounting import EpsilonDelta, GaussianReleases, worst

_READINGS = {
    "run": "each client's last, and the largest of those. It is read as covering the whole run. If it is meant for "
    'each round, set privacy.covers = "round"',
    "round": "the largest. It is read as covering each round",
}
_STATE_ONE = (
    "State it in [privacy], or on the command line: --set privacy.epsilon=8 for the whole run. "
    'privacy.unit = "client" tests a claim for whole clients, and privacy.mechanism = "none" measures without a claim.'
)


def protects_records(scenario: Scenario, found: Inspection) -> bool:
    if scenario.privacy.unit == "record" and not found.imports_opacus:
        raise InputError(
            f"privacy.unit: {WITHOUT_OPACUS} It does not import Opacus. Remove this key to audit whole clients."
        )
    return scenario.privacy.unit == "record" or found.with_opacus is not None


def as_read(scenario: Scenario, found: Inspection, real: RealRun) -> Scenario:
    """With what the code says, wherever the scenario says nothing."""
    privacy, audit = scenario.privacy.with_defaults(unit="record"), scenario.audit
    if reported := _reported(scenario, real):
        privacy = privacy.with_defaults(epsilon=reported.epsilon, delta=reported.delta)
    trials = _trials(found, real)
    if trials < LEAST_TRIALS and not audit.states("trials") and not scenario.canary.states("kind"):
        audit = audit.with_defaults(attacks=["aimed"])
    tables = {
        "privacy": privacy,
        "audit": audit.with_defaults(trials=max(trials, LEAST_TRIALS)),
        "training": scenario.training.with_defaults(rounds=found.rounds),
        "data": scenario.data.with_defaults(clients=real.federation.nodes),
    }
    return scenario.model_copy(update=tables)


def described(written: Scenario, scenario: Scenario, real: RealRun, **fields: Any) -> Description:
    privacy, epsilon = scenario.privacy, _epsilon(scenario, real)
    claim = Claim(
        epsilon=epsilon,
        delta=privacy.delta,
        unit="record",
        neighbours=privacy.neighbours,
        covers=privacy.covers,
        observer="steps",
        source="scenario" if written.states_claim else "app",
    )
    curve = None if epsilon is None else EpsilonDelta(epsilon, privacy.delta).curve()
    return Description(
        claim, curve, TrainingSummary(noise_multiplier=privacy.noise_multiplier if curve else None), **fields
    )


def notes(written: Scenario, scenario: Scenario, real: RealRun) -> Iterator[str]:
    privacy = scenario.privacy
    if not written.privacy.states("unit"):
        yield 'Your code trains with Opacus, so a record is protected. For a client, set privacy.unit = "client".'
    if reported := _reported(written, real):
        source = "calibrates its noise for" if reported.is_target else "gets from its accountant"
        yield (
            f"The claim, ε = {reported.epsilon:.3g} at δ = {reported.delta:g}, is what your code {source}: "
            f"{_READINGS[privacy.covers]}. To test another, set privacy.epsilon."
        )
    elif privacy.epsilon is None and _epsilon(scenario, real):
        yield f"The claim is that of DP-SGD with a noise multiplier of {privacy.noise_multiplier:g}, for your steps."
    if "semi" not in scenario.audit.attacks and not written.audit.states("attacks"):
        yield (
            "Rounds take too long for trials on global models. To run some beside the aimed pairs, set audit.trials, "
            "as to 64."
        )


def _trials(found: Inspection, real: RealRun) -> int:
    first = found.with_opacus
    if not first or not first.steps:
        clients, survey = real.watched.clients.values(), real.survey
        steps = max(len(one.rounds) // len(one.leak) for one in clients)
        first = FirstTraining(steps, survey.parameters, round(survey.cohort))
    return affordable_trials(first, found.rounds)


def _reported(scenario: Scenario, real: RealRun) -> Reported | None:
    if scenario.states_claim:
        return None
    privacy = scenario.privacy
    if (reported := reported_claim(real.watched, privacy.covers)) is None:
        raise InputError(
            f"Your code trains with Opacus and asks it for no ε, so its claim cannot be read. {_STATE_ONE}"
        )
    if not 0 < reported.epsilon < float("inf"):
        raise InputError(f"Your code reports ε = {reported.epsilon:g}, which is no claim to test. {_STATE_ONE}")
    if privacy.states("delta") and privacy.delta != reported.delta:
        raise InputError(
            f"privacy.delta: your code reports its ε at δ = {reported.delta:g}. Remove this key, or state "
            "privacy.epsilon too."
        )
    return reported


def _epsilon(scenario: Scenario, real: RealRun) -> float | None:
    """A noise multiplier claims DP-SGD with Poisson sampling, for the steps and the batches that clients take."""
    privacy = scenario.privacy
    if privacy.epsilon is not None or not scenario.mechanism.private or not privacy.noise_multiplier:
        return privacy.epsilon
    claims = set()
    for client in real.watched.clients.values():
        steps = len(client.rounds) if privacy.covers == "run" else max(map(client.rounds.count, client.leak))
        claims.add(GaussianReleases(privacy.noise_multiplier, steps, client.rate, scenario.replaces))
    return worst(list(claims), privacy.delta).epsilon(privacy.delta)

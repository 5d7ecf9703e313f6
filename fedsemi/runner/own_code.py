"""From a scenario to a user's own Flower code as the subject. `[privacy]` is the claim, and configures nothing."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

from fedsemi.apps import reads
from fedsemi.apps.dpsgd.subject import RealRun, RecordSubject
from fedsemi.apps.protocol import Federation, Inspection, StatedClaim
from fedsemi.apps.run import Attack
from fedsemi.apps.subject import AppSubject, inspected
from fedsemi.core.claims import Covers, Guarantee
from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.core.records import Claim, TrainingSummary
from fedsemi.core.settings import dotted
from fedsemi.core.subject import Description, Subject
from fedsemi.diagnosis.probes import Setting
from fedsemi.results.folders import short_hash
from fedsemi.runner import own_records
from fedsemi.runner.app_start import root_for
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.own_clients import OwnClients, arrays_of
from fedsemi.runner.simulator import horizon_of, resolved_for, with_inputs
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.own_code import read_app
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.accounting import EpsilonDelta, GaussianReleases

# Where a replay is dear, independent trials are left with the gross faults that aimed pairs cannot see.
_DEAR_TRIALS, _DEAR_CALIBRATION = 64, 24


def own_code_subject(scenario: Scenario, origin: str, inputs_cache: InputCache) -> tuple[Scenario, Subject]:
    """With the resolved scenario. Runs the code until it has shown its claim."""
    flower, inputs, clients, initial, run_config = scenario.flower, None, None, None, {}
    (root, code), may_grow = root_for(scenario), not scenario.data.states("clients")
    if flower.brings_clients:
        resolved = resolved_for(scenario, origin, None)
    else:
        resolved, inputs = with_inputs(scenario, origin, inputs_cache)
        clients, may_grow = partial(OwnClients.of, resolved, inputs), False
        initial = arrays_of(inputs.model, inputs.model.parameters_of(inputs.model.module)[None])
    if flower.app:
        app = read_app(scenario)
        run_config, may_grow = dotted(app.config) | dotted(flower.run_config), may_grow and not app.nodes
    rounds, dropout = None if flower.app else resolved.training.rounds, scenario.training.dropout
    federation = Federation(resolved.data.clients, rounds, dropout, run_config, initial)
    early = clients and cache(partial(clients, torch.device("cpu")))
    records = flower.brings_clients and scenario.privacy.unit != "client"
    found, nodes = inspected(root, federation, scenario.seed, may_grow, early, records)
    if scenario.training.with_defaults(rounds=found.rounds).rounds != found.rounds:
        rounds = scenario.training.rounds
    federation = Federation(nodes, rounds, dropout, run_config)

    own_reads = reads.portable(found.reads, code.contents.folder)
    own_code = short_hash([[one for one in own_reads.items() if not reads.is_installed(one[0])], code.pickled])
    facts = inputs.facts if inputs else {"clients": nodes, "parameters": found.parameters}
    fields: dict[str, Any] = {
        "fingerprints": (inputs.fingerprints if inputs else {}) | {"Flower code": own_code},
        "facts": facts | {"strategy": found.strategy},
        "changed_since": partial(reads.changed_since, app=code.contents.folder),
    }
    if own_records.protects_records(scenario, found):
        real = RealRun(root, code, federation, scenario.seed)
        resolved = resolved_for(own_records.as_read(scenario, found, real), origin, None)
        notes = map(Note, (*own_records.notes(scenario, resolved, real), *_size_note(scenario, resolved)))
        description = own_records.described(scenario, resolved, real, notes=list(notes), **fields)
        return resolved, RecordSubject(real, description, conditional=scenario.privacy.epsilon is None)

    natural = nodes if inputs and inputs.raw_split.natural else None
    resolved = resolved_for(_as_read(scenario, found, nodes), origin, natural)
    read, notes = None if scenario.states_claim else found.claim, map(Note, _notes(scenario, resolved, found))
    description = _described(resolved, read, notes=list(notes), **fields)
    heaviest = int(inputs.split.clients.sizes.max()) if inputs and resolved.canary.kind == "update" else None
    setting = Setting(
        scenario.seed,
        resolved.privacy.clip_norm,
        resolved.training.clients_per_round,
        resolved.replaces,
        natural=resolved.canary.kind == "natural",
        malformed=flower.malformed,
    )
    trusted = not flower.brings_clients or flower.privacy_outside_train
    attack = Attack(setting, trusted, found.claim is not None, flower.weight or heaviest, horizon_of(resolved))
    return resolved, AppSubject(root, code, federation, resolved.training.rounds, attack, description, clients)


def _as_read(scenario: Scenario, found: Inspection, nodes: int) -> Scenario:
    """With what the code says, wherever the scenario says nothing."""
    claim, privacy, training = found.claim, scenario.privacy, scenario.training.with_defaults(rounds=found.rounds)
    if scenario.audit.observer == "steps":
        privacy = privacy.with_defaults(unit="client")
    if claim:
        privacy = privacy.with_defaults(clip_norm=claim.clip_norm)
        training = training.with_defaults(clients_per_round=min(claim.cohort, nodes)) if claim.cohort else training
    if not scenario.states_claim:
        if claim is None:
            raise InputError(
                "Your code uses none of Flower's DP wrappers and mods, so its claim cannot be read from it. State "
                "it in [privacy], or on the command line: --set privacy.epsilon=8 for the whole run, or --set "
                'privacy.noise_multiplier=1 for each round. privacy.mechanism = "none" measures without a claim.'
            )
        if claim.noise_multiplier is None:
            privacy = privacy.with_defaults(epsilon=claim.epsilon, delta=claim.delta, covers="round", mechanism="local")
        else:
            privacy = privacy.with_defaults(noise_multiplier=claim.noise_multiplier)
    data = scenario.data.with_defaults(clients=nodes) if scenario.flower.brings_clients else scenario.data
    audit = scenario.audit
    if found.dear and "aimed" in resolve(scenario).audit.attacks and not scenario.replaces:
        audit = audit.with_defaults(trials=_DEAR_TRIALS)
        audit = (
            audit.with_defaults(calibration_trials=_DEAR_CALIBRATION) if not scenario.audit.states("trials") else audit
        )
    return scenario.model_copy(update={"privacy": privacy, "training": training, "data": data, "audit": audit})


def _described(scenario: Scenario, read: StatedClaim | None, **fields: Any) -> Description:
    privacy, (guarantee, covers) = scenario.privacy, _guarantee(scenario)
    claim = Claim(
        epsilon=guarantee.epsilon(privacy.delta) if guarantee else None,
        delta=privacy.delta,
        unit="client",
        neighbours=privacy.neighbours,
        covers=covers,
        observer=scenario.mechanism.observers[0],
        source="app" if read else "scenario",
    )
    training = TrainingSummary(noise_multiplier=privacy.noise_multiplier if guarantee else None)
    return Description(claim, guarantee.curve() if guarantee else None, training, **fields)


def _guarantee(scenario: Scenario) -> tuple[Guarantee | None, Covers]:
    """A noise multiplier claims one Gaussian release in each round. A bare ε claims only its line."""
    privacy = scenario.privacy
    if privacy.epsilon is not None:
        return EpsilonDelta(privacy.epsilon, privacy.delta), privacy.covers
    if not scenario.mechanism.private or not privacy.noise_multiplier:
        return None, "round"
    return GaussianReleases(privacy.noise_multiplier, replace=scenario.replaces), "round"


def _notes(written: Scenario, scenario: Scenario, found: Inspection) -> Iterator[str]:
    claim = found.claim
    if claim and not written.states_claim:
        says = f"noise multiplier {claim.noise_multiplier}"
        if claim.noise_multiplier is None:
            says = f"ε = {claim.epsilon:g} and δ = {claim.delta:g} for each reply"
        yield (
            f"The claim was read from your code's {claim.source}: {says}, clip norm {claim.clip_norm:g}. To test "
            "another, set privacy.noise_multiplier or privacy.epsilon."
        )
    yield from _size_note(written, scenario)
    if scenario.canary.kind == "natural":
        yield "The canary is one of the clients' own partitions, which may leak less than the worst update."


def _size_note(written: Scenario, scenario: Scenario) -> Iterator[str]:
    if scenario.flower.brings_clients and not written.data.states("clients"):
        yield (
            f"Your code runs {scenario.training.rounds} rounds on {scenario.data.clients} nodes. To change that, set "
            "training.rounds or data.clients."
        )

"""From a scenario to the simulator."""

from fedsemi.core.errors import InputError
from fedsemi.core.mechanism import Mechanism
from fedsemi.core.sampling import Sampler
from fedsemi.core.usercode import source_fingerprint, users_code_in
from fedsemi.results.folders import short_hash
from fedsemi.runner.folder import identity_of
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.memory import checked_memory
from fedsemi.runner.sizing import costs_of, size_notes, sized
from fedsemi.scenario import checks
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.games import game_of
from fedsemi.scenario.load import describe_problems
from fedsemi.scenario.options import mechanism_options, plugins
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.claims import with_noise
from fedsemi.simulator.dry_round import try_round
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.mechanisms.plain import Plain
from fedsemi.simulator.precision import check_ranges
from fedsemi.simulator.run import AuditPlan
from fedsemi.simulator.subject import Simulator
from fedsemi.stats.cosine import LEAST_DIMENSIONS


def with_inputs(scenario: Scenario, origin: str, cache: InputCache) -> tuple[Scenario, Inputs]:
    """The data and model, and the scenario resolved with the population that the data has."""
    inputs = cache.load(resolve(scenario))
    if inputs.model.size < LEAST_DIMENSIONS:
        if "aimed" in scenario.audit.attacks:
            raise InputError(
                f'audit.attacks: "aimed" needs at least {LEAST_DIMENSIONS} trained parameters, and this model has '
                f"{inputs.model.size}. Take it out."
            )
        scenario = scenario.model_copy(update={"audit": scenario.audit.with_defaults(attacks=["semi"])})
    if not scenario.flower.in_use:
        scenario = sized(scenario, inputs)
    return resolved_for(scenario, origin, len(inputs.raw_split.clients) if inputs.raw_split.natural else None), inputs


def resolved_for(scenario: Scenario, origin: str, clients: int | None) -> Scenario:
    resolved = resolve(scenario, clients)
    if found := list(checks.problems(resolved)):
        raise InputError(describe_problems(origin, found))
    return resolved


def simulator_of(scenario: Scenario, inputs: Inputs) -> Simulator:
    """Of a resolved scenario."""
    privacy = scenario.privacy
    memory = checked_memory(scenario, inputs)
    if scenario.canary.text is not None and inputs.assembly.tokeniser:
        inputs.assembly.tokeniser.row(scenario.canary.text)
    check_ranges(scenario.settings())
    noiseless = _noiseless(scenario, scenario.mechanism, inputs)
    with users_code_in(noiseless):
        mechanism = with_noise(noiseless, privacy.noise_multiplier, privacy.target_epsilon)
        if plugins(scenario, "privacy"):
            try_round(mechanism, inputs.model.size)
    return _simulator(scenario, inputs, mechanism, {"memory_bytes": memory})


def noiseless_simulator(scenario: Scenario, inputs: Inputs) -> Simulator:
    """For those who borrow its clients' training alone. At record level, that still clips."""
    kind = scenario.mechanism if scenario.record_level else Plain
    return _simulator(scenario, inputs, _noiseless(scenario, kind, inputs), {})


def horizon_of(scenario: Scenario) -> int | None:
    return None if scenario.audit.horizon == "auto" else scenario.audit.horizon


def plugin_fingerprints(scenario: Scenario) -> dict[str, str]:
    return {f"code of {spec}": source_fingerprint(spec, scenario.base_folder) for spec in plugins(scenario)}


def _noiseless(scenario: Scenario, kind: type[Mechanism], inputs: Inputs) -> Mechanism:
    privacy, training = scenario.privacy, scenario.training
    return kind(
        options=mechanism_options(scenario),
        clip_norm=privacy.clip_norm,
        noise_multiplier=0.0,
        delta=privacy.delta,
        replaces=scenario.replaces,
        training=training,
        sampler=Sampler(training.sampling, scenario.data.clients, training.clients_per_round, training.dropout),
        client_rows=inputs.raw_split.clients.sizes,
        dimensions=inputs.model.size,
    )


def _simulator(scenario: Scenario, inputs: Inputs, mechanism: Mechanism, facts: dict[str, int]) -> Simulator:
    audit, game = scenario.audit, game_of(scenario)
    plan = AuditPlan(
        scenario.covers,
        scenario.audited_rounds,
        audit.release_every,
        horizon_of(scenario),
        audit.reference_size,
        game.replays,
        game.from_start,
        scenario.weighs_every_round,
        audit.attacks == ["aimed"] and audit.rounds != "auto",
    )
    identity = identity_of(scenario, inputs.fingerprints)
    key = short_hash({name: value for name, value in identity.items() if not name.startswith(("audit.", "canary."))})
    costs = costs_of(scenario, inputs)
    notes = list(size_notes(scenario, costs))
    return Simulator(
        inputs,
        mechanism,
        scenario.server,
        scenario.model.pretrain_epochs,
        scenario.seed,
        plan,
        key,
        facts,
        costs,
        notes,
    )

"""Defaults that follow their context."""

from typing import Any

from fedsemi.audit.settings import Audit
from fedsemi.core.training import Training
from fedsemi.core.usercode import users_code_in
from fedsemi.scenario.games import game_of
from fedsemi.scenario.inputs import resolve_data
from fedsemi.scenario.own_code import own_code_defaults
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.settings import MechanismOptions, Privacy

# Rates at which each optimiser trains the reference job about as fast as plain averaging does.
_SERVER_RATES = {"fedavg": 1.0, "fedavgm": 0.2, "fedadam": 0.03, "fedyogi": 0.03, "fedadagrad": 0.1}
# Gradients vary in more directions than clients' updates do, and cost far less.
_REFERENCE_RECORDS = 2_000
# A fit on a few features is poor below the first, and gains nothing past the second.
_CALIBRATION_TRIALS = (100, 10_000)


def resolve(scenario: Scenario, clients: int | None = None) -> Scenario:
    """Fill in what the user left out. `clients` is the population, where the data decides it."""
    if scenario.flower.in_use:
        scenario = own_code_defaults(scenario)
    data = resolve_data(scenario.data, scenario.model)
    if clients is not None:
        data = data.model_copy(update={"clients": clients, "partition": "natural"})
    training = scenario.training.with_defaults(
        clients_per_round=min(Training().clients_per_round, data.clients),
        sampling=scenario.mechanism.samplings[0],
        local_epochs=None if scenario.training.local_steps else 1,
    )
    if scenario.mechanism.separates_turns:
        training = training.with_defaults(min_separation=max(data.clients // training.clients_per_round, 1))
    optimizer = scenario.server.optimizer
    server = scenario.server.with_defaults(
        learning_rate=_SERVER_RATES[optimizer], momentum=0.0 if optimizer == "fedadagrad" else 0.9
    )
    needs_data = any(view.observes == "losses" for view in scenario.views.values())
    kind = "outlier" if scenario.record_level or needs_data else "update"
    kind = kind if scenario.canary.text is None else "text"
    tables = {
        "data": data,
        "training": training,
        "server": server,
        "privacy": _privacy(scenario, training),
        "canary": scenario.canary.with_defaults(kind=kind if scenario.canary.client is None else "natural"),
        "audit": _audit(scenario),
    }
    return scenario.model_copy(update=tables)


def _privacy(scenario: Scenario, training: Training) -> Privacy:
    privacy, mechanism = scenario.privacy, scenario.mechanism
    with users_code_in(mechanism):
        own = mechanism.defaults(training)
    defaults: dict[str, Any] = {key: value for key, value in own.items() if key in MechanismOptions.model_fields}
    if privacy.target_epsilon is None and privacy.epsilon is None:
        defaults["noise_multiplier"] = 1.0
    options = {key: value for key, value in own.items() if key not in defaults} | privacy.options
    return privacy.with_defaults(**defaults).model_copy(update={"options": options})


def _audit(scenario: Scenario) -> Audit:
    game = game_of(scenario)
    audit = scenario.audit.with_defaults(
        reference_size=_REFERENCE_RECORDS if scenario.record_level else Audit().reference_size
    )
    audit = audit.with_defaults(**game.defaults(scenario))
    least, most = _CALIBRATION_TRIALS
    calibration = min(max(audit.trials // 4, least), most) if game.needs_calibration(scenario) else 0
    audit = audit.with_defaults(calibration_trials=calibration)
    return audit.model_copy(update={"attacks": list(dict.fromkeys(audit.attacks))})

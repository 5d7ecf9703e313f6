"""Defaults that follow their context."""

import math
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

from fedsemi.scenario.catalog import ATTACKS
from fedsemi.scenario.inputs import resolve_data
from fedsemi.scenario.own_code import own_code_defaults
from fedsemi.scenario.schema import Audit, Privacy, Scenario, Training

_SERVER_RATES = {"fedavg": 1.0, "fedavgm": 0.2, "fedadam": 0.03, "fedyogi": 0.03, "fedadagrad": 0.1}
_SAMPLING = {"distributed": "fixed", "ftrl": "cyclic"}
_ABORT_RATE = 0.01


def resolve(scenario: Scenario, clients: int | None = None) -> Scenario:
    """Fill in what the user left out. `clients` is the population, where the data decides it."""
    if scenario.flower.in_use:
        scenario = own_code_defaults(scenario)
    data = resolve_data(scenario.data, scenario.model)
    if clients is not None:
        data = data.model_copy(update={"clients": clients, "partition": "natural"})
    training = scenario.training.with_defaults(
        clients_per_round=min(10, data.clients),
        sampling=_SAMPLING.get(scenario.privacy.mechanism, "poisson"),
        local_epochs=None if scenario.training.local_steps else 1,
    )
    optimizer = scenario.server.optimizer
    server = scenario.server.with_defaults(
        learning_rate=_SERVER_RATES[optimizer], momentum=0.0 if optimizer == "fedadagrad" else 0.9
    )
    needs_data = any(ATTACKS[name].observes == "losses" for name in scenario.audit.attacks)
    tables = {
        "data": data,
        "training": training,
        "server": server,
        "privacy": _privacy(scenario.privacy, training),
        "canary": scenario.canary.with_defaults(kind="outlier" if scenario.record_level or needs_data else "update"),
        "audit": _audit(scenario),
    }
    return scenario.model_copy(update=tables)


def needs_calibration(scenario: Scenario) -> bool:
    audit = scenario.audit
    if audit.game == "one-run":
        return False
    fitted = scenario.flower.in_use or scenario.hides_server_state
    return fitted or audit.estimator == "clopper-pearson" or any(ATTACKS[name].fitted for name in audit.attacks)


def _privacy(privacy: Privacy, training: Training) -> Privacy:
    defaults: dict[str, Any] = {}
    if privacy.target_epsilon is None and privacy.epsilon is None:
        defaults["noise_multiplier"] = 1.0
    if privacy.mechanism == "distributed":
        defaults["min_survivors"] = _usual_survivors(training)
    return privacy.with_defaults(**defaults)


def abort_rate(scenario: Scenario) -> float:
    """The share of `distributed` rounds that get fewer replies than `privacy.min_survivors`."""
    return sum(islice(_reply_chances(scenario.training), scenario.privacy.min_survivors))


def _usual_survivors(training: Training) -> int:
    """The largest number of replies that all but `_ABORT_RATE` of rounds reach."""
    return max(1, sum(below <= _ABORT_RATE for below in accumulate(_reply_chances(training))))


def _reply_chances(training: Training) -> Iterator[float]:
    """Of 0, 1, … replies, short of the whole cohort."""
    cohort, dropout = training.clients_per_round, training.dropout
    for replies in range(cohort):
        ways = math.lgamma(cohort + 1) - math.lgamma(replies + 1) - math.lgamma(cohort - replies + 1)
        yield dropout and math.exp(ways + replies * math.log1p(-dropout) + (cohort - replies) * math.log(dropout))


def _audit(scenario: Scenario) -> Audit:
    audit = scenario.audit
    whole_run = scenario.sampled or audit.game == "one-run"
    trains = audit.game == "full" or scenario.record_level or scenario.flower.in_use
    audit = audit.with_defaults(
        rounds="all" if whole_run else [min(10, scenario.training.rounds)],
        trials=2_000 if trains and audit.game != "mean" else 100_000,
        reference_size=2_000 if scenario.record_level else 300,
    )
    calibration = min(max(audit.trials // 4, 100), 10_000) if needs_calibration(scenario) else 0
    audit = audit.with_defaults(calibration_trials=calibration)
    return audit.model_copy(update={"attacks": list(dict.fromkeys(audit.attacks))})

"""Keys that a scenario's other settings leave without effect."""

from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.schema import Scenario

_READ_FOR_APPS = {"data.clients", "training.rounds", "training.clients_per_round", "training.dropout"}


def idle_keys(scenario: Scenario) -> set[str]:
    """Of a resolved scenario, whatever their values."""
    mechanism, optimizer, game = scenario.privacy.mechanism, scenario.server.optimizer, scenario.audit.game
    if game == "mean":
        system = _keys(scenario, "data", "model", "training", "server", "privacy", "canary")
        return set(system) - {"training.rounds", "privacy.delta"}
    own_code = scenario.flower.in_use
    used_when = {
        ("data.alpha",): scenario.data.partition == "dirichlet",
        ("data.rows", "data.features"): scenario.data.source == "synthetic",
        ("model.hidden",): scenario.model.kind == "mlp",
        ("server.momentum",): optimizer != "fedavg",
        ("server.beta2",): optimizer in ("fedadam", "fedyogi"),
        ("server.adaptivity",): optimizer not in ("fedavg", "fedavgm"),
        ("privacy.noise_multiplier", "privacy.target_epsilon"): mechanism != "none",
        ("privacy.target_quantile", "privacy.clip_learning_rate", "privacy.count_noise"): mechanism == "adaptive",
        ("privacy.min_survivors",): mechanism == "distributed" and not own_code,
        ("training.sampling",): not own_code,
        ("privacy.covers",): own_code,
        ("audit.canaries",): game == "one-run",
        _keys(scenario, "mean"): False,
        tuple(set(_keys(scenario, "data", "model", "training")) - _READ_FOR_APPS): not scenario.flower.app,
    }
    return {key for keys, used in used_when.items() if not used for key in keys}


def idle_notes(scenario: Scenario) -> list[str]:
    """Names those that are not at their defaults."""
    defaults = resolve(Scenario())
    changed = [key for key in sorted(idle_keys(scenario)) if _value(scenario, key) not in (_value(defaults, key), None)]
    return [f"With the other settings, these have no effect: {', '.join(changed)}."] if changed else []


def _keys(scenario: Scenario, *tables: str) -> tuple[str, ...]:
    return tuple(f"{name}.{key}" for name in tables for key in type(getattr(scenario, name)).model_fields)


def _value(scenario: Scenario, key: str) -> object:
    table, name = key.split(".")
    return getattr(getattr(scenario, table), name)

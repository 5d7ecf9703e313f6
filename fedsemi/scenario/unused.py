"""Keys that a built-in scenario's other settings leave without effect."""

from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.table import Table


def idle_keys(scenario: Scenario) -> set[str]:
    """Of a resolved scenario, whatever their values."""
    mechanism, optimizer, game = scenario.privacy.mechanism, scenario.server.optimizer, scenario.audit.game
    if game == "mean":
        tables = ("data", "model", "training", "server", "privacy", "canary")
        return {key for table in tables for key in _keys(scenario, table)} - {"training.rounds", "privacy.delta"}
    used_when = {
        ("data.alpha",): scenario.data.partition == "dirichlet",
        ("data.rows", "data.features"): scenario.data.source == "synthetic",
        ("model.hidden",): scenario.model.kind == "mlp",
        ("server.momentum",): optimizer != "fedavg",
        ("server.beta2",): optimizer in ("fedadam", "fedyogi"),
        ("server.adaptivity",): optimizer not in ("fedavg", "fedavgm"),
        ("privacy.noise_multiplier", "privacy.target_epsilon"): mechanism != "none",
        ("privacy.target_quantile", "privacy.clip_learning_rate", "privacy.count_noise"): mechanism == "adaptive",
        ("privacy.min_survivors",): mechanism == "distributed",
        ("privacy.covers",): scenario.flower.in_use,
        ("audit.canaries",): game == "one-run",
        _keys(scenario, "mean"): False,
    }
    return {key for keys, used in used_when.items() if not used for key in keys}


def idle_notes(scenario: Scenario) -> list[str]:
    """Names those that are not at their defaults."""
    defaults = resolve(Scenario())
    changed = [key for key in sorted(idle_keys(scenario)) if _value(scenario, key) not in (_value(defaults, key), None)]
    return [f"With the other settings, these have no effect: {', '.join(changed)}."] if changed else []


def _keys(scenario: Scenario, name: str) -> tuple[str, ...]:
    table: Table = getattr(scenario, name)
    return tuple(f"{name}.{key}" for key in type(table).model_fields)


def _value(scenario: Scenario, key: str) -> object:
    table, name = key.split(".")
    return getattr(getattr(scenario, table), name)

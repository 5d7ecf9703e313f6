"""Keys that a scenario's other settings leave without effect."""

from fedsemi.scenario.catalog import PLUGIN_TABLES
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.games import game_of
from fedsemi.scenario.options import plugins
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.settings import MechanismOptions

_READ_FOR_APPS = {"data.clients", "training.rounds", "training.clients_per_round", "training.dropout"}


def idle_keys(scenario: Scenario) -> set[str]:
    """Of a resolved scenario, whatever their values."""
    mechanism, optimizer, game = scenario.mechanism, scenario.server.optimizer, game_of(scenario)
    own_code = scenario.flower.in_use
    options = {f"privacy.{key}" for key in MechanismOptions.model_fields}
    if not game.federated:
        system = _keys(scenario, "data", "model", "training", "server", "privacy", "canary")
        return set(system) - {"training.rounds", "privacy.delta"}
    options -= set() if own_code else {f"privacy.{key}" for key in mechanism.Options.model_fields}
    used_when = {
        ("data.alpha",): scenario.data.partition == "dirichlet",
        ("data.rows", "data.features"): scenario.data.source == "synthetic",
        ("model.hidden",): scenario.model.kind == "mlp",
        ("model.lora_rank", "model.max_tokens"): scenario.model.pretrained is not None,
        ("data.label_column", "data.drop_columns", "data.scale"): scenario.model.pretrained is None,
        ("server.momentum",): optimizer != "fedavg",
        ("server.beta2",): optimizer in ("fedadam", "fedyogi"),
        ("server.adaptivity",): optimizer not in ("fedavg", "fedavgm"),
        ("privacy.noise_multiplier", "privacy.target_epsilon"): mechanism.private,
        tuple(options): False,
        **{_options(scenario, table): bool(plugins(scenario, table)) for table in PLUGIN_TABLES},
        ("training.sampling",): not own_code,
        ("training.min_separation",): mechanism.separates_turns and not own_code,
        ("privacy.covers",): own_code,
        ("audit.pairs", "audit.observer"): "aimed" in scenario.audit.attacks,
        ("audit.canaries",): game.budget == "canaries",
        _keys(scenario, "mean"): False,
        tuple(set(_keys(scenario, "data", "model", "training")) - _READ_FOR_APPS): not scenario.flower.brings_clients,
    }
    return {key for keys, used in used_when.items() if not used for key in keys}


def idle_notes(scenario: Scenario) -> list[str]:
    """Names those that are not at their defaults."""
    defaults, settings = resolve(Scenario()).settings(), scenario.settings()
    changed = [key for key in sorted(idle_keys(scenario)) if settings.get(key) not in (defaults.get(key), None)]
    return [f"With the other settings, these have no effect: {', '.join(changed)}."] if changed else []


def _keys(scenario: Scenario, *tables: str) -> tuple[str, ...]:
    return tuple(f"{name}.{key}" for name in tables for key in type(getattr(scenario, name)).model_fields)


def _options(scenario: Scenario, table: str) -> tuple[str, ...]:
    return (f"{table}.options", *(f"{table}.options.{key}" for key in getattr(scenario, table).options))

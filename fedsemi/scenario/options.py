"""The plug-ins that a scenario names, and each part's own settings."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from fedsemi.core.errors import InputError, did_you_mean
from fedsemi.core.mechanism import Mechanism
from fedsemi.core.settings import Problem, Table
from fedsemi.scenario.catalog import BUILT_IN, PLUGIN_TABLES, plugin
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.settings import MechanismOptions

# Built-in parts' own settings, which are keys of their tables.
_BUILT_IN_OPTIONS = {*MechanismOptions.model_fields, "text"}


def plugins(scenario: Scenario, *tables: str) -> list[str]:
    """The names, in these tables or in all, that are not built in."""
    named = [(table, getattr(getattr(scenario, table), PLUGIN_TABLES[table])) for table in tables or PLUGIN_TABLES]
    return [
        name
        for table, names in named
        for name in (names if isinstance(names, list) else [names])
        if name not in BUILT_IN[table]
    ]


def options_for(scenario: Scenario, table: str, kind: Any) -> Table:
    """A built-in part ignores `options`, so that one sweep can hold it beside a plug-in."""
    settings, declared = getattr(scenario, table), kind.Options.model_fields
    keys = {key: value for key, value in settings if key in _BUILT_IN_OPTIONS and value is not None}
    given = keys | (settings.options if plugins(scenario, table) else {})
    options: Table = kind.Options.model_validate({key: value for key, value in given.items() if key in declared})
    return options


def mechanism_options(scenario: Scenario) -> Table:
    return options_for(scenario, "privacy", scenario.mechanism)


def name_problems(scenario: Scenario) -> Iterator[Problem]:
    """It runs the plug-ins' modules."""
    for table, name in PLUGIN_TABLES.items():
        key = f"{table}.{name}"
        for spec in plugins(scenario, table):
            try:
                kind = plugin(table, spec, scenario.base_folder)
            except InputError as error:
                yield Problem(key, str(error).removeprefix(f"{key}: "))
                continue
            if not (isinstance(kind.Options, type) and issubclass(kind.Options, Table)):
                yield Problem(key, f"{spec}.Options should be a subclass of fedsemi.plugins.Options.")
            elif issubclass(kind, Mechanism) and kind.private and (unstated := _unstated_claims(kind)):
                yield Problem(key, f"{spec} states no claim. Give it {unstated}, which may return [].")
            elif issubclass(kind, Mechanism) and _inherits_observers(kind):
                yield Problem(
                    key,
                    f"{spec} changes `release`, and inherits a claim against someone who sees {kind.observers[0]}, "
                    'before that. State `observers`: ("models",) if the claim counts on the server.',
                )


def option_problems(scenario: Scenario) -> Iterator[Problem]:
    for table in PLUGIN_TABLES:
        kinds = [plugin(table, spec, scenario.base_folder) for spec in plugins(scenario, table)]
        declared = [key for kind in kinds for key in kind.Options.model_fields]
        for key in getattr(scenario, table).options if kinds else ():
            if key not in declared:
                hint = did_you_mean(key, declared) or f" The options here are: {', '.join(declared) or 'none'}."
                yield Problem(f"{table}.options.{key}", f"unknown option.{hint}")
        for kind in kinds:
            try:
                options_for(scenario, table, kind)
            except ValidationError as error:
                for details in error.errors():
                    got = "" if details["type"] == "missing" else f"; got {details['input']!r:.80}"
                    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
                    yield Problem(".".join([table, "options", *map(str, details["loc"][:1])]), f"{message}{got}.")


def _inherits_observers(kind: type[Mechanism]) -> bool:
    """Auditing what comes before the server's own noise would accuse a sound mechanism."""
    nearest = next(vars(base) for base in kind.__mro__ if not {"release", "observers"}.isdisjoint(vars(base)))
    return "observers" not in nearest and kind.observers[0] != "models"


def _unstated_claims(kind: type[Mechanism]) -> str:
    return " and ".join(
        name for name in ("round_claims", "run_claims") if getattr(kind, name) is getattr(Mechanism, name)
    )

"""Reading a scenario, applying overrides, and reporting every fault at once."""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedsemi.core.errors import InputError, did_you_mean
from fedsemi.core.settings import Problem, Table, dotted
from fedsemi.scenario import checks
from fedsemi.scenario.catalog import PLUGIN_TABLES
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.options import name_problems
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.shipped import shipped_scenarios

ScenarioLike = str | os.PathLike[str] | Mapping[str, Any] | Scenario
_MAX_FILE_BYTES = 1 << 20
_TOML_HINTS = {
    "\\": "Write Windows paths with / or in 'single quotes'.",
    "\N{NO-BREAK SPACE}": "Replace the file's no-break spaces with plain ones.",
    "\N{LEFT DOUBLE QUOTATION MARK}": 'Replace curly quotes with straight ones (").',
}


@dataclass(frozen=True)
class Draft:
    """A scenario as written, before validation."""

    values: dict[str, Any]
    name: str = "scenario"
    origin: str = "the scenario"
    folder: Path = Path()

    def overridden(self, overrides: Mapping[str, Any]) -> "Draft":
        """A copy with dotted keys set. A key clears its rivals, and takes its own axis out of a sweep."""
        values = copy.deepcopy(self.values)
        for key in overrides:
            for cleared in next((rivals for rivals in checks.RIVAL_KEYS if key in rivals), (key,)):
                _remove(values, cleared)
                if isinstance(axes := values.get("sweep"), dict):
                    values["sweep"] = dict(filter(None, (_without(cleared, *axis) for axis in axes.items())))
        for key, value in overrides.items():
            *tables, name = _path(key)
            place = values
            for table in tables:
                if not isinstance(place := place.setdefault(table, {}), dict):
                    raise InputError(f"{self.origin}: cannot set {key}, because {table} is not a table.")
            place[name] = copy.deepcopy(value)
        return Draft(values, self.name, self.origin, self.folder).tidied()

    def tidied(self) -> "Draft":
        """`privacy.delta = [...]` in `[sweep]` means the same with or without quotes around the key."""
        sweep = self.values.get("sweep")
        if not isinstance(sweep, dict):
            return self
        return Draft(self.values | {"sweep": dotted(sweep)}, self.name, self.origin, self.folder)

    def validated(self) -> Scenario:
        """The scenario with its base made absolute, and context defaults still open."""
        scenario, found = self.examined()
        if found:
            raise InputError(describe_problems(self.origin, found))
        return scenario

    def examined(self) -> tuple[Scenario, list[Problem]]:
        """The valid part of the scenario, and all that is wrong."""
        values, found = copy.deepcopy(self.values), []
        try:
            scenario = Scenario.model_validate(values)
        except ValidationError as error:
            found = [_field_problem(details) for details in error.errors()]
            for problem in found:
                _remove(values, problem.key)
            scenario = Scenario.model_validate(values)
        base = {"base": str((self.folder / scenario.base).resolve())}
        if unknown := list(name_problems(scenario.model_copy(update=base))):
            found += unknown
            for problem in unknown:
                _remove(values, problem.key)
                _remove(values, f"{problem.key.partition('.')[0]}.options")
            scenario = Scenario.model_validate(values)
        scenario = scenario.model_copy(update=base)
        invalid = {problem.key for problem in found}
        found += [
            problem
            for problem in checks.problems(resolve(scenario))
            if invalid.isdisjoint((problem.key, *problem.depends_on))
        ]
        return scenario, found


def axis_keys(axis: str) -> list[str]:
    """The keys of a sweep's axis. Several, with commas between them, move together."""
    return [key.strip() for key in axis.split(",")]


def _without(key: str, axis: str, steps: Any) -> tuple[str, Any] | None:
    keys = axis_keys(axis)
    if key not in keys:
        return axis, steps
    others = [place for place, other in enumerate(keys) if other != key]
    if not others or not isinstance(steps, list):
        return None
    kept = [[step[place] for place in others] for step in steps if isinstance(step, list) and len(step) == len(keys)]
    return ", ".join(keys[place] for place in others), kept if len(others) > 1 else [value for (value,) in kept]


def describe_problems(origin: str, problems: Iterable[Problem]) -> str:
    lines = [f"  {problem.key}: {problem.message}" for problem in dict.fromkeys(problems)]
    return "\n".join([f"{origin} has {len(lines)} problem{'s' * (len(lines) > 1)}:", *lines])


def read_draft(source: ScenarioLike) -> Draft:
    if isinstance(source, Scenario):
        return Draft(source.model_dump(exclude_unset=True, exclude_none=True, warnings=False)).tidied()
    if isinstance(source, Mapping):
        return Draft(copy.deepcopy(dict(source))).tidied()
    path = Path(source).expanduser()
    if (path / "pyproject.toml").is_file() or (path.is_dir() and str(source) not in shipped_scenarios()):
        return Draft({"flower": {"app": "."}}, path.resolve().name, str(source), path)
    if not path.is_file():
        path = find_shipped(str(source), "no such file, and no shipped scenario of that name")
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, so it is no scenario file.")
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise InputError(f"{path} is empty. `fedsemi init quickstart` gives a scenario to start from.")
        values = tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hints = "".join(f" {hint}" for mark, hint in _TOML_HINTS.items() if mark in text)
        raise InputError(f"{path} is not valid TOML: {error}.{hints}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return Draft(values, path.stem, str(source), path.parent).tidied()


def read_stored(path: Path) -> Scenario:
    """A run folder's resolved scenario, whether or not the files that it names still exist."""
    scenario = Scenario.model_validate(read_draft(path).values)
    return scenario.model_copy(update={"base": str((path.parent / scenario.base).resolve())})


def find_shipped(name: str, missing: str = "no shipped scenario of that name") -> Path:
    shipped = shipped_scenarios()
    if name not in shipped:
        raise InputError(f"{name}: {missing}.{did_you_mean(name, shipped)} `fedsemi list` shows the shipped ones.")
    return shipped[name]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts as TOML values; a bare word is a string."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"--set {assignment}: write KEY=VALUE, like --set audit.trials=1000.")
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            listed = text.startswith("[") and text.endswith("]")
            # A shell strips the quotes from ["semi","cosine"].
            overrides[key] = [word.strip() for word in text[1:-1].split(",")] if listed else text
    return overrides


def known_keys() -> list[str]:
    keys = []
    for name, field in Scenario.model_fields.items():
        keys.append(name)
        if isinstance(field.default, Table):
            keys += [f"{name}.{key}" for key in type(field.default).model_fields]
    return keys


def is_known(key: str) -> bool:
    """A plug-in's options are checked once it is loaded."""
    return key in known_keys() or _is_option(key)


def unknown_key(key: str) -> str:
    keys = known_keys()
    table, _, name = key.rpartition(".")
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name]
    beside = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == table]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(name, beside)
    return "unknown key." + (hint or did_you_mean(key, keys) or f" The keys here are: {', '.join(beside or keys)}.")


def _field_problem(details: ErrorDetails) -> Problem:
    key = ".".join(map(str, details["loc"][:2]))
    if details["type"] == "extra_forbidden":
        return Problem(key, unknown_key(key))
    if details["type"] == "model_type":
        return Problem(key, f"should be a table, written [{key}].")
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return Problem(key, f"{message}; got {details['input']!r:.80}.")


def _is_option(key: str) -> bool:
    return key.startswith(tuple(f"{table}.options." for table in PLUGIN_TABLES))


def _path(key: str) -> list[str]:
    """The tables that lead to a key, and its name, which may hold dots of its own."""
    return [part.strip("\"'") for part in key.split(".", 2 if _is_option(key) else 1)]


def _remove(values: dict[str, Any], key: str) -> None:
    *tables, name = [key] if key in values else _path(key)
    for table in tables:
        if not isinstance(values := values.get(table, {}), dict):
            return
    values.pop(name, None)

"""Expanding `[sweep]` into validated cells."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fedsemi.core.errors import InputError
from fedsemi.core.settings import MAX_SWEEP_CELLS, Problem
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.load import Draft, axis_keys, describe_problems, is_known, unknown_key
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.unused import idle_keys


@dataclass(frozen=True)
class Cell:
    settings: dict[str, Any]
    scenario: Scenario

    @property
    def label(self) -> str:
        return _label(self.settings)

    @property
    def folder_name(self) -> str:
        """It depends on the cell's own values alone, so that adding a value moves no other cell."""
        values = {key: _plain(value) for key, value in sorted(self.settings.items())}
        readable = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
        digest = hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:6]
        return f"{re.sub(r'[^A-Za-z0-9._-]+', '-', readable)[:80]}_{digest}"


def expand(draft: Draft) -> list[Cell]:
    """Every cell of the grid, or one error with the faults of all."""
    axes = draft.values["sweep"]
    if found := _axis_problems(axes):
        raise InputError(describe_problems(draft.origin, found + draft.examined()[1]))
    cells: dict[str, Cell] = {}
    faults: dict[Problem, list[str]] = {}
    for combination in itertools.product(*axes.values()):
        settings = {
            key: value for axis, step in zip(axes, combination, strict=True) for key, value in _settings(axis, step)
        }
        scenario, found = draft.overridden(settings | {"sweep": {}}).examined()
        cell = Cell(settings, scenario)
        cells.setdefault(cell.folder_name, cell)
        for problem in found:
            faults.setdefault(problem, []).append(cell.label)
    if faults:
        located = [
            problem if len(labels) >= len(cells) else Problem(problem.key, f"{problem.message} (At {labels[0]}.)")
            for problem, labels in faults.items()
        ]
        raise InputError(describe_problems(draft.origin, located))
    if any(_names_a_client(cell) and not cell.scenario.report.show_data for cell in cells.values()):
        message = "a cell's values name its folder and stand in the report. Use positions, or set report.show_data."
        raise InputError(describe_problems(draft.origin, [Problem('sweep."canary.client"', message)]))
    if any(_shows_a_secret(cell) and not cell.scenario.report.show_data for cell in cells.values()):
        message = "a cell's values name its folder and stand in the report. Run each alone, or set report.show_data."
        raise InputError(describe_problems(draft.origin, [Problem('sweep."canary.text"', message)]))
    idle = set.intersection(*(idle_keys(resolve(cell.scenario)) for cell in cells.values()))
    if found := [Problem(key, "has no effect in any cell. Take it out of the sweep.") for key in axes if key in idle]:
        raise InputError(describe_problems(draft.origin, found))
    return list(cells.values())


def _names_a_client(cell: Cell) -> bool:
    return cell.scenario.canary.names_client and any(key in ("canary", "canary.client") for key in cell.settings)


def _shows_a_secret(cell: Cell) -> bool:
    return cell.scenario.canary.text is not None and any(key in ("canary", "canary.text") for key in cell.settings)


def _axis_problems(axes: Any) -> list[Problem]:
    if not isinstance(axes, dict):
        return [Problem("sweep", "should be a table, written [sweep].")]
    found = []
    for axis, values in axes.items():
        keys, name = axis_keys(axis), f'sweep."{axis}"'
        if unknown := [key for key in keys if not is_known(key)]:
            found.append(Problem(name, unknown_key(unknown[0])))
        elif any(key.startswith(("compute", "report", "sweep")) for key in keys):
            found.append(Problem(name, "changes no result, so it cannot be swept. Remove it."))
        elif not isinstance(values, list) or not values:
            found.append(Problem(name, "should be a list of the values to try, like [1, 2]."))
        elif len(keys) > 1 and not all(isinstance(step, list) and len(step) == len(keys) for step in values):
            found.append(Problem(name, f"names {len(keys)} keys, so each of its entries needs {len(keys)} values."))
    if not found and (size := math.prod(map(len, axes.values()))) > MAX_SWEEP_CELLS:
        found.append(Problem("sweep", f"has {size:,} cells, and the limit is {MAX_SWEEP_CELLS:,}. Split it."))
    return found


def _settings(axis: str, step: Any) -> Iterable[tuple[str, Any]]:
    keys = axis_keys(axis)
    return zip(keys, step if len(keys) > 1 else [step], strict=True)


def _label(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in settings.items())


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value

"""Expanding `[sweep]` into validated cells."""

import hashlib
import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from fedsemi.errors import InputError
from fedsemi.scenario.load import Draft, describe_problems, known_keys, unknown_key
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.table import MAX_SWEEP_CELLS, Problem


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
        settings = dict(zip(axes, combination, strict=True))
        scenario, found = draft.overridden(settings | {"sweep": {}}).examined()
        cell = Cell(settings, scenario)
        cells.setdefault(cell.folder_name, cell)
        for problem in found:
            faults.setdefault(problem, []).append(cell.label)
    if faults:
        located = [
            problem
            if len(labels) >= len(cells)
            else Problem(problem.key, f"{problem.message} (At {labels[0]}.)")
            for problem, labels in faults.items()
        ]
        raise InputError(describe_problems(draft.origin, located))
    return list(cells.values())


def _axis_problems(axes: Any) -> list[Problem]:
    if not isinstance(axes, dict):
        return [Problem("sweep", "should be a table, written [sweep].")]
    found = []
    for key, values in axes.items():
        if key not in known_keys():
            found.append(Problem(f'sweep."{key}"', unknown_key(key)))
        elif key.startswith(("compute", "sweep")):
            found.append(Problem(f'sweep."{key}"', "changes no result, so it cannot be swept. Remove it."))
        elif not isinstance(values, list) or not values:
            found.append(Problem(f'sweep."{key}"', "should be a list of the values to try, like [1, 2]."))
    if not found and (size := math.prod(map(len, axes.values()))) > MAX_SWEEP_CELLS:
        found.append(Problem("sweep", f"has {size:,} cells, and the limit is {MAX_SWEEP_CELLS:,}. Split it."))
    return found


def _label(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in settings.items())


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value

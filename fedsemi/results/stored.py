"""A finished run or sweep on disk: `result.json`, which is passed on, and `private.json`, which is not."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedsemi.core.errors import InputError
from fedsemi.core.files import write_atomically
from fedsemi.results.result import FORMAT, REMAKE, Private, Result, SweepCell, SweepResult
from fedsemi.scenario.catalog import MECHANISMS

MANIFEST = "run.json"
SWEEP_MANIFEST = "sweep.json"
RESULT = "result.json"
PRIVATE = "private.json"


def write_result(result: Result | SweepResult) -> None:
    # First, so that the full wording is never in neither file.
    if result.private:
        private = {"fedsemi": "private"} | result.private.model_dump(mode="json")
        write_atomically(result.folder / PRIVATE, json.dumps(private) + "\n")
    write_atomically(result.folder / RESULT, result.to_json() + "\n")


def read_folder(path: Path) -> Result | SweepResult:
    values = _read_values(path)
    if "cells" not in values:
        return read_result(path)
    try:
        cells = [
            SweepCell.model_validate(cell | {"result": None if cell["error"] else read_result(path / cell["name"])})
            for cell in values["cells"]
        ]
        return SweepResult.model_validate(values | {"cells": cells})
    except (ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{path / RESULT} is damaged. {REMAKE}\n{error}") from None


def read_result(path: Path) -> Result:
    try:
        result = Result.model_validate(_read_values(path))
    except ValidationError as error:
        raise InputError(f"{path / RESULT} is damaged. {REMAKE}\n{error}") from None
    return _from_format_1(result) if result.format == 1 else result


def _from_format_1(result: Result) -> Result:
    """It did not say whom the claim covers, nor which claim is refuted."""
    claim = result.claim
    # A result is whole without its scenario.
    with suppress(InputError):
        claim = claim.model_copy(update={"observer": MECHANISMS[result.scenario.privacy.mechanism].observers[0]})
    return result.model_copy(update={"claim": claim, "refutes": [claim.covers] * (result.verdict == "refuted")})


def read_json(path: Path, advice: str) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. {advice}") from None
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise InputError(f"{path} was not written by fedsemi. {advice}")
    if values["format"] > FORMAT:
        raise InputError(f"{path} has format {values['format']}, and this fedsemi reads up to {FORMAT}. Upgrade it.")
    return values


def _read_values(path: Path) -> dict[str, Any]:
    if not (path / RESULT).is_file():
        if (path / MANIFEST).exists() or (path / SWEEP_MANIFEST).exists():
            raise InputError(f"{path} is unfinished: it has no {RESULT}. Repeat the command that began it.")
        raise InputError(f"{path} is no run folder." if path.exists() else f"{path} does not exist.")
    values = read_json(path / RESULT, REMAKE) | {"folder": path.resolve()}
    # A result is whole without it, and it is often left out of a copy.
    with suppress(FileNotFoundError, ValidationError):
        values["private"] = Private.model_validate_json((path / PRIVATE).read_bytes())
    return values

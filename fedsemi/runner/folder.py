"""A run folder: whose it is, who may write to it, and its results."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedsemi import __version__
from fedsemi.errors import InputError
from fedsemi.files import PARTIAL_SUFFIX, write_atomically
from fedsemi.result import FORMAT, Result, SweepCell, SweepResult
from fedsemi.runner.progress import logger
from fedsemi.scenario.inputs import uses_files
from fedsemi.scenario.schema import Scenario

_LOCK = ".lock"
MANIFEST = "run.json"
SWEEP_MANIFEST = "sweep.json"
# They change how much is measured, or where, but not what.
_NOT_IDENTITY = ("audit.trials", "audit.calibration_trials", "base", "compute.", "sweep.")


def flat_settings(scenario: Scenario) -> dict[str, Any]:
    """Every value by its dotted key."""
    settings: dict[str, Any] = {}
    for name, value in scenario.as_dict().items():
        settings |= {f"{name}.{key}": item for key, item in value.items()} if type(value) is dict else {name: value}
    return settings


def identity_of(scenario: Scenario, fingerprints: dict[str, str]) -> dict[str, Any]:
    settings = {key: value for key, value in flat_settings(scenario).items() if not key.startswith(_NOT_IDENTITY)}
    # JSON has no infinity.
    return {key: "inf" if value == float("inf") else value for key, value in settings.items()} | fingerprints


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:8]


@contextmanager
def claimed(path: Path, manifest: str) -> Iterator[None]:
    """Sole use of a folder that is new, empty, or holds `manifest`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in path.iterdir() if not entry.name.endswith((_LOCK, PARTIAL_SUFFIX))}
        if names and manifest not in names:
            kind = "a sweep" if SWEEP_MANIFEST in names else "a single run" if MANIFEST in names else "other files"
            raise InputError(f"{path} already holds {kind}, which would be overwritten. Choose another --out.")
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {path}. Wait for it, or choose another --out.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be used as a folder: {error.strerror}. Choose another --out.") from None
    with lock:
        yield


def write_scenario(folder: Path, scenario: Scenario) -> None:
    values = scenario.as_dict()
    names_files = uses_files(scenario.data, scenario.model) or scenario.flower.in_use
    values["base"] = Path(os.path.relpath(scenario.base, folder.resolve())).as_posix() if names_files else "."
    write_atomically(
        folder / "scenario.toml", tomli_w.dumps({key: value for key, value in values.items() if value != {}})
    )


class RunFolder:
    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self._manifest = path, manifest

    @classmethod
    @contextmanager
    def opened(cls, path: Path, identity: dict[str, Any]) -> Iterator["RunFolder"]:
        """Start a folder, or resume one that belongs to these very settings, data and code."""
        with claimed(path, MANIFEST):
            refuse_if_other(path, identity)
            fresh = {
                "format": FORMAT,
                "fedsemi": __version__,
                "identity": identity,
                "looks": [],
                "chosen": {},
            }
            folder = cls(path, read_json(path / MANIFEST) if (path / MANIFEST).exists() else fresh)
            folder._save()
            for leftover in path.rglob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            with _logging_to(path / "run.log"):
                yield folder

    def chosen_once(self, name: str, choose: Callable[[], Any]) -> Any:
        """A JSON value that is chosen on first use and then stands, so that resuming cannot change it."""
        if name not in self._manifest["chosen"]:
            self._manifest["chosen"][name] = choose()
            self._save()
        return self._manifest["chosen"][name]

    def look_number(self, trials: int) -> int:
        """Which of this folder's trial counts this is, from 1."""
        return [*self._manifest["looks"], trials].index(trials) + 1

    def finished_result(self, trials: int) -> Result | None:
        done = self._manifest.get("finished") == trials and (self.path / "result.json").exists()
        return read_result(self.path) if done else None

    def begin(self, scenario: Scenario) -> None:
        if not (self.path / "result.json").exists():
            write_scenario(self.path, scenario)

    def finish(self, scenario: Scenario, result: Result) -> None:
        # The look is counted before anyone can see its result.
        looks = list(dict.fromkeys([*self._manifest["looks"], scenario.audit.trials]))
        self._save(looks=looks, finished=None)
        write_scenario(self.path, scenario)
        write_atomically(self.path / "result.json", result.to_json() + "\n")
        self._save(finished=scenario.audit.trials)

    def _save(self, **changes: Any) -> None:
        self._manifest |= changes
        write_atomically(self.path / MANIFEST, json.dumps(self._manifest, indent=2, allow_nan=False) + "\n")


def refuse_if_other(path: Path, identity: dict[str, Any]) -> None:
    """A folder that belongs to other settings, data or code is never written to."""
    if not (path / MANIFEST).exists():
        return
    manifest, advice = read_json(path / MANIFEST), "Nothing was changed. Choose another --out."
    if manifest.get("fedsemi") != __version__:
        raise InputError(
            f"{path} was written by fedsemi {manifest.get('fedsemi')}, whose trials cannot be mixed with this "
            f"version's. `fedsemi report` still opens it. {advice}"
        )
    stored = manifest["identity"]
    changed = [key for key in stored | identity if stored.get(key) != identity.get(key)]
    settings = [
        f"  {key} was {stored.get(key, 'not set')}, and is now {identity.get(key, 'not set')}"
        for key in changed
        if not key.startswith("fingerprint.")
    ]
    if changed:
        differences = settings or [f"  the {key.removeprefix('fingerprint.')} changed" for key in changed]
        raise InputError("\n".join([f"{path} belongs to another audit:", *differences, advice]))


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise InputError(f"{path} was not written by fedsemi.")
    if values["format"] > FORMAT:
        raise InputError(f"{path} has format {values['format']}, and this fedsemi reads up to {FORMAT}. Upgrade it.")
    return values


def read_result(path: Path) -> Result:
    if not (path / "result.json").is_file():
        state = "is unfinished. Repeat the command that began it" if (path / MANIFEST).exists() else "is no run folder"
        raise InputError(f"{path} {state}.")
    try:
        return Result.model_validate(read_json(path / "result.json") | {"folder": path.resolve()})
    except ValidationError as error:
        raise InputError(f"{path / 'result.json'} is damaged: {error}") from None


def read_sweep(path: Path) -> SweepResult:
    if not (path / "result.json").is_file():
        raise InputError(f"{path} is unfinished. Repeat the command that began it.")
    values = read_json(path / "result.json")
    cells = [
        SweepCell.model_validate(cell | {"result": None if cell["error"] else read_result(path / cell["name"])})
        for cell in values["cells"]
    ]
    return SweepResult.model_validate(values | {"cells": cells, "folder": path.resolve()})


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    except BaseException as error:
        logger.error("Stopped: %s", str(error) or type(error).__name__)
        raise
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()

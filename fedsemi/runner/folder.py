"""A run folder that is being written: whose it is, and what must not change when it is resumed."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fedsemi import __version__
from fedsemi.errors import InputError
from fedsemi.files import PARTIAL_SUFFIX, write_atomically
from fedsemi.folders import MANIFEST, claimed, read_json, read_result
from fedsemi.result import FORMAT, Result
from fedsemi.runner.progress import logger
from fedsemi.scenario.inputs import uses_files
from fedsemi.scenario.schema import Scenario

# They change how much is measured, but not what.
_NOT_IDENTITY = ("audit.trials", "audit.calibration_trials")


def identity_of(scenario: Scenario, fingerprints: dict[str, str]) -> dict[str, Any]:
    settings = {key: value for key, value in scenario.settings().items() if key not in _NOT_IDENTITY}
    return for_json(settings) | fingerprints


def for_json(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {key: "inf" if value == float("inf") else value for key, value in settings.items()}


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

"""A run folder that is being written: whose it is, and what must not change when it is resumed."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from fedsemi import __version__
from fedsemi.core.errors import InputError
from fedsemi.core.files import FILE_MODE, write_atomically
from fedsemi.core.visible import visible
from fedsemi.results.folders import LOG, UNCHANGED, claimed, stored_files
from fedsemi.results.ledger import Ledger
from fedsemi.results.result import FORMAT, Result, read_scenario
from fedsemi.results.stored import MANIFEST, read_json, read_result, write_result
from fedsemi.runner.progress import logger
from fedsemi.scenario.games import game_of
from fedsemi.scenario.inputs import uses_files
from fedsemi.scenario.options import plugins
from fedsemi.scenario.schema import Scenario

# They change how much is measured, but not what.
_NOT_IDENTITY = ("audit.trials", "audit.calibration_trials", "audit.pairs")


def identity_of(scenario: Scenario, fingerprints: dict[str, str]) -> dict[str, Any]:
    settings = {key: value for key, value in scenario.settings().items() if key not in _NOT_IDENTITY}
    return for_json(settings) | fingerprints


def for_json(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {key: "inf" if value == float("inf") else value for key, value in settings.items()}


def write_scenario(folder: Path, scenario: Scenario) -> None:
    values = scenario.as_dict()
    names_files = uses_files(scenario.data, scenario.model) or scenario.flower.in_use or plugins(scenario)
    values["base"] = Path(os.path.relpath(scenario.base, folder.resolve())).as_posix() if names_files else "."
    content = tomli_w.dumps({key: value for key, value in values.items() if value != {}}).encode()
    ledger = Ledger(folder)
    # The user may have edited the stored scenario and be running it. Then it is right as it is.
    if ledger.may_write("scenario.toml", content) or not _holds_scenario(folder, scenario):
        ledger.write({"scenario.toml": content})


def _budget(scenario: Scenario) -> str:
    """How much is measured. Each value that a folder has had is a look at it."""
    audit = scenario.audit
    counts = {key: getattr(audit, key) for key in (game_of(scenario).budget, "pairs")}
    return ", ".join(f"{count} {key}" for key, count in counts.items() if count)


def _holds_scenario(folder: Path, scenario: Scenario) -> bool:
    with suppress(InputError):
        stored = read_scenario(folder)
        return (stored.settings(), stored.report) == (scenario.settings(), scenario.report)
    return False


class RunFolder:
    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self._manifest = path, manifest

    @classmethod
    @contextmanager
    def opened(cls, path: Path, identity: dict[str, Any]) -> Iterator["RunFolder"]:
        """Start a folder, or resume one that belongs to these very settings, data and code."""
        with claimed(path, MANIFEST, lambda: refuse_if_other(path, identity)):
            fresh = {
                "format": FORMAT,
                "fedsemi": __version__,
                "identity": identity,
                "looks": [],
                "chosen": {},
            }
            folder = cls(path, read_json(path / MANIFEST, UNCHANGED) if (path / MANIFEST).exists() else fresh)
            folder._save()
            with _logging_to(path / LOG):
                yield folder

    def chosen_once(self, name: str, choose: Callable[[], Any]) -> Any:
        """A JSON value that is chosen on first use and then stands, so that resuming cannot change it."""
        if name not in self._manifest["chosen"]:
            self._manifest["chosen"][name] = choose()
            self._save()
        return self._manifest["chosen"][name]

    def look_number(self, scenario: Scenario) -> int:
        """Which of this folder's budgets this is, from 1."""
        return [*self._manifest["looks"], _budget(scenario)].index(_budget(scenario)) + 1

    def finished_result(self, scenario: Scenario) -> Result | None:
        """None also if a stored file is missing or cut short: the audit then makes it again from its trials."""
        sizes = self._manifest.get("sizes")
        if self._manifest.get("finished") == _budget(scenario) and sizes and sizes.items() <= self._sizes().items():
            with suppress(InputError):
                result = read_result(self.path)
                return result if result.private else None
        return None

    def begin(self, scenario: Scenario) -> None:
        if not (self.path / "result.json").exists():
            write_scenario(self.path, scenario)

    def finish(self, scenario: Scenario, result: Result) -> None:
        # The look is counted before anyone can see its result.
        looks = list(dict.fromkeys([*self._manifest["looks"], _budget(scenario)]))
        self._save(looks=looks, finished=None)
        write_scenario(self.path, scenario)
        write_result(result)
        self._save(finished=_budget(scenario), sizes=self._sizes())

    def restore_scenario(self, scenario: Scenario) -> None:
        if not _holds_scenario(self.path, scenario):
            write_scenario(self.path, scenario)

    def _sizes(self) -> dict[str, int]:
        return {path.relative_to(self.path).as_posix(): path.stat().st_size for path in stored_files(self.path)}

    def _save(self, **changes: Any) -> None:
        self._manifest |= changes
        write_atomically(self.path / MANIFEST, json.dumps(self._manifest, indent=2, allow_nan=False) + "\n")


def refuse_if_other(path: Path, identity: dict[str, Any]) -> None:
    """A folder that belongs to other settings, data or code is never written to."""
    if not (path / MANIFEST).exists():
        return
    manifest = read_json(path / MANIFEST, f"It records the settings and the looks, so restore it. {UNCHANGED}")
    if not {"fedsemi", "identity", "looks", "chosen"} <= set(manifest):
        raise InputError(f"{path / MANIFEST} was not written by fedsemi. {UNCHANGED}")
    if manifest.get("fedsemi") != __version__:
        raise InputError(
            f"{path} was written by fedsemi {manifest.get('fedsemi')}, whose trials cannot be mixed with this "
            f"version's. `fedsemi report` still opens it. {UNCHANGED}"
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
        raise InputError("\n".join([f"{path} belongs to another audit:", *differences, UNCHANGED]))


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    path.touch(FILE_MODE)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    except BaseException as error:
        logger.error("Stopped: %s", visible(error) or type(error).__name__)
        raise
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()

"""Audit differentially private federated learning with sequential membership inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsemi.api import check, load, run, trace
    from fedsemi.core.errors import AuditError, InputError
    from fedsemi.results.result import Result, SweepResult
    from fedsemi.scenario.schema import Scenario
    from fedsemi.stats.bound import Bound, epsilon_lower_bound

__version__ = "0.3.0"
__all__ = [
    "AuditError",
    "Bound",
    "InputError",
    "Result",
    "Scenario",
    "SweepResult",
    "check",
    "epsilon_lower_bound",
    "load",
    "run",
    "trace",
]

# Imported on first use, so that `fedsemi --help` pays for none of them.
_HOMES = {
    "AuditError": "core.errors",
    "Bound": "stats.bound",
    "InputError": "core.errors",
    "Result": "results.result",
    "Scenario": "scenario.schema",
    "SweepResult": "results.result",
    "check": "api",
    "epsilon_lower_bound": "stats.bound",
    "load": "api",
    "run": "api",
    "trace": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedsemi' has no attribute {name!r}")
    return getattr(import_module(f"fedsemi.{_HOMES[name]}"), name)

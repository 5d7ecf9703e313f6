"""The `[flower]` table: a user's own Flower code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedsemi.scenario.table import Problem, Table

if TYPE_CHECKING:
    from fedsemi.scenario.schema import Scenario


class Flower(Table):
    """Audit your own Flower code. `[privacy]` then states the claim and configures nothing."""

    strategy: str | None = None
    """`module:function` that takes no arguments and returns a Strategy."""
    app: str | None = None
    """A folder with a Flower app's `pyproject.toml`."""
    mods: list[str] = []
    """Client mods, as `module:name`."""

    @property
    def in_use(self) -> bool:
        return self.strategy is not None or self.app is not None


def own_code_defaults(scenario: Scenario) -> Scenario:
    """Defaults that differ under `[flower]`. They are applied before all others."""
    return scenario


def own_code_problems(scenario: Scenario) -> Iterator[Problem]:
    if scenario.flower.strategy and scenario.flower.app:
        yield Problem("flower.app", "give either flower.strategy or flower.app, not both.")

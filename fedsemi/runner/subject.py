"""The system under audit, as the runner sees it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from fedsemi.audit.games.base import Game
from fedsemi.core.notes import Note
from fedsemi.results.result import Claim, Training
from fedsemi.runner.progress import Progress
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.accounting import Guarantee


@dataclass(frozen=True)
class Site:
    """Where a subject trains and prepares its trials."""

    folder: Path
    device: torch.device
    threads: int
    progress: Progress
    trunks: dict[str, Path] = field(default_factory=dict)
    """The run folders of this command that hold a finished trunk, by a hash of all that the trunk depends on."""


@dataclass(frozen=True)
class Description:
    """What is known of a subject before it trains."""

    scenario: Scenario
    """Resolved."""
    guarantee: Guarantee | None = None
    training: Training = field(default_factory=Training)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Hashes of the data and code, under names fit for a message."""
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    data_notes: tuple[Note, ...] = ()
    """How the data was read."""

    @property
    def claim(self) -> Claim:
        scenario, guarantee = self.scenario, self.guarantee
        if guarantee:
            return Claim.model_validate(guarantee, from_attributes=True)
        return Claim(
            epsilon=None,
            delta=scenario.privacy.delta,
            unit="record" if scenario.record_level or scenario.audit.game == "mean" else "client",
            neighbours="replace" if scenario.audit.game == "mean" else scenario.privacy.neighbours,
            covers="run" if scenario.sampled else "round",
        )


class Subject(Protocol):
    @property
    def description(self) -> Description: ...

    def train(self, site: Site) -> Game:
        """Train the trunk into `site.folder`, or resume it from there."""

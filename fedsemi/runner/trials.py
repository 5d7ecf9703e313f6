"""The trials of one insertion: those that are saved are read, and the rest are run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fedsemi.audit.games.base import Game, Prepared
from fedsemi.core.insertion import Insertion
from fedsemi.core.files import write_atomically
from fedsemi.results.result import Finding, Record, insertion_name
from fedsemi.runner.blocks import Arrays, BlockStore
from fedsemi.runner.progress import Progress
from fedsemi.runner.workers import Workers


class About(Record):
    """What preparing found out. It is saved, so that a finished insertion need not be prepared again."""

    predicted_distance: float | None
    findings: list[Finding]
    canary: list[list[list[list[float]]]] | None

    @property
    def picture(self) -> Arrays:
        return {} if self.canary is None else {"canary": np.array(self.canary, np.float32)}


@dataclass(frozen=True)
class InsertionTrials:
    game: Game
    insertion: Insertion
    folder: Path
    seed: int
    workers: Workers
    progress: Progress

    @property
    def title(self) -> str:
        return "the whole run" if self.insertion.round is None else f"round {self.insertion.round}"

    def complete(self, purpose: str, trials: int, ahead: int) -> Arrays:
        """The first `trials` of this purpose. `ahead` is the number that the audit will need after them."""
        store = BlockStore(self.folder, self.seed, insertion_name(self.insertion.round), purpose, self.game.block_size)
        if blocks := store.missing(trials):
            experiment = self._prepared.experiment
            with self.progress.stage(f"{trials:,} {purpose} trials a side for {self.title}", trials) as advance:
                advance(trials - sum(block.trials for block in blocks))
                for block, arrays in self.workers.run(experiment, blocks, self.game.threadsafe, ahead):
                    store.save(block, arrays)
                    advance(block.trials)
        return store.read(trials)

    def about(self) -> About:
        try:
            return About.model_validate_json(self._about_path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return _about(self._prepared)

    @property
    def _about_path(self) -> Path:
        return self.folder / "trials" / insertion_name(self.insertion.round) / "about.json"

    @cached_property
    def _prepared(self) -> Prepared:
        with self.progress.stage(f"Preparing {self.title}"):
            prepared = self.game.prepare(self.insertion)
        write_atomically(self._about_path, _about(prepared).model_dump_json())
        return prepared


def _about(prepared: Prepared) -> About:
    canary = None if prepared.canary is None else prepared.canary.tolist()
    return About(predicted_distance=prepared.predicted_distance, findings=prepared.findings, canary=canary)

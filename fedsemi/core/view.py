"""What an attack declares that it observes. It is handed nothing else."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class View:
    observes: Literal["weights", "losses"] = "weights"
    knows_round: bool = True
    snapshots: Literal["all", "last"] = "all"
    fitted: bool = False
    """Whether it gives trials × features, to which a score is fitted on calibration trials."""

    def __str__(self) -> str:
        seen = "every released model" if self.snapshots == "all" else "the last model"
        what = f"the weights of {seen}" if self.observes == "weights" else f"the canary's loss on {seen}"
        return f"{what}; insertion round {'known' if self.knows_round else 'unknown'}"

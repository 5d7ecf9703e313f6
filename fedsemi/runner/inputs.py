"""A scenario's data and model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsemi.data.split import Split, load_split
from fedsemi.federation.models import Model, build_model
from fedsemi.scenario.schema import Scenario


@dataclass(frozen=True)
class Inputs:
    split: Split
    model: Model

    @property
    def fingerprints(self) -> dict[str, str]:
        """A run folder is refused if one of these differs. The names appear in that message."""
        return {"data": self.split.fingerprint, "model": self.model.fingerprint}

    @property
    def facts(self) -> dict[str, Any]:
        """What `check` prints."""
        split, sizes = self.split, self.split.clients.sizes
        return {
            "rows": len(split.labels),
            "features": int(np.prod(split.features.shape[1:])),
            "classes": len(split.classes) if split.classes else None,
            "clients": len(sizes),
            "client_rows": {
                "min": int(sizes.min()),
                "median": int(np.median(sizes)),
                "max": int(sizes.max()),
            },
            "parameters": self.model.size,
        }


class InputCache:
    """Keeps the latest data, so that the cells of a sweep do not read it again."""

    def __init__(self) -> None:
        self._split: tuple[object, Split] | None = None

    def load(self, scenario: Scenario) -> Inputs:
        key = (scenario.data, scenario.base, scenario.seed)
        if self._split is None or self._split[0] != key:
            self._split = None
            self._split = key, load_split(scenario.data, scenario.base_folder, scenario.seed)
        split = self._split[1]
        classes = len(split.classes) if split.classes else None
        return Inputs(split, build_model(scenario.model, split.features.shape[1:], classes, scenario.seed))

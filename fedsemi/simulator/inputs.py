"""The simulator's data and model."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedsemi.data.dataset import Features
from fedsemi.data.split import Split
from fedsemi.models.assembly import Assembly
from fedsemi.models.backbone import extract
from fedsemi.models.model import Model


@dataclass(frozen=True)
class Inputs:
    assembly: Assembly
    computed: dict[str, Features] = field(default_factory=dict)
    """The latest features of frozen layers, by the hash of those layers."""

    @property
    def model(self) -> Model:
        return self.assembly.model

    @property
    def raw_split(self) -> Split:
        """The split before any frozen layers. It costs nothing, and has the same clients as `split`."""
        return self.assembly.split

    @property
    def split(self) -> Split:
        """The split as `model` takes it. Any frozen layers run at the first call."""
        frozen, key = self.assembly.frozen, self.assembly.frozen_fingerprint
        if frozen is None:
            return self.raw_split
        if key not in self.computed:
            self.computed.clear()
            self.computed[key] = extract(frozen, self.raw_split.features, "the frozen layers")
        return replace(self.raw_split, features=self.computed[key])

    @property
    def fixed_bytes(self) -> int:
        """The memory of the data and of frozen parameters."""
        return self.raw_split.features.nbytes + 4 * self.assembly.frozen_parameters

    @property
    def fingerprints(self) -> dict[str, str]:
        """A run folder is refused if one of these differs. The names appear in that message."""
        return {"data": self.raw_split.fingerprint, "model": self.model.fingerprint}

    @property
    def facts(self) -> dict[str, Any]:
        """What `check` prints."""
        split, sizes = self.raw_split, self.raw_split.clients.sizes
        facts: dict[str, Any] = {
            "rows": len(split.labels),
            "features": math.prod(split.features.shape[1:]),
            "classes": len(split.classes) if split.classes else None,
            "clients": len(sizes),
            "client_rows": {"min": int(sizes.min()), "median": int(np.median(sizes)), "max": int(sizes.max())},
            "held_out_rows": {"auditor": len(split.reference) + len(split.candidates), "test": len(split.test)},
            "parameters": self.model.size,
        }
        if frozen := self.assembly.frozen_parameters:
            facts["frozen_parameters"] = frozen
        return facts

"""Data like anyone's, with its own labels or with wrong ones."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary, Candidates
from fedsemi.core.shards import Shards


class Natural(Canary):
    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        return Contribution(data=self.clients(auditor, candidates, 1).only(0))

    def clients(self, auditor: Auditor, candidates: Candidates, count: int) -> Shards:
        return candidates(count)


class Mislabelled(Natural):
    def clients(self, auditor: Auditor, candidates: Candidates, count: int) -> Shards:
        data = candidates(count)
        return replace(data, labels=wrong_labels(auditor, data.labels))


def wrong_labels(auditor: Auditor, labels: Tensor) -> Tensor:
    """The next class; for a continuous label, the far end of its range."""
    if auditor.classes is not None:
        return (labels + 1) % auditor.classes
    low, high = map(float, auditor.reference_rows()[1].aminmax())
    return low + (high - low) * (labels < (low + high) / 2).to(labels.dtype)

"""Data like anyone's, with its own labels or with wrong ones."""

from dataclasses import replace

from torch import Tensor

from fedsemi.audit.canary import Canary
from fedsemi.core.insertion import Insertion
from fedsemi.audit.study import Study
from fedsemi.simulator.batches import Shards


def choose(study: Study, insertion: Insertion) -> Canary:
    return Canary.of_data(ordinary_clients(study, 1).only(0))


def ordinary_clients(study: Study, count: int) -> Shards:
    data = study.mocks(study.split.candidates, count, "canary")
    return (
        replace(data, labels=wrong_labels(study, data.labels)) if study.scenario.canary.kind == "mislabelled" else data
    )


def wrong_labels(study: Study, labels: Tensor) -> Tensor:
    """The next class; for a continuous label, the far end of its range."""
    if study.split.classes is not None:
        return (labels + 1) % len(study.split.classes)
    known = study.split.labels[study.split.reference]
    low, high = float(known.min()), float(known.max())
    return low + (high - low) * (labels < (low + high) / 2).to(labels.dtype)

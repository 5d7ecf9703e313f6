"""Data like anyone's, with its own labels or with wrong ones."""

from dataclasses import replace

from torch import Tensor

from fedsemi.audit.canary import Canary
from fedsemi.audit.insertion import Insertion
from fedsemi.audit.study import Study


def choose_natural(study: Study, insertion: Insertion) -> Canary:
    return Canary.of_data(study.mocks(study.split.candidates, 1, "canary").only(0))


def choose_mislabelled(study: Study, insertion: Insertion) -> Canary:
    data = study.mocks(study.split.candidates, 1, "canary").only(0)
    return Canary.of_data(replace(data, labels=wrong_labels(study, data.labels)))


def wrong_labels(study: Study, labels: Tensor) -> Tensor:
    """The next class; for a continuous label, the far end of its range."""
    if study.split.classes is not None:
        return (labels + 1) % len(study.split.classes)
    known = study.split.labels[study.split.reference]
    low, high = float(known.min()), float(known.max())
    return low + (high - low) * (labels < (low + high) / 2).to(labels.dtype)

"""Descriptive summaries of sorted scores. `intervals` gives their confidence limits."""

import numpy as np

from fedsemi.stats import Floats

REPORTED_FPRS = (0.001, 0.01)


def auc(absent: Floats, present: Floats) -> float:
    below, up_to = (np.searchsorted(absent, present, side).mean() for side in ("left", "right"))
    return float(below + up_to) / (2 * len(absent))


def roc(absent: Floats, present: Floats, fprs: Floats) -> Floats:
    """True-positive rates at these false-positive rates, with ties shared out evenly."""
    alarms = fprs * len(absent)
    thresholds = absent[np.maximum(len(absent) - 1 - np.floor(alarms).astype(int), 0)]
    (absent_from, absent_above), (present_from, present_above) = (
        [len(scores) - np.searchsorted(scores, thresholds, side) for side in ("left", "right")]
        for scores in (absent, present)
    )
    share_of_ties = (alarms - absent_above) / (absent_from - absent_above)
    return (present_above + share_of_ties * (present_from - present_above)) / len(present)


def tpr_at_fpr(absent: Floats, present: Floats) -> dict[str, float | None]:
    """None where there are too few absent scores to see a rate that low."""
    rates = roc(absent, present, np.array(REPORTED_FPRS))
    return {
        str(fpr): float(tpr) if fpr * len(absent) >= 1 else None for fpr, tpr in zip(REPORTED_FPRS, rates, strict=True)
    }

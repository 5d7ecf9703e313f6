"""What the methods that score both worlds have in common."""

from typing import Any

import numpy as np

from fedsemi.core.errors import AuditError
from fedsemi.core.seeds import numpy_rng
from fedsemi.core.workspace import Arrays
from fedsemi.stats import Floats
from fedsemi.stats.roc import auc, tpr_at_fpr

SIDES = ("absent", "present")


def tie_seed(seed: int, attack: str, round_: int | None) -> int:
    return int(numpy_rng(seed, "ties", attack, str(round_)).integers(2**62))


def roc_figures(absent: Floats, present: Floats) -> dict[str, Any]:
    """Of sorted scores. Every coin of a one-run game may have fallen the same way."""
    if not len(absent) or not len(present):
        return {}
    return {"auc": auc(absent, present), "tpr_at_fpr": tpr_at_fpr(absent, present)}


def refuse_if_blind(stored: Arrays, where: str) -> None:
    """Equal scores in every trial of every attack would read as a bound of 0, though nothing was measured."""
    attacks = {name.rpartition(".")[0] for name in stored}
    if all(np.ptp(np.concatenate([stored[f"{name}.{side}"] for side in SIDES])) == 0 for name in attacks):
        raise AuditError(
            f"Every trial of {where} gave the same score, with and without the canary, so nothing was measured. "
            "Either training diverged or stalled and the canary's update is zero, or the model's steps are lost "
            "in rounding. Check the learning rates and privacy.clip_norm, or try another canary.kind."
        )

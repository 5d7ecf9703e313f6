"""Estimators, attacks, canaries and mechanisms by name. Code is named as text, so checking a scenario imports none."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

Estimator = Literal["rank", "clopper-pearson", "dkw"]


@dataclass(frozen=True)
class AttackSpec:
    """What an attack observes; it is handed nothing else."""

    code: str
    observes: Literal["weights", "losses"]
    knows_round: bool
    snapshots: Literal["all", "last"] = "all"
    # Fitted on calibration trials before it scores the counted ones.
    fitted: bool = False

    @property
    def view(self) -> str:
        seen = "every released model" if self.snapshots == "all" else "the last model"
        what = f"the weights of {seen}" if self.observes == "weights" else f"the canary's loss on {seen}"
        return f"{what}; insertion round {'known' if self.knows_round else 'unknown'}"


ATTACKS = {
    "semi": AttackSpec("semi:SEMI", "weights", knows_round=True),
    "semi-paper": AttackSpec("paper:SEMI_PAPER", "weights", knows_round=True),
    "cosine": AttackSpec("cosine:COSINE", "weights", knows_round=True),
    "semi-max": AttackSpec("semi:SEMI_MAX", "weights", knows_round=False),
    "semi-unif": AttackSpec("semi:SEMI_UNIF", "weights", knows_round=False),
    "final": AttackSpec("final:FINAL", "weights", knows_round=False, snapshots="last"),
    "loss-diff": AttackSpec("losses:LOSS_DIFF", "losses", knows_round=True),
    "loss-ratio": AttackSpec("losses:LOSS_RATIO", "losses", knows_round=True),
    "delta-diff": AttackSpec("losses:DELTA_DIFF", "losses", knows_round=False),
    "delta-ratio": AttackSpec("losses:DELTA_RATIO", "losses", knows_round=False),
    "back-front-diff": AttackSpec("losses:BACK_FRONT_DIFF", "losses", knows_round=False, snapshots="last"),
    "back-front-ratio": AttackSpec("losses:BACK_FRONT_RATIO", "losses", knows_round=False, snapshots="last"),
    "lira": AttackSpec("lira:LIRA", "losses", knows_round=False, snapshots="last", fitted=True),
}
MEAN_GAME_ATTACKS = ("semi", "semi-max", "semi-unif", "final")

CANARIES = {
    "update": "update:choose",
    "natural": "natural:choose",
    "mislabelled": "natural:choose",
    "outlier": "outlier:choose",
    "crafted": "crafted:choose",
}

MECHANISMS = {
    "none": "plain:Plain",
    "central": "central:Central",
    "adaptive": "adaptive:Adaptive",
    "local": "shares:Local",
    "distributed": "shares:Distributed",
    "ftrl": "ftrl:Ftrl",
    "dp-sgd": "record:RecordLevel",
}


def load_named(package: str, code: str) -> Any:
    """The object that an entry above names, from a package of fedsemi."""
    module, _, name = code.partition(":")
    return getattr(import_module(f"fedsemi.{package}.{module}"), name)

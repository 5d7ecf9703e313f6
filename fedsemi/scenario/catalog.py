"""Mechanisms, attacks and canaries by name, or as the plug-ins that `module:name` gives.

Attacks and canaries are listed as text, so that checking a scenario imports no torch.
"""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from fedsemi.core.errors import InputError, did_you_mean
from fedsemi.core.mechanism import Mechanism
from fedsemi.core.usercode import is_spec, load_object
from fedsemi.core.view import View
from fedsemi.simulator.mechanisms.adaptive import Adaptive
from fedsemi.simulator.mechanisms.banded import Banded
from fedsemi.simulator.mechanisms.blt import Blt
from fedsemi.simulator.mechanisms.central import Central
from fedsemi.simulator.mechanisms.distributed import Distributed
from fedsemi.simulator.mechanisms.dp_sgd import DpSgd
from fedsemi.simulator.mechanisms.ftrl import Ftrl
from fedsemi.simulator.mechanisms.local import Local
from fedsemi.simulator.mechanisms.plain import Plain
from fedsemi.simulator.mechanisms.skellam import Skellam

# By table, the key that may name plug-ins.
PLUGIN_TABLES = {"privacy": "mechanism", "audit": "attacks", "canary": "kind"}


class Listed(NamedTuple):
    code: str
    view: View
    method: str | None = None
    """Where it is not the game's own."""


MECHANISMS: dict[str, type[Mechanism]] = {
    "none": Plain,
    "central": Central,
    "adaptive": Adaptive,
    "local": Local,
    "distributed": Distributed,
    "skellam": Skellam,
    "ftrl": Ftrl,
    "blt": Blt,
    "banded": Banded,
    "dp-sgd": DpSgd,
}

ATTACKS = {
    "semi": Listed("semi:Semi", View()),
    "aimed": Listed("", View(), method="aimed"),
    "semi-paper": Listed("paper:SemiPaper", View()),
    "cosine": Listed("cosine:Cosine", View()),
    "semi-max": Listed("semi:SemiMax", View(knows_round=False)),
    "semi-unif": Listed("semi:SemiUniform", View(knows_round=False)),
    "final": Listed("final:Final", View(knows_round=False, snapshots="last")),
    "loss-diff": Listed("losses:LossDifference", View("losses")),
    "loss-ratio": Listed("losses:LossRatio", View("losses")),
    "delta-diff": Listed("losses:LossDifference", View("losses", knows_round=False)),
    "delta-ratio": Listed("losses:LossRatio", View("losses", knows_round=False)),
    "back-front-diff": Listed("losses:LossDifference", View("losses", knows_round=False, snapshots="last")),
    "back-front-ratio": Listed("losses:LossRatio", View("losses", knows_round=False, snapshots="last")),
    "lira": Listed("lira:Lira", View("losses", knows_round=False, snapshots="last", fitted=True)),
}

CANARIES = {
    "update": "update:Update",
    "natural": "natural:Natural",
    "mislabelled": "natural:Mislabelled",
    "outlier": "outlier:Outlier",
    "crafted": "crafted:Crafted",
    "text": "text:Text",
}

BUILT_IN: dict[str, dict[str, Any]] = {"privacy": MECHANISMS, "audit": ATTACKS, "canary": CANARIES}
_INTERFACES = {"privacy": "mechanism:Mechanism", "audit": "attack:Attack", "canary": "canary:Canary"}


def mechanism_kind(name: str, base: Path) -> type[Mechanism]:
    return MECHANISMS.get(name) or plugin("privacy", name, base)


def attack_kind(name: str, base: Path) -> Any:
    return _own("audit.attacks", ATTACKS[name].code) if name in ATTACKS else plugin("audit", name, base)


def canary_kind(name: str, base: Path) -> Any:
    return _own("audit.canaries", CANARIES[name]) if name in CANARIES else plugin("canary", name, base)


def method_of(name: str) -> str | None:
    return ATTACKS[name].method if name in ATTACKS else None


def view_of(name: str, base: Path) -> View:
    return ATTACKS[name].view if name in ATTACKS else plugin("audit", name, base).view


def plugin(table: str, spec: str, base: Path) -> Any:
    """The class that `spec` names in this table. The message of an `InputError` starts with the key."""
    key, names = f"{table}.{PLUGIN_TABLES[table]}", BUILT_IN[table]
    if not is_spec(spec):
        hint = did_you_mean(spec, names)
        raise InputError(f"{key}: should be one of: {', '.join(names)}, or module:name; got {spec!r:.80}.{hint}")
    kind, interface = load_object(spec, base, key), _own("core", _INTERFACES[table])
    if not (isinstance(kind, type) and issubclass(kind, interface)):
        raise InputError(f"{key}: {spec} should be a subclass of fedsemi.plugins.{interface.__name__}.")
    return kind


def _own(package: str, code: str) -> Any:
    module, _, name = code.partition(":")
    return getattr(import_module(f"fedsemi.{package}.{module}"), name)

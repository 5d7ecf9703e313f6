"""The claim and the number of nodes, as the app's use of Flower's DP wrappers and mods states them."""

import math
from collections.abc import Iterator
from typing import Any

from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as mods
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as strategies

from fedsemi.apps.inside.loops import around
from fedsemi.apps.protocol import StatedClaim

_WRAPPERS = [
    f"DifferentialPrivacy{side}Side{kind}Clipping" for side in ("Server", "Client") for kind in ("Fixed", "Adaptive")
]
# A smaller share of the nodes only defers to the minimum.
_LEAST_FRACTION = 1e-4


def watch_claims() -> list[StatedClaim]:
    """The list gains a claim when a wrapper or mod is used. An app may make others that it does not use."""
    found: list[StatedClaim] = []

    def noting(original: Any, used: Any, *arguments: Any, **options: Any) -> Any:
        found.append(_claim_of(used))
        return original(used, *arguments, **options)

    for name in _WRAPPERS:
        around(getattr(strategies, name), "configure_train", noting)
    for name in (*_WRAPPERS, "DPFedAvgFixed"):
        around(getattr(legacy_strategies, name), "configure_fit", noting)
    for local in (mods.LocalDpMod, legacy_mods.LocalDpMod):
        around(local, "__call__", noting)
    return found


def _claim_of(used: Any) -> StatedClaim:
    name, settings = type(used).__name__, vars(used)
    clip_norm = float(settings.get("clipping_norm") or settings["clip_norm"])
    if "noise_multiplier" not in settings:
        return StatedClaim(name, clip_norm, epsilon=float(used.epsilon), delta=float(used.delta))
    multiplier = float(used.noise_multiplier)
    if multiplier and (count := settings.get("clipped_count_stddev") or settings.get("clip_count_stddev")):
        # An adaptive wrapper keeps only the share of the noise that is for the sum.
        multiplier = round((multiplier**-2 + (2 * count) ** -2) ** -0.5, 12)
    return StatedClaim(name, clip_norm, noise_multiplier=multiplier, cohort=int(used.num_sampled_clients))


def implied_nodes(strategy: Any, nodes: int) -> int | None:
    """The nodes from which the strategy draws the cohort that its wrapper expects, if so many do not give it."""
    settings = {key: value for one in _wrapped(strategy) for key, value in vars(one).items()}
    fraction = settings.get("fraction_train", settings.get("fraction_fit"))
    least, cohort = (
        settings.get("min_train_nodes", settings.get("min_fit_clients")),
        settings.get("num_sampled_clients"),
    )
    if not (cohort and least is not None and fraction and fraction >= _LEAST_FRACTION):
        return None
    return None if max(int(nodes * fraction), least) == cohort else math.ceil(cohort / fraction - 1e-9)


def _wrapped(strategy: Any) -> Iterator[Any]:
    while hasattr(strategy, "__dict__"):
        yield strategy
        strategy = vars(strategy).get("strategy")

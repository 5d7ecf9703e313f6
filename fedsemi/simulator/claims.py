"""Sizing a mechanism's noise, and finding the claim that an audit tests."""

import math
from collections.abc import Iterable
from dataclasses import replace

from fedsemi.core.claims import Guarantee
from fedsemi.core.mechanism import Mechanism
from fedsemi.stats.accounting import noise_for, worst


def with_noise(noiseless: Mechanism, multiplier: float | None, target_epsilon: float | None) -> Mechanism:
    """With this noise multiplier, or with the least that keeps the whole run to a target."""
    if not noiseless.private or target_epsilon == math.inf:
        return noiseless
    if target_epsilon is not None:
        multiplier = noise_for(
            target_epsilon, noiseless.delta, lambda noise: replace(noiseless, noise_multiplier=noise).run_claims()
        )
    mechanism = replace(noiseless, noise_multiplier=multiplier or 0.0)
    mechanism.check()
    return mechanism


def run_claim(mechanism: Mechanism) -> Guarantee | None:
    return _worst(mechanism, mechanism.run_claims() if mechanism.noise_multiplier else [])


def round_claim(mechanism: Mechanism, rounds: Iterable[int]) -> Guarantee | None:
    """That of the round, among these, that claims the least privacy."""
    claims = (claim for round_ in rounds for claim in mechanism.round_claims(round_))
    return _worst(mechanism, list(dict.fromkeys(claims)) if mechanism.noise_multiplier else [])


def _worst(mechanism: Mechanism, claims: list[Guarantee]) -> Guarantee | None:
    return worst(claims, mechanism.delta) if claims else None

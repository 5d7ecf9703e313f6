"""From a scenario to its mechanism, with the noise sized, and to the claim that the audit tests."""

import math
from dataclasses import replace

from fedsemi.data.dataset import Rows
from fedsemi.simulator.mechanisms.base import Covers, Mechanism
from fedsemi.simulator.precision import check_ranges
from fedsemi.scenario.catalog import MECHANISMS, load_named
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.accounting import Exposure, Guarantee, noise_for, worst


def build_mechanism(scenario: Scenario, client_rows: Rows) -> Mechanism:
    check_ranges(scenario)
    privacy = scenario.privacy
    kind: type[Mechanism] = load_named("federation.mechanisms", MECHANISMS[privacy.mechanism])
    noiseless = kind(scenario, client_rows, 0.0)
    if privacy.mechanism == "none" or privacy.target_epsilon == math.inf:
        return noiseless
    noise = privacy.noise_multiplier or 0.0
    if privacy.target_epsilon is not None:
        noise = noise_for(
            privacy.target_epsilon, privacy.delta, lambda z: replace(noiseless, noise_multiplier=z).exposures("run")
        )
    mechanism = replace(noiseless, noise_multiplier=noise)
    mechanism.check()
    return mechanism


def run_epsilon(mechanism: Mechanism) -> float | None:
    """The accountant's ε for the whole run."""
    exposure = _exposure(mechanism, "run")
    return exposure.epsilon(mechanism.scenario.privacy.delta) if exposure else None


def claimed_guarantee(mechanism: Mechanism) -> Guarantee | None:
    """A client that is certainly in one round gains nothing from sampling; one that is sampled risks every round."""
    scenario = mechanism.scenario
    covers: Covers = "run" if scenario.sampled else "round"
    if not (exposure := _exposure(mechanism, covers)):
        return None
    privacy = scenario.privacy
    return Guarantee(
        exposure.epsilon(privacy.delta),
        privacy.delta,
        exposure.curve(),
        "record" if scenario.record_level else "client",
        privacy.neighbours,
        covers,
    )


def _exposure(mechanism: Mechanism, covers: Covers) -> Exposure | None:
    exposures = mechanism.exposures(covers) if mechanism.noise_multiplier > 0 else []
    return worst(exposures, mechanism.scenario.privacy.delta) if exposures else None

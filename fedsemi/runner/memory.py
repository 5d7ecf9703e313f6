"""How much memory an audit of the built-in system needs."""

import math

import psutil
import torch

from fedsemi.core.errors import InputError
from fedsemi.runner.sizing import costs_of
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.units import UNITS

_LIBRARIES = 600 * 2**20
# CUDA's context and workspaces, and a batch of trials.
_ON_A_CARD = 2 * 2**30


def checked_memory(scenario: Scenario, inputs: Inputs) -> int:
    """An estimate of one process's peak, in bytes. An audit that cannot fit this machine or its GPU is refused."""
    audit, training = scenario.audit, scenario.training
    data_bytes, parameters, STORED_VALUES = inputs.fixed_bytes, inputs.model.size, 2**27
    vector, cohort = 4 * parameters, training.clients_per_round
    game, every_round = game_of(scenario), scenario.weighs_every_round
    whole_run = every_round or not game.replays or scenario.mechanism.correlated
    played = (
        training.rounds
        if whole_run
        else min(audit.release_every + (audit.horizon if audit.horizon != "auto" else 1), training.rounds)
    )
    references = costs_of(scenario, inputs).references(audit.reference_size)
    stored = min(
        max(scenario.data.clients, UNITS[scenario.mechanism.unit].stored_updates) * played, STORED_VALUES // parameters
    )
    # Without noise, no direction of the reference is negligible, and the attack keeps them all.
    noiseless = not scenario.mechanism.private or scenario.privacy.noise_multiplier == 0
    kept = training.rounds if every_round and noiseless and game.from_start else 0
    canaries = (
        audit.canaries
        if scenario.sampled
        else math.ceil(audit.canaries / (len(audit.rounds) if isinstance(audit.rounds, list) else training.rounds))
    )
    needs = {
        "the data": data_bytes,
        "audit.reference_size": vector * references * (1 + noiseless + kept) + 12 * references**2,
        "training.clients_per_round": vector * (stored if game.replays else 0) + vector * 3,
        "training.rounds": vector * 6 * played,
        "audit.canaries": vector * 4 * canaries if game.budget == "canaries" else 0,
        "audit.trials": 48 * audit.trials * len(audit.attacks),
    }
    host = psutil.virtual_memory().total
    if scenario.compute.device == "cpu" or not torch.cuda.is_available():
        return _fitted(needs, _LIBRARIES, host, "this machine", parameters)
    # Scores go to the host, which also keeps the data. All else is on the card.
    scores = {"audit.trials": needs.pop("audit.trials")}
    _fitted(scores | {"the data": data_bytes}, _LIBRARIES, host, "this machine", parameters)
    card = torch.cuda.get_device_properties(None).total_memory
    return _fitted(needs, _ON_A_CARD, card, "the GPU (compute.device)", parameters)


def _fitted(needs: dict[str, int], overhead: int, available: int, where: str, parameters: int) -> int:
    total = overhead + sum(needs.values())
    if total > available:
        largest = max(needs, key=needs.__getitem__)
        raise InputError(
            f"This audit needs about {total / 2**30:,.0f} GiB of memory, and {where} has "
            f"{available / 2**30:,.0f}. With {parameters:,} trained parameters, most goes to {largest}: "
            "lower it, or train fewer parameters."
        )
    return total

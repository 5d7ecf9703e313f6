"""How much memory an audit of the built-in system needs."""

import math

import psutil
import torch

from fedsemi.core.errors import InputError
from fedsemi.core.threads import MOST_THREADS
from fedsemi.runner.sizing import VECTORS_FOR_A_ROUND, costs_of, played_rounds
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.costs import Costs
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.settings import server_vectors
from fedsemi.simulator.units import UNITS

_LIBRARIES = 900 * 2**20
# transformers and peft, and the activations of a pass.
_LANGUAGE_MODEL = 500 * 2**20
# CUDA's context and workspaces, and a batch of trials.
_ON_A_CARD = 2 * 2**30
# Vectors of the model's size: for the module and the run's states; for a client in training; for a pair or a trial.
_HELD, _TRAINING, _REPLAYING = 6, 5, 4


def checked_memory(scenario: Scenario, inputs: Inputs) -> int:
    """An estimate of one process's peak, in bytes. An audit that cannot fit this machine or its GPU is refused."""
    audit, costs = scenario.audit, costs_of(scenario, inputs)
    on_cpu = scenario.compute.device == "cpu" or not torch.cuda.is_available()
    threads = min(psutil.cpu_count() or 1, MOST_THREADS) if on_cpu else 1
    size, server = costs.model.size, server_vectors(scenario.server, scenario.mechanism.correlated)
    working = max(costs.training_threads(threads) * _TRAINING, threads * (_REPLAYING + server))
    vectors = {"the model": _HELD + 2 * server + working}
    if audit.attacks != ["aimed"]:
        vectors |= _for_trials(scenario, costs)
    data = {"the data": inputs.fixed_bytes}
    needs = data | {name: 4 * size * count for name, count in vectors.items()}
    scores = {"audit.trials": 48 * audit.trials * len(audit.attacks)}
    libraries, host = _LIBRARIES + _LANGUAGE_MODEL * bool(inputs.assembly.tokeniser), psutil.virtual_memory().total
    if on_cpu:
        return _fitted(needs | scores, libraries, host, "this machine", size)
    # Scores go to the host, which also keeps the data. All else is on the card.
    _fitted(scores | data, libraries, host, "this machine", size)
    card = torch.cuda.get_device_properties(None).total_memory
    return _fitted(needs, _ON_A_CARD, card, "the GPU (compute.device)", size)


def _for_trials(scenario: Scenario, costs: Costs) -> dict[str, int]:
    """The vectors that independent trials or one run's canaries keep, by the key that they grow with."""
    audit, game, played = scenario.audit, game_of(scenario), played_rounds(scenario)
    references, cohort = costs.references(audit.reference_size), scenario.training.clients_per_round
    wanted = max(scenario.data.clients, UNITS[scenario.mechanism.unit].stored_updates)
    stored = played * min(wanted, costs.most_stored(played, cohort, audit.reference_size))
    # Without noise, no direction of the reference is negligible, and the attack keeps them all.
    noiseless = not scenario.mechanism.private or scenario.privacy.noise_multiplier == 0
    copies = 1 + noiseless + played * (scenario.weighs_every_round and noiseless and game.from_start)
    rounds = 1 if scenario.sampled else len(scenario.audited_rounds)
    return {
        "audit.reference_size": references * copies + 3 * references**2 // costs.model.size,
        "training.clients_per_round": stored if game.replays else 3 * cohort,
        "training.rounds": VECTORS_FOR_A_ROUND * played,
        "audit.canaries": 4 * math.ceil(audit.canaries / rounds) * (game.budget == "canaries"),
    }


def _fitted(needs: dict[str, int], overhead: int, available: int, where: str, parameters: int) -> int:
    total = overhead + sum(needs.values())
    if total > available:
        largest = max(needs, key=needs.__getitem__)
        raise InputError(
            f"This audit needs about {total / 2**30:,.0f} GiB of memory, and {where} has "
            f"{available / 2**30:,.0f}. With {parameters:,} trained parameters, most goes to {largest}: "
            "make that smaller, or train fewer parameters."
        )
    return total

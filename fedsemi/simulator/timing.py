"""Timing the simulator's parts on a few rows, for the estimate that `check` shows. No result depends on it."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedsemi.core.sampling import Cohort
from fedsemi.core.shards import Shards
from fedsemi.core.updates import Updates
from fedsemi.core.workspace import batch_size_for, block_size_for
from fedsemi.models.backbone import extract
from fedsemi.simulator.costs import Costs
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.subject import Simulator
from fedsemi.simulator.system import State, Streams, System

# Frozen layers may take a tenth of a second for each row.
_ROWS = 8
# A part is timed for about so long, and one that takes longer than the second is not repeated.
_SECONDS, _UNREPEATED_SECONDS = 0.03, 1.0
_MOST_CLIENTS, _FEW_STEPS = 64, 4
# Large enough for a matrix product to reach its speed.
_SIDE = 384


@dataclass(frozen=True)
class Timings:
    """In seconds of one core, or of the GPU."""

    value: float
    """Drawing one Gaussian number."""
    product: float
    """One multiplication and addition in a matrix product."""
    lone_client: float
    client: float
    """Among many that train together."""
    unit: float
    """The same for a client's update, or at record level for a record's."""
    round: float
    """Of one trial among many, on stored updates."""
    null_round: float
    """The same on null updates."""
    row: float
    """One row's output."""
    loss: float
    """The canary's, on one model among many."""
    frozen_row: float
    """One row's pass through frozen layers that run once."""


def timings_of(simulator: Simulator, device: torch.device) -> Timings:
    assembly, costs, split = simulator.inputs.assembly, simulator.costs, simulator.inputs.raw_split
    rows, frozen_row = np.resize(split.reference, _ROWS), 0.0
    features, frozen = split.features[rows], assembly.frozen
    if frozen is not None:
        began = time.perf_counter()
        features = extract(frozen, features, "the frozen layers")
        frozen_row = (time.perf_counter() - began) / _ROWS
    table = Shards.single(*(torch.as_tensor(array, device=device) for array in (features, split.labels[rows])))
    system = System.of(simulator.mechanism, assembly.model, simulator.server, simulator.seed, device)
    state = system.initial_state(system.model.parameters_of(system.model.module)[None])
    local, rng, outputs = system.local, system.rng("timing"), system.local.trainer.outputs
    lone = _client_seconds(local, state, table, costs.client_rows, 1, system)
    together = min(
        local.trainer.clients_at_once(features[0].size * local.schedule.batch_size, device.type), _MOST_CLIENTS
    )
    client = lone if together == 1 else _client_seconds(local, state, table, costs.client_rows, together, system)
    unit = _client_seconds(local.gradient_step, state, table, 1, together, system) if costs.record_level else client
    trials, square = _trials_at_once(costs, device), rng.normal(_SIDE, _SIDE)
    models = state.parameters.expand(min(trials, _MOST_CLIENTS), -1)
    return Timings(
        value=_timed(lambda: rng.normal(_SIDE, _SIDE), device) / _SIDE**2,
        product=_timed(lambda: square @ square, device) / _SIDE**3,
        lone_client=lone,
        client=client,
        unit=unit,
        round=_round_seconds(system, state, trials, stored=not costs.is_large),
        null_round=_round_seconds(system, state, trials, stored=False),
        row=_timed(lambda: outputs(state.parameters, table.features), device) / _ROWS,
        loss=_timed(lambda: outputs(models, table.features[:1]), device) / len(models),
        frozen_row=frozen_row,
    )


def _trials_at_once(costs: Costs, device: torch.device) -> int:
    return min(batch_size_for(costs.model.size, device.type), block_size_for(10 * costs.vector_seconds, device.type))


def _client_seconds(local: LocalTraining, state: State, table: Shards, rows: int, count: int, system: System) -> float:
    """A client that takes many steps is timed on one and on a few, which tells their cost from that of its start."""
    schedule, private = local.schedule, local.privacy is not None
    step = count * local.trainer.step_seconds(min(schedule.batch_size, rows), private)
    steps, few = schedule.steps(rows), max(math.ceil(_SECONDS / step), _FEW_STEPS)
    clients = table.dealt(np.arange(count * rows) % _ROWS, np.arange(count + 1) * rows)

    def timed(steps: int) -> float:
        short, rng = replace(local, schedule=replace(schedule, fixed_steps=steps)), system.rng("timing")
        return _timed(lambda: short.updates(state.parameters, clients, clients.everyone, rng), system.device) / count

    if steps <= few:
        return timed(steps)
    one, several = timed(1), timed(few)
    return several + max(several - one, 0) / (few - 1) * (steps - few)


def _round_seconds(system: System, state: State, trials: int, stored: bool) -> float:
    table = system.rng("timing").normal(2, system.model.size) if stored else None

    def send(state: State, cohort: Cohort, streams: Streams) -> list[Updates]:
        rows = torch.ones_like(cohort.clients)
        if table is None:
            return [Updates.null(cohort.replied, rows)]
        return [Updates.of(table, cohort.clients % len(table), cohort.replied, rows)]

    return _timed(lambda: deque(system.play(state, 1, trials, send, system.rng("timing")), 0), system.device) / trials


def _timed(work: Callable[[], object], device: torch.device) -> float:
    """The first call also warms up."""
    times: list[float] = []
    # On a CPU, what else the machine does in this instant says little of the coming minutes.
    clock = time.perf_counter if device.type == "cuda" else time.thread_time
    while not times or (times[0] < _UNREPEATED_SECONDS and (len(times) < 2 or sum(times) < _SECONDS)):
        began = clock()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(clock() - began)
    return min(times)

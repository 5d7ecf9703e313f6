"""One record's scores on each saved step, ranked among those of records that were not trained on."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsemi.core.errors import InputError
from fedsemi.core.threads import MOST_THREADS, one_thread_per_task
from fedsemi.data.dataset import Rows
from fedsemi.data.split import Split
from fedsemi.models.weights import load_weights
from fedsemi.results.result import Trace, TraceRound
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.progress import Progress
from fedsemi.runner.simulator import noiseless_simulator, with_inputs
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.honest import train_many
from fedsemi.simulator.local import losses
from fedsemi.simulator.training import Federation
from fedsemi.simulator.units import UNITS
from fedsemi.tracing.scores import StepScorer, standardised

_NULL_RECORDS = 999
_COVARIANCE_RECORDS = 500
_LEAST_RECORDS = 19
_VALUES_AT_ONCE = 2**25
_NOTES = [
    "One sequence of models gives no ε. That takes many independent trials: use `fedsemi run`.",
    "The p-value assumes that the reference records are like the target and were not trained on. A large one "
    "does not show that the record is absent.",
]


def trace_record(files: dict[int, Path], scenario: Scenario, origin: str, target: int, progress: Progress) -> Trace:
    with one_thread_per_task() as cores, torch.no_grad():
        scenario, inputs = with_inputs(scenario, origin, InputCache())
        split = inputs.split
        if not 0 <= target < len(split.labels):
            raise InputError(f"--target {target}: the data's rows are numbered from 0 to {len(split.labels) - 1:,}.")
        ranked, covariance = _reference_rows(split, target, scenario)
        federation = noiseless_simulator(scenario, inputs).federation(torch.device("cpu"))
        system = federation.system
        threads = 1 if system.model.stochastic else min(cores, MOST_THREADS)
        record = federation.clients.gather(torch.tensor([target]))

        def load(path: Path) -> Tensor:
            load_weights(system.model.module, path, "snapshot", trained_only=True)
            return system.model.parameters_of(system.model.module)[None]

        loss = [float(losses(system.model, system.local.trainer, load(path), *record)) for path in files.values()]
        columns = []
        with progress.stage(f"Scoring {len(files) - 1} steps", len(files) - 1) as advance:
            for before, after in pairwise(map(load, files.values())):
                columns.append(_step_scores(federation, before, after, ranked, covariance, threads))
                advance(1)
    scores = standardised(torch.stack(columns, 1))
    if not scores.any():
        raise InputError("The saved models are all the same, so there is no step to score.")
    peaks, rounds = scores.amax(1), list(files)[1:]
    return Trace(
        target=target,
        likeliest_round=rounds[int(scores[0].argmax())],
        p_value=float((peaks >= peaks[0]).sum()) / len(peaks),
        reference_records=len(peaks) - 1,
        rounds=[
            TraceRound(round=round_, file=files[round_].name, semi=semi, loss=after, loss_diff=before - after)
            for round_, semi, (before, after) in zip(rounds, scores[0].tolist(), pairwise(loss), strict=True)
        ],
        notes=_NOTES,
    )


def _reference_rows(split: Split, target: int, scenario: Scenario) -> tuple[Rows, Rows]:
    """The target with the records to rank it among, and other records from which to estimate the covariance."""
    candidates, reference = (rows[rows != target] for rows in (split.candidates, split.reference))
    covariance, spare = np.split(reference, [min(len(reference) // 2, _COVARIANCE_RECORDS)])
    # Pre-training has seen the reference rows.
    null = candidates if scenario.model.pretrain_epochs else np.concatenate([candidates, spare])
    if min(len(null), len(covariance)) < _LEAST_RECORDS:
        raise InputError(
            f"data.reference: the auditor's {len(candidates) + len(reference)} rows are too few for a p-value. "
            "Raise that share, or add rows that were not trained on."
        )
    return np.concatenate([[target], null[:_NULL_RECORDS]]), covariance


def _step_scores(
    federation: Federation, before: Tensor, after: Tensor, ranked: Rows, covariance: Rows, threads: int
) -> Tensor:
    system = federation.system

    def updates(rows: Rows) -> Tensor:
        records = federation.clients.dealt(rows, np.arange(len(rows) + 1))
        table = train_many(system.local.gradient_step, before, records, records.everyone, threads)
        # Without privacy, every record has the same weight.
        return table.mul_(UNITS[system.mechanism.unit](system, "round").weights(table, records.sizes, {}))

    scorer = StepScorer(after - before, updates(covariance))
    parts = -(-len(ranked) * system.model.size // _VALUES_AT_ONCE)
    return torch.cat([scorer(updates(rows)) for rows in np.array_split(ranked, min(parts, len(ranked)))])

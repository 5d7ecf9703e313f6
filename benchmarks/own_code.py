"""A replay through Flower's stock DP strategy, beside a round of Flower's simulation runtime on the same job."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from common import CLIENTS, CLIP, COHORT, CPU, parts_of, prepared, print_table, reference_parts
from flower_runtime import seconds_per_round

from fedsemi.core.rng import Rng
from fedsemi.core.threads import work_on_one_thread

TRIALS, REPEATS, ROUND = 100, 7, 2


def stock_strategy():
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

    inner = FedAvg(COHORT / CLIENTS, 0.0, min_train_nodes=COHORT, min_available_nodes=CLIENTS)
    return DifferentialPrivacyServerSideFixedClipping(inner, 1.0, CLIP, COHORT)


def replay_seconds() -> tuple[float, float]:
    """The wall time of a trial in the best of several batches, and the part of it spent in the strategy."""
    work_on_one_thread()
    settings = {"training.rounds": ROUND + 2, "audit.rounds": [ROUND], "audit.attacks": ["semi"]}
    own = parts_of(settings | {"base": str(Path(__file__).parent), "flower.strategy": "own_code:stock_strategy"})
    inside = 0.0

    def timed(method):
        def call(*arguments):
            nonlocal inside
            began = time.perf_counter()
            outcome = method(*arguments)
            inside += time.perf_counter() - began
            return outcome

        return call

    own = replace(own, subject=replace(own.subject, inputs=reference_parts().subject.inputs))
    with prepared(own, ROUND) as (worlds, _), ExitStack() as patches:
        experiment, kind, times = worlds.trials, type(stock_strategy()), []
        for name in ("configure_train", "aggregate_train"):
            patches.enter_context(patch.object(kind, name, timed(getattr(kind, name))))
        for repeat in range(REPEATS):
            inside, began = 0.0, time.perf_counter()
            for batch in range(TRIALS // experiment.batch_size("cpu")):
                experiment.run(batch % 2 == 0, experiment.batch_size("cpu"), Rng(CPU, repeat, batch))
            times.append(((time.perf_counter() - began) / TRIALS, inside / TRIALS))
    return min(times)


if __name__ == "__main__":
    (replay, strategy), runtime = replay_seconds(), seconds_per_round()
    print_table(
        ["Flower's runtime, ms a round", "Replay, ms", "Times faster", "fedsemi's share"],
        [[1000 * runtime, 1000 * replay, runtime / replay, f"{1 - strategy / replay:.0%}"]],
    )

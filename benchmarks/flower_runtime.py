"""The reference job on Flower's own simulation runtime, with its stock DP wrapper and plain PyTorch clients."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from common import BATCH, CLIENTS, CLIP, COHORT, RATE, ROWS, reference_federation

import fedsemi.apps.inside  # noqa: F401  Turns Flower's telemetry off before Flower is imported.
from fedsemi.runner.ray_start import ray_session


def simulate(server_main: Callable, canary: np.ndarray | None = None) -> None:
    """Run `server_main(grid, strategy, initial_arrays)`. Told `canary`, a client sends that (1) or nothing (0)."""
    from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
    from flwr.simulation import run_simulation

    from fedsemi.simulator.flower.grid import quiet_flower

    federation, client, server = reference_federation(), ClientApp(), ServerApp()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("features", "labels"):
            np.save(
                Path(folder, name),
                getattr(federation.clients, name)[: CLIENTS * ROWS].flatten(1 if name == "features" else 0).numpy(),
            )

        @client.train()
        def train(message, context):
            from plain import local_epoch

            torch.set_num_threads(1)
            arrays, told = message.content["arrays"], message.content["config"].get("canary")
            if told is None:
                first = context.node_config["partition-id"] * ROWS
                rows = [
                    torch.tensor(np.load(f"{folder}/{name}.npy", mmap_mode="r")[first : first + ROWS])
                    for name in ("features", "labels")
                ]
                model = torch.nn.Linear(784, 10)
                model.load_state_dict(arrays.to_torch_state_dict())
                local_epoch(model, *rows, BATCH, RATE)
                reply = ArrayRecord(model.state_dict())
            else:
                # An update of exactly zero crashes Flower's clipping.
                weight = arrays["weight"].numpy() + (canary if told else 1e-6 * canary)
                reply = ArrayRecord({"weight": Array(weight), "bias": arrays["bias"]})
            return Message(
                RecordDict({"arrays": reply, "metrics": MetricRecord({"num-examples": ROWS})}), reply_to=message
            )

        @server.main()
        def main(grid, context):
            inner = FedAvg(COHORT / CLIENTS, 0.0, min_train_nodes=COHORT, min_available_nodes=CLIENTS)
            strategy = DifferentialPrivacyServerSideFixedClipping(inner, 1.0, CLIP, COHORT)
            server_main(grid, strategy, ArrayRecord(torch.nn.Linear(784, 10).state_dict()))

        os.environ["PYTHONPATH"] = str(Path(__file__).parent)
        # Flower uses a Ray that is already running, and this one stays on loopback.
        with ray_session(None, os.cpu_count() or 1), quiet_flower():
            run_simulation(server, client, CLIENTS, backend_config={"client_resources": {"num_cpus": 1}})


def seconds_per_round(rounds: int = 30) -> float:
    """The median wall time of a round on all cores, start-up apart."""
    ends: list[float] = []

    def main(grid, strategy, arrays) -> None:
        strategy.start(grid, arrays, rounds + 2, evaluate_fn=lambda *_: ends.append(time.perf_counter()))

    simulate(main)
    return float(np.median(np.diff(ends[2:])))


if __name__ == "__main__":
    print(f"{1000 * seconds_per_round():.0f} ms a round")

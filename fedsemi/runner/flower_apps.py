"""The simulator as a ServerApp and a ClientApp, for Flower's own runtimes.

The run config names the `scenario`, and the folder `out` to which the server writes the snapshots.
"""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

# It turns Flower's telemetry off, so it comes before Flower.
from fedsemi.simulator.flower.strategy import FederationStrategy, train_as_client

# isort: split
import torch
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.threads import work_on_one_thread
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.parts import Parts
from fedsemi.scenario.load import read_draft
from fedsemi.simulator.checkpoints import Checkpoints
from fedsemi.simulator.subject import Simulator
from fedsemi.simulator.training import Federation

# Flower's nodes register one by one, within seconds.
_PATIENCE_S = 60

server_app, client_app = ServerApp(), ClientApp()


@server_app.main()
def _serve(grid: Grid, context: Context) -> None:
    simulator, federation = _simulator(str(context.run_config["scenario"]))
    out = Path(str(context.run_config["out"])).expanduser()
    saved = Checkpoints(out, federation.system)
    if not out.is_absolute() or any(out.glob("snapshots/*")):
        raise InputError(f"out: give the absolute path of a folder that holds no snapshots, not {str(out)!r}.")
    state = simulator.initial_state(federation)
    strategy = FederationStrategy(federation, state, _nodes_by_partition(grid, len(federation.clients)), saved.save)
    saved.save(state)
    strategy.train(grid)


@client_app.train()
def _train(message: Message, context: Context) -> Message:
    _, federation = _simulator(str(context.run_config["scenario"]))
    return train_as_client(federation, message, context)


@client_app.query()
def _name_partition(message: Message, context: Context) -> Message:
    node = ConfigRecord({"partition-id": int(context.node_config["partition-id"])})
    return Message(RecordDict({"node": node}), reply_to=message)


@cache
def _simulator(scenario: str) -> tuple[Simulator, Federation]:
    work_on_one_thread()
    draft = read_draft(scenario)
    subject = Parts.of(draft.validated(), draft.origin, InputCache()).subject
    if not isinstance(subject, Simulator):
        raise InputError(f"{scenario} does not configure fedsemi's own federation, which is what these apps run.")
    return subject, subject.federation(torch.device("cpu"))


def _nodes_by_partition(grid: Grid, clients: int) -> Sequence[int]:
    """Flower's node ids are random, so each node is asked which partition it holds."""
    deadline = time.monotonic() + _PATIENCE_S
    while len(nodes := list(grid.get_node_ids())) < clients and time.monotonic() < deadline:
        time.sleep(0.2)
    replies = grid.send_and_receive([Message(RecordDict(), node, MessageType.QUERY) for node in nodes])
    found = {
        reply.content["node"]["partition-id"]: reply.metadata.src_node_id for reply in replies if reply.has_content()
    }
    if missing := [client for client in range(clients) if client not in found]:
        raise AuditError(f"No node answers for partition {missing[0]}. The scenario needs num-supernodes={clients}.")
    return [found[client] for client in range(clients)]

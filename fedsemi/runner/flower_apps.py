"""The built-in system as a ServerApp and a ClientApp, for Flower's own runtimes.

The run config names the `scenario`, and the folder `out` to which the server writes the snapshots.
"""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedsemi.data.split import Split
from fedsemi.core.errors import AuditError, InputError
from fedsemi.simulator.evaluation import starting_parameters
from fedsemi.simulator.system import System
from fedsemi.core.threads import work_on_one_thread
from fedsemi.simulator.flower.strategy import SystemStrategy, to_record, train_as_client
from fedsemi.runner.builtin import BuiltinSubject
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.plan import subject_of
from fedsemi.simulator.checkpoints import Trunk
from fedsemi.scenario.load import read_draft

_PATIENCE_S = 60

server_app, client_app = ServerApp(), ClientApp()


@server_app.main()
def _serve(grid: Grid, context: Context) -> None:
    system, split = _system(str(context.run_config["scenario"]))
    out = Path(str(context.run_config["out"])).expanduser()
    trunk = Trunk(out, system)
    if not out.is_absolute() or trunk.rounds_saved():
        raise InputError(f"out: give the absolute path of a folder that holds no snapshots, not {str(out)!r}.")
    state = system.initial_state(starting_parameters(system, split.reference))
    strategy = SystemStrategy(system, state, _nodes_by_partition(grid, len(system.clients)), trunk.save)
    trunk.save(state)
    strategy.start(grid, to_record(state.parameters), num_rounds=system.scenario.training.rounds)


@client_app.train()
def _train(message: Message, context: Context) -> Message:
    system, _ = _system(str(context.run_config["scenario"]))
    return train_as_client(system, message, context)


@client_app.query()
def _name_partition(message: Message, context: Context) -> Message:
    node = ConfigRecord({"partition-id": int(context.node_config["partition-id"])})
    return Message(RecordDict({"node": node}), reply_to=message)


@cache
def _system(scenario: str) -> tuple[System, Split]:
    work_on_one_thread()
    draft = read_draft(scenario)
    subject = subject_of(draft.validated(), draft.origin, InputCache())
    if not isinstance(subject, BuiltinSubject):
        raise InputError(f"{scenario} does not configure fedsemi's own federation, which is what these apps run.")
    inputs = subject.inputs
    return System.of(subject.mechanism, inputs.model, inputs.split, torch.device("cpu")), inputs.split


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

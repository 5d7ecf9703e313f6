"""A hand-written loop, whose generator is a local variable and whose state cannot be pickled."""

import threading

import numpy as np
import task
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from numpy_only import client  # noqa: F401

server = ServerApp()


@server.main()
def main(grid, context):
    model, rng, lock = task.flat(task.initial()), np.random.default_rng(), threading.Lock()
    for _ in range(context.run_config["rounds"]):
        content = RecordDict({"arrays": ArrayRecord(task.shaped(model))})
        cohort = list(grid.get_node_ids())[: task.COHORT]
        sent = grid.push_messages([Message(content, node, "train") for node in cohort])
        replies = []
        while len(replies) < len(sent):
            replies += [task.flat(reply.content["arrays"].to_numpy_ndarrays()) for reply in grid.pull_messages(sent)]
        with lock:
            total = sum(task.clipped(reply - model) for reply in replies)
            model = model + (total + rng.normal(0, context.run_config["noise"] * task.CLIP, len(model))) / task.COHORT

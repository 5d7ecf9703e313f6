"""Each client's train function clips its update, and adds its share of the noise."""

import task
import torch
import torch_task
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from numpy_only import reply

server, client = ServerApp(), ClientApp()


@client.train()
def train(message, context):
    arrays = message.content["arrays"].to_numpy_ndarrays()
    update = task.flat(torch_task.trained(arrays, context.node_config["partition-id"])) - task.flat(arrays)
    share = torch.randn(len(update)).numpy() * context.run_config["noise"] * task.CLIP / task.COHORT**0.5
    return reply(message, task.shaped(task.flat(arrays) + task.clipped(update) + share))


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_train=0.5, fraction_evaluate=0.0)
    strategy.start(grid, ArrayRecord(task.initial()), context.run_config["rounds"])

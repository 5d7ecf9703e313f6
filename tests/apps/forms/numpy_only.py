"""The Message API, with Flower's wrapper and no torch."""

import task
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

server, client = ServerApp(), ClientApp()


def reply(message, arrays):
    metrics = MetricRecord({"num-examples": task.ROWS, "epochs": 1})
    return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message)


@client.train()
def train(message, context):
    arrays = task.trained(message.content["arrays"].to_numpy_ndarrays(), context.node_config["partition-id"])
    return reply(message, arrays)


@server.main()
def main(grid, context):
    average = FedAvg(fraction_train=0.5, fraction_evaluate=0.0)
    strategy = DifferentialPrivacyServerSideFixedClipping(average, context.run_config["noise"], task.CLIP, task.COHORT)
    result = strategy.start(grid, ArrayRecord(task.initial()), context.run_config["rounds"])
    assert result.arrays

"""A Flower app whose clients train with Opacus in the way that its run config names."""

import dpsgd_variants
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client, server = ClientApp(), ServerApp()


@server.main()
def main(grid, context):
    variant = getattr(dpsgd_variants, context.run_config["variant"])
    strategy = FedAvg(fraction_train=variant.fraction, min_train_nodes=1, fraction_evaluate=0.0)
    arrays = ArrayRecord(variant.network().state_dict())
    strategy.start(grid=grid, initial_arrays=arrays, num_rounds=context.run_config["rounds"])


@client.train()
def train(message, context):
    variant = getattr(dpsgd_variants, context.run_config["variant"])(context, message.content["config"]["server-round"])
    state = variant.trained(message.content["arrays"].to_torch_state_dict())
    content = {"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)

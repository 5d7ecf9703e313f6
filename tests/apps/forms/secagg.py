"""SecAgg+, with clipping on the clients."""

import task
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow


class Client(NumPyClient):
    def __init__(self, partition):
        self.partition = partition

    def get_parameters(self, config):
        return task.initial()

    def fit(self, parameters, config):
        return task.trained(parameters, self.partition), task.ROWS, {}


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


server, client = ServerApp(), ClientApp(client_fn, mods=[secaggplus_mod, fixedclipping_mod])


@server.main()
def main(grid, context):
    config, average = context.run_config, FedAvg(fraction_fit=0.5, fraction_evaluate=0.0)
    strategy = DifferentialPrivacyClientSideFixedClipping(average, config["noise"], task.CLIP, task.COHORT)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, ServerConfig(config["rounds"]), strategy))

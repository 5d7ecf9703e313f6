"""The legacy API, with torch."""

import task
import torch_task
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg


class Client(NumPyClient):
    def __init__(self, partition):
        self.partition = partition

    def fit(self, parameters, config):
        return torch_task.trained(parameters, self.partition), task.ROWS, {}

    def evaluate(self, parameters, config):
        return float(self.partition), task.ROWS, {}


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


def strategy(noise=1.0):
    average = FedAvg(fraction_fit=0.5, initial_parameters=ndarrays_to_parameters(task.initial()))
    return DifferentialPrivacyServerSideFixedClipping(average, noise, task.CLIP, task.COHORT)


def server_fn(context):
    config = context.run_config
    return ServerAppComponents(strategy=strategy(config["noise"]), config=ServerConfig(config["rounds"]))


server, client = ServerApp(server_fn=server_fn), ClientApp(client_fn)

"""Flower's stock DP wrapper on the reference job."""

import torch  # noqa: F401  A fork costs more with torch loaded, as it is in most apps.
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

CLIENTS, COHORT, CLIP = 100, 10, 0.5


def make():
    inner = FedAvg(COHORT / CLIENTS, 0.0, min_train_nodes=COHORT, min_available_nodes=CLIENTS)
    return DifferentialPrivacyServerSideFixedClipping(inner, 1.0, CLIP, COHORT)

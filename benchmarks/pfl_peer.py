"""The reference job in pfl 0.6. `training.py` runs this in pfl's own environment; it prints seconds a round."""

import asyncio
import contextlib
import io
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

CLIENTS, ROWS, ROUNDS = 100, 600, 30


class Softmax(torch.nn.Linear):
    def loss(self, features, labels):
        return torch.nn.functional.cross_entropy(self(features), labels.long())

    def metrics(self, features, labels):
        return {}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        ends.append(time.process_time())
        return False, Metrics()


torch.set_num_threads(1)
# pfl expects a loop, which Python no longer makes unasked.
asyncio.set_event_loop(asyncio.new_event_loop())
shards, ends, rng = np.load(sys.argv[1]), [], np.random.default_rng(0)
features, labels = (torch.from_numpy(shards[name]).split(ROWS) for name in "xy")
data = FederatedDataset(lambda client: Dataset((features[client], labels[client])), lambda: rng.integers(CLIENTS))
module = Softmax(784, 10)
with contextlib.redirect_stdout(io.StringIO()):
    FederatedAveraging().run(
        NNAlgorithmParams(ROUNDS, evaluation_frequency=10**6, train_cohort_size=10, val_cohort_size=0),
        SimulatedBackend(data, None, [CentrallyAppliedPrivacyMechanism(GaussianMechanism(0.5, 1.0))]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=50),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
    )
print(np.median(np.diff(ends)))

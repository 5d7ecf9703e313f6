"""DP-FedAvg written by hand: once correctly, and then with slips that DP libraries have made."""

import math

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg

CLIP_NORM, COHORT = 0.5, 5


class PrivateAverage(FedAvg):
    """Sound. It pairs arrays by name, drops an update that is not finite, and divides by a fixed number."""

    def __init__(self):
        super().__init__(fraction_train=1e-9, min_train_nodes=COHORT, fraction_evaluate=0.0)
        self.generator = np.random.default_rng()
        self.model = {}

    def configure_train(self, server_round, arrays, config, grid):
        self.model = {name: array.numpy() for name, array in arrays.items()}
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        updates = [
            {name: reply.content["arrays"][name].numpy() - old.astype(float) for name, old in self.model.items()}
            for reply in replies
            if reply.has_content()
        ]
        mean, noise = self.clipped_mean(updates), self.noise(server_round)
        step = self.server_step({name: mean[name] + noise[name] for name in self.model})
        return ArrayRecord(
            {name: Array(np.asarray(old + step[name], old.dtype)) for name, old in self.model.items()}
        ), None

    def clipped_mean(self, updates):
        clipped = [self.clip(update) for update in updates]
        return {name: sum(update[name] for update in clipped) / COHORT for name in self.model}

    def clip(self, update):
        norm = math.hypot(*(np.linalg.norm(array) for array in update.values()))
        if not math.isfinite(norm):
            return {name: np.zeros_like(array) for name, array in update.items()}
        return {name: array * CLIP_NORM / max(norm, CLIP_NORM) for name, array in update.items()}

    def noise(self, server_round):
        return {name: self.generator.normal(0, CLIP_NORM / COHORT, old.shape) for name, old in self.model.items()}

    def server_step(self, noisy_mean):
        return noisy_mean


class AdamAfterNoise(PrivateAverage):
    """Sound: whatever follows the noise is post-processing."""

    def __init__(self):
        super().__init__()
        self.first, self.second = {}, {}

    def server_step(self, noisy_mean):
        for name, mean in noisy_mean.items():
            self.first[name] = 0.9 * self.first.get(name, 0) + 0.1 * mean
            self.second[name] = 0.99 * self.second.get(name, 0.01) + 0.01 * mean**2
        return {name: 0.1 * self.first[name] / (np.sqrt(self.second[name]) + 1e-3) for name in noisy_mean}


class MomentumAfterNoise(PrivateAverage):
    """Sound, for the same reason."""

    def __init__(self):
        super().__init__()
        self.velocity = {}

    def server_step(self, noisy_mean):
        self.velocity = {name: 0.9 * self.velocity.get(name, 0) + mean for name, mean in noisy_mean.items()}
        return self.velocity


class Reseeded(PrivateAverage):
    def noise(self, server_round):
        self.generator = np.random.default_rng(42)
        return super().noise(server_round)


class OneKeyForAllLayers(PrivateAverage):
    def noise(self, server_round):
        key = self.generator.integers(2**63)
        return {
            name: np.random.default_rng(key).normal(0, CLIP_NORM / COHORT, old.shape)
            for name, old in self.model.items()
        }


class UnnoisedBias(PrivateAverage):
    def noise(self, server_round):
        return {name: noise * (noise.ndim > 1) for name, noise in super().noise(server_round).items()}


class ClipEachLayer(PrivateAverage):
    def clip(self, update):
        return {name: PrivateAverage.clip(self, {name: array})[name] for name, array in update.items()}


class ClipTheAverage(PrivateAverage):
    def clipped_mean(self, updates):
        return self.clip({name: sum(update[name] for update in updates) / COHORT for name in self.model})

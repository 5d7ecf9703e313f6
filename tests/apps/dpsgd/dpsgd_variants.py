"""Ways to train with Opacus. Each changes one thing of `Sound`."""

import json
from contextlib import nullcontext

import torch
from flwr.app import ConfigRecord
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from opacus.schedulers import ExponentialNoise
from opacus.utils.adaptive_clipping.adaptive_clipping_utils import PrivacyEngineAdaptiveClipping
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

DELTA = 1e-5


class Sound:
    """Five steps a round, each on a fifth of the records, with one accountant for the run."""

    rows, batch, noise, clip, fraction = 100, 20, 1.5, 1.0, 1.0
    engine, accountant, options = PrivacyEngine, "prv", {}
    carries = reports = True

    def __init__(self, context, round_):
        self.state, self.round, self.partition = context.state, round_, context.node_config["partition-id"]
        self.rounds = context.run_config["rounds"]

    @staticmethod
    def network():
        return nn.Sequential(nn.Linear(200, 20), nn.Tanh(), nn.Linear(20, 4))

    def data(self):
        features = torch.randn(self.rows, 200, generator=torch.Generator().manual_seed(self.partition))
        return TensorDataset(features, features[:, :4].argmax(1))

    def loader(self):
        return DataLoader(self.data(), self.batch, shuffle=True)

    def private(self, engine, **given):
        return engine.make_private(**given, noise_multiplier=self.noise, max_grad_norm=self.clip, **self.options)

    def model(self):
        return self.network()

    def trained(self, arrays):
        model, engine = self.model(), self.engine(accountant=self.accountant)
        model.load_state_dict(arrays)
        if self.carries and "accountant" in self.state:
            engine.accountant.history = list(map(tuple, json.loads(self.state["accountant"]["history"])))
        self.plain, self.given = torch.optim.SGD(model.parameters(), lr=0.1), self.loader()
        self.module, self.optimizer, *criterion, loader = self.private(
            engine, module=model, optimizer=self.plain, data_loader=self.given
        )
        self.criterion = criterion[0] if criterion else nn.CrossEntropyLoss()
        with self.batches(loader) as batches:
            for features, labels in batches:
                self.optimizer.zero_grad()
                self.criterion(self.module(features), labels).backward()
                self.step()
        self.state["accountant"] = ConfigRecord({"history": json.dumps(engine.accountant.history)})
        if self.reports:
            engine.get_epsilon(DELTA)
        return model.state_dict()

    def batches(self, loader):
        return nullcontext(loader)

    def step(self):
        self.optimizer.step()


class Silent(Sound):
    reports = False


class Functorch(Sound):
    options = {"grad_sample_mode": "functorch"}


class Ghost(Sound):
    options = {"grad_sample_mode": "ghost"}


class PerLayer(Sound):
    clip, options = [0.5] * 4, {"clipping": "per_layer"}


class Adaptive(Sound):
    options = {
        "clipping": "adaptive",
        "target_unclipped_quantile": 0.5,
        "clipbound_learning_rate": 0.2,
        "min_clipbound": 0.1,
        "max_clipbound": 10.0,
        "unclipped_num_std": 4.0,
    }


class AdaptiveGhost(Ghost):
    engine, rows, batch = PrivacyEngineAdaptiveClipping, 500, 100

    def batches(self, loader):
        self.criterion.criterion = nn.CrossEntropyLoss(reduction="none")
        return nullcontext(loader)


class SplitBatches(Sound):
    def batches(self, loader):
        return BatchMemoryManager(data_loader=loader, max_physical_batch_size=7, optimizer=self.optimizer)


class FrozenBackbone(Sound):
    @staticmethod
    def network():
        return nn.Sequential(nn.Linear(200, 500).requires_grad_(False), nn.Tanh(), nn.Linear(500, 4))


class Decaying(Sound):
    """The noise falls in every step, to less than half."""

    def batches(self, loader):
        gamma = 0.4 ** (1 / (len(loader) * self.rounds))
        self.optimizer.noise_multiplier = 2.5 * gamma ** (len(loader) * (self.round - 1))
        self.schedule = ExponentialNoise(self.optimizer, gamma=gamma)
        return nullcontext(loader)

    def step(self):
        self.optimizer.step()
        self.schedule.step()


class Unequal(Sound):
    """The client with the fewest steps has the highest rate, and spends most."""

    def data(self):
        self.rows = (200, 40)[self.partition % 2]
        return super().data()


class PublicRate(Sound):
    def loader(self):
        return DPDataLoader(self.data(), sample_rate=0.2)

    def batches(self, loader):
        self.optimizer.expected_batch_size = 20
        return nullcontext(loader)


class Calibrated(Silent):
    accountant, carries = "rdp", False

    def private(self, engine, **given):
        budget = {"target_epsilon": 2.0, "target_delta": DELTA, "epochs": self.epochs()}
        return engine.make_private_with_epsilon(**given, **budget, max_grad_norm=self.clip)

    def epochs(self):
        return self.rounds


class Shuffled(Sound):
    options = {"poisson_sampling": False}


# Sound programs that an aimed audit could accuse.


class _Own(Sound):
    """With an optimiser of its own."""

    def private(self, engine, **given):
        module, optimizer, loader = super().private(engine, **given)
        settings = {"noise_multiplier": self.noise, "max_grad_norm": self.clip, "expected_batch_size": self.batch}
        own = self.Optimizer(self.plain, **settings)
        own.attach_step_hook(optimizer.step_hook)
        return module, own, loader


class SkipsSteps(_Own):
    """A release of zeros has no cosine."""

    class Optimizer(DPOptimizer):
        def scale_grad(self):
            super().scale_grad()
            kept = float(torch.rand(()) < 0.5)
            for parameter in self.params:
                parameter.grad *= kept


class DrawsAhead(_Own):
    """A step's noise is drawn before it begins."""

    @staticmethod
    def network():
        return nn.Sequential(nn.AvgPool1d(4), nn.Linear(50, 4))

    class Optimizer(DPOptimizer):
        def zero_grad(self, set_to_none=False):
            super().zero_grad(set_to_none)
            self.drawn = [torch.randn_like(parameter) for parameter in self.params]

        def add_noise(self):
            for parameter, noise in zip(self.params, self.drawn, strict=True):
                parameter.grad = parameter.summed_grad + self.noise_multiplier * self.max_grad_norm * noise


class CountsSteps(_Own):
    """Its schedule follows a counter that every replay would move."""

    taken = {}

    class Optimizer(DPOptimizer):
        def add_noise(self):
            CountsSteps.taken[id(self)] = taken = CountsSteps.taken.get(id(self), 0) + 1
            self.noise_multiplier = 2.0 if taken <= 4 else 1.0
            super().add_noise()

    def private(self, engine, **given):
        self.taken.clear()
        return super().private(engine, **given)


class Unreplayable(_Own):
    class Optimizer(DPOptimizer):
        def add_noise(self):
            self.generator = torch.Generator()
            self.generator.seed()
            super().add_noise()


class Budget(Sound):
    """After two rounds a client has spent its budget, and sends the model back."""

    def trained(self, arrays):
        return super().trained(arrays) if self.round <= 2 else arrays


class OneWeakStep(Sound):
    def step(self):
        self.optimizer.noise_multiplier = 3.0 if hasattr(self, "begun") or self.round > 1 else 1.0
        self.begun = True
        self.optimizer.step()


class NewDataEachRound(Sound):
    """Each record serves one round, so one round's ε is the run's."""

    rows, carries = 1000, False

    def data(self):
        return Subset(super().data(), range(100 * (self.round - 1), 100 * self.round))


class DrawnInAdvance(Silent):
    """Poisson batches, of which a list favours some records by chance."""

    def batches(self, loader):
        return nullcontext(DataLoader(loader.dataset, batch_sampler=list(loader.batch_sampler)))


class SampledClients(Silent):
    fraction = 0.25


class SamplesByHand(Sound):
    """One step a round, on a secret Poisson sample that make_private takes for all the data."""

    options = {"poisson_sampling": False, "loss_reduction": "sum"}

    def loader(self):
        drawn = (torch.rand(self.rows) < 0.2).nonzero().flatten().tolist()
        return DataLoader(Subset(self.data(), drawn), self.rows)

    def private(self, engine, **given):
        module, optimizer, loader = super().private(engine, **given)
        optimizer.attach_step_hook(engine.accountant.get_optimizer_hook_fn(sample_rate=0.2))
        return module, optimizer, loader


class Lipschitz(Silent):
    """No gradient is longer than 2, and nothing clips."""

    clip, noise = 1e8, 3e-8

    @staticmethod
    def network():
        return nn.Linear(200, 4)

    def data(self):
        features, labels = super().data().tensors
        return TensorDataset(nn.functional.normalize(features), labels)


# Faults


class Restarted(Sound):
    carries = False


class AsksTooEarly(Silent):
    def private(self, engine, **given):
        if self.round > 1:
            engine.get_epsilon(DELTA)
        return super().private(engine, **given)


class CalibratedForOneRound(Calibrated):
    def epochs(self):
        return 1


class Weighted(Shuffled):
    def loader(self):
        return DataLoader(self.data(), self.batch, sampler=WeightedRandomSampler([20.0] + [1.0] * 99, 100))


class OldLoader(Sound):
    def batches(self, loader):
        return nullcontext(self.given)


class HigherRate(Sound):
    def batches(self, loader):
        loader.batch_sampler.sample_rate = 0.4
        return nullcontext(loader)


class GhostNorm(Ghost):
    def batches(self, loader):
        self.module.max_grad_norm = 3.0
        return nullcontext(loader)


class HalfNoise(_Own):
    class Optimizer(DPOptimizer):
        def add_noise(self):
            for parameter in self.params:
                parameter.grad = parameter.summed_grad + torch.randn_like(parameter) * self.noise_multiplier / 2


class OneBadClient(GhostNorm):
    def batches(self, loader):
        return super().batches(loader) if self.partition == 1 else nullcontext(loader)


class SeedsEachRound(Sound):
    def private(self, engine, **given):
        return super().private(engine, **given, noise_generator=torch.Generator().manual_seed(7))


class SeedsByRound(Sound):
    def private(self, engine, **given):
        return super().private(engine, **given, noise_generator=torch.Generator().manual_seed(self.round))


class SeedsSampler(Sound):
    def loader(self):
        return DataLoader(self.data(), self.batch, generator=torch.Generator().manual_seed(7))


class RandomSplit(Sound):
    def data(self):
        return Subset(super().data(), torch.randperm(self.rows)[:80].tolist())


class Oversampled(Sound):
    def data(self):
        return Subset(super().data(), [*range(80), *[0] * 20])


class KeepsSomeRecords(Restarted):
    rows = 1000

    def data(self):
        return Subset(super().data(), [*range(10), *range(100 * self.round, 100 * self.round + 90)])


class TrainsOnAfterwards(Sound):
    def trained(self, arrays):
        model, (features, labels) = self.network(), self.data().tensors
        model.load_state_dict(super().trained(arrays))
        nn.functional.cross_entropy(model(features), labels).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        return model.state_dict()


class ClipsByTheBatch(Sound):
    def step(self):
        lengths = sum(one.flatten(1).square().sum(1) for one in self.optimizer.grad_samples).sqrt()
        self.optimizer.max_grad_norm = float(lengths.mean())
        self.optimizer.step()


class RateByTheBatch(Sound):
    def step(self):
        self.plain.param_groups[0]["lr"] = 0.1 * float(self.optimizer.grad_samples[0].std())
        self.optimizer.step()


class Jittered(Restarted):
    def data(self):
        features, labels = super().data().tensors
        return TensorDataset(features + 0.01 * self.round, labels)


class Quiet(Silent):
    noise, batch = 0.1, 100


class LiveBatchNorm(Sound):
    """A frozen batch norm still keeps the mean of the records."""

    @staticmethod
    def network():
        return nn.Sequential(nn.BatchNorm1d(200).requires_grad_(False), nn.Linear(200, 4))


class OwnBatches(Sound):
    def batches(self, loader):
        return nullcontext(loader.dataset[torch.rand(self.rows) < 0.2] for _ in range(5))


class PlainOptimiser(Silent):
    def step(self):
        self.plain.step()


class WrappedTwice(Sound):
    kept = Sound.network()

    def model(self):
        return self.kept

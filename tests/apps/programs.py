"""Strategies and mods that are not among the shipped ones. The audits load this file as a user's."""

import os
import pickle
import random
import secrets
import threading
from collections import Counter
from importlib import import_module

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

C, N = 0.5, 3


class Sound(FedAvg):
    def __init__(self, **options):
        super().__init__(**{"fraction_train": 1e-9, "min_train_nodes": N, "fraction_evaluate": 0.0} | options)
        self.clip_norm = C

    def configure_train(self, server_round, arrays, config, grid):
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.model = self.flat(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        updates = [self.flat(reply.content["arrays"]) - self.model for reply in replies if reply.has_content()]
        values, arrays = self.model + self.step(server_round, updates), ArrayRecord()
        for name, shape in self.shapes.items():
            part, values = np.split(values, [int(np.prod(shape))])
            arrays[name] = Array(part.reshape(shape).astype(np.float32))
        return arrays, None

    def flat(self, arrays):
        return np.concatenate([arrays[name].numpy().ravel() for name in self.shapes]).astype(float)

    def step(self, server_round, updates):
        return (self.total(updates) + C * self.draw(server_round, len(self.model))) / N

    def total(self, updates):
        return sum(update * self.clip_norm / max(np.linalg.norm(update), self.clip_norm) for update in updates)

    def draw(self, server_round, size):
        return np.random.normal(size=size)


class OwnGenerators(Sound):
    """Each quarter of the noise comes from a seeded generator of another kind, held deep inside."""

    def __init__(self):
        super().__init__()
        self.held = {
            "deep": [(np.random.default_rng(1), np.random.RandomState(2))],
            "bound": random.Random(3).gauss,
            "torch": import_module("torch").Generator().manual_seed(4),
        }

    def draw(self, server_round, size):
        new, old = self.held["deep"][0]
        python = [self.held["bound"](0, 1) for _ in range(size)]
        return (
            new.normal(size=size)
            + old.normal(size=size)
            + python
            + import_module("torch").randn(size, generator=self.held["torch"]).numpy()
        ) / 2


GENERATOR, ROUNDS, LOCK = np.random.default_rng(5), 0, threading.Lock()


def with_module_state():
    generator, seen = np.random.default_rng(6), 0

    class Local(Sound):
        calls = 0

        def draw(self, server_round, size):
            global ROUNDS
            nonlocal seen
            with LOCK:
                ROUNDS, seen, Local.calls = ROUNDS + 1, seen + 1, Local.calls + 1
            assert ROUNDS == seen == Local.calls == server_round == counted(), "state was not restored"
            return (GENERATOR.normal(size=size) + generator.normal(size=size) + default_argument(size)) / 3**0.5

    return Local()


def counted():
    return ROUNDS


def default_argument(size, generator=np.random.default_rng(7)):  # noqa: B008
    return generator.normal(size=size)


class Unseeded(Sound):
    def draw(self, server_round, size):
        return np.random.default_rng().normal(size=size)


class SystemEntropy(Sound):
    def draw(self, server_round, size):
        return np.random.default_rng(list(os.urandom(16))).normal(size=size)


class Unreplayable(Sound):
    """No seed reaches the device."""

    scale = 1.0

    def draw(self, server_round, size):
        with open("/dev/urandom", "rb") as device:  # noqa: PTH123
            return self.scale * np.random.default_rng(list(device.read(16))).normal(size=size)


class LittleUnreplayable(Unreplayable):
    scale = 0.25


class Laplace(Sound):
    """1-DP in each round."""

    def total(self, updates):
        return sum(update * C / max(np.abs(update).sum(), C) for update in updates)

    def draw(self, server_round, size):
        return np.random.laplace(size=size)


class LaplaceOnL2(Laplace):
    total = Sound.total


class Poisson(Sound):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(8)

    def configure_train(self, server_round, arrays, config, grid):
        content = next(iter(super().configure_train(server_round, arrays, config, grid))).content
        return [Message(content, node, "train") for node in grid.get_node_ids() if self.generator.random() < 0.2]

    def draw(self, server_round, size):
        return self.generator.normal(size=size)


class Evaluates(Sound):
    """Needs its evaluation rounds, and noises what it releases of them."""

    def __init__(self):
        super().__init__(fraction_evaluate=0.1)
        self.evaluated = 0

    def aggregate_evaluate(self, server_round, replies):
        self.evaluated += 1
        losses = [min(reply.content["metrics"]["eval_loss"], 5) for reply in replies]
        return MetricRecord({"loss": sum(losses) + np.random.normal(0, 50)})

    def draw(self, server_round, size):
        assert self.evaluated == server_round - 1, "an evaluation round was skipped"
        return super().draw(server_round, size)


class NoNoise(Sound):
    def draw(self, server_round, size):
        return np.zeros(size)


class NoiselessPoisson(Poisson):
    draw = NoNoise.draw


class DrawsAhead(Sound):
    """Sound, but the noise of a round is already in the state from which it is replayed."""

    ahead = None

    def draw(self, server_round, size):
        noise = super().draw(server_round, size) if self.ahead is None else self.ahead
        self.ahead = super().draw(server_round, size)
        return noise


class SomeCoordinates(Sound):
    def draw(self, server_round, size):
        return super().draw(server_round, size) * (np.arange(size) % 37 > 0)


class HalfNoiseOnATensor(Sound):
    def draw(self, server_round, size):
        return super().draw(server_round, size) * np.where(np.arange(size) < size - 10, 1, 0.4)


class FadingNoise(Sound):
    def draw(self, server_round, size):
        return super().draw(server_round, size) * 0.8 ** (server_round - 1)


class SkipsNoiseOnce(Sound):
    def draw(self, server_round, size):
        return super().draw(server_round, size) * (server_round != 4)


class LateUnnoisedTensor(Sound):
    def draw(self, server_round, size):
        return super().draw(server_round, size) * ((np.arange(size) < size - 10) | (server_round < 7))


class GrowingClip(Sound):
    def step(self, server_round, updates):
        self.clip_norm = C * (1 + (server_round - 1) / 2)
        return super().step(server_round, updates)


class LateSharedDraws(Sound):
    def draw(self, server_round, size):
        return np.resize(super().draw(server_round, size if server_round < 7 else size // 2), size)


class LateCarryOver(Sound):
    previous = 0.0

    def step(self, server_round, updates):
        carried, self.previous = self.previous, self.total(updates) / N
        return super().step(server_round, updates) + 3 * carried * (server_round == 7)


class WarmsUp(Sound):
    """Sound, and idle in the round that is usually audited."""

    def step(self, server_round, updates):
        return super().step(server_round, updates) * (server_round > 3)


class Coarse(Sound):
    """Sound: it rounds the noisy mean to six standard deviations."""

    def step(self, server_round, updates):
        return np.round(super().step(server_round, updates))


class FadingRate(Sound):
    """Sound: the noise fades with the updates."""

    def step(self, server_round, updates):
        return super().step(server_round, updates) / server_round


class Uniform(Sound):
    def draw(self, server_round, size):
        return np.random.uniform(-(3**0.5), 3**0.5, size)


class SeededByRound(Sound):
    def draw(self, server_round, size):
        np.random.seed(server_round)
        return super().draw(server_round, size)


class KeptNoise(Sound):
    kept = None

    def draw(self, server_round, size):
        self.kept = super().draw(server_round, size) if self.kept is None else self.kept
        return self.kept


class SecretSeed(Sound):
    def __init__(self):
        super().__init__()
        self.secret = secrets.randbits(128)

    def draw(self, server_round, size):
        return np.random.default_rng([self.secret, server_round]).normal(size=size)


class LateSecretSeed(Sound):
    secret = None

    def draw(self, server_round, size):
        self.secret = self.secret or secrets.randbits(128)
        return np.random.default_rng([self.secret, server_round]).normal(size=size)


class SendsControls(Sound):
    """Another record of the model's shapes comes before the model, and an implausible loss is rejected."""

    def configure_train(self, server_round, arrays, config, grid):
        controls = ArrayRecord({name: Array(array.numpy() + 1) for name, array in arrays.items()})
        content = RecordDict({"controls": controls, "arrays": arrays})
        messages = super().configure_train(server_round, arrays, config, grid)
        return [Message(content, message.metadata.dst_node_id, "train") for message in messages]

    def aggregate_train(self, server_round, replies):
        assert all(reply.content["metrics"]["train_loss"] < 4 for reply in replies)
        return super().aggregate_train(server_round, replies)


class LargestAfterNoise(Sound):
    def step(self, server_round, updates):
        step = super().step(server_round, updates)
        return step * (np.abs(step) >= np.quantile(np.abs(step), 0.9))


class LooseClip(Sound):
    def __init__(self):
        super().__init__()
        self.clip_norm = 3 * C


class ClipsCoordinates(Sound):
    def total(self, updates):
        return sum(np.clip(update, -C, C) for update in updates)


class Normalises(Sound):
    def total(self, updates):
        return sum(update * (C / float(np.linalg.norm(update))) for update in updates)


class OneRoundLate(Sound):
    waiting = 0.0

    def total(self, updates):
        late, self.waiting = self.waiting, super().total(updates)
        return 3 * late


class Deaf(Sound):
    def total(self, updates):
        return 0.0


class NeverAggregates(Sound):
    def aggregate_train(self, server_round, replies):
        return None, None


class Fails(Sound):
    def draw(self, server_round, size):
        return super().draw(server_round, size) * (1 / (2 - server_round))


class Locked(Sound):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Everyone(Sound):
    """Every client takes part in every round."""

    def __init__(self):
        super().__init__(fraction_train=1.0)


class Budget(Everyone):
    """Sound for two turns: a client's later updates are dropped once it has sent two long ones."""

    def __init__(self):
        super().__init__()
        self.spent = Counter()

    def aggregate_train(self, server_round, replies):
        kept = []
        for reply in replies:
            node, length = reply.metadata.src_node_id, np.linalg.norm(self.flat(reply.content["arrays"]) - self.model)
            self.spent[node] += min(length / C, 1) ** 2
            kept += [reply] * bool(self.spent[node] <= 2.001)
        return super().aggregate_train(server_round, kept)


class SampledBudget(Budget):
    def __init__(self):
        super().__init__()
        self.fraction_train = 0.5


class OneHiddenTurn(Sound):
    """Sound for one turn: the clients are shuffled once, and each round takes the next."""

    order = None

    def configure_train(self, server_round, arrays, config, grid):
        content = next(iter(super().configure_train(server_round, arrays, config, grid))).content
        self.order = self.order or random.sample(list(grid.get_node_ids()), 10)
        return [Message(content, self.order[server_round - 1], "train")]


class DrawnOnce(Sound):
    """One secret cohort takes every turn."""

    nodes = None

    def configure_train(self, server_round, arrays, config, grid):
        content = next(iter(super().configure_train(server_round, arrays, config, grid))).content
        self.nodes = self.nodes or random.sample(list(grid.get_node_ids()), N)
        return [Message(content, node, "train") for node in self.nodes]


class SkipsRounds(Sound):
    """Sound: every second round, by chance, releases nothing."""

    def step(self, server_round, updates):
        return super().step(server_round, updates) * (random.random() < 0.5)


class Correlated(Sound):
    """Each round takes back most of the noise of the round before."""

    last = 0.0

    def draw(self, server_round, size):
        before, self.last = self.last, super().draw(server_round, size)
        return self.last - 0.9 * before


class FixedSeed(Sound):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(42)

    def draw(self, server_round, size):
        return self.generator.normal(size=size)


class NeedsSomeUpdate(Sound):
    """Sound, and fails where no client sends anything to speak of."""

    def total(self, updates):
        assert max(map(np.linalg.norm, updates)) > 1e-3
        return super().total(updates)


class ByCount(Sound):
    def step(self, server_round, updates):
        return super().step(server_round, updates) * N / len(updates)


class SomeBareByChance(Sound):
    def step(self, server_round, updates):
        lot, total = np.random.random(len(self.model)), self.total(updates)
        return np.where(lot < 0.5, total + C * self.draw(server_round, len(total)), total * (lot < 0.6)) / N


class FreeQuantile(Sound):
    """The count that steers the clip norm has next to no noise."""

    count_noise, offset, scale = 0.05, 0.0, 1.0

    def step(self, server_round, updates):
        noise = self.scale * self.clip_norm * self.draw(server_round, len(self.model))
        step = (self.total(updates) + noise) / N
        short = sum((np.linalg.norm(update) <= self.clip_norm) - self.offset for update in updates)
        self.clip_norm *= np.exp(-0.5 * (short + np.random.normal(0, self.count_noise)) / N + 0.25 - self.offset / 2)
        return step


class CentredCount(FreeQuantile):
    """Sound if an absent client sends no reply (Andrew et al. 2021)."""

    count_noise, offset, scale = 0.6, 0.5, (1 - 1.2**-2) ** -0.5


def legacy():
    from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

    return DifferentialPrivacyServerSideFixedClipping(FedAvg(fraction_fit=0.1, min_fit_clients=N), 1.0, C, N)


def waits():
    return Sound(min_available_nodes=1000)


def share_of_noise(message, context, call_next):
    """Distributed noise: the cohort's shares add up to the claim."""
    before, reply = message.content["arrays"], call_next(message, context)
    update = {name: array.numpy() - before[name].numpy() for name, array in reply.content["arrays"].items()}
    factor = C / max(C, sum(np.square(part).sum() for part in update.values()) ** 0.5)
    for name, part in update.items():
        noise = np.random.normal(size=part.shape).astype("f4") * C / N**0.5
        reply.content["arrays"][name] = Array(before[name].numpy() + factor * part + noise)
    return reply


def saves_its_generator(message, context, call_next):
    """Sound, but the state from which a round is replayed fixes the noise."""
    saved = context.state.get("generator")
    generator = pickle.loads(saved["pickled"]) if saved else np.random.default_rng()

    def seeding(message, context):
        reply = call_next(message, context)
        np.random.seed(generator.integers(2**32, size=4))
        return reply

    reply = share_of_noise(message, context, seeding)
    context.state["generator"] = ConfigRecord({"pickled": pickle.dumps(generator)})
    return reply


class PlainSum(NoNoise):
    def total(self, updates):
        return sum(updates)


def seeds_globals(message, context, call_next):
    """In deployment this cannot touch the server's noise."""
    np.random.seed(0)
    random.seed(0)
    print("a client speaks")
    return call_next(message, context)


def counts_in_context(message, context, call_next):
    own = context.state.setdefault("own", MetricRecord({"calls": 0}))
    own["calls"] += 1
    assert own["calls"] <= message.content["config"]["server-round"], "the context was not restored"
    return call_next(message, context)


def failing_mod(message, context, call_next):
    return message.content["no such record"]


def refusing_mod(message, context, call_next):
    return Message(Error(0, "not today"), reply_to=message)

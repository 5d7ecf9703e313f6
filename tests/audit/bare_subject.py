"""A subject that is one noisy vector a round, so that the whole aimed method can run on thousands of seeds."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from fedsemi.audit.methods.aimed.method import Aimed
from fedsemi.audit.methods.insertions import Insertions
from fedsemi.core.auditor import Auditor
from fedsemi.core.insertion import Insertion
from fedsemi.core.records import Claim
from fedsemi.core.subject import Participation, Rate, TrainingRun
from fedsemi.runner.analysis import Analyst
from fedsemi.runner.blocks import Block, run_block

CPU, DELTA = torch.device("cpu"), 1e-5


def gaussian(sums, round_, rng):
    return sums + rng.normal(*sums.shape)


@dataclass
class BareStep:
    release: object
    round: int
    sizes: list
    seconds: float = 1e-6

    def batch_size(self, device_type):
        return 256

    def views(self, directions, pairs, rng):
        sums = torch.zeros(pairs, sum(self.sizes)) if directions is None else directions
        return self.release(sums, self.round, rng.child("server"))


class BareRun(TrainingRun):
    """`release` gets the sums of updates that are clipped to 1."""

    remembers_canary = False

    def __init__(self, release, sizes, seed, rounds, rate):
        self.release, self.sizes, self.rate, self.auditor = release, sizes, rate, Auditor()
        self.auditor.seed, self.auditor.device, self.auditor.rounds = seed, CPU, rounds

    def step(self, round_, observer, returning):
        return BareStep(self.release, round_, self.sizes)

    def participation(self, observer):
        draws = 10**6
        hits = int(np.random.default_rng(self.auditor.seed).binomial(draws, self.rate))
        return Participation([*range(1, self.auditor.rounds + 1)], Rate(hits, draws) if self.rate < 1 else None)


@dataclass
class InMemory:
    seed: int

    def stage(self, title, total=None):
        return nullcontext(lambda steps: None)

    def chosen_once(self, name, choose):
        return choose()

    def complete(self, job, count, title, ahead=0):
        return run_block(job.experiment(), Block(self.seed, job.folder, job.purpose, 0, count, count), CPU)


def audit_bare(release, sizes, seed, claim, pairs=200, rounds=1, rate=1.0, run_epsilon=None):
    """The readings of round 1 and, where its ε is claimed, of the whole run."""
    stated = Claim(epsilon=claim.epsilon(DELTA), delta=DELTA, unit="client", neighbours="add-remove", covers="round")
    method = Aimed(stated, run_epsilon, Insertions([Insertion((1,))], None, rounds), "models", pairs)
    analyst = Analyst(claim.curve(), stated, 0.95, 1, method.tests_run, 1.0)
    found = method.evidence(BareRun(release, sizes, seed, rounds, rate), InMemory(seed), lambda found: False)
    return [analyst.read(evidence, None) for (evidence,) in found]

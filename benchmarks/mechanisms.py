"""`blt`, `banded` and `skellam` on the reference job. Name parts to run only those."""

from tempfile import TemporaryDirectory

import torch
from common import CPU, best_times, parts_of, prepared, print_table, run_parts

import fedsemi
from fedsemi.core.mechanism import Sums
from fedsemi.core.rng import Rng

NEW = ("blt", "banded", "skellam")
# One local step, since neither an aimed pair nor the cost of a replay depends on the clients' training.
QUICK = {"training.local_steps": 1, "audit.reference_size": 20, "compute.workers": 0, "audit.rounds": [10]}


def settings(mechanism: str, epsilon: float = 3) -> dict:
    own = {"data.source": "fashion-mnist", "privacy.mechanism": mechanism, "privacy.target_epsilon": epsilon}
    return QUICK | own


def errors() -> None:
    """The root mean square of the noise on the running sum of updates, over that of `ftrl` at the same ε."""

    def error(name: str, rounds: int, separation: int) -> float:
        run = {"training.rounds": rounds, "training.clients_per_round": 100 // separation}
        mechanism = parts_of(settings(name) | run, {}).subject.mechanism
        rng, memory, total, squares = Rng(CPU, 0), {}, 0, 0.0
        for round_ in range(1, rounds + 1):
            release = mechanism.release(Sums(torch.zeros(1, 20_000), torch.ones(1)), round_, memory, rng)
            memory, total = release.memory, total + release.mean
            squares += float(total.square().mean())
        return squares**0.5

    runs = ((30, 10), (200, 20), (1000, 100))
    rows = [[*run, *(error(name, *run) / error("ftrl", *run) for name in NEW[:2])] for run in runs]
    print_table(["Rounds", "Separation", *NEW[:2]], rows)


def shares() -> None:
    def row(name: str, epsilon: float) -> list:
        with TemporaryDirectory() as folder:
            overrides = settings(name, epsilon) | {
                "audit.attacks": ["aimed"],
                "audit.pairs": 1000 if name == "skellam" else 200,
            }
            result = fedsemi.run({}, folder, overrides=overrides)
        training = result.training
        return [name, epsilon, result.epsilon_lower / result.claim.epsilon, training.epsilon_lower / training.epsilon]

    print_table(["", "Target ε", "One round", "The whole run"], (row(name, at) for name in NEW for at in (1, 8)))


def replays() -> None:
    """A trial of `semi`, with its honest clients and its score, over drawing the noise of the rounds that it plays."""

    def row(name: str) -> list:
        parts = parts_of(settings(name), {})
        mechanism, rng = parts.subject.mechanism, Rng(CPU, 0)
        rounds = mechanism.windows(10)[0].rounds[-1] - 9
        with prepared(parts, 10) as (both, _):
            count, size = both.batch_size("cpu"), mechanism.dimensions

            def draw() -> None:
                for _ in range(2 * rounds):
                    mechanism.noise(torch.full((count,), 10), size, rng) if name == "skellam" else rng.normal(
                        count, size
                    )

            times = best_times({"trials": lambda: both.run(0, count, rng), "noise": draw})
        return [name, rounds, 1000 * times["trials"] / (2 * count), times["trials"] / times["noise"]]

    print_table(["", "Rounds played", "One trial (ms)", "× its noise"], map(row, NEW))


if __name__ == "__main__":
    run_parts(errors, shares, replays)

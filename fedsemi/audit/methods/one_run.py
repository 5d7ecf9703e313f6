"""The `one-run` game: many canary clients in one training run, each included by a fair coin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsemi.audit.attacks.semi import mixed, step_sums, total, windows
from fedsemi.audit.canaries.natural import ordinary_clients
from fedsemi.audit.canaries.update import oversized_norm, quiet_directions
from fedsemi.audit.canary import Canary, unit_weights
from fedsemi.core.insertion import Insertion, released_rounds
from fedsemi.audit.observer import Briefing, Releases
from fedsemi.audit.study import Study
from fedsemi.simulator.evaluation import Quality, evaluate
from fedsemi.simulator.honest import FreshTraining, train_many
from fedsemi.simulator.mechanisms.plain import Plain
from fedsemi.core.sampling import Cohort
from fedsemi.simulator.system import State
from fedsemi.core.updates import Updates, norms_of

_MOST_ORTHOGONAL = 2_000
_KEPT_VALUES = 2**26


@dataclass(frozen=True)
class OneRun:
    scores: NDArray[np.float64]
    included: NDArray[np.bool_]
    quality: Quality
    """Of the last model of the run with the canaries."""


class _Canaries:
    """The canary clients. Each has one round, or under `sampled` is drawn in every round like any client."""

    def __init__(self, trunk: Study, insertion: Insertion) -> None:
        self._trunk, self._insertion, system = trunk, insertion, trunk.system
        self._system, self.count = system, trunk.scenario.audit.canaries
        self._all = torch.arange(self.count, device=system.device)
        self.included = system.rng("coins").uniform(self.count) < 0.5
        # They are needed twice, for training and for scoring.
        kept = None if self.count * system.model.size <= _KEPT_VALUES else 1
        self._directions = lru_cache(kept)(self._make_directions)
        self._data = None
        self.rows = torch.full_like(self._all, trunk.split.clients.mean_size)
        if trunk.scenario.canary.kind != "update":
            self._data = ordinary_clients(trunk, self.count)
            self.rows = self._data.sizes

    def eligible(self, round_: int) -> Tensor:
        rounds = self._insertion.rounds
        if self._insertion.kind == "sampled":
            return self._all
        return self._all[rounds.index(round_) :: len(rounds)] if round_ in rounds else self._all[:0]

    def chance(self) -> float:
        sampler = self._system.sampler
        return sampler.rate * (1 - sampler.dropout) if self._insertion.kind == "sampled" else 1.0

    def units(self, round_: int, state: State, chosen: Tensor | slice) -> Tensor:
        """The unclipped updates of those `chosen` among the round's eligible canaries. A slice may share memory."""
        if self._data is None:
            sampled = self._insertion.kind == "sampled"
            return self._directions(self._insertion.spaced(1)[0] if sampled else round_)[chosen]
        members = self.eligible(round_)[chosen]
        return train_many(self._system, self._system.local, state, self._data, members, self._trunk.threads, None)

    def _make_directions(self, round_: int) -> Tensor:
        count, size = len(self.eligible(round_)), self._system.model.size
        directions = self._system.rng("canaries", round_).normal(count, size)
        # With many dimensions to each canary and client, random directions are quiet and orthogonal enough.
        crowded = size < max(25 * count, 500 * self._system.sampler.size)
        if crowded and 2 * count <= size:
            directions = quiet_directions(self._trunk, round_, directions)
        # Orthogonal canaries do not blur one another.
        if crowded and count <= min(size, _MOST_ORTHOGONAL):
            directions = torch.linalg.qr(directions.T).Q.T.contiguous()
        return directions.mul_(oversized_norm(self._trunk, round_) / directions.norm(dim=1, keepdim=True))


def play_one_run(trunk: Study, insertion: Insertion, advance: Callable[[], None]) -> OneRun:
    """`advance` is called twice for each round: once as it is trained, and once as it is scored."""
    system, last = trunk.system, trunk.scenario.training.rounds
    canaries, rng = _Canaries(trunk, insertion), system.rng("one-run")
    # Absent, a canary keeps its seat and sends a null update, or under `replace` the opposite one.
    signs = torch.where(canaries.included, 1.0, -1.0 if trunk.scenario.replaces else 0.0)

    def send(state: State, cohort: Cohort) -> list[Updates]:
        groups = [FreshTraining(system).updates(state, cohort, rng)]
        eligible = canaries.eligible(state.round + 1)
        chosen = (rng.uniform(len(eligible)) < canaries.chance()).nonzero()[:, 0]
        if len(chosen):
            table = canaries.units(state.round + 1, state, chosen).mul_(signs[eligible[chosen], None])
            seats = torch.ones_like(chosen, dtype=torch.bool)[None]
            groups.append(Updates.packed(table, seats, canaries.rows[eligible[chosen]][None]))
        advance()
        return groups

    start = trunk.state_after(0)
    states = [start, *system.play(start, last, 1, send, rng)]
    quality = evaluate(system, states[-1].parameters, trunk.split.test, "of the run with canaries")
    scores = _score(Study(system, trunk.split, states.__getitem__, trunk.threads, revisits=False), canaries, advance)
    return OneRun(scores.cpu().numpy(), canaries.included.cpu().numpy(), quality)


def _score(study: Study, canaries: _Canaries, advance: Callable[[], None]) -> Tensor:
    """Each canary's `semi` score, from the released models alone. The coins play no part."""
    system, last = study.system, study.scenario.training.rounds
    released = released_rounds(study.scenario, 1, last)
    seen = Releases(released, [study.state_after(round_).parameters for round_ in released])
    # With a null canary, the windows are centred on the honest sum alone.
    briefing = Briefing(study, Canary(1, vector=torch.zeros_like(seen.values[0])), released, own_models=False)
    sums = step_sums(briefing, set(range(len(released) - 1)), study.reference(1).law.gain)(seen)
    scores, chance = canaries.rows.new_zeros(canaries.count, dtype=torch.float64), canaries.chance()
    expected = 0.0 if study.scenario.replaces else chance / 2
    for round_ in range(1, last + 1):
        advance()
        if not len(eligible := canaries.eligible(round_)):
            continue
        state = study.seen_before(round_)
        units = canaries.units(round_, state, slice(None))
        # The table is large, so its weights are applied to what is computed from it.
        weights = unit_weights(system, units, canaries.rows[eligible], state.mechanism)[:, 0]
        # Without privacy, the canaries' seats count in the divisor too.
        seats = chance * float(weights.sum()) if isinstance(system.mechanism, Plain) else 0.0
        dilution = 1 + seats / system.mechanism.divisor
        others = expected * weights @ units
        # Beyond one canary a dimension, they must overlap, and the others act as noise.
        blur = 0.0
        if len(eligible) > _MOST_ORTHOGONAL:
            blur = float((weights * norms_of(units)).square().sum()) * chance / 2 / system.model.size
        ratios, distances = torch.zeros_like(weights), torch.zeros_like(weights)
        for window in windows(briefing, round_):
            pair = replace(window.pair, noise=window.pair.noise + blur)
            (whitened,) = pair.solve(dilution * total(sums[step] for step in window.steps) - window.centre - others)
            distance = weights.square() * pair.distance(units)
            # `others` took off the expected part of each canary's own unit too.
            ratios += weights * (units @ whitened) + (expected - 0.5) * distance
            distances += distance
        scores[eligible] += mixed(ratios, chance, distances if study.scenario.replaces else None)
    return scores

"""The one-run method: many canary clients in one training run, each included by a fair coin."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fedsemi.audit.attacks.semi import mixed, window_laws
from fedsemi.audit.canaries.update import oversized_norm, quiet_directions
from fedsemi.audit.methods.scores import refuse_if_blind, roc_figures, tie_seed
from fedsemi.core.attack import Observer
from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary
from fedsemi.core.insertion import Insertion
from fedsemi.core.method import Evidence, MayStop
from fedsemi.core.releases import Releases, weighted_sum
from fedsemi.core.subject import TrainingRun
from fedsemi.core.updates import norms_of
from fedsemi.core.workspace import Advance, Arrays, Workspace
from fedsemi.stats.one_run import CanaryScores

# Making more than these orthogonal costs more than the rest of the audit.
_MOST_ORTHOGONAL = 2_000
# With this many dimensions to each canary, and to each client, random directions are quiet and orthogonal enough.
_ROOM_FOR_A_CANARY, _ROOM_FOR_A_CLIENT = 25, 500
# 256 MiB of canaries are kept between training and scoring; more are drawn again.
_KEPT_VALUES = 2**26


@dataclass(frozen=True)
class OneRun:
    canary: Canary
    count: int
    insertion: Insertion
    rows = 1
    tests_run = False

    @property
    def work(self) -> dict[str, Any]:
        return {"canaries": self.count}

    def evidence(self, run: TrainingRun, workspace: Workspace, may_stop: MayStop) -> Iterator[list[Evidence]]:
        last = run.auditor.rounds
        with workspace.stage(f"One run with {self.count:,} canaries", 2 * last, trials=True) as advance:
            canaries = _Canaries(self, run)
            joined = run.with_clients(lambda round_, model: canaries.sent(round_, model, advance))
            scores = _scores(joined.auditor, canaries, advance).cpu().numpy()
        included, quality = canaries.included.cpu().numpy(), joined.quality(last)
        stored: Arrays = {"semi.absent": scores[~included], "semi.present": scores[included]}
        refuse_if_blind(stored, "the run")
        statistics = CanaryScores(scores, included, tie_seed(run.auditor.seed, "semi", None))
        accuracy = quality.accuracy if quality else None
        figures = roc_figures(statistics.absent, statistics.present) | {"accuracy": accuracy}
        training = {"accuracy_with_canaries": accuracy}
        yield [Evidence("semi", None, statistics, stored, figures=figures, training=training)]


class _Canaries:
    """The canary clients. Each has one round, or under `sampled` is drawn in every round like any client."""

    def __init__(self, method: OneRun, run: TrainingRun) -> None:
        auditor = self._auditor = run.auditor
        self._insertion, self.count, self._sampled = method.insertion, method.count, method.insertion.kind == "sampled"
        self._all, self._sampling = torch.arange(self.count, device=auditor.device), auditor.rng("canaries' sampling")
        self.included = auditor.rng("coins").uniform(self.count) < 0.5
        # Absent, a canary keeps its seat and sends a null update, or under `replace` the opposite one.
        self._signs = torch.where(self.included, 1.0, -1.0 if auditor.replaces else 0.0)
        self.chance = auditor.sampling_rate if self._sampled else 1.0
        kept = None if self.count * auditor.dimensions <= _KEPT_VALUES else 1
        self._directions = lru_cache(kept)(self._make_directions)
        self._data = method.canary.clients(auditor, run.candidates, self.count)
        self.rows = torch.full_like(self._all, auditor.canary_rows) if self._data is None else self._data.sizes

    def eligible(self, round_: int) -> Tensor:
        rounds = self._insertion.rounds
        if self._sampled:
            return self._all
        return self._all[rounds.index(round_) :: len(rounds)] if round_ in rounds else self._all[:0]

    def sent(self, round_: int, model: Tensor, advance: Advance) -> tuple[Tensor, Tensor] | None:
        advance(1)
        eligible = self.eligible(round_)
        if not len(chosen := (self._sampling.uniform(len(eligible)) < self.chance).nonzero()[:, 0]):
            return None
        members = eligible[chosen]
        return self.updates(round_, model, chosen).mul_(self._signs[members, None]), self.rows[members]

    def updates(self, round_: int, model: Tensor, chosen: Tensor | slice) -> Tensor:
        """The unclipped updates of those `chosen` among the round's eligible canaries. A slice may share memory."""
        if self._data is None:
            return self._directions(self._insertion.spaced(1)[0] if self._sampled else round_)[chosen]
        return self._auditor.updates(model, self._data, self.eligible(round_)[chosen])

    def _make_directions(self, round_: int) -> Tensor:
        auditor = self._auditor
        count, size = len(self.eligible(round_)), auditor.dimensions
        directions = auditor.rng("canaries", round_).normal(count, size)
        crowded = size < max(_ROOM_FOR_A_CANARY * count, _ROOM_FOR_A_CLIENT * auditor.cohort_size)
        if crowded and 2 * count <= size:
            directions = quiet_directions(auditor, round_, directions)
        # Orthogonal canaries do not blur one another.
        if crowded and count <= min(size, _MOST_ORTHOGONAL):
            directions = torch.linalg.qr(directions.T).Q.T.contiguous()
        return directions.mul_(oversized_norm(auditor, round_) / directions.norm(dim=1, keepdim=True))


def _scores(auditor: Auditor, canaries: _Canaries, advance: Advance) -> Tensor:
    """Each canary's `semi` score, from the released models alone. The coins play no part."""
    released = auditor.released(1, auditor.rounds)
    seen = Releases(released, list(map(auditor.model_after, released)))
    # With a null canary, the windows are centred on the honest sum alone.
    observer = Observer(auditor, Contribution(update=torch.zeros_like(seen.values[0])), released)
    sums = auditor.sums(released, set(range(len(released) - 1)), auditor.reference(1).law.gain)(seen)
    scores, chance = canaries.rows.new_zeros(canaries.count, dtype=torch.float64), canaries.chance
    expected = 0.0 if auditor.replaces else chance / 2
    for round_ in range(1, auditor.rounds + 1):
        advance(1)
        if not len(eligible := canaries.eligible(round_)):
            continue
        updates = canaries.updates(round_, auditor.model_before(round_), slice(None))
        # The table is large, so its weights are applied to what is computed from it.
        weights = auditor.weights(round_, updates, canaries.rows[eligible])[:, 0]
        dilution, others = auditor.dilution(chance * float(weights.sum())), expected * weights @ updates
        # Beyond one canary a dimension, they must overlap, and the others act as noise.
        blur = 0.0
        if len(eligible) > _MOST_ORTHOGONAL:
            blur = float((weights * norms_of(updates)).square().sum()) * chance / 2 / auditor.dimensions
        ratios, distances = torch.zeros_like(weights), torch.zeros_like(weights)
        for window in window_laws(observer, round_):
            pair, signal = replace(window.pair, noise=window.pair.noise + blur), window.signal * weights
            total = dilution * weighted_sum(sums, window.steps)
            (whitened,) = pair.solve(total - window.centre - window.signal * others)
            distance = signal.square() * pair.distance(updates)
            # `others` took off the expected part of each canary's own update too.
            ratios += signal * (updates @ whitened) + (expected - 0.5) * distance
            distances += distance
        scores[eligible] += mixed(ratios, chance, distances if auditor.replaces else None)
    return scores

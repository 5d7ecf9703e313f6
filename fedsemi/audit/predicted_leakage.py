"""What `semi` would find of each of the data's own clients, predicted from the training run without a trial.

The attack projects a round's sum on a direction that it takes from the client's update and the reference. Its power is
the client's own projection over the spread of the noise's and of the other clients'. A prediction is no bound.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from fedsemi.audit.attacks.semi import window_laws
from fedsemi.core.attack import Observer
from fedsemi.core.auditor import Contribution
from fedsemi.core.records import Record
from fedsemi.core.shards import Shards
from fedsemi.core.subject import TrainingRun
from fedsemi.stats import Floats
from fedsemi.stats.curves import Gaussian

# 128 MiB of updates at a time.
_VALUES_AT_ONCE = 2**25
# So many updates stand for the rest of the cohort, and give its deviation to about 3%.
_MOST_PEERS = 512
# With no noise and few clients, their spread can vanish. It is then taken as this share of the reference's.
_LEAST_SPREAD = 1e-3
# Each ε takes a root finder, so a large table is interpolated between so many of its values.
_EPSILON_POINTS = 400
# A continuous label is compared by its deciles.
_LABEL_BINS = 10


class PredictedLeakage(Record):
    """Of some clients in some rounds. Tables are clients × rounds."""

    clients: list[int]
    rounds: list[int]
    rows: list[int]
    skew: list[float]
    update_norm: list[list[float]]
    """Before clipping."""
    distance: list[list[float]]
    """The squared Mahalanobis distance between the two worlds."""


def predicted_leakage(
    run: TrainingRun, clients: Tensor, rounds: Sequence[int], horizon: int | None, advance: Callable[[float], None]
) -> PredictedLeakage:
    auditor, shards = run.auditor, run.clients
    found = []
    for round_ in rounds:
        released = auditor.released(round_, auditor.last_round(round_, horizon))
        found.append(_in_round(Observer(auditor, Contribution(data=shards), released), run, clients, round_))
        advance(1)
    norms, distances = (torch.stack(columns, 1).tolist() for columns in zip(*found, strict=True))
    return PredictedLeakage(
        clients=clients.tolist(),
        rounds=list(rounds),
        rows=shards.sizes[clients].tolist(),
        skew=label_skew(shards, auditor.classes)[clients].tolist(),
        update_norm=norms,
        distance=distances,
    )


def predicted_epsilons(distances: Floats, delta: float) -> Floats:
    """The Gaussian reading of each."""
    shifts = np.sqrt(distances)
    known = np.unique(shifts)
    if len(known) > _EPSILON_POINTS:
        known = np.unique(np.quantile(known, np.linspace(0, 1, _EPSILON_POINTS)))
    return np.asarray(np.interp(shifts, known, [Gaussian(shift).epsilon(delta) for shift in known.tolist()]))


def label_skew(shards: Shards, classes: int | None) -> Tensor:
    """The total variation between each client's labels and all clients': from 0, alike, towards 1."""
    labels = shards.labels[shards.rows]
    if classes is None:
        edges = labels.sort().values[torch.arange(1, _LABEL_BINS) * len(labels) // _LABEL_BINS]
        labels, classes = torch.bucketize(labels, edges), _LABEL_BINS
    # Only the labels that a client has can be over their usual share, and a table of all could be huge.
    cells, counts = (
        (shards.everyone.repeat_interleave(shards.sizes) * classes + labels).cpu().unique(return_counts=True)
    )
    usual = labels.cpu().bincount(minlength=classes).double() / len(labels)
    excess = counts.double() / shards.sizes.cpu()[cells // classes] - usual[cells % classes]
    return (cells // classes).bincount(excess.clamp_(min=0), len(shards)).to(labels.device)


def _in_round(observer: Observer, run: TrainingRun, clients: Tensor, round_: int) -> tuple[Tensor, Tensor]:
    """The clients' update norms and distances."""
    auditor, shards = observer.auditor, run.clients
    reference, windows = auditor.reference(round_), window_laws(observer, round_)
    law = reference.law
    sent, peers = run.honest_updates(round_, _MOST_PEERS)
    peer_weights = auditor.weights(round_, sent, shards.sizes[peers])
    # Where the divisor is the weights' own sum, a client also pulls the mean update towards 0 by its weight.
    pull = auditor.dilution(1.0) - 1
    norms, distances = [], []
    for members in clients.split(max(_VALUES_AT_ONCE // max(auditor.dimensions, len(peers)), 1)):
        updates = auditor.updates(auditor.model_before(round_), shards, members)
        norms.append(vector_norm(updates, dim=1))
        weights = auditor.weights(round_, updates, shards.sizes[members])
        updates.mul_(weights)
        shifts = updates - reference.mean if auditor.replaces else updates
        others = (members[:, None] != peers).double()
        others /= others.sum(1, keepdim=True).clamp(min=1)
        signal = variance = others.new_zeros(len(members))
        for window in windows:
            pair, aims = window.pair, window.pair.solve(window.signal * shifts)
            along = (aims @ sent.T).double() * peer_weights.T
            usual = vecdot(along, others)
            along -= law.honest * pull * usual[:, None] / (1 + pull * weights) * peer_weights.T
            mean = vecdot(along, others)
            honest = vecdot((along - mean[:, None]).square(), others) + law.mean_spread / law.spread * mean.square()
            variance = variance + pair.absent * honest + pair.noise * aims.double().square().sum(1)
            signal = signal + window.signal * (vecdot(aims, updates) - auditor.replaces * usual)
        distances.append(torch.where(signal > 0, signal.square() / variance.maximum(_LEAST_SPREAD * signal), 0))
    return torch.cat(norms), torch.cat(distances)

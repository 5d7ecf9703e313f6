"""Which replies follow from Opacus's steps alone."""

import pytest
import torch

from fedsemi.apps.inside.dpsgd.provenance import Provenance

RECEIVED, OTHER = torch.randn(2, 40, 30, generator=torch.Generator().manual_seed(0))


def unexplained(reply, before=0.0, between=0.0):
    provenance, weights = Provenance(), RECEIVED + before * OTHER
    provenance.begin({"w": RECEIVED.numpy()})
    for step in range(2):
        provenance.before_step([weights])
        weights += 0.01 * RECEIVED.roll(step + 1)
        provenance.after_step([weights])
        weights += between * OTHER * (not step)
    return list(provenance.unexplained([("w", reply(weights).numpy())]))


@pytest.mark.parametrize(
    "reply",
    [
        lambda weights: weights,
        lambda weights: weights.half(),
        lambda weights: (RECEIVED - weights) / 0.01,
        lambda weights: 0.3 * weights + 0.7 * RECEIVED,
        lambda weights: RECEIVED,
        torch.zeros_like,
    ],
)
def test_weights_changes_and_mixes_are_explained(reply):
    assert unexplained(reply) == []


def test_any_other_movement_is_not():
    assert unexplained(lambda weights: weights + 1e-4 * OTHER) == ["w"]
    assert unexplained(lambda weights: weights, before=0.01) == ["w"]
    assert unexplained(lambda weights: weights, between=1e-4) == ["w"]


def test_whole_numbers_may_hold_anything_unless_they_are_one_count():
    assert unexplained(lambda weights: (30 * OTHER).to(torch.int8)) == ["w"]
    assert unexplained(lambda weights: OTHER > 0) == ["w"]
    assert unexplained(lambda weights: torch.tensor(2)) == []

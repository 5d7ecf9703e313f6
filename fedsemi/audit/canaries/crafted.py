"""A valid input, optimised so that its clipped update stands out most.

CANIFE (Maddock et al. 2023) does this with inner products; here the measure is the Mahalanobis distance.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsemi.audit.canaries.natural import wrong_labels
from fedsemi.audit.canaries.outlier import Outlier
from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Candidates
from fedsemi.core.errors import InputError
from fedsemi.core.kernels import twice_differentiable
from fedsemi.core.seeds import seeded_globals
from fedsemi.core.shards import Shards

# With steps that shrink from this share of the data's range, an input can cross that range three times.
_ITERATIONS, _FIRST_STEP = 120, 0.05


class Crafted(Outlier):
    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        """The client holds copies of one record. The best real candidate stays in the running."""
        known = auditor.reference_rows()[0]
        if not known.is_floating_point():
            raise InputError('canary.kind: "crafted" needs continuous inputs, and these are tokens. Use "outlier".')
        real, box = super().draw(auditor, candidates, rounds), (known.amin(0), known.amax(0))
        assert real.data is not None
        copies, contenders = real.data.rows.new_zeros(auditor.canary_rows), [real]
        anywhere = torch.lerp(*box, auditor.rng("crafted").uniform(1, *known.shape[1:]).float())
        for features in (real.data.features[:1], anywhere):
            labels = _surprising_label(auditor, rounds[0], features, real.data.labels[:1])
            for round_ in rounds:
                # The reference is trained outside the block, on the usual kernels, as for any other canary.
                auditor.reference(round_)
                with twice_differentiable(), seeded_globals(auditor.seed, "crafted"):
                    features = _optimise(auditor, round_, features, labels, box, _ITERATIONS // len(rounds))
            contenders.append(Contribution(data=Shards(features, labels, copies, copies.new_tensor([0, len(copies)]))))

        def distance(canary: Contribution) -> float:
            return sum(float(auditor.distances(auditor.canary_update(canary, round_), round_)) for round_ in rounds)

        return max(contenders, key=distance)


def _surprising_label(auditor: Auditor, round_: int, features: Tensor, label: Tensor) -> Tensor:
    """A label that the model does not expect keeps the update long enough to be clipped."""
    (outputs,) = auditor.outputs(auditor.model_before(round_), features)
    if auditor.classes is None:
        return wrong_labels(auditor, outputs.reshape(label.shape))
    return outputs.argmin(1) if outputs[0].numel() > 1 else (outputs.reshape(label.shape) < 0).to(label.dtype)


def _optimise(
    auditor: Auditor, round_: int, start: Tensor, labels: Tensor, box: tuple[Tensor, Tensor], iterations: int
) -> Tensor:
    update_of, (low, high) = auditor.differentiable_update(round_, labels), box
    features, best, farthest = start.clone(), start, 0.0
    for iteration in range(iterations):
        with torch.enable_grad():
            distance = auditor.distances(update_of(features.requires_grad_()), round_).sum()
            (ascent,) = torch.autograd.grad(distance, features)
        features = features.detach()
        if float(distance.detach()) > farthest:
            best, farthest = features, float(distance.detach())
        # Signed steps that shrink suit a box, and need no tuning to the gradient's scale.
        stride = _FIRST_STEP * (1 - iteration / iterations) * (high - low)
        features = (features + stride * ascent.nan_to_num().sign()).clamp(low, high)
    return best

"""A valid input, optimised so that its clipped update stands out most.

CANIFE (Maddock et al. 2023) does this with inner products; here the measure is the Mahalanobis distance.
"""

import torch
from torch import Tensor
from torch.func import functional_call

from fedsemi.audit.canaries import outlier
from fedsemi.audit.canaries.natural import wrong_labels
from fedsemi.audit.canary import Canary, unit_training, unit_weights
from fedsemi.core.insertion import Insertion
from fedsemi.audit.study import Study
from fedsemi.errors import InputError
from fedsemi.simulator.batches import Shards
from fedsemi.core.kernels import twice_differentiable
from fedsemi.seeds import seeded_globals

_ITERATIONS = 120
_STEP = 0.05
_MOST_UNROLLED_STEPS = 5


def choose(study: Study, insertion: Insertion) -> Canary:
    """The client holds copies of one record. The best real candidate stays in the running."""
    system, rounds = study.system, insertion.spaced()
    if not system.clients.features.is_floating_point():
        raise InputError('canary.kind: "crafted" needs continuous inputs, and these are tokens. Use "outlier".')
    real = outlier.choose(study, insertion)
    assert real.data is not None
    known = study.split.features[study.split.reference]
    low, high = (torch.as_tensor(edge, device=system.device) for edge in (known.min(0), known.max(0)))
    starts = [
        real.data.features[:1],
        torch.lerp(low, high, system.rng("crafted").uniform(1, *low.shape).float()),
    ]
    rows = 1 if study.scenario.record_level else study.split.clients.mean_size
    copies, label = real.data.rows.new_zeros(rows), real.data.labels[:1]
    contenders = [real]
    for start in starts:
        labels = _surprising_label(study, rounds[0], start, label)
        for round_ in rounds:
            # The reference is trained outside the block, on the usual kernels, as for any other canary.
            study.reference(round_)
            with twice_differentiable(), seeded_globals(study.scenario.seed, "crafted"):
                start = _optimise(study, round_, start, labels, rows, low, high, _ITERATIONS // len(rounds))
        contenders.append(Canary.of_data(Shards(start, labels, copies, copies.new_tensor([0, rows]))))
    return max(
        contenders,
        key=lambda canary: sum(float(study.distances(study.canary_unit(canary, round_), round_)) for round_ in rounds),
    )


def _surprising_label(study: Study, round_: int, features: Tensor, label: Tensor) -> Tensor:
    """A label that the model does not expect keeps the update long enough to be clipped."""
    (outputs,) = study.system.local.trainer.outputs(study.seen_before(round_).parameters, features)
    if study.split.classes is None:
        return wrong_labels(study, outputs.reshape(label.shape))
    return outputs.argmin(1) if outputs[0].numel() > 1 else (outputs.reshape(label.shape) < 0).to(label.dtype)


def _optimise(
    study: Study,
    round_: int,
    start: Tensor,
    labels: Tensor,
    rows: int,
    low: Tensor,
    high: Tensor,
    iterations: int,
) -> Tensor:
    system, state = study.system, study.seen_before(round_)
    model, local = system.model, unit_training(system)
    module = model.instance(state.parameters[0]).eval()
    steps = min(local.schedule.steps(rows), _MOST_UNROLLED_STEPS)
    rate = local.learning_rate * local.schedule.steps(rows) / steps
    features, best, farthest = start.clone(), start, 0.0
    for iteration in range(iterations):
        with torch.enable_grad():
            features.requires_grad_()
            unit = torch.zeros_like(state.parameters, requires_grad=True)
            for _ in range(steps):
                outputs = functional_call(module, model.named((state.parameters + unit)[0]), features)
                (gradient,) = torch.autograd.grad(model.loss(outputs, labels).sum(), unit, create_graph=True)
                unit = unit - rate * gradient
            clipped = unit * unit_weights(system, unit, labels.new_tensor([rows]), state.mechanism)
            distance = study.distances(clipped, round_).sum()
            (ascent,) = torch.autograd.grad(distance, features)
        features = features.detach()
        if float(distance.detach()) > farthest:
            best, farthest = features, float(distance.detach())
        # Signed steps that shrink suit a box, and need no tuning to the gradient's scale.
        stride = _STEP * (1 - iteration / iterations) * (high - low)
        features = (features + stride * ascent.nan_to_num().sign()).clamp(low, high)
    return best

"""Per-example gradients for DP-SGD, left in each parameter's `grad_sample`, where Opacus's optimiser reads them."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsemi.models.model import Loss, Model, trained_parameters

# The usual scale of initial weights, and the share by which two right gradients may differ.
_NUDGE, _ROUNDING = 0.02, 1e-3
# From features, labels and a mask of the real rows.
GradientPass = Callable[[Tensor, Tensor, Tensor], None]


def by_hooks(module: nn.Module, loss: Loss) -> GradientPass:
    """Opacus's hooks: one backward pass for the batch."""
    from opacus import GradSampleModule

    # The hooks work on the outputs' gradients; torch warns that the inputs have none, and that vmap is slow.
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    warnings.filterwarnings("ignore", "There is a performance drop because")
    wrapped = GradSampleModule(module, loss_reduction="sum")

    def sample(features: Tensor, labels: Tensor, mask: Tensor) -> None:
        (loss(wrapped(features), labels) * mask).sum().backward()

    return sample


def row_by_row(module: nn.Module, loss: Loss) -> GradientPass:
    """One backward pass for each row: slow, and right for any module."""
    trained = trained_parameters(module)

    def sample(features: Tensor, labels: Tensor, mask: Tensor) -> None:
        samples = [tensor.new_zeros(len(mask), *tensor.shape) for tensor in trained]
        for row in mask.nonzero()[:, 0].tolist():
            value = loss(module(features[row : row + 1]), labels[row : row + 1]).sum()
            gradients = torch.autograd.grad(value, trained, materialize_grads=True)
            torch._foreach_copy_([part[row] for part in samples], gradients)
        for tensor, part in zip(trained, samples, strict=True):
            tensor.grad_sample = part  # type: ignore[attr-defined]

    return sample


def hooks_agree(model: Model, features: Tensor, labels: Tensor) -> bool:
    """The hooks fail on recurrent layers, and are silently wrong where a weight is used outside its layer or
    rows are not the first dimension. So they are compared with the slow way, away from the starting weights,
    whose zeros can hide a difference."""
    start = model.parameters_of(model.module)
    start = start + _NUDGE * torch.randn(start.shape, generator=torch.Generator().manual_seed(0))

    def gradients(method: Callable[[nn.Module, Loss], GradientPass]) -> list[Tensor]:
        module = model.instance(start).eval()
        sample = method(module, model.loss)
        # Hooks act in training mode only, and dropout must stay off.
        for layer in module.modules():
            layer.training = any(tensor.requires_grad for tensor in layer.parameters(recurse=False))
        sample(features.clone(), labels, torch.ones(len(labels), dtype=torch.bool))
        return [tensor.grad_sample for tensor in trained_parameters(module)]  # type: ignore[attr-defined]

    exact = gradients(row_by_row)
    try:
        return all(
            fast.shape == slow.shape and (fast - slow).norm() <= _ROUNDING * slow.norm() + torch.finfo(slow.dtype).eps
            for fast, slow in zip(gradients(by_hooks), exact, strict=True)
        )
    except Exception:  # Whatever Opacus cannot do, the slow way can.
        return False

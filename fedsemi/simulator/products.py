"""Matrix products by the fastest library that torch has for this CPU.

On AMD processors MKL, torch's default, leaves AVX-512 unused, and oneDNN is twice as fast.
"""

from functools import reduce

import torch
from torch import Tensor

WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_MKL_IS_SLOW = WIDE_VECTORS and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
# A smaller or narrower product does not repay oneDNN's cost for each call.
_LEAST_PRODUCTS, _LEAST_SIDE = 2**21, 24
# oneDNN copies its right matrix, so a long one goes in pieces.
_PIECE = 4096


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices, or of two stacks of them."""
    if not _suits_onednn(left, right):
        return (torch.mm if left.dim() == 2 else torch.bmm)(left, right)
    return _by_onednn(left, right) if left.dim() == 2 else torch.stack(list(map(_by_onednn, left, right)))


def add_products(totals: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """totals += factor · left @ right, for stacks of matrices."""
    if not _suits_onednn(left, right):
        totals.baddbmm_(left, right, alpha=factor)
        return
    for total, *pair in zip(totals, left, right, strict=True):
        total.add_(_by_onednn(*pair), alpha=factor)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    rows, (inner, columns) = left.shape[-2], right.shape[-2:]
    if not _MKL_IS_SLOW or min(rows, inner, columns) < _LEAST_SIDE or rows * inner * columns < _LEAST_PRODUCTS:
        return False
    return left.is_cpu and left.dtype == torch.float32 and not (left.requires_grad or right.requires_grad)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    if right.shape[1] > _PIECE:
        product = left.new_empty(len(left), right.shape[1])
        for piece, columns in zip(product.split(_PIECE, 1), right.split(_PIECE, 1), strict=True):
            piece.copy_(_by_onednn(left, columns))
        return product
    if len(right) > _PIECE:
        return reduce(Tensor.add_, map(_by_onednn, left.split(_PIECE, 1), right.split(_PIECE)))
    # It has only a slow reference kernel for a matrix with gaps between its rows.
    weight = right.mT.contiguous() if right.stride(0) == 1 else right.contiguous().mT
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")

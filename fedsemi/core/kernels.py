"""Which of torch's kernels run. On a GPU its defaults trade precision and repeatability for speed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def use_repeatable_kernels() -> None:
    """Full float32, and the same sums in every run. TF32 keeps 10 bits, so a clipped update could exceed its norm."""
    if not torch.cuda.is_available():
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    _set_precisions("ieee", "ieee", "ieee")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    # A user's layer that has no repeatable kernel still gives valid trials, so it draws a warning alone.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Where warnings are allowed, fused attention keeps its unrepeatable backward pass.
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def kernels_restored() -> Iterator[None]:
    """Undoes `use_repeatable_kernels`, for the program that called fedsemi."""
    if not torch.cuda.is_available():
        yield
        return
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    precisions = [backend.fp32_precision for backend in _float32_backends()]
    search = cudnn.benchmark, cudnn.deterministic
    repeats = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    attention = cuda.mem_efficient_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled()
    try:
        yield
    finally:
        _set_precisions(*precisions)
        cudnn.benchmark, cudnn.deterministic = search
        torch.use_deterministic_algorithms(repeats, warn_only=warns)
        cuda.enable_mem_efficient_sdp(attention[0])
        cuda.enable_flash_sdp(attention[1])
        cuda.enable_cudnn_sdp(attention[2])


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Fused attention has no second derivative, and cuDNN's recurrent layers have not even a first in eval mode."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _float32_backends() -> list[Any]:
    cudnn: Any = torch.backends.cudnn
    return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]


def _set_precisions(*precisions: str) -> None:
    # torch has two sets of switches for this, and raises an error where they disagree.
    torch.backends.cuda.matmul.allow_tf32 = precisions[0] == "tf32"
    torch.backends.cudnn.allow_tf32 = precisions[1] == "tf32"
    for backend, precision in zip(_float32_backends(), precisions, strict=True):
        backend.fp32_precision = precision

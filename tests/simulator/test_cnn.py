"""The built-in CNN's fast layouts against the module itself."""

from functools import partial

import pytest
import torch

from fedsemi.models import cnn

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def outputs_and_gradients(forward, module, images):
    outputs = forward(images)
    return outputs, *torch.autograd.grad(outputs.square().mean(), list(module.parameters()))


@pytest.mark.parametrize("blocked", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 21, 30)])
def test_the_built_in_cnn_in_each_layout(monkeypatch, shape, blocked):
    monkeypatch.setattr(cnn, "_WIDE_VECTORS", blocked)
    torch.manual_seed(0)
    module, images = cnn.Cnn.of(shape, 5), torch.randn(16, *shape).relu()
    quick, plain = (
        outputs_and_gradients(forward, module, images)
        for forward in (partial(cnn.quick_forward, list(module.parameters())), module)
    )
    torch.testing.assert_close(quick, plain, atol=1e-5, rtol=1e-3)

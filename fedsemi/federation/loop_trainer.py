"""One client at a time through autograd, for any module. Under DP-SGD it trains with Opacus."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsemi.federation.batches import Batch
from fedsemi.federation.models import Model
from fedsemi.federation.rng import Rng
from fedsemi.federation.trainer import StepPrivacy


@dataclass(frozen=True)
class LoopTrainer:
    model: Model

    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        return 1

    def descend(
        self,
        start: Tensor,
        batches: Iterable[Batch],
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
    ) -> Tensor:
        (parameters,) = start
        module = self.model.instance(parameters).train()
        with self._seeded_layers(start.device, rng), torch.enable_grad():
            if privacy:
                assert rng is not None
                self._private_steps(module, batches, rate, privacy, rng)
            else:
                self._plain_steps(_channels_last(module), batches, rate)
        return self.model.parameters_of(module)[None]

    @torch.no_grad()
    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        return torch.stack([_channels_last(self.model.instance(row)).eval()(features) for row in parameters])

    def _plain_steps(self, module: nn.Module, batches: Iterable[Batch], rate: float) -> None:
        trained = _trained(module)
        for batch in batches:
            loss = self._summed_loss(module, batch) / batch.divisor[0]
            gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
            with torch.no_grad():
                torch._foreach_add_(trained, gradients, alpha=-rate)

    def _private_steps(
        self, module: nn.Module, batches: Iterable[Batch], rate: float, privacy: StepPrivacy, rng: Rng
    ) -> None:
        from opacus import GradSampleModule
        from opacus.optimizers import DPOptimizer

        # Opacus's hooks work on the outputs' gradients; torch warns that the inputs have none.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        # Not make_private: it takes the sample rate and the divisor from the data, canary included.
        wrapped, trained = GradSampleModule(module, loss_reduction="sum"), _trained(module)
        optimiser = DPOptimizer(
            torch.optim.SGD(trained, lr=rate),
            noise_multiplier=privacy.noise_multiplier,
            max_grad_norm=privacy.clip_norm,
            expected_batch_size=None,
            generator=rng.generator,
        )
        for batch in batches:
            optimiser.expected_batch_size = int(batch.divisor)
            optimiser.zero_grad(set_to_none=True)
            self._summed_loss(wrapped, batch).backward()
            if batch.planted:
                gradient, sampled = batch.planted
                for tensor, part in zip(
                    trained, self.model.named(sampled[:, None] * gradient).values(), strict=True
                ):
                    tensor.grad_sample = torch.cat([tensor.grad_sample, part])  # type: ignore[attr-defined]
            optimiser.step()

    def _summed_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return (self.model.loss(module(batch.features[0]), batch.labels[0]) * batch.mask[0]).sum()

    @contextmanager
    def _seeded_layers(self, device: torch.device, rng: Rng | None) -> Iterator[None]:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=self.model.stochastic):
            if self.model.stochastic:
                torch.manual_seed(rng.seed() if rng else 0)
            yield


def _trained(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.parameters() if tensor.requires_grad]


def _channels_last(module: nn.Module) -> nn.Module:
    """Convolutions and pooling run about twice as fast in this layout, but a module's own `view` would fail."""
    if all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules()):
        for tensor in _trained(module):
            if tensor.dim() == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return module

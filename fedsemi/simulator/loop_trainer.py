"""One client at a time through autograd, for any module. Under DP-SGD it trains with Opacus."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedsemi.core.mechanism import StepPrivacy
from fedsemi.core.rng import Rng
from fedsemi.core.usercode import users_code
from fedsemi.models.cnn import Cnn, quick_forward
from fedsemi.models.model import Model, trained_parameters
from fedsemi.models.own_loss import OwnLoss
from fedsemi.models.per_example import by_hooks, row_by_row
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.trainer import pull, rough_step_seconds


@dataclass(frozen=True)
class LoopTrainer:
    model: Model

    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        return 1

    def step_seconds(self, rows: int, private: bool) -> float:
        return rough_step_seconds(self.model.size, rows, private)

    def descend(
        self,
        start: Tensor,
        batches: Iterable[Batch],
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
        proximal_mu: float = 0.0,
    ) -> Tensor:
        (parameters,) = start
        with self._running(start.device, rng), torch.enable_grad():
            if privacy:
                assert rng is not None
                trained = self._private_steps(parameters, batches, rate, privacy, rng, proximal_mu)
            else:
                trained = self._plain_steps(parameters, batches, rate, proximal_mu)
        return torch.cat([tensor.detach().reshape(1, -1) for tensor in trained], 1)

    @torch.no_grad()
    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        with self._running(features.device, None):
            # One copy serves all rows: copying a module costs more than running it on a canary.
            (forward, trained), results = self._own_copy(parameters[0], training=False), []
            for row in parameters:
                torch._foreach_copy_(trained, list(self.model.named(row).values()))
                results.append(forward(features.clone() if self.model.code else features).clone())
        return torch.stack(results)

    def _plain_steps(self, parameters: Tensor, batches: Iterable[Batch], rate: float, mu: float) -> list[Tensor]:
        forward, trained = self._own_copy(parameters, training=True)
        anchors = self.model.named(parameters).values()
        for batch in batches:
            # A lone client's shuffled batches have no padding.
            loss = self._mean_loss(forward(batch.features[0]), batch.labels[0])
            gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
            pull(trained, anchors, rate * mu)
            with torch.no_grad():
                torch._foreach_add_(trained, gradients, alpha=-rate)
        return trained

    def _private_steps(
        self, parameters: Tensor, batches: Iterable[Batch], rate: float, privacy: StepPrivacy, rng: Rng, mu: float
    ) -> list[Tensor]:
        from opacus.optimizers import DPOptimizer

        module = self.model.instance(parameters)
        module.train()
        # Not make_private: it takes the sample rate and the divisor from the data, canary included.
        sample = (by_hooks if self.model.hooks_work else row_by_row)(module, self.model.loss)
        trained, anchors = trained_parameters(module), self.model.named(parameters).values()
        optimiser = DPOptimizer(
            torch.optim.SGD(trained, lr=rate),
            noise_multiplier=privacy.noise_multiplier,
            max_grad_norm=privacy.clip_norm,
            expected_batch_size=1,  # Set at each step.
            generator=rng.generator,
        )
        for batch in batches:
            optimiser.expected_batch_size = int(batch.divisor)
            optimiser.zero_grad(set_to_none=True)
            sample(batch.features[0], batch.labels[0], batch.mask[0])
            if batch.planted:
                gradient, sampled = batch.planted
                for tensor, part in zip(trained, self.model.named(sampled[:, None] * gradient).values(), strict=True):
                    tensor.grad_sample = torch.cat([tensor.grad_sample, part])  # type: ignore[attr-defined]
            pull(trained, anchors, rate * mu)
            optimiser.step()
        return trained

    def _own_copy(self, parameters: Tensor, training: bool) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
        """The model in its fastest form, and the trained tensors that it computes with."""
        if isinstance(self.model.module, Cnn):
            tensors = [part.detach().clone().requires_grad_() for part in self.model.named(parameters).values()]
            return partial(quick_forward, tensors), tensors
        module = self.model.instance(parameters).train(training)
        return module, trained_parameters(module)

    def _mean_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        loss = self.model.loss
        return (loss.raw if isinstance(loss, OwnLoss) else loss)(outputs, labels).mean()

    @contextmanager
    def _running(self, device: torch.device, rng: Rng | None) -> Iterator[None]:
        """Seeds the layers that draw random numbers, and reports a failure of the user's code as theirs."""
        cuda = device.type == "cuda"
        with (
            torch.random.fork_rng([device] if cuda else [], enabled=self.model.stochastic),
            users_code("the model or its loss") if self.model.code else nullcontext(),
        ):
            if self.model.stochastic:
                seed = rng.seed() if rng else 0
                torch.default_generator.manual_seed(seed)
                if cuda:
                    torch.cuda.manual_seed(seed)
            yield

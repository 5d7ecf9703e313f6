"""One client at a time, for a language model. Its memory does not grow with the batch.

A batch's gradient is added up over passes of a few hundred tokens; under DP-SGD, over its rows, each clipped alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.linalg import vector_norm

from fedsemi.core.mechanism import StepPrivacy, clip_factors
from fedsemi.core.rng import Rng
from fedsemi.core.updates import norms_of
from fedsemi.core.workspace import SECONDS_PER_VALUE
from fedsemi.models.language import LanguageModel
from fedsemi.models.model import trained_parameters
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.trainer import pull

# Of a forward pass on a core, for each weight: reading it, and using it for one token. Then the layers' calls.
_SECONDS_PER_WEIGHT, _SECONDS_PER_PRODUCT, _SECONDS_PER_PASS = 6e-10, 3.5e-11, 2e-3


@dataclass(frozen=True)
class LanguageTrainer:
    model: LanguageModel

    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        return 1

    def step_seconds(self, rows: int, private: bool) -> float:
        # The backward pass costs as much again, and the gradients of the weights once more.
        passes, each = (rows, 1) if private else (1, rows)
        forward = self.forward_seconds(each * self.model.row_tokens)
        trained_share = self.model.size / self._weights
        return passes * (2 + trained_share) * forward + (passes + private) * SECONDS_PER_VALUE * self.model.size

    def forward_seconds(self, tokens: float, models: int = 1) -> float:
        """For each of so many models that are run in one call of `outputs`."""
        shared = (self._weights * _SECONDS_PER_WEIGHT + _SECONDS_PER_PASS) / (models if self.model.vmaps else 1)
        return shared + self._weights * _SECONDS_PER_PRODUCT * tokens

    def descend(
        self,
        start: Tensor,
        batches: Iterable[Batch],
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
        proximal_mu: float = 0.0,
    ) -> Tensor:
        trained, total = start.clone(memory_format=torch.contiguous_format), torch.empty_like(start)
        # An aimed step has no row, and so needs no module.
        module = cache(lambda: self.model.sharing(trained[0]))
        for batch in batches:
            total.zero_()
            for _, tokens in self.model.text.passes(batch.features[0][batch.mask[0]], 1 if privacy else None):
                self._add_gradient(total, module(), tokens, privacy)
            if privacy:
                assert rng is not None
                if batch.planted:
                    gradient, sampled = batch.planted
                    total.addcmul_(gradient, (sampled * clip_factors(norms_of(gradient), privacy.clip_norm))[:, None])
                rng.add_normal(total, privacy.noise_multiplier * privacy.clip_norm)
            pull([trained], [start], rate * proximal_mu)
            trained.add_(total, alpha=-rate / int(batch.divisor))
        return trained

    @torch.no_grad()
    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        """Models × rows: the losses."""
        model, losses = self.model, parameters.new_empty(len(parameters), len(features))
        # `functional_call` swaps a module's weights while it runs, so each thread needs its own.
        module = model.sharing(parameters[0])

        def run(weights: Tensor, tokens: Tensor) -> Tensor:
            return functional_call(module, model.named(weights), tokens)

        for places, tokens in model.text.passes(features):
            at_once = max(model.text.tokens_at_once(features.device.type) // tokens.numel(), 1)
            if model.vmaps and min(at_once, len(parameters)) > 1:
                losses[:, places] = vmap(run, (0, None), chunk_size=at_once)(parameters, tokens)
            else:
                losses[:, places] = torch.stack([run(weights, tokens) for weights in parameters])
        return losses

    @property
    def _weights(self) -> int:
        return sum(tensor.numel() for tensor in self.model.module.parameters())

    def _add_gradient(self, total: Tensor, module: nn.Module, tokens: Tensor, privacy: StepPrivacy | None) -> None:
        with torch.enable_grad():
            gradients = torch.autograd.grad(module(tokens).sum(), trained_parameters(module), materialize_grads=True)
        factor = 1.0
        if privacy:
            norm = norms_of(torch.stack([vector_norm(part) for part in gradients]))
            factor = float(clip_factors(norm, privacy.clip_norm))
        torch._foreach_add_(list(self.model.named(total[0]).values()), gradients, alpha=factor)

"""A causal language model, as a module that gives each row of tokens its loss."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from fedsemi.models.model import Model

PADDING = -1
# The logits of one pass: 64 MiB on a CPU, and 1 GiB on a GPU.
_LOGITS = {"cpu": 2**24, "cuda": 2**28}
# Under a small vocabulary, the layers' activations outweigh the logits.
_MOST_TOKENS = {"cpu": 2**10, "cuda": 2**14}


class NextTokenLoss(nn.Module):
    """From padded rows of tokens to each row's mean loss for a token. Rows × tokens × vocabulary would not fit."""

    def __init__(self, inner: nn.Module, vocabulary: int) -> None:
        super().__init__()
        self.inner, self.vocabulary = inner.eval(), vocabulary

    def train(self, mode: bool = True) -> "NextTokenLoss":
        """Dropout stays off: it draws from a generator that threads cannot share."""
        return self

    def forward(self, tokens: Tensor) -> Tensor:
        # Padding follows the text, so a causal model needs no mask to ignore it.
        logits = self.inner(input_ids=tokens[:, :-1].clamp(min=0), use_cache=False).logits
        targets = tokens[:, 1:]
        losses = -functional.log_softmax(logits, 2).gather(2, targets.clamp(min=0)[:, :, None])[:, :, 0]
        real = targets != PADDING
        return (losses * real).sum(1) / real.sum(1).clamp(min=1)

    def tokens_at_once(self, device_type: str) -> int:
        return min(_LOGITS[device_type] // self.vocabulary, _MOST_TOKENS[device_type])

    def passes(self, tokens: Tensor, most_rows: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows of like length that fit one pass: their places, and their tokens without the padding of all."""
        lengths, order = (tokens != PADDING).sum(1).clamp_(min=2).sort(descending=True, stable=True)
        widths, first = lengths.tolist(), 0
        while first < len(widths):
            count = max(self.tokens_at_once(tokens.device.type) // widths[first], 1)
            places = order[first : first + min(count, most_rows or count)]
            yield places, tokens[places, : widths[first]]
            first += len(places)


def own_row_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    return outputs


@dataclass(frozen=True)
class LanguageModel(Model):
    """Its outputs are its losses, and a row's label is the number of its tokens that are predicted."""

    row_tokens: float = 1.0
    """In an average row of the auditor's."""
    vmaps: bool = False
    """Whether `vmap` can run many sets of trained weights in one pass over the frozen ones."""

    @property
    def text(self) -> NextTokenLoss:
        assert isinstance(self.module, NextTokenLoss)
        return self.module

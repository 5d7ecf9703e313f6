"""Loading a causal language model and its tokeniser, from the Hugging Face hub or a folder, and adding LoRA."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedsemi.core.errors import InputError
from fedsemi.data.limits import check_values
from fedsemi.data.settings import located
from fedsemi.models.language import PADDING, NextTokenLoss
from fedsemi.models.settings import ModelSettings

# The tokeniser returns Python's lists, which are large.
_TEXTS_AT_ONCE = 4096
# Batches of two shapes add up in different orders.
_ROUNDING: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-3}


@dataclass(frozen=True)
class Tokeniser:
    inner: Any
    width: int
    """Of a padded row."""
    vocabulary: int

    def __call__(self, texts: Sequence[str]) -> tuple[NDArray[np.int64], int]:
        """Padded rows, and how many of them were cut. Each starts with a mark, so that its first word is predicted."""
        check_values(len(texts), 2 * self.width, "data.language_column, at model.max_tokens,")
        marks = [mark for mark in (self.inner.bos_token_id, self.inner.eos_token_id) if mark is not None][:1]
        rows, cut = np.full((len(texts), self.width), PADDING, np.int64), 0
        encoded = (
            tokens
            for part in batched(texts, _TEXTS_AT_ONCE)
            for tokens in self.inner(list(part), add_special_tokens=False, verbose=False)["input_ids"]
        )
        for row, own in zip(rows, encoded, strict=True):
            tokens = marks + own
            row[: len(tokens)] = tokens[: self.width]
            cut += len(tokens) > self.width
        if rows.max() >= self.vocabulary:
            raise InputError(
                f"model.kind: its tokeniser gives token {rows.max():,}, and the model has {self.vocabulary:,}. "
                "Save the model with its own tokeniser."
            )
        return rows, cut

    def row(self, text: str) -> tuple[Tensor, Tensor]:
        """The features and label of a canary."""
        tokens, cut = self([text])
        if cut:
            raise InputError(
                f"canary.text: it has more than the {self.width - 1:,} tokens that the model trains on. "
                "Shorten it, or raise model.max_tokens."
            )
        if not (labels := predicted_tokens(tokens)).all():
            raise InputError("canary.text: it has no token for the model to predict. Write a longer one.")
        return torch.from_numpy(tokens), torch.from_numpy(labels)


def predicted_tokens(rows: NDArray[np.int64]) -> NDArray[np.float32]:
    return (rows[:, 1:] != PADDING).sum(1, dtype=np.float32)


def load_pretrained(settings: ModelSettings, base: Path) -> tuple[NextTokenLoss, Tokeniser]:
    """In single precision on the CPU. It runs no code that comes with the model."""
    if missing := [name for name in ("transformers", *["peft"] * bool(settings.lora_rank)) if not find_spec(name)]:
        raise InputError(f'model.kind: a language model needs {" and ".join(missing)}. Install "fedsemi[huggingface]".')
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = settings.pretrained or ""
    source = str(folder) if (folder := located(name, base)).is_dir() else name
    try:
        with _quiet():
            # Eager attention repeats on a GPU, and `vmap` can batch it.
            inner, loading = AutoModelForCausalLM.from_pretrained(
                source,
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
            )
            tokeniser = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # The hub's client, the readers and each architecture fail in ways of their own.
        raise InputError(
            f"model.kind: {source} cannot be loaded as a causal language model with its tokeniser. Name one on the "
            f"Hugging Face hub, or a folder that save_pretrained wrote both to. The reason: {error!s:.400}"
        ) from None
    vocabulary = inner.get_input_embeddings().num_embeddings
    if not _is_causal(inner):
        raise InputError(f"model.kind: {source} reads the words that it is to predict. Name a causal language model.")
    if lacking := sorted(loading["missing_keys"]):
        raise InputError(f"model.kind: {source} lacks {lacking[0]}. Name a causal language model that was saved whole.")
    width = min(settings.max_tokens + 1, getattr(inner.config, "max_position_embeddings", None) or sys.maxsize)
    module = NextTokenLoss(_with_lora(inner, settings.lora_rank) if settings.lora_rank else inner, vocabulary)
    return module, Tokeniser(tokeniser, width, vocabulary)


@torch.no_grad()
def vmap_agrees(module: NextTokenLoss) -> bool:
    """It fails on a model that branches on values, such as a mixture of experts."""
    tokens, trained = torch.tensor([[0, 1, 0]]), {n: p for n, p in module.named_parameters() if p.requires_grad}
    try:
        with warnings.catch_warnings(action="ignore"):
            found = vmap(lambda own: functional_call(module, own, tokens))({n: p[None] for n, p in trained.items()})
    except Exception:  # Whatever vmap cannot do, a loop can.
        return False
    return torch.allclose(found[0], module(tokens), **_ROUNDING)


def _with_lora(model: Any, rank: int) -> nn.Module:
    """On the layers that peft knows for this architecture, which are attention's, or else on every linear one."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    layers = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, "all-linear")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it.
        try:
            return inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), model)
        except ValueError as error:
            raise InputError(f"model.lora_rank: peft cannot adapt this model. Set it to 0. {error!s:.300}") from None


@torch.no_grad()
def _is_causal(model: Any) -> bool:
    """transformers also loads an encoder, such as BERT, under this name."""
    logits = model.eval()(input_ids=torch.tensor([[1, 0], [1, 1]]), use_cache=False).logits[:, 0]
    return torch.allclose(logits[0], logits[1], rtol=1e-4, atol=1e-5)


@contextmanager
def _quiet() -> Iterator[None]:
    """A terminal keeps the bars of a download."""
    from transformers.utils import logging

    level, hidden = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hidden:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hidden:
            logging.enable_progress_bar()

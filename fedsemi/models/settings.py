"""The `[model]` table."""

from typing import Annotated

from pydantic import Field

from fedsemi.core.settings import Count, Table, Whole

NAMED_MODELS = ("softmax", "linear", "mlp", "cnn")
_PRETRAINED = "hf:"


class ModelSettings(Table):
    """The model that the federation trains."""

    kind: str = "softmax"
    """`softmax`, `linear` (regression), `mlp`, `cnn`; `hf:NAME`, a causal [language model](language-models.md) by its
    Hugging Face name or folder; or `module:function` returning an `nn.Module`, which runs that module."""
    lora_rank: Annotated[Whole, Field(ge=0, le=4096)] = 8
    """A language model trains LoRA adapters of this rank. 0 trains every weight."""
    max_tokens: Annotated[Count, Field(le=1_000_000)] = 128
    """A language model trains on so many of a row's first tokens, or on as many as it can take."""
    hidden: list[Count] = Field(default=[128], min_length=1)
    """Widths of the `mlp`'s hidden layers."""
    backbone: str | None = None
    """`module:function` returning a frozen `nn.Module`. Its features are computed once, and `kind` is trained
    on them."""
    weights: str | None = None
    """Starting weights of `kind`: a safetensors or npz file, or a state dict saved by `torch.save`."""
    loss: str | None = None
    """`module:function` of (outputs, labels), giving a batch's mean loss or one loss per row. By default
    cross-entropy, or squared error for a continuous label."""
    pretrain_epochs: Annotated[Whole, Field(ge=0, le=10_000)] = 0
    """Epochs of plain SGD on the reference share, before the private rounds."""

    @property
    def pretrained(self) -> str | None:
        """A language model's name or folder."""
        return self.kind.removeprefix(_PRETRAINED) if self.kind.startswith(_PRETRAINED) else None

    @property
    def code(self) -> dict[str, str]:
        """The user's code, by the key that names it."""
        kind = None if self.kind in NAMED_MODELS or self.pretrained is not None else self.kind
        specs = {"model.kind": kind, "model.backbone": self.backbone, "model.loss": self.loss}
        return {key: spec for key, spec in specs.items() if spec is not None}

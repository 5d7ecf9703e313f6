"""Defaults and checks of the `[data]` and `[model]` tables."""

from collections.abc import Iterator
from pathlib import Path

from fedsemi.core.errors import did_you_mean
from fedsemi.core.settings import Problem
from fedsemi.core.usercode import is_spec, spec_problem
from fedsemi.data.limits import MAX_VALUES
from fedsemi.data.settings import NAMED_SOURCES, Data, located
from fedsemi.models.settings import NAMED_MODELS, ModelSettings

_RELATIVE = "Paths start from the scenario's folder."


def resolve_data(data: Data, model: ModelSettings) -> Data:
    if data.states("alpha"):
        partition = "dirichlet"
    elif data.source in NAMED_SOURCES:
        partition = "iid"
    else:
        partition = "natural" if data.client_column else "auto"
    return data.with_defaults(partition=partition, classes=0 if model.kind == "linear" else 10)


def uses_files(data: Data, model: ModelSettings) -> bool:
    """Whether these tables name a path or module, which is looked up from the scenario's base."""
    return data.source not in NAMED_SOURCES or bool(model.code) or model.weights is not None


def input_problems(data: Data, model: ModelSettings, base: Path) -> Iterator[Problem]:
    yield from _source_problems(data, base)
    yield from _language_problems(data, model, base)
    for key, spec in model.code.items():
        if key == "model.kind" and ":" not in spec:
            choices = f"Use one of {', '.join(NAMED_MODELS)}, hf:NAME, or module:function."
            yield Problem(key, f"no model {spec!r}.{did_you_mean(spec, NAMED_MODELS)} {choices}")
        elif problem := spec_problem(spec, base):
            yield Problem(key, problem)
    if model.weights is not None and not _exists(model.weights, base):
        yield Problem("model.weights", f"no file {str(base / model.weights)!r}. {_RELATIVE}")


def _language_problems(data: Data, model: ModelSettings, base: Path) -> Iterator[Problem]:
    if (name := model.pretrained) is None:
        if data.language_column:
            message = 'needs a language model. Set model.kind = "hf:NAME", by its Hugging Face name or folder.'
            yield Problem("data.language_column", message, ("model.kind",))
        return
    if not name.strip():
        yield Problem("model.kind", 'name a model after "hf:", as in "hf:distilbert/distilgpt2".')
    elif (name.startswith((".", "/", "~")) or name.count("/") > 1) and not _exists(name, base):
        yield Problem("model.kind", f"no folder {str(base / name)!r}. {_RELATIVE}")
    if not data.language_column:
        yield Problem("data.language_column", "a language model trains on a table's column of text. Name it.")
    if data.partition == "dirichlet":
        message = '"dirichlet" skews labels, and text has none. Name a data.client_column, or use "iid".'
        yield Problem("data.partition", message)
    for key in model.code:
        yield Problem(key, "is not for a language model, which predicts its next token. Remove this key.")


def _source_problems(data: Data, base: Path) -> Iterator[Problem]:
    source = data.source
    if source in NAMED_SOURCES:
        for key in ("label_column", "client_column", "language_column", "drop_columns", "text_columns"):
            if getattr(data, key):
                yield Problem(
                    f"data.{key}",
                    f"{source} has no columns. Set data.source to your table.",
                    ("data.source",),
                )
        if data.partition == "natural" and not data.client_column:
            yield Problem(
                "data.partition",
                f'{source} does not say who holds each row. Use "iid" or "dirichlet".',
                ("data.source",),
            )
        if source == "synthetic" and data.rows * max(data.features, data.classes) > MAX_VALUES:
            yield Problem("data.rows", f"the limit is {MAX_VALUES:,} values in all. Use fewer rows or features.")
    elif _exists(source, base):
        return
    elif is_spec(source):
        if problem := spec_problem(source, base):
            yield Problem("data.source", problem)
    else:
        yield Problem(
            "data.source",
            f"no file or folder {str(base / source)!r}.{did_you_mean(source, NAMED_SOURCES)} {_RELATIVE} "
            f"The other sources are {', '.join(NAMED_SOURCES)} and module:function.",
        )


def _exists(name: str, base: Path) -> bool:
    try:
        return bool(name) and located(name, base).exists()
    except (OSError, RuntimeError):  # A name that is too long, or an unknown ~user.
        return False

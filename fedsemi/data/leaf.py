"""LEAF's JSON: `users`, `num_samples` and `user_data`, in any number of shards."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.data.arrays import array_dataset, as_array
from fedsemi.data.dataset import Dataset
from fedsemi.data.limits import check_size
from fedsemi.data.settings import Data
from fedsemi.data.text import read_json

_Reader = Callable[[Path], list[Any]]
_Part = tuple[NDArray[Any], NDArray[Any], NDArray[np.str_]]


def shards(path: Path) -> tuple[list[Path], list[Path]]:
    """The training and test shards of a file or folder; none if it is not LEAF's."""
    if path.is_file():
        return [path], []
    for root in (path, path / "data"):
        if training := sorted(root.glob("train/*.json")):
            return training, sorted(root.glob("test/*.json"))
    return sorted(path.glob("*.json")), []


def is_leaf(values: list[Any]) -> bool:
    return len(values) == 1 and isinstance(values[0], dict) and not {"users", "user_data"}.isdisjoint(values[0])


def read_leaf(path: Path, data: Data, read: _Reader = read_json) -> Dataset:
    training, test = shards(path)
    check_size(sum(shard.stat().st_size for shard in training + test), path)
    features, labels, users = _joined(training, read)
    held_out = _joined(test, read)[:2] if test else None
    return array_dataset(features, labels, data, str(path), users, held_out)


def _joined(paths: list[Path], read: _Reader) -> _Part:
    features: list[NDArray[Any]] = []
    labels, users = [], []
    for path in paths:
        for user, x, y in _users(path, read(path)):
            if features and x.shape[1:] != features[0].shape[1:]:
                raise InputError(
                    f"{path}, user {user!r} has rows of shape {x.shape[1:]}, and earlier ones have "
                    f"{features[0].shape[1:]}. Pad them to one length."
                )
            features.append(x)
            labels.append(y)
            users.append(user)
    if not features:
        raise InputError(f"{paths[0].parent} has no user with a sample. Run LEAF's preprocess.sh again.")
    return np.concatenate(features), np.concatenate(labels), np.repeat(users, [len(y) for y in labels])


def _users(path: Path, values: list[Any]) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    try:
        (shard,) = values
        stated = dict(zip(map(str, shard["users"]), shard.get("num_samples", ()), strict=False))
        users = dict.fromkeys([*map(str, shard["users"]), *shard["user_data"]])
        samples = [(user, list(shard["user_data"][user]["x"]), list(shard["user_data"][user]["y"])) for user in users]
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        lacks = f" It lacks {error}." if isinstance(error, KeyError) else ""
        raise InputError(
            f"{path} is not in LEAF's form.{lacks} It needs `users`, and `user_data` with x and y for each."
        ) from None
    for user, x, y in samples:
        where = f"{path}, user {user!r}"
        if not len(x) == len(y) == stated.get(user, len(y)):
            raise InputError(
                f"{where} has {len(x)} x and {len(y)} y, and num_samples says {stated.get(user)!r}. Make them agree."
            )
        if x:
            yield user, _samples(x, where), as_array(y, "labels", where)


def _samples(x: list[Any], where: str) -> NDArray[Any]:
    array = as_array(x, "features", where)
    if array.dtype.kind in "biuf":
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    if array.dtype.kind == "U" and array.ndim == 1 and not str(array[0]).endswith((".jpg", ".png")):
        # Shakespeare's lines. Code points need no vocabulary, which would have to be fitted.
        return np.minimum(array[:, None].view(np.uint32), 255).astype(np.int16)
    raise InputError(
        f"{where} has a sample {x[0]!r:.60}, which is neither numbers nor a line of text. "
        'Prepare the samples in a function, and set data.source = "module:function".'
    )

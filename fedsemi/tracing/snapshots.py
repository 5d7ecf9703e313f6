"""A folder of saved global models, in the order of their rounds."""

import re
from pathlib import Path

from fedsemi.core.errors import InputError

_SUFFIXES = (".safetensors", ".pt", ".pth", ".npz")


def snapshot_files(folder: Path) -> dict[int, Path]:
    """By round. The round is the number in which the files' names differ."""
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Name the folder that holds the saved global models.")
    if (folder / "snapshots").is_dir():
        folder = folder / "snapshots"
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
    if len(paths) < 2:
        raise InputError(
            f"A trace needs at least two saved models ({', '.join(_SUFFIXES)}), and {folder} holds {len(paths)}."
        )
    numbers = {path: [int(digits) for digits in re.findall(r"\d+", path.stem)] for path in paths}
    if unnumbered := [path.name for path in paths if not numbers[path]]:
        raise InputError(f"{folder}: {unnumbered[0]} has no round in its name. Rename it like round-3, or move it.")
    # A name may hold other numbers too, as in resnet18_round3_acc0.91.
    for column in zip(*numbers.values(), strict=False):
        if len(set(column)) == len(paths):
            return dict(sorted(zip(column, paths, strict=True)))
        if len(set(column)) > 1:
            break
    raise InputError(
        f"{folder}: the names, such as {paths[0].name} and {paths[1].name}, do not give each file a round of its "
        "own. Keep one file for each round, named like round-3."
    )

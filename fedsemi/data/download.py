"""Fetching a public data set's files into the cache."""

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
from pathlib import Path

import platformdirs
import rich.console
import rich.progress

from fedsemi.errors import InputError

_TIMEOUT_S = 30


def cache_folder(name: str) -> Path:
    return platformdirs.user_cache_path("fedsemi") / name


def fetch(address: str, sums: dict[str, str], folder: Path) -> Path:
    """Make sure that `folder` holds each file of `sums` with its MD5, downloading it from `address`."""
    missing = [name for name, md5 in sums.items() if _md5(folder / name) != md5]
    for index, name in enumerate(missing):
        try:
            _download(address + name, folder / name, sums[name])
        except (OSError, http.client.HTTPException) as error:
            damaged = " The copy that is there has another checksum." * (folder / name).exists()
            wanted = "".join(f"\n  {address}{file} (MD5 {sums[file]})" for file in missing[index:])
            raise InputError(
                f"Could not download {name}: {getattr(error, 'reason', error)}. "
                f"Try again, or put these files into {folder} yourself.{damaged}{wanted}"
            ) from None
    return folder


def _download(address: str, target: Path, md5: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The file takes its name only when it is whole, so an interrupted or parallel download harms nothing.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        partial = Path(scratch) / target.name
        title, console = f"Downloading {target.name}", rich.console.Console(stderr=True)
        with (
            urllib.request.urlopen(address, timeout=_TIMEOUT_S) as response,
            rich.progress.wrap_file(response, response.length or 0, description=title, console=console) as shown,
            partial.open("wb") as file,
        ):
            shutil.copyfileobj(shown, file)
        if _md5(partial) != md5:
            raise OSError("what arrived has the wrong checksum")
        partial.replace(target)


def _md5(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()

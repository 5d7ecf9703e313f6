"""Fetching a public data set's files into the cache."""

from pathlib import Path

import pooch

from fedsemi.core.errors import InputError


def cache_folder(name: str) -> Path:
    return pooch.os_cache("fedsemi") / name


def fetch(address: str, sums: dict[str, str], folder: Path) -> Path:
    """Make sure that `folder` holds each file of `sums` with its MD5, downloading it from `address`."""
    for name, md5 in sums.items():
        try:
            pooch.retrieve(address + name, f"md5:{md5}", name, folder, progressbar=True)
        except (OSError, ValueError) as error:
            damaged = " The copy that is there has another checksum." * (folder / name).exists()
            wanted = "".join(f"\n  {address}{file} (MD5 {sums[file]})" for file in sums)
            raise InputError(
                f"Could not download {name}: {str(error).rstrip('.')}. "
                f"Try again, or put these files into {folder} yourself.{damaged}{wanted}"
            ) from None
    return folder

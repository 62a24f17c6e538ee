"""Files that are fetched once into a cache."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from fl_experiments.data.files.limits import check_limit
from fl_experiments.errors import InputError


def cache_folder() -> Path:
    """Where downloads and decoded images are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fl_experiments"
    return Path(os.environ.get("FL_EXPERIMENTS_CACHE") or default)


def fetch(name: str, address: str, checksums: Mapping[str, str], mirrors: Sequence[str] = ()) -> Path:
    """Download the files of a data set unless they are cached, and return their folder.

    Args:
        name: The folder's name in the cache.
        address: The URL to which each file's name is appended.
        checksums: The MD5 or SHA-256 of each file, by its name.
        mirrors: Addresses to try in turn if a download fails or has another checksum.
    """
    folder = cache_folder() / name
    for file, checksum in checksums.items():
        if (folder / file).exists():
            continue
        failures = []
        for server in (address, *mirrors):
            try:
                _download(server + file, folder / file, checksum)
                break
            except (OSError, http.client.HTTPException) as error:
                failures.append(f"{server}{file} ({error})")
        else:
            raise InputError(
                f"Could not download {', nor '.join(failures)}. Put {', '.join(checksums)} from {address} "
                f"into {folder}, or into any folder that you name with data.path."
            )
    return folder


def _download(address: str, target: Path, checksum: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.part")  # Jobs of a sweep may download at the same time.
    digest = hashlib.new("md5" if len(checksum) == 32 else "sha256", usedforsecurity=False)
    request = urllib.request.Request(address, headers={"User-Agent": "fl_experiments"})
    try:
        with (
            urllib.request.urlopen(request, timeout=30) as reply,
            partial.open("wb") as file,
            tqdm(desc=target.name, total=reply.length, unit="B", unit_scale=True, disable=None) as bar,
        ):
            while chunk := reply.read(1 << 16):
                digest.update(chunk)
                bar.update(file.write(chunk))
                check_limit(file.tell(), "bytes", address)
        if digest.hexdigest() != checksum:
            raise OSError(f"its checksum is {digest.hexdigest()}, not {checksum}")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)

"""Files that are fetched once into a cache."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from fl_experiments.data.files.limits import check_limit
from fl_experiments.errors import InputError


def fetch(name: str, address: str, checksums: Mapping[str, str]) -> Path:
    """The cache's folder `name`, holding each file of `checksums` (MD5 or SHA-256) from under `address`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fl_experiments"
    folder = Path(os.environ.get("FL_EXPERIMENTS_CACHE") or default) / name
    for file, checksum in checksums.items():
        try:
            if not (folder / file).exists():
                _download(address + file, folder / file, checksum)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(
                f"Could not download {address}{file} ({error}). Put {', '.join(checksums)} from {address} "
                f"into {folder}, or into any folder that you name with data.path."
            ) from error
    return folder


def _download(address: str, target: Path, checksum: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.getpid()}.part")  # Jobs of a sweep may download at the same time.
    digest = hashlib.new("md5" if len(checksum) == 32 else "sha256", usedforsecurity=False)
    try:
        with (
            urllib.request.urlopen(address, timeout=30) as reply,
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

"""Reads through gzip, bzip2, xz and a zip of one file. A file's last extension says which."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ssdtable.store.tensors.problems import bad, listing

_STREAMS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_ZIP = ".zip"
_MACOS_LITTER = ("__MACOSX/", ".DS_Store")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (*_STREAMS, _ZIP)


def inner_name(path: Path) -> Path:
    """Returns the name that the file would have once it was unpacked."""
    if path.suffix.lower() == _ZIP:
        with zipfile.ZipFile(path) as archive:
            return Path(_only_member(path, archive).filename)
    return path.with_suffix("") if is_compressed(path) else path


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as raw, unpacked(path, raw) as file:
        yield file


@contextmanager
def unpacked(path: Path, raw: IO[bytes]) -> Iterator[IO[bytes]]:
    """Gives the contents of `raw`, which is the open file at `path`."""
    suffix = path.suffix.lower()
    if suffix == _ZIP:
        with zipfile.ZipFile(raw) as archive, archive.open(_only_member(path, archive)) as file:
            yield file
    elif suffix in _STREAMS:
        with _STREAMS[suffix](raw) as file:
            yield file
    else:
        yield raw


def _only_member(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not any(mark in member.filename for mark in _MACOS_LITTER)
    ]
    if len(members) != 1:
        names = listing([member.filename for member in members])
        raise bad(path, f"it is a zip of {len(members)} files ({names}); unpack the one to load")
    return members[0]

"""One immutable state of a store: a folder with a RocksDB checkpoint and the record of it.

RocksDB checksums its SST blocks, but opens a truncated MANIFEST without complaint, at an older
state. So the record lists every file's size, and hashes what RocksDB does not: the other
files whole, and the tail of each SST. That has its footer, which has no checksum, and its
properties, whose damage RocksDB blames on the MANIFEST.
"""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from ssdtable.errors import CorruptionError, NewerFormatError
from ssdtable.store import files
from ssdtable.store.manifest import Manifest

FORMAT = 1
FILES_FORMAT = 2  # only for a commit with a table that starts from files

ROWS = "rocksdb"
DENSE = "dense.safetensors"
_TAIL_BYTES = 2048
_BLOCK_BYTES = 2**20
_RECORD = "manifest.json"
CHECKSUM = "manifest.sha256"


def check_format(version: object, path: Path, newest: int = FORMAT) -> None:
    if not isinstance(version, int) or version < 1:
        raise damaged(path, f"gives the format as {version!r}")
    if version > newest:
        raise NewerFormatError(
            f"{path} is of format {version}, and this ssdtable reads up to format {newest}; "
            "upgrade ssdtable"
        )


def damaged(path: Path, how: str) -> CorruptionError:
    return CorruptionError(f"the store is damaged: {path} {how}")


@dataclass(frozen=True)
class Commit:
    path: Path
    record: dict[str, Any]

    @classmethod
    def seal(
        cls, path: Path, number: int, commit_id: str, manifest: Manifest, entries: int
    ) -> Commit:
        """Writes the record for the checkpoint in `path`, and makes the folder durable."""
        listing: dict[str, dict[str, object]] = {}
        for file in sorted((path / ROWS).iterdir()):
            listing[file.name] = describe_file(file)
            if not _is_sst(file.name):  # RocksDB syncs an SST before it uses it
                files.sync(file)
        record = {
            "format": FILES_FORMAT if manifest.needs_files else FORMAT,
            "commit": number,
            "id": commit_id,
            "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            **manifest.to_json(),
            "entries": entries,
            "files": listing,
        }
        if (path / DENSE).exists():
            record["dense"] = describe_file(path / DENSE)
            files.sync(path / DENSE)
        data = json.dumps(record, indent=1).encode()
        files.sync(path / ROWS)
        files.write(path / _RECORD, data)
        files.write(path / CHECKSUM, _checksum_line(data))
        files.sync(path)
        return cls(path, json.loads(data))

    @classmethod
    def load(cls, path: Path) -> Commit:
        data = _read(path / _RECORD)
        if _read(path / CHECKSUM) != _checksum_line(data):
            raise damaged(path / _RECORD, f"does not match {path / CHECKSUM}")
        record = json.loads(data)
        check_format(record["format"], path / _RECORD, FILES_FORMAT)
        return cls(path, record)

    @property
    def number(self) -> int:
        return int(self.record["commit"])

    @property
    def id(self) -> str:
        return str(self.record["id"])

    @property
    def file_paths(self) -> list[Path]:
        return [self.path / ROWS / name for name in self.record["files"]]

    @property
    def dense(self) -> Path | None:
        """The file of a model's dense weights, if they were published with its tables."""
        return self.path / DENSE if "dense" in self.record else None

    @property
    def ssts(self) -> list[Path]:
        return [path for path in self.file_paths if _is_sst(path.name)]

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.from_json(self.record)

    def damage(self) -> dict[Path, str]:
        """Returns what is wrong with its files, short of reading the SSTs."""
        found, listed = {}, dict(zip(self.file_paths, self.record["files"].values(), strict=True))
        if self.dense:
            listed[self.dense] = self.record["dense"]
        for path, expected in listed.items():
            if not path.is_file():
                found[path] = "is missing"
            elif (size := path.stat().st_size) != expected["bytes"]:
                found[path] = f"has {size} bytes, not {expected['bytes']}"
            elif _file_hash(path) != expected["sha256"]:
                found[path] = "does not match its checksum"
        return found

    def check(self) -> Commit:
        if found := self.damage():
            raise damaged(*next(iter(found.items())))
        return self

    def clone_rows(self, target: Path) -> None:
        """Makes a RocksDB that can be written to without changing this one."""
        target.mkdir(exist_ok=True)
        for path in self.file_paths:
            (files.link if _is_sst(path.name) else files.copy)(path, target / path.name)
        files.sync(target)

    def clone(self, target: Path) -> None:
        target.mkdir()
        self.clone_rows(target / ROWS)
        for name in (_RECORD, CHECKSUM, *([DENSE] if self.dense else [])):
            files.copy(self.path / name, target / name)
        files.sync(target)


def record_stamp(path: Path) -> object:
    """Returns a value that differs once the record in the folder `path` has been changed."""
    with suppress(FileNotFoundError):
        found = [(path / name).stat() for name in (_RECORD, CHECKSUM)]
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]
    return None


def _is_sst(name: str) -> bool:
    return name.endswith(".sst")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum_line(record: bytes) -> bytes:
    return f"{_sha256(record)}  {_RECORD}\n".encode()


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        if _is_sst(path.name):
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        digest = hashlib.sha256()
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
        return digest.hexdigest()


def describe_file(path: Path) -> dict[str, object]:
    """Returns what a record says of a file."""
    return {"bytes": path.stat().st_size, "sha256": _file_hash(path)}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise damaged(path, "is missing") from None

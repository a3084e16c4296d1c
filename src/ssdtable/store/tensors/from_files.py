"""The kind of init whose rows are in files, and what identifies those files (docs/format.md)."""

# The functions here are how the store asks about a FromFiles, whose public names are fixed.
# ruff: noqa: SLF001

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store.tensors.choosing import Paths, Wanted, find_tensors, path_list
from ssdtable.store.tensors.headers import Tensor
from ssdtable.store.tensors.problems import bad, reading

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_PATHS = ("path", "first_path")
_BLOCK_BYTES = 4096
_BLOCKS = 256  # that are sampled from all of a table's tensors together
_FEWEST_BLOCKS = 4  # that are sampled from each tensor


class File(NamedTuple):
    """What identifies one file, and where it was last seen."""

    path: Path
    first_path: Path  # where it was when the table was created
    bytes: int
    header_bytes: int
    sha256: str  # of the header, and of blocks sampled from the table's tensors

    @property
    def key(self) -> tuple[str, Path]:
        """What a move keeps. Two files that differ in few rows can have one hash."""
        return self.sha256, self.first_path


Places = Mapping[tuple[str, Path], Path]  # where files are, by their keys


class Part(NamedTuple):
    """One tensor's rows."""

    file: int  # a place in the list of files
    name: str | None
    offset: int
    rows: int


class Record(NamedTuple):
    """All that a store keeps about a matrix in files."""

    dtype: str
    dim: int
    files: tuple[File, ...]
    tensors: tuple[Part, ...]

    @property
    def row_bytes(self) -> int:
        return self.dim * _ELEMENT_BYTES[self.dtype]

    def sample_hash(self, file: int, descriptor: int) -> str:
        """Returns the `sha256` that an open file would have as number `file` of the list."""
        count = max(_FEWEST_BLOCKS, _BLOCKS // len(self.tensors))
        blocks = [(0, self.files[file].header_bytes)]
        for part in (part for part in self.tensors if part.file == file):
            size = part.rows * self.row_bytes
            if size <= count * _BLOCK_BYTES:
                blocks.append((part.offset, size))
            else:
                starts = (n * (size - _BLOCK_BYTES) // (count - 1) for n in range(count))
                blocks += [(part.offset + start, _BLOCK_BYTES) for start in starts]
        # The disk then fetches them together, and nothing around them.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        for offset, size in blocks:
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        digest = hashlib.sha256()
        for offset, size in blocks:
            digest.update(os.pread(descriptor, size, offset))
        return digest.hexdigest()


class FromFiles:
    """This init has a table read its initial rows from safetensors or npy files, with no copy.

    The store then holds only the rows that have been written. The files must stay unchanged for as
    long as it uses them. It recognises a file by its size, its header and a few sampled blocks, so
    the rows in the files have no checksums of their own.

    Creating a `FromFiles` reads only those headers and blocks. Two compare equal if they name the
    same tensors in files with the same sizes, headers and sampled blocks, wherever the files are.

    Args:
        paths: A file, a model's `.safetensors.index.json`, a folder, or a list of those.
        tensor: The tensors to stack: a name, a list of names in row order, or a pattern with `*`.
            A pattern's matches are ordered by their numbers, so `shard_10` follows `shard_9`. By
            default each path must have just one 2-D tensor, or be a folder of npy files.
    """

    def __init__(self, paths: Paths, tensor: str | Sequence[str] | None = None) -> None:
        self._take(_record_of(find_tensors(path_list("paths", paths), _checked(tensor))))

    def _take(self, record: Record) -> None:
        dtype, dim, files, tensors = self._record = record
        self._rows = sum(part.rows for part in tensors)
        self._paths = tuple(file.path for file in files)
        parts = [[part.file, part.offset, part.rows] for part in tensors]
        text = json.dumps(
            [dtype, dim, [[f.bytes, f.sha256] for f in files], parts], separators=(",", ":")
        )
        self._digest = hashlib.sha256(text.encode()).hexdigest()
        self._placed = "\0".join([self._digest, *map(str, self._paths)])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows in all the tensors together, and the number of values in a row."""
        return self._rows, self._record.dim

    @property
    def dtype(self) -> str:
        """The tensors' dtype: "float32", "float16" or "bfloat16"."""
        return self._record.dtype

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that hold the rows."""
        return self._paths

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FromFiles) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return "<FromFiles {}x{} {}, in {}{}>".format(*self.shape, self.dtype, self.paths[0], more)


def record_of(init: FromFiles) -> Record:
    return init._record


def digest_of(init: FromFiles) -> str:
    """Returns a hash of all that identifies its rows."""
    return init._digest


def placed_digest(init: FromFiles) -> str:
    """Returns a value that two share only if they are equal and have the same paths."""
    return init._placed


def places_of(init: FromFiles, paths: Sequence[Path] | None = None) -> Places:
    """Pairs its files with these paths, or by default with their own."""
    return dict(zip((file.key for file in init._record.files), paths or init.paths, strict=True))


def moved(init: FromFiles, places: Places) -> FromFiles:
    """Returns it with the paths that `places` has for its files, or itself if none differs."""
    record = init._record
    files = tuple(file._replace(path=places.get(file.key, file.path)) for file in record.files)
    return init if files == record.files else _of(record._replace(files=files))


def to_json(init: FromFiles) -> dict[str, Any]:
    record = init._record
    files = [
        file._asdict() | {key: str(getattr(file, key)) for key in _PATHS} for file in record.files
    ]
    return record._asdict() | {"files": files, "tensors": [t._asdict() for t in record.tensors]}


def from_json(data: Mapping[str, Any]) -> FromFiles:
    files = tuple(File(**file | {key: Path(file[key]) for key in _PATHS}) for file in data["files"])
    return _of(Record(data["dtype"], data["dim"], files, tuple(Part(**t) for t in data["tensors"])))


def _of(record: Record) -> FromFiles:
    init = FromFiles.__new__(FromFiles)
    init._take(record)
    return init


def _checked(tensor: object) -> Wanted:
    if tensor is None or (isinstance(tensor, str) and tensor):
        return tensor
    names = list(tensor) if isinstance(tensor, list | tuple) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidTypeError(
            f"tensor must be a name, a pattern or a list of names, not {tensor!r:.80}"
        )
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidValueError(f'tensor has "{twice}" twice; give each name once')
    return names


def _record_of(found: Sequence[Tensor]) -> Record:
    for tensor in found:
        _check_tensor(tensor, found[0])
    if not (tensors := [tensor for tensor in found if tensor.shape[0]]):
        raise bad(found[0].path, "it has no rows")
    header_sizes = {tensor.path: tensor.header_bytes for tensor in tensors}
    numbers = {path: number for number, path in enumerate(header_sizes)}
    record = Record(
        tensors[0].dtype,
        tensors[0].shape[1],
        tuple(File(path, path, 0, size, "") for path, size in header_sizes.items()),
        tuple(Part(numbers[t.path], t.name, t.offset, t.shape[0]) for t in tensors),
    )
    return record._replace(files=tuple(_identified(record, n) for n in numbers.values()))


def _check_tensor(tensor: Tensor, first: Tensor) -> None:
    what = "its array" if tensor.name is None else f'tensor "{tensor.name}"'
    if len(tensor.shape) != 2 or tensor.shape[0] < 0 or tensor.shape[1] < 1:
        raise bad(tensor.path, f"{what} has shape {tensor.shape}; it must be 2-D, with columns")
    if tensor.dtype not in _ELEMENT_BYTES:
        problem = "only little-endian float32, float16 and bfloat16 can be read in place"
        raise bad(tensor.path, f"{what} is of {tensor.dtype}, and {problem}; load it instead")
    if (tensor.dtype, tensor.shape[1]) != (first.dtype, first.shape[1]):
        ours, theirs = (f"{each.shape[1]} values of {each.dtype}" for each in (tensor, first))
        other = f'tensor "{first.name}"' if first.name else first.path
        raise bad(tensor.path, f"{what} has rows of {ours}, and {other} of {theirs}")


def _identified(record: Record, number: int) -> File:
    known, parts = record.files[number], [part for part in record.tensors if part.file == number]
    end = max(part.offset + part.rows * record.row_bytes for part in parts)
    with reading(known.path), known.path.open("rb", 0) as file:
        size = os.fstat(file.fileno()).st_size
        if size < end or (size > end and parts[0].name is None):
            raise bad(known.path, f"its header says that it has {end} bytes, and it has {size}")
        return known._replace(bytes=size, sha256=record.sample_hash(number, file.fileno()))

"""The headers of safetensors and npy files. None is read until its length is known to be sane."""

import io
import json
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from ssdtable.store.tensors.problems import bad, reading

SAFETENSORS_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
_NAMES = {code: name for name, code in SAFETENSORS_CODES.items()}
_MOST_JSON_BYTES = 100_000_000  # the limit that safetensors sets for a header
_MOST_NPY_BYTES = 10_000  # and the one that NumPy sets, but only once it has read the header
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MOST_POINTER_BYTES = 1024


class Tensor(NamedTuple):
    """An array that lies row after row in a file."""

    path: Path
    name: str | None  # None in an npy file
    dtype: str  # torch's name for it if it is little-endian and has one, or else the file's
    shape: tuple[int, ...]
    offset: int
    header_bytes: int


def tensors_in(path: Path) -> list[Tensor]:
    """Returns all that a safetensors or npy file holds. Its first bytes tell which it is."""
    with reading(path):
        check_is_file(path)
        with path.open("rb") as file:
            is_npy = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
            file.seek(0)
            return [_npy_tensor(path, file)] if is_npy else _safetensors(path, file)


def check_is_file(path: Path) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise bad(path, "it is a pipe or a device, which cannot be read twice; save it")
    if size == 0:
        raise bad(path, "it is empty")
    if size < _MOST_POINTER_BYTES and path.read_bytes().startswith(_LFS_POINTER):
        raise bad(path, "it is a Git LFS pointer, and not the file itself; run `git lfs pull`")


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns the shape, whether the array is stored by column, and the dtype."""
    major, _ = npy.read_magic(file)
    prefix = file.read(2 if major == 1 else 4)
    if (length := int.from_bytes(prefix, "little")) > _MOST_NPY_BYTES:
        raise ValueError(f"its header claims {length} bytes; the limit is {_MOST_NPY_BYTES}")
    header = io.BytesIO(prefix + file.read(length))
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(header)


def _npy_tensor(path: Path, file: IO[bytes]) -> Tensor:
    shape, by_column, dtype = npy_header(file)
    if by_column and min(shape, default=0) > 1:
        raise bad(path, "its array is stored by column; save numpy.ascontiguousarray() of it")
    name = dtype.name if dtype == dtype.newbyteorder("<") else dtype.str
    return Tensor(path, None, name, shape, file.tell(), file.tell())


def _safetensors(path: Path, file: IO[bytes]) -> list[Tensor]:
    """The library checks the header, its length first, but does not say where a tensor lies."""
    with safe_open(path, "numpy") as checked:
        names = checked.keys()
    length = int.from_bytes(file.read(8), "little")
    header, base = json.loads(file.read(min(length, _MOST_JSON_BYTES))), 8 + length
    return [
        Tensor(path, name, dtype, tuple(entry["shape"]), base + entry["data_offsets"][0], base)
        for name in names
        for entry in [header[name]]
        for dtype in [_NAMES.get(entry["dtype"], entry["dtype"])]
    ]


def weight_map(index: Path) -> dict[str, str]:
    """Returns the name of the file that holds each tensor, from a model's index."""
    with reading(index):
        check_is_file(index)
        if (size := index.stat().st_size) > _MOST_JSON_BYTES:
            raise bad(index, f"it has {size} bytes; the limit for an index is {_MOST_JSON_BYTES}")
        return dict(json.loads(index.read_bytes())["weight_map"])

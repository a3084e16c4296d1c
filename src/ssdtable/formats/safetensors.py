"""safetensors. Its library checks a file, but cannot write in pieces or give NumPy bfloat16."""

import json
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import safe_open

from ssdtable.formats.matrix import Matrix, named_dtype
from ssdtable.formats.source import Choices, Contents, Source, bad, choose_tensor, reading

INDEX = ".safetensors.index.json"

_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("int", "uint")
    for bits in (8, 16, 32, 64)
}
_NAMES = {code: name for name, code in _CODES.items()}


def _shards(path: Path) -> list[Path]:
    """Those of a model's index or folder, or else the one file."""
    indexes = sorted(path.glob(f"*{INDEX}")) if path.is_dir() else [path]
    if indexes and indexes[0].name.lower().endswith(INDEX):
        names = sorted(set(json.loads(indexes[0].read_bytes())["weight_map"].values()))
        return [indexes[0].with_name(name) for name in names]
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".safetensors")


def _tensors(path: Path) -> dict[str, dict[str, Any]]:
    with reading(path), path.open("rb") as file, safe_open(path, "numpy") as checked:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {key: header[key] | {"path": path, "base": file.tell()} for key in checked.keys()}  # noqa: SIM118


def open_safetensors(path: Path, choices: Choices) -> Source:
    shards = list(map(_tensors, _shards(path)))
    shapes = {name: entry["shape"] for shard in shards for name, entry in shard.items()}
    name = choose_tensor(path, shapes, choices.tensor)
    entry, *others = (shard[name] for shard in shards if name in shard)
    if others:
        both = f"{entry['path'].name} and {others[0]['path'].name}"
        raise bad(path, f'tensor "{name}" is in both {both}; name the files to load, in order')
    dtype = named_dtype(path, _NAMES.get(entry["dtype"], entry["dtype"]))
    offset = entry["base"] + entry["data_offsets"][0]
    return Matrix(entry["path"], offset, tuple(entry["shape"]), dtype).source(f'tensor "{name}"')


def write(file: IO[bytes], contents: Contents) -> None:
    """One tensor, with the table's name."""
    table = contents.table
    entry = {
        "dtype": _CODES[table.dtype],
        "shape": [table.rows, table.dim],
        "data_offsets": [0, (table.rows or 0) * table.row_bytes],
    }
    header = json.dumps({table.name: entry}).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for _, rows in contents.chunks():
        if table.dtype == "bfloat16":
            file.write((rows.view(np.uint32) >> 16).astype("<u2").data)
        else:
            file.write(rows.astype(table.dtype, copy=False).data)

"""safetensors. Its library checks a file, but cannot write in pieces or give NumPy bfloat16."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ssdtable.formats.matrix import Matrix, named_dtype
from ssdtable.formats.source import Choices, Contents, Source
from ssdtable.store.tensors.choosing import describe, find_tensors
from ssdtable.store.tensors.headers import SAFETENSORS_CODES
from ssdtable.store.tensors.problems import bad


def open_safetensors(path: Path, choices: Choices) -> Source:
    (source,) = open_tensors([path], choices.tensor)
    return source


def open_tensors(paths: Sequence[Path], wanted: str | None) -> list[Source]:
    """Opens each tensor that a name or a pattern stands for, in row order."""
    tensors = find_tensors(paths, wanted)
    if unnamed := next((each for each in tensors if each.name is None), None):
        raise bad(unnamed.path, "it is an npy file, and not safetensors")
    note = describe([each.name for each in tensors])
    return [
        Matrix(each.path, each.offset, each.shape, named_dtype(each.path, each.dtype)).source(note)
        for each in tensors
    ]


def write(file: IO[bytes], contents: Contents) -> None:
    table = contents.table
    entry = {
        "dtype": SAFETENSORS_CODES[table.dtype],
        "shape": [table.rows, table.dim],
        "data_offsets": [0, (table.rows or 0) * table.row_bytes],
    }
    header = json.dumps({contents.tensor: entry}).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for _, rows in contents.chunks():
        if table.dtype == "bfloat16":
            file.write((rows.view(np.uint32) >> 16).astype("<u2").data)
        else:
            file.write(rows.astype(table.dtype, copy=False).data)

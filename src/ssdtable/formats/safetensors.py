"""safetensors. Its library checks a file, but cannot write in pieces or give NumPy bfloat16."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ssdtable.errors import InvalidValueError
from ssdtable.formats import folders
from ssdtable.formats.matrix import Matrix, named_dtype, tensor_account
from ssdtable.formats.signatures import explained
from ssdtable.formats.source import Choices, Contents, Part, Source
from ssdtable.store.tensors.choosing import describe, find_tensors, is_index, is_pattern
from ssdtable.store.tensors.headers import SAFETENSORS_CODES, Tensor, tensors_in
from ssdtable.store.tensors.problems import bad, option

_RESERVED = "__metadata__"


def open_parts(parts: Sequence[Part], choices: Choices) -> Iterator[Source]:
    """A pattern's matches are in the order of their numbers, whichever files they are in."""
    paths = [part.path for part in parts]
    for group in [paths] if is_pattern(choices.tensor) else ([path] for path in paths):
        with explained(group[0], "safetensors"):
            tensors = find_tensors(group, choices.tensor)
            if unnamed := next((each for each in tensors if each.name is None), None):
                raise bad(unnamed.path, "it is an npy file, and not safetensors")
            sources = sources_of(group, tensors)
        yield from sources


def sources_of(paths: Sequence[Path], tensors: Sequence[Tensor]) -> list[Source]:
    """Opens the tensors that were found at these paths, and accounts for the rest."""
    used, taken = dict.fromkeys(each.path for each in tensors), set(tensors)
    others = {
        each.name: (each.shape, "int" in each.dtype)
        for path in used
        for each in tensors_in(path)
        if each not in taken and each.name is not None
    }
    rows = sum(each.shape[0] for each in tensors)
    account = tensor_account(describe([each.name for each in tensors]), rows, others)
    for path in paths:
        files = folders.files_in(path) if path.is_dir() else [path]
        left = [file for file in files if file not in used and not is_index(file)]
        account = account.leaving_out(folders.named(path if path.is_dir() else path.parent, left))
    return [
        Matrix(t.path, t.offset, t.shape, named_dtype(t.path, t.dtype)).source(account)
        for t in tensors
    ]


def write(file: IO[bytes], contents: Contents) -> None:
    table = contents.table
    if contents.tensor == _RESERVED:
        raise InvalidValueError(
            f'safetensors keeps the name "{_RESERVED}" for itself; '
            f"give the tensor another with {option('tensor')}"
        )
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

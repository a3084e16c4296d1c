"""Streams rows into a safetensors file, whose library can only write tensors that are in memory."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ssdtable._sizes import MIB
from ssdtable.nn.single_table import SingleTable
from ssdtable.store import transfers
from ssdtable.store.tensors.headers import SAFETENSORS_CODES

CHUNK_BYTES = 16 * MIB  # of float32 rows


class Piece(NamedTuple):
    """The rows of a table that make one tensor of a checkpoint."""

    table: SingleTable
    rows: range
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.table.embedding_dim

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.table.embedding_dim * self.dtype.itemsize


def write_shard(path: Path, pieces: Mapping[str, Piece]) -> None:
    # As in safetensors' own files, wider dtypes come first, so that every tensor is aligned.
    ordered = sorted(pieces.items(), key=lambda item: -item[1].dtype.itemsize)
    # A store knows a file by its header and a few blocks, which light training may not change.
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", "id": secrets.token_hex(16)}}
    end = 0
    for name, piece in ordered:
        span = [end, end := end + piece.nbytes]
        code = SAFETENSORS_CODES[str(piece.dtype).removeprefix("torch.")]
        entries[name] = {"dtype": code, "shape": piece.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, (table, rows, dtype) in ordered:
            step = max(1, CHUNK_BYTES // (4 * table.embedding_dim))
            for start in range(0, len(rows), step):
                ids = rows[start : start + step]
                block = transfers.read_block(table.store, transfers.Columns(table.name), ids)
                file.write(torch.from_numpy(block).to(dtype).view(torch.uint8).numpy().data)

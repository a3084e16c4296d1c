"""Streams of batches to train on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ssdtable.errors import InvalidValueError
from ssdtable.store.arrays import Ids, checked_ids
from ssdtable.store.table import Table

Batch = tuple[Tensor, Tensor]  # indices and offsets

_EXACT_RANKS = 2**20


@dataclass(frozen=True)
class Workload:
    """Each bounded table is one feature, with `bag_size` ids in each of `batch_size` bags."""

    tables: Sequence[Table]
    batch_size: int = 2048
    bag_size: int = 8
    skew: float = 1.05  # Zipf's exponent; 0 is uniform
    recorded: Ids | None = None  # `[n, tables]`, replayed in a loop in place of Zipf's law

    @property
    def table_bytes(self) -> int:
        return sum((table.rows or 0) * table.row_bytes for table in self.tables)

    @property
    def lookups(self) -> int:
        return len(self.tables) * self.batch_size * self.bag_size

    def batches(self, seed: int = 0) -> Iterator[Batch]:
        rng, size = np.random.default_rng(seed), self.batch_size * self.bag_size
        offsets = torch.arange(0, self.lookups + 1, self.bag_size)
        for start in count(0, size):
            if self.recorded is None:
                ranks = [zipf_ranks(rng, t.rows or 0, self.skew, size) for t in self.tables]
                ids = np.stack([scatter(r, t) for r, t in zip(ranks, self.tables, strict=True)])
            else:
                ids = self.recorded[np.arange(start, start + size) % len(self.recorded)].T
            yield torch.from_numpy(ids.flatten()), offsets

    def gradient(self) -> Tensor:
        """A fixed stand-in for what the rest of a model would send back."""
        shape = self.batch_size, sum(table.dim for table in self.tables)
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@lru_cache(maxsize=4)
def _head_weights(ranks: int, skew: float) -> NDArray[np.float64]:
    return np.cumsum(np.arange(1.0, ranks + 1) ** -skew)


def zipf_ranks(rng: np.random.Generator, rows: int, skew: float, size: int) -> Ids:
    """From 0, with weight `(rank + 1) ** -skew`. An integral stands in for the far tail's sum."""
    head = _head_weights(min(rows, _EXACT_RANKS), skew)
    power = (1 - skew) or 1e-9
    start, stop = (len(head) + 0.5) ** power, (rows + 0.5) ** power
    drawn = rng.random(size) * (head[-1] + (stop - start) / power)
    ranks: Ids = head.searchsorted(drawn)
    far = ranks == len(head)
    ranks[far] = (start + (drawn[far] - head[-1]) * power) ** (1 / power) - 0.5
    return np.minimum(ranks, rows - 1)


def scatter(ranks: Ids, table: Table) -> Ids:
    """Maps ranks to ids one to one, so that popular rows are not neighbours on disk."""
    rows = table.rows or 0
    bits = max(1, (rows - 1).bit_length())
    ids, outside = ranks.astype(np.uint64), np.ones(len(ranks), bool)
    # Each line is a bijection on `bits` bits. What lands past the table goes round again.
    while outside.any():
        moved = ids[outside]
        for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
            moved = (moved * np.uint64(factor) + np.uint64(1)) & np.uint64(2**bits - 1)
            moved ^= moved >> np.uint64(bits // 2 + 1)
        ids[outside] = moved
        outside = ids >= rows
    return ids.astype(np.int64)


def read_recorded(path: Path, tables: Sequence[Table]) -> Ids:
    """From a .npy file of `[n, tables]` ids, or of `[n]` ids for every table."""
    try:
        ids = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InvalidValueError(f"{path} is not a .npy file of ids: {error}") from None
    if ids.size == 0 or ids.shape[1:] not in ((), (1,), (len(tables),)) or ids.ndim == 0:
        raise InvalidValueError(
            f"{path} has shape {ids.shape}; it must be [n] or [n, {len(tables)}], a column for "
            "each table, and not empty"
        )
    columns = np.broadcast_to(ids.reshape(len(ids), -1), (len(ids), len(tables))).T
    return np.stack([checked_ids(t, column) for t, column in zip(tables, columns, strict=True)], 1)

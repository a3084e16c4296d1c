"""The memory that cached rows live in."""

import numpy as np
import torch

from ssdtable import _core
from ssdtable.store.arrays import Bytes, Indices
from ssdtable.store.codec import Records
from ssdtable.store.table import Table

_CACHE_LINE_BYTES = 64


class Arena:
    """Slots for rows of one width. Memory is taken as slots are first used."""

    def __init__(self, slots: int, shape: Table, state_floats: int) -> None:
        self._host = Records(
            _aligned(slots * shape.row_bytes).reshape(slots, shape.row_bytes),
            _aligned(slots * state_floats * 4).view(np.float32).reshape(slots, state_floats),
        )
        #: `[slots, dim]`, in the tables' dtype.
        self.rows = torch.from_numpy(self._host.rows).view(getattr(torch, shape.dtype))
        #: `[slots, state_floats]`.
        self.state = torch.from_numpy(self._host.state)
        self.native = _core.Arena(*self._host, _core.Dtype[shape.dtype])

    def gather(self, slots: Indices) -> Records:
        return Records(self._host.rows.take(slots, axis=0), self._host.state.take(slots, axis=0))

    def scatter(self, slots: Indices, records: Records) -> None:
        self._host.rows[slots] = records.rows
        self._host.state[slots] = records.state


def _aligned(size: int) -> Bytes:
    # NumPy asks for huge pages, which torch does not, and rows are read at random.
    memory = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + size]

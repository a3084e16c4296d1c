"""What `split_embedding_weights` gives for a table."""

from __future__ import annotations

import torch
from torch import Tensor

from ssdtable.errors import UnsupportedError
from ssdtable.nn.window import Window


class Weights(Window):
    """With the calls of FBGEMM's `PartiallyMaterializedTensor`, and of the object that it wraps."""

    is_virtual = False

    @property
    def wrapped(self) -> Weights:
        return self

    def narrow(self, dim: int, start: int, length: int) -> Tensor:  # type: ignore[override]
        """Those rows, in memory."""
        return self._block(dim, start, length).full_tensor()

    def set_range(self, dim: int, start: int, length: int, weights: Tensor) -> None:
        self._block(dim, start, length).copy_(weights)

    def _block(self, dim: int, start: int, length: int) -> Window:
        if dim != 0:
            raise UnsupportedError(f"dim is {dim}, and a table on SSD is cut only by rows: use 0")
        return self.rows(start, length)

    def get_weights_by_ids(self, ids: Tensor) -> Tensor:
        store = self.part.reader or self.part.store
        return torch.from_numpy(store.read(self.part.table, ids)).to(self.dtype)

    def set_weights_and_ids(self, weights: Tensor, ids: Tensor) -> None:
        self.part.store.write(self.part.table, ids, weights)

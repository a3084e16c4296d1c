"""What `split_embedding_weights` gives for a zero-collision table: its stored rows alone."""

from __future__ import annotations

import torch
from torch import Tensor

from ssdtable.errors import IdOutOfRangeError, InvalidValueError, UnsupportedError
from ssdtable.nn.window import Part
from ssdtable.optim.base import Optimizer, own_fields
from ssdtable.store.inspection import table_of


class StoredWeights:
    """It has the calls of FBGEMM's `PartiallyMaterializedTensor`, and reads rows when asked.

    Its methods take global ids, which start at `first_id`. `ids` has those of the rows that were
    stored when it was made, ascending, as `[rows, 1]`.
    """

    is_virtual = True

    def __init__(self, part: Part, first_id: int) -> None:
        self._part, self._first_id = part, first_id
        self._source = part.reader or part.store
        chunks = [torch.from_numpy(ids) for ids, _ in self._source.scan(part.table)]
        none = torch.empty(0, dtype=torch.int64, device="cpu")
        self.ids = torch.cat([none, *chunks]).view(-1, 1) + first_id
        self.shape = torch.Size([len(self.ids), part.dim])
        self.dtype: torch.dtype = getattr(torch, table_of(part.store, part.table).dtype)

    @property
    def wrapped(self) -> StoredWeights:
        return self

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def full_tensor(self) -> Tensor:
        return self.get_weights_by_ids(self.ids)

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        return self.get_weights_by_ids(self._block(dim, start, length))

    def set_range(self, dim: int, start: int, length: int, weights: Tensor) -> None:
        self.set_weights_and_ids(weights, self._block(dim, start, length))

    def get_weights_by_ids(self, ids: Tensor) -> Tensor:
        rows = self._source.read(self._part.table, _local(self._part, self._first_id, ids))
        return torch.from_numpy(rows).to(self.dtype)

    def set_weights_and_ids(self, weights: Tensor, ids: Tensor) -> None:
        self._part.store.write(self._part.table, _local(self._part, self._first_id, ids), weights)

    def _block(self, dim: int, start: int, length: int) -> Tensor:
        if dim != 0:
            raise UnsupportedError(f"dim is {dim}, and a table on SSD is cut only by rows: use 0")
        if not 0 <= start <= start + length <= len(self.ids):
            raise InvalidValueError(
                f"rows {start} to {start + length} are not all among the {len(self.ids)} that "
                f'table "{self._part.table}" has stored'
            )
        return self.ids[start : start + length]


def state_of(part: Part, first_id: int, rule: Optimizer, ids: Tensor) -> dict[str, Tensor]:
    """Returns a copy of the optimizer state of these global ids, by the names of our fields."""
    local, state = _local(part, first_id, ids), {}
    found = (part.reader or part.store).read_state(part.table, local)
    for field in own_fields(rule, part.dim):
        name, shape = str(field.name), (len(local), field.count)
        initial = torch.full(shape, field.initial, dtype=torch.float32, device="cpu")
        values = torch.from_numpy(found[name]).contiguous() if name in found else initial
        state[name] = values.view(-1) if field.row_wise else values
    return state


def _local(part: Part, first_id: int, ids: Tensor) -> Tensor:
    local, rows = ids.reshape(-1).cpu().long() - first_id, table_of(part.store, part.table).rows
    if rows is not None and len(outside := local[(local < 0) | (local >= rows)]):
        raise IdOutOfRangeError(
            f'id {int(outside[0]) + first_id} is not in the buckets of table "{part.table}", '
            f"which have the global ids from {first_id} up to {first_id + rows}"
        )
    return local

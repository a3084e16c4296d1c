"""A tensor whose values stay in a store: some rows of a table, or of one field of their state."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ssdtable._sizes import MIB
from ssdtable.cache.devices import CPU
from ssdtable.errors import IdOutOfRangeError
from ssdtable.optim.base import Optimizer
from ssdtable.store import arrays, blocks
from ssdtable.store.store import Store

_PIECE_BYTES = 8 * MIB
_aten = torch.ops.aten


class Part(NamedTuple):
    """Of each row of a table."""

    store: Store
    table: str
    optimizer: Optimizer | None = None
    field: str | None = None  # of the optimizer's; None for the row itself
    reader: Store | None = None  # to read from instead, at one commit
    owner: object = None  # what must live for as long as the store is used

    @property
    def columns(self) -> blocks.Columns:
        dim = self.store.tables[self.table].dim
        if not self.optimizer:
            return blocks.Columns(self.table)
        rule, fields = self.optimizer._rule.name, self.optimizer._fields(dim)
        return blocks.Columns(self.table, self.field, rule, fields)

    @property
    def width(self) -> tuple[int, ...]:
        """A row-wise field has one number for each row, and so no second dimension."""
        return () if (self.field or "").startswith("row_") else (self.store.tables[self.table].dim,)


class Window(Tensor):
    """An operation on it reads its rows, and one in place writes them back. A slice of its rows is
    a window too, and any other view is a copy.
    """

    part: Part
    ids: range

    def __new__(cls, part: Part, ids: range | None = None) -> Window:
        table = part.store.tables[part.table]
        ids = range(table.rows or 0) if ids is None else ids
        dtype = torch.float32 if part.field else getattr(torch, table.dtype)
        shape = len(ids), *part.width
        self: Window = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        self.part, self.ids = part, ids
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _pieces(self) -> list[slice]:
        return arrays.pieces(
            len(self.ids), 16 * self.part.store.tables[self.part.table].dim + 64, _PIECE_BYTES
        )

    def full_tensor(self) -> Tensor:
        """All of its values, in memory."""
        part = self.part
        out, database = (
            torch.empty(self.shape, dtype=self.dtype, device="cpu"),
            (part.reader or part.store)._database,
        )
        with database.using():
            for piece in self._pieces():
                values = blocks.read(database, part.columns, self.ids[piece])
                out[piece] = torch.from_numpy(values).reshape(-1, *part.width)
        return out

    def _write(self, source: Tensor) -> None:
        source, database = (
            source.detach().expand(self.shape) if source.shape != self.shape else source,
            self.part.store._database,
        )
        for piece in self._pieces():
            values: Any = arrays.as_array("the source", source[piece].float().clone())
            with database.using(write=True):
                blocks.write(
                    database,
                    self.part.columns,
                    self.ids[piece],
                    np.reshape(values, (len(values), -1)),
                )

    def rows(self, start: int, count: int) -> Window:
        if not 0 <= start <= start + count <= len(self.ids):
            raise IdOutOfRangeError(
                f'rows {start} to {start + count} are not all in table "{self.part.table}", '
                f"which has {len(self.ids)} here"
            )
        return type(self)(self.part, self.ids[start : start + count])

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy()

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.full_tensor()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        what = f"{self.part.field} of " if self.part.field else ""
        return f'<{what}table "{self.part.table}" on SSD: {tuple(self.shape)}, {self.dtype}>'

    def __setitem__(self, index: Any, value: Any) -> None:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if type(first) is int:
            window, first = self.rows(first + len(self) * (first < 0), 1), 0
        elif isinstance(first, slice) and first.step in (None, 1):
            window, first = type(self)(self.part, self.ids[first]), slice(None)
        else:
            window = self
        values = window.full_tensor()
        values[(first, *rest)] = value
        window._write(values)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = args[0]
        if isinstance(self, Window):
            if op in (_aten.detach.default, _aten.alias.default):
                return cls(self.part, self.ids)
            if op is _aten.copy_.default:
                self._write(args[1])
                return self
            if op is _aten.slice.Tensor and args[1:2] in ((), (0,)) and args[4:] in ((), (1,)):
                start, stop = (*args[2:4], None, None)[:2]
                return cls(self.part, self.ids[start:stop])
            if op is _aten.select.int and args[1] == 0:
                return self.rows(args[2] + len(self) * (args[2] < 0), 1).full_tensor()[0]
        whole, named = tree_map_only(Window, Window.full_tensor, (args, kwargs or {}))
        result = op(*whole, **named)
        alias = op._schema.arguments[0].alias_info
        if isinstance(self, Window) and alias and alias.is_write:
            self._write(result)
            return self
        return result

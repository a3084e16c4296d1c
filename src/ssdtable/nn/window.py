"""A tensor whose values stay in a store: some rows of a table, or of one field of their state."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ssdtable._sizes import MIB
from ssdtable.cache.device.devices import CPU
from ssdtable.errors import IdOutOfRangeError, UnsupportedError
from ssdtable.optim.base import Optimizer, rule_of, state_fields
from ssdtable.store import arrays, transfers
from ssdtable.store.fields import Field
from ssdtable.store.inspection import table_of
from ssdtable.store.store import Store
from ssdtable.store.table import float_dtype
from ssdtable.store.transfers import Columns

_PIECE_BYTES = 8 * MIB
_aten = torch.ops.aten


class Part(NamedTuple):
    """Names the values, or one field of the optimizer state, of each row of a table."""

    store: Store
    table: str
    optimizer: Optimizer | None = None
    field: str | None = None  # of the optimizer's; None for the row itself
    reader: Store | None = None  # to read from instead, at one commit
    owner: object = None  # what must live for as long as the store is used

    @property
    def dim(self) -> int:
        return table_of(self.store, self.table).dim

    @property
    def columns(self) -> Columns:
        if not self.optimizer:
            return Columns(self.table)
        rule, fields = rule_of(self.optimizer).name, state_fields(self.optimizer, self.dim)
        return Columns(self.table, self.field, rule, fields)


class _NoStorage(NamedTuple):
    """torch's checkpoints ask a storage its size, and safetensors would follow its address."""

    nbytes: int

    def size(self) -> int:
        return self.nbytes

    def data_ptr(self) -> NoReturn:
        raise UnsupportedError(
            "a table on SSD has no address in memory; use full_tensor(), `ssdtable export`, or a "
            "checkpoint in torch's own format"
        )


class Window(Tensor):
    """This is a tensor whose values stay in a store. An operation on it reads its rows, and one in
    place writes them back. A slice is a window too, and any other view is a copy.
    """

    part: Part
    spans: tuple[range, ...]  # of ids and, unless the field is row-wise, of columns

    def __new__(cls, part: Part, ids: range | None = None, *columns: range) -> Window:
        table = table_of(part.store, part.table)
        ids = range(table.rows or 0) if ids is None else ids
        spans = ids, *(columns or (() if Field(part.field, 1).row_wise else (range(table.dim),)))
        dtype = torch.float32 if part.field else getattr(torch, float_dtype(table))
        self: Window = Tensor._make_wrapper_subclass(
            cls, [len(span) for span in spans], dtype=dtype, device=CPU
        )
        self.part, self.spans = part, spans
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _pieces(self) -> list[slice]:
        return arrays.pieces(len(self.spans[0]), 16 * self.part.dim + 64, _PIECE_BYTES)

    @property
    def _across(self) -> slice:
        return slice(self.spans[1].start, self.spans[1].stop) if self.spans[1:] else slice(1)

    def full_tensor(self) -> Tensor:
        """Returns a copy of all its values, in memory."""
        out = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        store = self.part.reader or self.part.store
        with transfers.exclusive(store):
            for piece in self._pieces():
                values = transfers.read_block(store, self.part.columns, self.spans[0][piece])
                out[piece] = torch.from_numpy(values[:, self._across]).reshape(out[piece].shape)
        return out

    def _write(self, source: Tensor) -> None:
        source = source if source.shape == self.shape else source.expand(self.shape)
        for piece in self._pieces():
            values = arrays.as_array("the source", source[piece].float().clone())
            place = self.part.columns, self.spans[0][piece], self._across
            transfers.write_block(self.part.store, *place, values.reshape(len(values), -1))

    def _sliced(self, dim: int, span: slice) -> Window:
        spans = list(self.spans)
        spans[dim] = spans[dim][span]
        return type(self)(self.part, *spans)

    def rows(self, start: int, count: int) -> Window:
        if not 0 <= start <= start + count <= len(self):
            raise IdOutOfRangeError(
                f'rows {start} to {start + count} are not all in table "{self.part.table}", '
                f"which has {len(self)} here"
            )
        return self._sliced(0, slice(start, start + count))

    def is_same(self, other: Tensor) -> bool:
        """Whether it shows the very same values."""
        return isinstance(other, Window) and (self.part, self.spans) == (other.part, other.spans)

    def untyped_storage(self) -> Any:
        return _NoStorage(self.nbytes)

    def data_ptr(self) -> NoReturn:
        _NoStorage(0).data_ptr()

    storage = data_ptr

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
        live = type(self)(self.part._replace(reader=None), *self.spans)
        if _are_ids(first) and not rest:
            values = torch.as_tensor(value).expand(len(first), *self.shape[1:])
            for each, row in zip(first.tolist(), values, strict=True):
                live._row(each)._write(row)  # noqa: SLF001
            return
        if type(first) is int:
            live, first = live._row(first), 0  # noqa: SLF001
        elif isinstance(first, slice) and first.step in (None, 1):
            live, first = live._sliced(0, first), slice(None)  # noqa: SLF001
        values = live.full_tensor()
        values[(first, *rest)] = value
        live._write(values)  # noqa: SLF001

    def _row(self, index: int) -> Window:
        return self.rows(index + len(self) * (index < 0), 1)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = args[0]
        if isinstance(self, Window):
            if op in (_aten.detach.default, _aten.alias.default):
                return cls(self.part, *self.spans)
            if op is _aten.copy_.default:
                self._write(args[1])
                return self
            if op is _aten.slice.Tensor and args[4:] in ((), (1,)):
                dim, start, stop = (*args[1:4], None, None, None)[:3]
                return self._sliced(dim or 0, slice(start, stop))
            if op is _aten.select.int and args[1] == 0:
                return self._row(args[2]).full_tensor()[0]
            if op is _aten.index.Tensor and len(args[1]) == 1 and _are_ids(ids := args[1][0]):
                return torch.cat([self._row(each).full_tensor() for each in ids.tolist()])
        whole, named = tree_map_only(Window, Window.full_tensor, (args, kwargs or {}))
        result = op(*whole, **named)
        for at, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given, used = (
                    a[at] if at < len(a) else k[argument.name]
                    for a, k in ((args, kwargs), (whole, named))
                )
                for window, values in zip(tree_leaves(given), tree_leaves(used), strict=True):
                    if isinstance(window, Window):
                        window._write(values)  # noqa: SLF001
                        result = window if result is values else result
        return result


def _are_ids(index: object) -> bool:
    integers = isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)
    return integers and index.dim() == 1 and len(index) > 0  # type: ignore[attr-defined, arg-type]

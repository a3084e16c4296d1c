"""Writes values through a weight. Rows keep their optimizer state, as they do in torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ssdtable.errors import InvalidValueError
from ssdtable.nn.weight.views import COLUMNS, ROWS, ids_in
from ssdtable.nn.window import Window
from ssdtable.store import arrays, transfers

if TYPE_CHECKING:
    from ssdtable.nn.weight.tensor import Weight


def on_cpu(index: Any) -> Any:
    return index.cpu() if isinstance(index, Tensor) else index


def as_floats(value: Any) -> Tensor:
    """Returns a value to assign as a plain float32 tensor on the CPU."""
    values = value.full_tensor() if isinstance(value, Window) else torch.as_tensor(value)
    return values.detach().to("cpu", torch.float32)


@contextmanager
def editing(weight: Weight, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives the weight's columns of the distinct rows to change, and each id's place among them."""
    distinct, places = torch.unique(ids.cpu(), return_inverse=True)
    with weight.owner.editing(distinct) as rows:
        yield rows[:, weight.seen.columns], places


def copy(weight: Weight, given: Any) -> None:
    """Sets all of the weight's values. If one is not finite, it sets none."""
    view, owner = weight.seen, weight.owner
    source = (given if isinstance(given, Tensor) else torch.as_tensor(given)).detach()
    if source.numel() == 1 and weight.is_whole:
        weight.detach().fill_(source.item())
        return
    if view.unbounded or not (weight.is_small or source.numel() >= weight.numel()):
        weight.refuse("copy_", "use torch.nn.init for the whole table, or set weight[ids]")
    if source.shape != view.shape:
        source = _broadcast(source, view.shape, owner.part.table)
    block = view.as_block(source)
    if weight.is_whole:
        owner.check_may_replace("copy_", if_trained=True)
        if not owner.is_trained and not isinstance(block, Window):
            owner.part.store.bulk_load(owner.part.table, block)
            return
    pieces = arrays.pieces(len(block), 4 * owner.table.dim, 8 * transfers.PIECE_BYTES)
    span = view.spans[ROWS]
    if isinstance(block, Window) and block.part.table == owner.part.table:  # they may overlap
        block = block.clone()
    with transfers.exclusive(owner.part.store, write=True):
        for piece in pieces[1:]:  # writing checks the first
            arrays.narrow(owner.table, ids_in(span[piece]).numpy(), as_floats(block[piece]).numpy())
        for piece in pieces:
            ids, values = ids_in(span[piece]), as_floats(block[piece])
            if len(view.spans[COLUMNS]) == owner.table.dim:
                owner.write(ids, values)
            else:
                with owner.editing(ids) as rows:
                    rows[:, view.columns] = values


def _broadcast(source: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    while source.dim() > len(shape) and len(source) == 1:
        source = source[0]
    try:
        return source.expand(shape)
    except RuntimeError:
        raise InvalidValueError(
            f'values of shape {tuple(source.shape)} do not fit {shape} of table "{name}"'
        ) from None

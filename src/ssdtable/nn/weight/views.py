"""Which values of a table a weight shows, and what indexing makes of that."""

from __future__ import annotations

import operator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssdtable.errors import IdOutOfRangeError, InvalidValueError
from ssdtable.runtime.batch import integers

ROWS, COLUMNS = 0, 1


class View(NamedTuple):
    spans: tuple[range, range]  # of ids, and of columns
    dtype: torch.dtype
    device: torch.device
    axes: tuple[int, ...] = (ROWS, COLUMNS)  # the span that each dimension runs along
    cut: bool = False  # whether indexing has chosen its rows
    unbounded: bool = False  # whether it is of every id of a table with no bound, and shows no row
    detached: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.spans[axis]) for axis in self.axes)

    @property
    def columns(self) -> slice:
        span = self.spans[COLUMNS]
        return slice(span.start, span.stop, span.step)

    def shown(self, block: Tensor) -> Tensor:
        """Takes its values as `[rows, columns]`, and returns them in its own shape."""
        return block.t() if self.axes == (COLUMNS, ROWS) else block.reshape(self.shape)

    def as_block(self, values: Tensor) -> Tensor:
        """Undoes `shown`."""
        if self.axes == (COLUMNS, ROWS):
            return values.t()
        return values.reshape([len(span) for span in self.spans])

    def narrowed(self, index: tuple[Any, ...]) -> View:
        """Takes integers and slices, for its first dimensions."""
        view, kept = self, list(self.axes)
        for axis, each in zip(self.axes, index, strict=False):
            if not isinstance(each, slice):
                kept.remove(axis)
            elif each.step is not None and each.step < 1:
                raise InvalidValueError(f"a slice's step is {each.step}; it must be above zero")
            spans = list(view.spans)
            spans[axis] = self._span(axis, each)
            view = view._replace(spans=(spans[ROWS], spans[COLUMNS]))
            if axis == ROWS and not (self.unbounded and each == slice(None)):
                view = view._replace(cut=True, unbounded=False)
        return view._replace(axes=tuple(kept))

    def _span(self, axis: int, index: Any) -> range:
        span = self.spans[axis]
        if isinstance(index, slice):
            if axis == ROWS and self.unbounded and index != slice(None):
                if index.stop is None:
                    raise InvalidValueError("a slice of a table with no bound needs an end")
                return range(index.start or 0, index.stop, index.step or 1)
            return span[index]
        at = operator.index(index)
        if not (axis == ROWS and self.unbounded):
            if not -len(span) <= at < len(span):
                raise IdOutOfRangeError(f"index {at} is out of range for a size of {len(span)}")
            at = span[at]
        return range(at, at + 1)

    def ids(self, index: Any) -> Tensor:
        """Returns the ids of the rows that a tensor, an array or a list picks, as torch would."""
        span = self.spans[ROWS]
        picks = index if isinstance(index, Tensor) else torch.as_tensor(index, device="cpu")
        if picks.dtype in (torch.bool, torch.uint8):
            if picks.shape != (len(span),):
                raise IdOutOfRangeError(
                    f"a mask has shape {tuple(picks.shape)}, not {(len(span),)}"
                )
            picks = picks.nonzero().view(-1)
        picks = integers("the index", picks if picks.numel() else picks.long()).long()
        if self.unbounded:
            return picks
        picks = torch.where((picks < 0) & (picks >= -len(span)), picks + len(span), picks)
        if not self.cut:  # the lookup checks them
            return picks
        if len(outside := picks[(picks < 0) | (picks >= len(span))]):
            raise IdOutOfRangeError(f"index {outside[0]} is out of range for a size of {len(span)}")
        return picks * span.step + span.start


def ids_in(span: range) -> Tensor:
    return torch.arange(len(span), device="cpu") * span.step + span.start


def as_tuple(index: Any, dimensions: int) -> tuple[Any, ...]:
    """Returns an index with its ellipsis spelled out."""
    parts = index if isinstance(index, tuple) else (index,)
    for at, part in enumerate(parts):
        if part is Ellipsis:
            missing = dimensions - sum(each is not None for each in parts) + 1
            return (*parts[:at], *[slice(None)] * missing * (at + 1 < len(parts)), *parts[at + 1 :])
    return parts


def gives_a_view(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype in (torch.int64, torch.int32)
    return isinstance(index, slice | Integral) and not isinstance(index, bool)


def picks_rows(index: Any) -> bool:
    return isinstance(index, Tensor | np.ndarray | list | range)

"""Those of torch's functions that a weight serves without holding all of its rows.

Each takes the arguments of torch's, and returns NotImplemented for a case that it does not serve.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from ssdtable.errors import IdOutOfRangeError
from ssdtable.nn.lookups import GivenRules, Lookups, checked_mode, checked_rules
from ssdtable.nn.weight import writing
from ssdtable.nn.weight.views import COLUMNS, ROWS
from ssdtable.nn.window import Window

if TYPE_CHECKING:
    from ssdtable.nn.weight.tensor import Weight

_UPRIGHT, _TRANSPOSED = (ROWS, COLUMNS), (COLUMNS, ROWS)


def _is_weight(value: object, *axes: tuple[int, int]) -> TypeGuard[Weight]:
    """Whether it is a weight whose dimensions are in one of these orders."""
    return isinstance(value, Window) and hasattr(value, "seen") and value.seen.axes in axes


def _lookups(weight: Tensor, rules: GivenRules) -> Lookups | None:
    if not (_is_weight(weight, _UPRIGHT) and weight.is_whole):
        return None
    owner = weight.owner
    return owner.lookups(checked_rules(rules, owner.table.rows), detached=weight.seen.detached)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    lookups = _lookups(weight, GivenRules(padding_idx, max_norm, norm_type, scale_grad_by_freq))
    return lookups.rows(input).to(weight.dtype) if lookups else NotImplemented


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    lookups = _lookups(weight, GivenRules(padding_idx, max_norm, norm_type, scale_grad_by_freq))
    if not lookups:
        return NotImplemented
    mode = checked_mode(mode, scale_grad_by_freq)
    out = lookups.bags(input, offsets, per_sample_weights, mode, bool(include_last_offset))
    return out.to(weight.dtype)


def _picked(weight: Weight, index: Tensor) -> Tensor:
    """Unlike indexing, torch's `index_` functions do not count from the end."""
    if weight.seen.cut and len(negative := index[index < 0]):
        raise IdOutOfRangeError(f"index {negative[0]} is negative")
    return (weight.seen.ids(index) if weight.seen.cut else index).reshape(-1)


def _index_select(input: Tensor, dim: int, index: Tensor, **others: Any) -> Any:
    if others or dim not in (0, -2) or not _is_weight(input, _UPRIGHT):
        return NotImplemented
    return input.rows_at(_picked(input, index))


def _change_rows(name: str, self: Tensor, dim: int, index: Tensor, *more: Any, **named: Any) -> Any:
    """Serves `index_add_`, `index_copy_` and `index_fill_`."""
    if dim not in (0, -2) or not _is_weight(self, _UPRIGHT):
        return NotImplemented
    self.check_may_change()
    values = [writing.as_floats(each) if isinstance(each, Tensor) else each for each in more]
    with writing.editing(self, _picked(self, index)) as (block, places):
        getattr(block, name)(0, places, *values, **named)
    return self


def _transposed(input: Tensor) -> Any:
    if not _is_weight(input, _UPRIGHT, _TRANSPOSED):
        return NotImplemented
    return input.viewed(axes=input.seen.axes[::-1])


def _transpose(input: Tensor, dim0: int, dim1: int) -> Any:
    return (
        _transposed(input)
        if {dim0, dim1} in ({0, 1}, {0, -1}, {-2, 1}, {-2, -1})
        else NotImplemented
    )


def _permute(input: Tensor, *dims: Any, **named: Any) -> Any:
    return _transposed(input) if dims in ((1, 0), ((1, 0),), ([1, 0],)) else NotImplemented


def _reshape(input: Tensor, *sizes: Any, **named: Any) -> Any:
    """Serves only a shape that the weight has already."""
    shape = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if not _is_weight(input, _UPRIGHT) or named:
        return NotImplemented
    rows, columns = input.seen.shape
    return input if shape in ((rows, columns), (-1, columns), (rows, -1)) else NotImplemented


def _narrow(input: Tensor, dim: int, start: int, length: int) -> Any:
    if dim not in (0, -2) or not _is_weight(input, _UPRIGHT):
        return NotImplemented
    if not 0 <= start <= start + length <= len(input):
        return NotImplemented
    return input[start : start + length]


def _contiguous(input: Weight, **named: Any) -> Any:
    """Copies a slice that has gaps, as torch does, so that changing the result changes no row."""
    view = input.seen
    if not (view.cut and input.is_small):
        return NotImplemented
    strides = view.spans[ROWS].step * input.part.dim, view.spans[COLUMNS].step
    like = torch.empty_strided(view.shape, [strides[axis] for axis in view.axes], device="meta")
    return input if like.is_contiguous() else input.in_memory("contiguous").contiguous()


def _in_chunks(
    name: str, weight: Weight, others: list[Any], dim: int, product: Callable[..., Tensor]
) -> Any:
    """Joins, along `dim`, what `product(rows, their slice)` gives for each chunk of rows."""
    tensors = [each for each in (weight, *others) if isinstance(each, Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        if weight.seen.cut and weight.is_small:
            return NotImplemented
        weight.refuse(
            f"{name} with gradients",
            "run it under torch.no_grad(), or train on a sample of rows, as in x @ weight[ids].T",
        )
    out = None
    for piece, rows in weight.blocks():
        part = product(rows, piece)
        if out is None:
            shape = list(part.shape)
            shape[dim] = len(weight.spans[ROWS])
            out = part.new_empty(shape)
        out.narrow(dim, piece.start, len(rows)).copy_(part)
    return NotImplemented if out is None else out


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not _is_weight(weight, _UPRIGHT):
        return NotImplemented

    def product(rows: Tensor, piece: slice) -> Tensor:
        own = bias if bias is None else bias.expand(*bias.shape[:-1], len(weight))[..., piece]
        return functional.linear(input, rows, own)

    return _in_chunks("linear", weight, [input, bias], -1, product)


def _product(multiply: Any, *factors: Tensor, **named: Any) -> Any:
    """Serves a product that keeps the rows apart, and none that sums over them."""
    if len(factors) != 2 or any(each is not None for each in named.values()):
        return NotImplemented
    left, right = factors
    name = multiply.__name__
    if _is_weight(right, _TRANSPOSED):
        return _in_chunks(name, right, [left], -1, lambda rows, _: multiply(left, rows.t()))
    if _is_weight(left, _UPRIGHT):
        dim = -1 if right.dim() == 1 else -2
        return _in_chunks(name, left, [right], dim, lambda rows, _: multiply(rows, right))
    return NotImplemented


def _both(name: str, own: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {getattr(torch, name): own, getattr(Tensor, name): own}


OWN: dict[Any, Callable[..., Any]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    functional.linear: _linear,
    Tensor.T.__get__: _transposed,  # type: ignore[attr-defined]
    Tensor.mT.__get__: _transposed,  # type: ignore[attr-defined]
    Tensor.view: _reshape,
    Tensor.contiguous: _contiguous,
    Tensor.__matmul__: partial(_product, torch.matmul),
    **_both("t", _transposed),
    **_both("transpose", _transpose),
    **_both("permute", _permute),
    **_both("reshape", _reshape),
    **_both("narrow", _narrow),
    **_both("index_select", _index_select),
    **_both("matmul", partial(_product, torch.matmul)),
    **_both("mm", partial(_product, torch.mm)),
    **_both("mv", partial(_product, torch.mv)),
    **{
        getattr(Tensor, name): partial(_change_rows, name)
        for name in ("index_add_", "index_copy_", "index_fill_")
    },
}

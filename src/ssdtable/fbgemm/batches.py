"""FBGEMM's forms of a batch, as one that `EmbeddingTables` takes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ssdtable import _core
from ssdtable._arguments import real
from ssdtable.errors import InvalidValueError, SsdtableWarning
from ssdtable.fbgemm.settings import choice
from ssdtable.runtime.batch import on_cpu, vector
from ssdtable.store import Table

Sizes = Sequence[Sequence[int]]  # bags, by feature and then by rank


# Whether to warn of an id out of range that is taken as 0; None if it is an error.
_WARNS = {"FATAL": None, "NONE": None, "WARNING": True, "IGNORE": False}
_WARNS |= {f"V2_{mode}": warns for mode, warns in _WARNS.items()}
_ANY_ID = 0  # in the place of the rows of an unbounded table


class Translator:
    """`tables` has each feature's, and `given` FBGEMM's arguments."""

    def __init__(self, tables: Sequence[Table], given: Mapping[str, Any]) -> None:
        self.dims = [table.dim for table in tables]
        self._rows = torch.tensor([table.rows or _ANY_ID for table in tables], device="cpu")
        mode, clips = given.get("bounds_check_mode"), given.get("gradient_clipping")
        self._warns = None if mode is None else choice("bounds_check_mode", mode, _WARNS)
        self._limit = real("max_gradient", given.get("max_gradient", 1.0), 0) if clips else None

    @property
    def raises_out_of_range(self) -> bool:
        return self._warns is None

    def batch(self, indices: Tensor, offsets: Tensor, sizes: Sizes | None) -> tuple[Tensor, Tensor]:
        ids, offsets = vector("indices", indices), vector("offsets", offsets)
        if sizes is not None:
            offsets = _padded_offsets(on_cpu(offsets), sizes, len(self.dims))
        if self._warns is not None:
            ids, offsets = on_cpu(ids), on_cpu(offsets)
            ids = _within_bounds(ids, offsets, self._rows, self._warns)
        return ids, offsets

    def output(self, out: Tensor, sizes: Sizes | None) -> Tensor:
        if (limit := self._limit) is not None and out.requires_grad:
            out.register_hook(lambda gradient: gradient.clamp(-limit, limit))  # type: ignore[no-untyped-call]
        return out if sizes is None else _by_rank(out, sizes, self.dims)


def _padded_offsets(offsets: Tensor, sizes: Sizes, features: int) -> Tensor:
    """Gives every feature as many bags as the one with most, by adding empty ones."""
    counts = [sum(each) for each in sizes]
    ranks = {len(each) for each in sizes}
    if len(sizes) != features or len(ranks) != 1 or min(min(each, default=0) for each in sizes) < 0:
        raise InvalidValueError(
            f"batch_size_per_feature_per_rank must have {features} lists of counts, all as long"
        )
    if sum(counts) + 1 != len(offsets):
        raise InvalidValueError(
            f"batch_size_per_feature_per_rank adds up to {sum(counts)} bags, and offsets has "
            f"{len(offsets) - 1}"
        )
    own = torch.tensor(counts, device="cpu")[:, None]
    places = own.cumsum(0) - own + torch.arange(max(counts), device="cpu").minimum(own)
    return torch.cat([offsets[places.view(-1)], offsets[-1:]])


def _by_rank(padded: Tensor, sizes: Sizes, dims: Sequence[int]) -> Tensor:
    """A padded batch's output as FBGEMM's: flat, by rank and then by feature."""
    blocks = [
        torch.split(columns, [*each, len(padded) - sum(each)])
        for columns, each in zip(torch.split(padded, list(dims), 1), sizes, strict=True)
    ]
    return torch.cat([block[rank].flatten() for rank in range(len(sizes[0])) for block in blocks])


def per_id(by_feature: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    """Returns each id's entry of a value for each feature. All but the ids are on the CPU."""
    _core.check_offsets(offsets.numpy(), len(ids), True)
    bags, rest = divmod(len(offsets) - 1, len(by_feature))
    if rest:
        raise InvalidValueError(
            f"offsets has {len(offsets) - 1} bags, which {len(by_feature)} features cannot share"
        )
    return by_feature.repeat_interleave(offsets[:: max(1, bags)].diff()) if bags else by_feature[:0]


def _within_bounds(ids: Tensor, offsets: Tensor, rows: Tensor, warn: bool) -> Tensor:
    """Row 0 for an id outside its feature's table. The caller's tensor does not change."""
    if len(ids) == 0 or (ids.min() >= 0 and ids.max() < rows.min()):
        return ids
    limits = per_id(rows, ids, offsets)
    outside = ((ids < 0) | (ids >= limits)) & (limits != _ANY_ID)
    if warn and outside.any():
        warnings.warn(
            "some ids are outside their table, and are taken as 0; BoundsCheckMode.FATAL makes "
            "that an error that names them",
            SsdtableWarning,
            stacklevel=1,
        )
    return ids.masked_fill(outside, 0)

"""FBGEMM's forms of a batch, as one that `EmbeddingTables` takes."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ssdtable import _core
from ssdtable.errors import InvalidValueError, SsdtableWarning

Sizes = Sequence[Sequence[int]]  # bags, by feature and then by rank


def padded_offsets(offsets: Tensor, sizes: Sizes, features: int) -> Tensor:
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


def by_rank(padded: Tensor, sizes: Sizes, dims: Sequence[int]) -> Tensor:
    """A padded batch's output as FBGEMM's: flat, by rank and then by feature."""
    blocks = [
        torch.split(columns, [*each, len(padded) - sum(each)])
        for columns, each in zip(torch.split(padded, list(dims), 1), sizes, strict=True)
    ]
    return torch.cat([block[rank].flatten() for rank in range(len(sizes[0])) for block in blocks])


def per_id(by_feature: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    """Each id's entry of a value for each feature."""
    _core.check_offsets(offsets.numpy(), len(ids), True)
    bags, rest = divmod(len(offsets) - 1, len(by_feature))
    if rest:
        raise InvalidValueError(
            f"offsets has {len(offsets) - 1} bags, which {len(by_feature)} features cannot share"
        )
    return by_feature.repeat_interleave(offsets[:: max(1, bags)].diff()) if bags else by_feature[:0]


def within_bounds(ids: Tensor, offsets: Tensor, rows: Tensor, warn: bool) -> Tensor:
    """Row 0 for an id outside its feature's table. The caller's tensor does not change."""
    if len(ids) == 0 or (ids.min() >= 0 and ids.max() < rows.min()):
        return ids
    outside = (ids < 0) | (ids >= per_id(rows, ids, offsets))
    if warn and outside.any():
        warnings.warn(
            "some ids are outside their table, and are taken as 0; BoundsCheckMode.FATAL makes "
            "that an error that names them",
            SsdtableWarning,
            stacklevel=1,
        )
    return ids.masked_fill(outside, 0)

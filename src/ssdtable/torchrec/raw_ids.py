"""Takes each id of a virtual table to the rank that has its hash, and leaves it unchanged."""

from __future__ import annotations

from collections.abc import Container
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist

from ssdtable.store.spread import shard_of

_BLOCK = 2**40  # more than any batch has ids


class Router(RwSparseFeaturesDist):  # type: ignore[misc]
    """TorchRec's row-wise distribution, for features of which some have raw ids.

    TorchRec gives each rank a block of consecutive ids, and sends it their offsets in that block.
    So a raw id is first replaced by one in its owner's block, whose offset is its position in the
    batch. Once the ids are sorted by rank, the positions are replaced by the raw ids again.
    """

    def __init__(self, sharding: Any, raw_tables: Container[str], is_sequence: bool) -> None:
        ranks = sharding._pg.size()
        tables = [table for table in sharding.embedding_tables() for _ in table.feature_names]
        is_raw = [table.name in raw_tables for table in tables]
        buckets = sharding._get_virtual_table_feature_num_buckets()  # noqa: SLF001
        super().__init__(
            sharding._pg,
            len(tables),
            [
                ranks * _BLOCK if table.name in raw_tables else table.num_embeddings
                for table in tables
            ],
            device=sharding._device,
            is_sequence=is_sequence,
            virtual_table_feature_num_buckets=buckets,
        )
        self._is_raw = torch.tensor(is_raw, device=sharding._device)
        self._ids: Tensor | None = None  # of the batch that is being sorted
        self._dist.register_forward_pre_hook(self._before_sending)

    def forward(self, sparse_features: Any) -> Any:
        self._ids = ids = sparse_features.values().long()
        places = shard_of(ids, self._world_size) * _BLOCK + torch.arange(
            len(ids), device=ids.device
        )
        features = copy(sparse_features)
        features._values = places.where(self._are_raw(features), ids)
        try:
            return super().forward(features)
        finally:
            self._ids = None

    def _before_sending(self, _: object, arguments: tuple[Any]) -> None:
        assert self._ids is not None
        (features,) = arguments
        raw, values = self._are_raw(features), features.values()
        features._values = self._ids[values * raw].where(raw, values)

    def _are_raw(self, features: Any) -> Tensor:
        """Returns a flag for each id. A sorted batch has every feature once for each rank."""
        flags = self._is_raw.repeat(len(features.keys()) // len(self._is_raw))
        bags = torch.tensor(features.stride_per_key(), device=flags.device)
        lengths = features.lengths().view(-1)
        return flags.repeat_interleave(bags, output_size=len(lengths)).repeat_interleave(
            lengths, output_size=len(features.values())
        )

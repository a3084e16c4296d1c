"""Sharders for the modules that wrap a collection: feature processing and managed collision."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed import fp_embeddingbag, mc_embedding, mc_embeddingbag
from torchrec.distributed.embedding_types import BaseEmbeddingSharder, ShardedEmbeddingModule

from ssdtable.errors import SsdtableWarning
from ssdtable.torchrec.collection import Sharder


class Wrapper(BaseEmbeddingSharder):  # type: ignore[misc]
    """It leaves the wrapped collection to one of our sharders, which is `inner`."""

    def __init__(self, inner: Sharder) -> None:
        super().__init__(inner)
        self.inner = inner

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        stock = super().compute_kernels(sharding_type, compute_device_type)
        return [*stock, *self.inner.ssd_kernels(sharding_type)]

    def collection(self, module: Any) -> Any:
        """Returns the collection inside a module of this sharder's type."""
        raise NotImplementedError


class ProcessedSharder(Wrapper, fp_embeddingbag.FeatureProcessedEmbeddingBagCollectionSharder):  # type: ignore[misc]
    def collection(self, module: Any) -> Any:
        return module._embedding_bag_collection  # noqa: SLF001


class _Managed(ShardedEmbeddingModule):  # type: ignore[misc]
    def __init__(self, module: Any, *arguments: Any) -> None:
        super().__init__(module, *arguments)
        given = module._managed_collision_collection._managed_collision_modules  # noqa: SLF001
        sharded = self._managed_collision_collection._managed_collision_modules  # noqa: SLF001
        for name, mapping in given.items():
            _carry_over(name, mapping, sharded[name], self._env.world_size)

    def _evict(self, evictions_per_table: dict[str, Tensor | None]) -> None:
        """Resets the rows whose slots have been given to other ids."""
        collection, in_memory = self._embedding_module, {}
        for name, ids in evictions_per_table.items():
            if ids is None or collection.is_frozen(name):
                continue
            if collection.is_on_ssd(name):
                collection.reset_rows(name, ids)
            else:
                in_memory[name] = ids
        super()._evict(in_memory)


def _carry_over(name: str, given: Any, sharded: nn.Module, ranks: int) -> None:
    """TorchRec starts each map from ids to rows empty, which would orphan the rows that it had."""
    state = given.state_dict()
    if any(value.is_meta for value in state.values()):
        return
    size = given.output_size()
    empty = given.rebuild_with_output_id_range((0, size), [0, size]).state_dict()
    learned = {
        key: value
        for key, value in state.items()
        if "segments" not in key and not torch.equal(value, empty[key])
    }
    if learned and ranks == 1:
        sharded.load_state_dict({**sharded.state_dict(), **learned})
    elif learned:
        warnings.warn(
            f'the managed-collision module of table "{name}" has ids already, and TorchRec cannot '
            f"divide them among {ranks} ranks, so it starts empty and ids will get other rows; "
            "shard the model before training it",
            SsdtableWarning,
            stacklevel=1,
        )


class _ManagedBags(_Managed, mc_embeddingbag.ShardedManagedCollisionEmbeddingBagCollection):  # type: ignore[misc]
    pass


class _ManagedSequences(_Managed, mc_embedding.ShardedManagedCollisionEmbeddingCollection):  # type: ignore[misc]
    pass


class ManagedSharder(Wrapper):
    _sharded: type[_Managed]

    def collection(self, module: Any) -> Any:
        return module._embedding_module  # noqa: SLF001

    def buckets(self, module: Any) -> dict[str, int]:
        """Returns each table's number of buckets."""
        return dict(module._managed_collision_collection.table_to_number_buckets())  # noqa: SLF001

    def shard(
        self, module: Any, params: Any, env: Any, device: Any = None, module_fqn: str | None = None
    ) -> nn.Module:
        inner, device = (
            self.inner.under_managed_collision(module_fqn),
            device or torch.device("cuda"),
        )
        sharded: nn.Module = self._sharded(module, params, inner, self._mc_sharder, env, device)
        return sharded


class ManagedBagSharder(
    ManagedSharder,
    mc_embeddingbag.ManagedCollisionEmbeddingBagCollectionSharder,  # type: ignore[misc]
):
    _sharded = _ManagedBags


class ManagedSequenceSharder(
    ManagedSharder,
    mc_embedding.ManagedCollisionEmbeddingCollectionSharder,  # type: ignore[misc]
):
    _sharded = _ManagedSequences

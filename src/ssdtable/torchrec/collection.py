"""The two collections' sharders, and the subclasses through which TorchRec reaches the kernel.

This file, `frozen.py`, `pipeline.py`, `raw_ids.py` and `wrappers.py` use TorchRec's private parts.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torchrec.distributed import embedding, embedding_lookup, embeddingbag
from torchrec.distributed.embedding_types import (
    BaseEmbeddingSharder,
    EmbeddingComputeKernel,
    ShardedEmbeddingModule,
)
from torchrec.distributed.types import ShardingEnv2D, ShardingType
from torchrec.modules.embedding_configs import pooling_type_to_pooling_mode
from torchrec.optim.fused import EmptyFusedOptimizer

from ssdtable.errors import SsdtableWarning, UnsupportedError
from ssdtable.fbgemm import settings
from ssdtable.store import Normal, Uniform
from ssdtable.store.init import Init
from ssdtable.store.spread import hashes_of_shard
from ssdtable.torchrec import frozen, virtual
from ssdtable.torchrec.defaults import class_defaults
from ssdtable.torchrec.kernel import Kernel, as_tensor, optimizer_of
from ssdtable.torchrec.rank import Declared, Rank
from ssdtable.torchrec.raw_ids import Router
from ssdtable.torchrec.records import Placed, Whole

KERNEL = EmbeddingComputeKernel.CUSTOMIZED_KERNEL
SHARDINGS = ("row_wise", "table_wise", "column_wise", "table_column_wise")


class Sharder(BaseEmbeddingSharder):  # type: ignore[misc]
    _sharded: Callable[..., nn.Module]

    def __init__(self, rank: Rank, fused_params: Any) -> None:
        super().__init__(fused_params)
        self.rank = rank
        # TorchRec's own planner would raise on one rank at this kernel, and leave the rest waiting.
        self.offers_ssd = False
        self._managed_by: str | None = None  # the path of a managed-collision collection

    def sharding_types(self, compute_device_type: str) -> list[str]:
        stock = super().sharding_types(compute_device_type)
        return list(dict.fromkeys([*stock, "row_wise"]))

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        stock = super().compute_kernels(sharding_type, compute_device_type)
        return [*stock, *self.ssd_kernels(sharding_type)]

    def ssd_kernels(self, sharding_type: str) -> list[str]:
        return [KERNEL.value] if self.offers_ssd and sharding_type in SHARDINGS else []

    def under_managed_collision(self, path: str | None) -> Sharder:
        """Returns a sharder for the collection inside that module, whose path TorchRec drops."""
        twin = copy(self)
        twin._managed_by = path or ""  # noqa: SLF001
        return twin

    def shard(
        self, module: Any, params: Any, env: Any, device: Any = None, module_fqn: str | None = None
    ) -> nn.Module:
        if env.process_group is None or isinstance(env, ShardingEnv2D):
            raise UnsupportedError(
                "tables on SSD need one process group; 2D sharding is not supported"
            )
        self.rank.group, declared = env.process_group, {}
        weights = self.shardable_parameters(module)
        for config in configs_of(module):
            if params[config.name].compute_kernel == KERNEL.value:
                name = config.name
                if name in self.rank.tables:  # two collections may each have a table of this name
                    name = f"{self._managed_by or module_fqn}.{name}"
                table = self._declared(name, config, weights[config.name], params[config.name])
                self.rank.declare(table)
                declared[config.name] = table
        return self._sharded(
            self.rank, declared, module, params, env, self.fused_params, device,
            qcomm_codecs_registry=self.qcomm_codecs_registry, module_fqn=module_fqn,
        )  # fmt: skip

    def _declared(self, name: str, config: Any, weight: nn.Parameter, plan: Any) -> Declared:
        is_raw, is_managed = config.use_virtual_table, self._managed_by is not None
        if plan.sharding_type not in SHARDINGS:
            raise UnsupportedError(
                f'table "{name}" is {plan.sharding_type}; on SSD it must be {", ".join(SHARDINGS)}'
            )
        if is_raw and is_managed:
            raise UnsupportedError(
                f'table "{name}" has use_virtual_table=True under managed collision, which gives '
                "it bounded ids; a virtual table takes raw ids itself, so use one or the other"
            )
        dtype = settings.choice("data_type", config.data_type, settings.PRECISIONS)
        rows = None if is_raw else config.num_embeddings
        table = Declared(
            name,
            Whole(rows, config.embedding_dim, dtype, _shards(plan, is_raw)),
            _init(config, weight.is_meta or is_raw or is_managed),
            None if weight.is_meta else weight.detach(),
            _optimizer_class(weight),
            virtual.lifetime_minutes(config, plan, self.fused_params or {}) if is_raw else 0,
        )
        table.placeholder.requires_grad_(weight.requires_grad)
        return table


def configs_of(module: Any) -> list[Any]:
    bags = hasattr(module, "embedding_bag_configs")
    return list(module.embedding_bag_configs() if bags else module.embedding_configs())


def _optimizer_class(weight: nn.Parameter) -> type | None:
    chosen: type | None = getattr(weight, "_optimizer_classes", [None])[0]
    return chosen


def _shards(plan: Any, is_raw: bool) -> tuple[Placed, ...]:
    shards, count = [], len(plan.ranks)
    for index, (rank, shard) in enumerate(zip(plan.ranks, plan.sharding_spec.shards, strict=True)):
        (row, column), (rows, columns) = shard.shard_offsets, shard.shard_sizes
        if is_raw:
            share = (index, count) if plan.sharding_type == "row_wise" else (0, 1)
            row, rows = hashes_of_shard(*share).start, len(hashes_of_shard(*share))
        shards.append(Placed(rank, row, column, rows, columns))
    return tuple(shards)


def _init(config: Any, needed: bool) -> Init:
    function, given = (
        getattr(config.init_fn, "func", config.init_fn),
        getattr(config.init_fn, "keywords", {}),
    )
    if function is nn.init.uniform_:
        return Uniform(given.get("a", 0), given.get("b", 1))
    if function is nn.init.normal_:
        return Normal(given.get("mean", 0), given.get("std", 1))
    init = Uniform(config.get_weight_init_min(), config.get_weight_init_max())
    if needed:
        message = f'the init_fn of table "{config.name}" cannot run on SSD, so its rows are {init}'
        warnings.warn(message, SsdtableWarning, stacklevel=1)
    return init


class _Lookup:
    _emb_modules: Any
    _feature_splits: list[int]

    def __init__(self, make_kernel: Callable[..., Kernel], **arguments: Any) -> None:
        self._make_kernel = make_kernel
        super().__init__(**arguments)

    def _create_embedding_kernel(self, config: Any, *arguments: Any) -> Any:
        if config.compute_kernel == KERNEL:
            return self._make_kernel(config)
        return super()._create_embedding_kernel(config, *arguments)  # type: ignore[misc]

    def prefetch(self, sparse_features: Any, forward_stream: Any = None) -> None:
        super().prefetch(sparse_features, forward_stream)  # type: ignore[misc]
        groups = sparse_features.split(self._feature_splits) if self._emb_modules else ()
        for kernel, features in zip(self._emb_modules, groups, strict=True):
            if isinstance(kernel, Kernel):
                kernel.prefetch(features)


class _BagLookup(_Lookup, embedding_lookup.GroupedPooledEmbeddingsLookup):  # type: ignore[misc]
    def _forward_with_vbe_merging(self, features_by_group: Any, device: Any) -> Any:
        """TorchRec's way has each kernel write into a shared output."""
        outputs, splits = self._forward(features_by_group), self._vbe_splits(features_by_group)
        return self._merge_variable_batch_embeddings(outputs, splits)


class _SequenceLookup(_Lookup, embedding_lookup.GroupedEmbeddingsLookup):  # type: ignore[misc]
    pass


class _Sharded(ShardedEmbeddingModule):  # type: ignore[misc]
    """A table on SSD has an empty parameter, and a `TableTensor` in the `state_dict()`."""

    _holder: str  # the attribute that has a module for each table
    _configs: str  # and the one that has their configs
    _lookups: list[nn.Module]

    def __init__(
        self,
        rank: Rank,
        declared: Mapping[str, Declared],
        module: Any,
        *arguments: Any,
        **named: Any,
    ) -> None:
        self._rank, self._declared, self._is_built = rank, declared, False
        self._frozen = set[str]()  # of the tables in memory
        super().__init__(module, *arguments, **named)
        for lookup in self._lookups:
            frozen.hold_still(lookup, self._frozen)
        # TorchRec would drop weights on the CPU.
        weights = {key: value for key, value in module.state_dict().items() if not value.is_meta}
        if weights:
            self.load_state_dict({**self.state_dict(), **weights}, strict=False)
        self._is_built = True

    def is_on_ssd(self, name: str) -> bool:
        return name in self._declared

    def is_frozen(self, name: str) -> bool:
        return self._declared[name].is_frozen if self.is_on_ssd(name) else name in self._frozen

    def reset_rows(self, name: str, ids: torch.Tensor) -> None:
        """Gives rows of this rank's shard of a row-wise table their initial values and state."""
        table = self._declared[name]
        (shard,) = self._rank.own(table)
        self._rank.store.delete(shard.name(table.name), ids.cpu())

    def create_grouped_sharding_infos(self, *arguments: Any, **named: Any) -> Any:
        """Each table's optimizer settings are first known here, before tables are grouped."""
        infos = super().create_grouped_sharding_infos(*arguments, **named)
        for info in chain(*infos.values()):
            name, weight = info.embedding_config.name, info.param
            chosen = _optimizer_class(weight)
            if not weight.requires_grad:
                frozen.set_apart(info)
                self._frozen |= {name} - self._declared.keys()
            elif info.param_sharding.compute_kernel != EmbeddingComputeKernel.DENSE.value:
                self._rank.defaults.note(name, self.is_on_ssd(name), chosen, info.fused_params)
            if self.is_on_ssd(name):
                # Raw ids are spread by their hashes, over any number of ranks.
                info.embedding_config.total_num_buckets = None
                # Only tables whose classes have the same defaults may share a kernel.
                info.fused_params = {**class_defaults(chosen), **(info.fused_params or {})}
        return infos

    def _shardings(self) -> Mapping[str, Any]:
        """Returns TorchRec's object for each type of sharding, in the order of the lookups."""
        raise NotImplementedError

    def _create_input_dist(self, *arguments: Any, **named: Any) -> None:
        raw = {name for name, table in self._declared.items() if table.whole.rows is None}
        if raw:  # TorchRec's search for repeats takes every id to be below `num_embeddings`
            self._use_index_dedup = False
        super()._create_input_dist(*arguments, **named)
        for index, (kind, sharding) in enumerate(self._shardings().items()):
            if kind == "row_wise" and any(t.name in raw for t in sharding.embedding_tables()):
                self._input_dists[index] = Router(sharding, raw, self._holder == "embeddings")

    def input_dist(self, ctx: Any, features: Any) -> Any:
        """TorchRec sizes a rank's rows in the ids' dtype, so int32 ids would go to wrong rows."""
        if any((table.whole.rows or 2**64) >= 2**31 for table in self._declared.values()):
            features = copy(features)
            features._values = features.values().long()
        return super().input_dist(ctx, features)

    def _lookup(self, kind: type, sharding: Any, sharding_type: str, /, **named: Any) -> Any:
        if sharding_type not in SHARDINGS:
            return sharding.create_lookup()
        # An error on the owner alone would leave the other ranks waiting.
        for group in chain(*sharding._grouped_embedding_configs_per_rank):
            if group.compute_kernel == KERNEL:
                optimizer_of(group, self._declared)
        groups = sharding._grouped_embedding_configs
        if not any(group.compute_kernel == KERNEL for group in groups):
            return sharding.create_lookup()

        def make_kernel(config: Any) -> Kernel:
            pooling = pooling_type_to_pooling_mode(config.pooling, ShardingType(sharding_type))
            mode = settings.MODES[pooling.name] if kind is _BagLookup else None
            row_wise = sharding_type == "row_wise"
            return Kernel(config, mode, row_wise, sharding._device, self._rank, self._declared)

        where = {"pg": sharding._pg, "device": sharding._device, "env": sharding._env}
        return kind(make_kernel, grouped_configs=groups, **where, **named)

    def _initialize_torch_state(self, *arguments: Any, **named: Any) -> None:
        super()._initialize_torch_state(*arguments, **named)
        for name, table in self._declared.items():
            table.placeholder._in_backward_optimizers = [EmptyFusedOptimizer()]  # type: ignore[attr-defined]
            getattr(self, self._holder)[name].weight = table.placeholder
        self._register_state_dict_hook(_Sharded._after_saving)
        self._register_load_state_dict_pre_hook(_Sharded._before_loading, with_module=True)

    def reset_parameters(self) -> None:
        """Of the tables in memory alone."""
        configs = getattr(self, self._configs)
        setattr(self, self._configs, [each for each in configs if each.name not in self._declared])
        try:
            super().reset_parameters()
        finally:
            setattr(self, self._configs, configs)

    def _after_saving(self, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, table in self._declared.items():
            state[f"{prefix}{self._holder}.{name}.weight"] = as_tensor(self._rank, table)

    def _before_loading(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, table in self._declared.items():
            if (key := f"{prefix}{self._holder}.{name}.weight") in state:
                if self._is_built:  # until then, the rank has the weights to carry over
                    as_tensor(self._rank, table).copy_(state[key])
                state[key] = torch.empty(0)


class _ShardedBags(_Sharded, embeddingbag.ShardedEmbeddingBagCollection):  # type: ignore[misc]
    _holder, _configs = "embedding_bags", "_embedding_bag_configs"

    def _shardings(self) -> Mapping[str, Any]:
        return dict(zip(self._sharding_types, self._embedding_shardings, strict=True))

    def _create_lookups(self) -> None:
        self._lookups += [
            self._lookup(_BagLookup, sharding, kind, sharding_type=ShardingType(kind))
            for kind, sharding in self._shardings().items()
        ]

    def input_dist(self, ctx: Any, features: Any) -> Any:
        """TorchRec divides a row-wise mean's sums by their bags' lengths, but so too the output of
        the collection's tables that are sharded otherwise.
        """
        self._pooling_type_to_rs_features["SUM"].clear()  # or a mean would lose a shared feature
        awaitable = super().input_dist(ctx, features)
        if self._has_mean_pooling_callback:
            ctx.divisor = ctx.divisor.where(self._columns_to_divide, 1)
        return awaitable

    @cached_property
    def _columns_to_divide(self) -> torch.Tensor:
        names = {
            name
            for config in self._embedding_bag_configs
            if config.pooling.name == "MEAN"
            and self.module_sharding_plan[config.name].sharding_type.endswith("row_wise")
            for feature in config.feature_names
            for name in (feature, f"{feature}@{config.name}")
        }
        outputs = zip(self._embedding_names, self._embedding_dims, strict=True)
        columns = [name in names for name, dim in outputs for _ in range(dim)]
        return torch.tensor(columns, device=self._device)


class _ShardedSequences(_Sharded, embedding.ShardedEmbeddingCollection):  # type: ignore[misc]
    _holder, _configs = "embeddings", "_embedding_configs"

    def _shardings(self) -> Mapping[str, Any]:
        return dict(self._sharding_type_to_sharding)

    def _create_lookups(self) -> None:
        if self.enable_embedding_update:
            raise UnsupportedError(
                "enable_embedding_update is not supported by ssdtable's sharders"
            )
        self._lookups += [
            self._lookup(_SequenceLookup, sharding, kind)
            for kind, sharding in self._shardings().items()
        ]


class BagSharder(Sharder, embeddingbag.EmbeddingBagCollectionSharder):  # type: ignore[misc]
    _sharded = _ShardedBags


class SequenceSharder(Sharder, embedding.EmbeddingCollectionSharder):  # type: ignore[misc]
    _sharded = _ShardedSequences

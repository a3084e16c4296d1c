"""Decides which tables go on SSD, and has TorchRec's planner place them all."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel, planner
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import enumerators, proposers, types

from ssdtable._arguments import INT64_MAX, one_of
from ssdtable._memory import memory_limit
from ssdtable._sizes import Size, format_size, parse_size
from ssdtable.cache.device.devices import Device, checked_device, runtime
from ssdtable.errors import InvalidValueError, SsdtableWarning, UnsupportedError
from ssdtable.runtime.collectives import on_first_rank, together, world
from ssdtable.store import files
from ssdtable.store.files import PathLike
from ssdtable.torchrec import sharding as ours
from ssdtable.torchrec.collection import KERNEL, SHARDINGS, Sharder, configs_of
from ssdtable.torchrec.rank import Rank
from ssdtable.torchrec.wrappers import ManagedSharder, Wrapper

_PLANNING = ("tables", "sharding", "constraints", "memory", "ssd_cap", "batch_size")


def shard(model: nn.Module, path: PathLike, *, device: Device = None, **options: Any) -> Any:
    """Plans and shards a model, and returns a `DistributedModelParallel`. Every rank calls it.

    It takes the keywords of `plan`, except `group`, and those of `sharders`.
    """
    group, planning = world(), {name: options.pop(name) for name in _PLANNING if name in options}
    device, sharders = _device(device, group), ours.sharders(path, **options)
    layout = plan(model, sharders, device=device, **planning)
    sharded = DistributedModelParallel(model, device=device, plan=layout, sharders=sharders)
    rank = ours.rank_of(sharded)
    try:
        together(group, lambda: len(rank.modules))
    except BaseException:
        rank.close()
        raise
    return sharded


def plan(
    model: nn.Module,
    sharders: Sequence[Any],
    *,
    tables: Iterable[str] | None = None,
    sharding: str | None = None,
    constraints: Mapping[str, Any] | None = None,
    memory: Size | None = None,
    ssd_cap: Size | None = None,
    batch_size: int | None = None,
    device: Device = None,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Returns a `ShardingPlan` for the sharders that `sharders(...)` made. Every rank calls it.

    Args:
        tables: Names the tables to put on SSD. By default, the largest go there until the rest fit
            in memory. Virtual tables always go there.
        sharding: Cuts the tables on SSD "row_wise", "table_wise" or "column_wise". The default is
            "row_wise", or "table_wise" for one rank. Managed collision is always row-wise.
        constraints: Maps tables to TorchRec's `ParameterConstraints`, which override `sharding`.
        memory: Sets each rank's bytes for its cache and its tables in memory. The default is the
            GPU's memory, or on the CPU the rank's share of the host's.
        ssd_cap: Limits the bytes that a rank's tables would take on disk with every row stored.
        batch_size: Gives each rank's batch size, for TorchRec's estimates. The default is 512.
        device: Defaults to the current GPU under NCCL, and otherwise to the CPU.
        group: Is the process group, which defaults to the world.
    """
    group = group or world()
    own = [each for each in sharders if isinstance(each, Sharder)]
    if not own:
        raise InvalidValueError("sharders must be those of ssdtable.torchrec.sharders(path)")
    rank, device = own[0].rank, _device(device, group)
    rank.group = group
    kind = sharding or ("row_wise" if group.size() > 1 else "table_wise")
    planning = _Planning(
        model, sharders, one_of("sharding", kind, SHARDINGS), constraints or {}, batch_size
    )
    named = None if tables is None else [tables] if isinstance(tables, str) else list(tables)
    topology = _topology(rank, group, device, memory, ssd_cap)
    try:
        for sharder in own:
            sharder.offers_ssd = True
        layout = on_first_rank(group, lambda: planning.run(named, rank, topology))
    finally:
        for sharder in own:
            sharder.offers_ssd = False
    together(group, lambda: _check_disk(rank, planning.local_bytes(layout, group.rank())))
    return layout


def _device(device: Device, group: dist.ProcessGroup) -> torch.device:
    usual = "cuda" if "cuda:nccl" in dist.get_backend_config(group) else "cpu"
    return checked_device(usual if device is None else device)


def _topology(
    rank: Rank,
    group: dist.ProcessGroup,
    device: torch.device,
    memory: Size | None,
    cap: Size | None,
) -> Any:
    local = get_local_size(group.size())
    sizes = {"ddr_cap": memory_limit() // local}
    key = "ddr_cap" if device.type == "cpu" else "hbm_cap"
    if memory is not None:
        sizes[key] = parse_size("memory", memory)
    elif key == "hbm_cap":
        sizes[key] = runtime().get_device_properties(device).total_memory
    sizes[key] = max(0, sizes[key] - parse_size("cache", rank.settings.cache))
    sizes["ssd_cap"] = INT64_MAX if cap is None else parse_size("ssd_cap", cap)
    return planner.Topology(group.size(), device.type, local_world_size=local, **sizes)


def _check_disk(rank: Rank, needed: int) -> None:
    """A host's ranks are taken to share one disk."""
    folder = next(each for each in (rank.path, *rank.path.parents) if each.exists())
    needed *= get_local_size(rank.group.size())
    if rank.settings.bulk_init and not rank.starting_point():
        files.check_free_space(folder, needed, "without bulk_init, rows take none until trained")
    elif needed > (total := shutil.disk_usage(folder).total) > 0:
        warnings.warn(
            f"this host's tables would take {format_size(needed)} with every row trained, and "
            f"the disk of {folder} holds {format_size(total)}; rows never trained take no space",
            SsdtableWarning,
            stacklevel=1,
        )


class _Found(NamedTuple):
    """A table of the model."""

    weight: Any
    is_virtual: bool
    is_managed: bool  # whether it is under managed collision
    has_buckets: bool  # whether that has several buckets, which shards must not split


class _Enumerator(enumerators.EmbeddingEnumerator):  # type: ignore[misc]
    def __init__(self, tables: Mapping[tuple[str, str], _Found], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._virtual = {key for key, table in tables.items() if table.is_virtual}
        self._unbucketed = {name for (_, name), table in tables.items() if not table.has_buckets}

    def _get_num_buckets(self, parameter: str, module: nn.Module) -> Any:
        if parameter in self._unbucketed:
            return None
        return super()._get_num_buckets(parameter, module)

    def populate_estimates(self, sharding_options: list[Any]) -> None:
        """TorchRec's estimators raise on this kernel. Its costs only balance the ranks' disks."""
        on_ssd = [each for each in sharding_options if each.compute_kernel == KERNEL.value]
        others = [each for each in sharding_options if each.compute_kernel != KERNEL.value]
        super().populate_estimates(others)
        for option in on_ssd:
            for piece in option.shards:
                size = piece.size[0] * piece.size[1] * option.tensor.element_size()
                if (option.path, option.name) in self._virtual:  # its size is not known
                    size = 0
                piece.storage = types.Storage(hbm=0, ddr=0, ssd=size)
                piece.perf = types.Perf(1 + size / 2**30, 0, 0, 0)


class _Planning:
    def __init__(
        self,
        model: nn.Module,
        sharders: Sequence[Any],
        kind: str,
        constraints: Mapping[str, Any],
        batch_size: int | None,
    ) -> None:
        self._model, self._sharders = model, list(sharders)
        self._kind, self._constraints, self._batch_size = kind, constraints, batch_size or 512
        self._elsewhere: dict[str, str] = {}  # by table: the type of a module that we cannot shard
        self._found = dict(self._tables(model, ""))

    def _tables(self, module: nn.Module, path: str) -> Iterator[tuple[tuple[str, str], _Found]]:
        """Those of our sharders, and none inside a module that another takes."""
        sharder = next((each for each in self._sharders if each.module_type is type(module)), None)
        weights = sharder.shardable_parameters(module) if sharder else {}
        if isinstance(sharder, Sharder | Wrapper):
            collection = sharder.collection(module) if isinstance(sharder, Wrapper) else module
            buckets = sharder.buckets(module) if isinstance(sharder, ManagedSharder) else {}
            for config in configs_of(collection):
                name, has_buckets = config.name, buckets.get(config.name, 1) > 1
                found = _Found(
                    weights[name], config.use_virtual_table, name in buckets, has_buckets
                )
                yield (path, name), found
        else:
            self._elsewhere |= dict.fromkeys(weights, type(module).__name__)
        for name, child in () if sharder else module.named_children():
            yield from self._tables(child, f"{path}.{name}" if path else name)

    def _beyond_stock_kernels(self, weight: Any, topology: Any) -> bool:
        own = next(each for each in self._sharders if isinstance(each, Sharder))
        rule = getattr(weight, "_optimizer_classes", None) or (own.fused_params or {}).get(
            "optimizer"
        )
        adam_on_cpu = "adam" in str(rule).lower() and topology.compute_device == "cpu"
        return adam_on_cpu or bool(weight.shape[1] % 4)

    def run(self, named: Sequence[str] | None, rank: Rank, topology: Any) -> Any:
        weights = [(name, table.weight) for (_, name), table in self._found.items()]
        sizes = dict(sorted(((n, w.nbytes) for n, w in weights), key=lambda each: each[1]))
        for name in set(named or ()) - sizes.keys():
            if name in self._elsewhere:
                raise UnsupportedError(
                    f'table "{name}" is in a {self._elsewhere[name]}, whose tables cannot go on '
                    "SSD; use an EmbeddingBagCollection or an EmbeddingCollection"
                )
            raise InvalidValueError(f'tables= names "{name}", and the model has {list(sizes)}')
        # A table stays on SSD once it has a checkpoint there, even if it would now fit in memory.
        record = rank.starting_point()
        on_ssd = {*(named or ()), *(sizes.keys() & (record.tables if record else ()))}
        on_ssd |= sizes.keys() & rank.source_tables()
        on_ssd |= {name for (_, name), table in self._found.items() if table.is_virtual}
        for name, weight in weights:
            if name not in self._constraints and self._beyond_stock_kernels(weight, topology):
                on_ssd.add(name)
        movable = [name for name in sizes if name not in on_ssd and named is None]
        room = sum(device.storage.hbm or device.storage.ddr for device in topology.devices)
        while True:
            try:
                if not movable or sum(sizes[name] for name in movable) <= room:
                    return self._attempt(on_ssd, sizes, topology)
            except types.PlannerError as error:
                if not movable:
                    raise InvalidValueError(
                        f"no plan fits, with {sorted(on_ssd)} on SSD; raise ssd_cap= or memory=, "
                        f"or name more tables=. TorchRec says: {error}"
                    ) from None
            on_ssd.add(movable.pop())

    def _attempt(self, on_ssd: set[str], names: Iterable[str], topology: Any) -> Any:
        constraints = dict(self._constraints)
        managed = {name for (_, name), table in self._found.items() if table.is_managed}
        for name in names:
            given = constraints.get(name) or types.ParameterConstraints()
            if name in on_ssd:
                kernels, kinds = [KERNEL.value], ["row_wise" if name in managed else self._kind]
            else:  # any other sharding would change the optimizer's state with the world's size
                kernels, kinds = (
                    given.compute_kernels or ["fused", "dense"],
                    ["table_wise", "row_wise"],
                )
            kinds = given.sharding_types or kinds
            constraints[name] = replace(given, compute_kernels=kernels, sharding_types=kinds)
        return planner.EmbeddingShardingPlanner(
            topology=topology,
            batch_size=self._batch_size,
            constraints=constraints,
            enumerator=_Enumerator(self._found, topology, self._batch_size, constraints),
            proposer=[proposers.GreedyProposer(), proposers.UniformProposer()],
            stats=[],
        ).plan(self._model, self._sharders)

    def local_bytes(self, layout: Any, rank: int) -> int:
        return sum(
            shard.shard_sizes[0] * shard.shard_sizes[1] * found.weight.element_size()
            for (path, name), found in self._found.items()
            if not found.is_virtual
            if (table := layout.plan[path][name]).compute_kernel == KERNEL.value
            for owner, shard in zip(table.ranks, table.sharding_spec.shards, strict=True)
            if owner == rank
        )

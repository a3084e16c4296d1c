"""One rank's store and cache, which all its sharded modules share.

Modules declare their tables while the model is sharded. The store is filled, and the cache divided,
when it is first needed, since only then are all the tables known. The store's last commit does not
count, since the other ranks' may be of other steps. Only checkpoints do.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ssdtable._arguments import INT64_MIN, one_of
from ssdtable._sizes import Size
from ssdtable.cache import budget
from ssdtable.cache.device.devices import CPU, checked_device
from ssdtable.cache.directory import NAMES
from ssdtable.errors import InvalidTypeError, InvalidValueError, StateError
from ssdtable.nn import EmbeddingTables
from ssdtable.nn import options as keywords
from ssdtable.optim import Optimizer
from ssdtable.optim.base import rule_of
from ssdtable.runtime.features import Features
from ssdtable.store import Shard, Store, Table, inspection, upkeep
from ssdtable.store.arrays import Ids, pieces
from ssdtable.store.files import PathLike, checked_path
from ssdtable.store.init import Init
from ssdtable.store.shards import optimizers_of, renew, set_admission
from ssdtable.store.table import check_same_shape, ids_in_files
from ssdtable.store.transfers import PIECE_BYTES, Area, Block, assemble
from ssdtable.torchrec.defaults import Defaults
from ssdtable.torchrec.records import READER_MEMORY, Placed, Record, Records, Whole, rank_path


@dataclass(frozen=True)
class Settings:
    """See `sharders`."""

    cache: Size = keywords.CACHE
    host_cache: Size | None = None
    seed: int = 0
    source: PathLike | None = None
    bulk_init: bool = False
    admit_after: Mapping[str, int] = field(default_factory=dict)
    sketch_bytes: Size = "16MiB"
    reopen: bool = False
    overwrite: bool = False
    reset_state: bool = False
    checkpoints: PathLike | None = None
    io_memory: Size = "256MiB"
    io_threads: int = 32
    engine: str | None = None
    directory: str | None = None


@dataclass
class Declared:
    name: str
    whole: Whole
    init: Init
    weight: torch.Tensor | None  # to be carried over
    optimizer_class: type | None  # from `apply_optimizer_in_backward`
    lifetime_minutes: int  # of a row that is not updated; 0 for ever
    placeholder: torch.nn.Parameter = field(
        default_factory=lambda: torch.nn.Parameter(torch.empty(0, device="cpu"))
    )

    @property
    def is_frozen(self) -> bool:
        return not self.placeholder.requires_grad


class Request(NamedTuple):
    """For one `EmbeddingTables`."""

    features: Features
    optimizer: Optimizer
    trains: bool  # false if the tables are frozen, or the optimizer is only the default
    options: dict[str, Any]


class Rank:
    def __init__(self, path: PathLike, settings: Settings) -> None:
        if settings.reopen and settings.overwrite:
            raise InvalidValueError("overwrite and reopen exclude each other; choose one")
        one_of("directory", settings.directory, (None, *NAMES))
        if not isinstance(settings.admit_after, Mapping):
            raise InvalidTypeError(
                f"admit_after must be a dict from tables' names to steps, such as "
                f'{{"items": 2}}, not {settings.admit_after!r}'
            )
        for name, steps in settings.admit_after.items():
            Table(name, None, 1, admit_after=steps, sketch_bytes=settings.sketch_bytes)
        self.path = checked_path(path)
        self.settings = settings
        self.records = Records(self.path, settings.checkpoints)
        self.disowned = set(self.records.ids() if settings.overwrite else ())  # checkpoints
        self.tables: dict[str, Declared] = {}
        self.defaults = Defaults()
        self.group: dist.ProcessGroup
        self._requests: list[Request] = []
        self._modules: list[EmbeddingTables] = []
        self._store: Store | None = None
        # The last checkpoint that the store was at, and its tables' revisions then.
        self._position: tuple[str, list[str | None]] | None = None

    def starting_point(self) -> Record | None:
        return None if self.settings.overwrite else self.records.latest()

    def declare(self, table: Declared) -> None:
        """Every rank declares every table."""
        if self._store:
            raise StateError("these sharders are in use; make new ones, with another path")
        record = self.starting_point()
        if record and table.name in record.tables:
            _check_shape(table, record)
            if table.weight is not None and not self.settings.reopen:
                raise InvalidValueError(
                    f'table "{table.name}" has stored rows at {self.path}, and the model has '
                    "weights too; pass reopen=True to open it and go on, or overwrite=True"
                )
        self.tables[table.name] = table

    def table(self, table: Declared, shard: Placed) -> Table:
        """Returns a shard as this rank's store has it. Raw ids are the same in every shard."""
        whole, is_raw = table.whole, table.whole.rows is None
        return Table(
            shard.name(table.name),
            None if is_raw else max(1, shard.rows),
            shard.columns,
            whole.dtype,
            table.init,
            shard=Shard(table.name, whole.area(shard).first_id, shard.column),
            admit_after=self.settings.admit_after.get(table.name),
            sketch_bytes=self.settings.sketch_bytes,
        )

    def request(self, request: Request) -> int:
        """Returns its place in `modules`."""
        self._requests.append(request)
        return len(self._requests) - 1

    @property
    def store(self) -> Store:
        return self._store or self._start()

    @property
    def modules(self) -> list[EmbeddingTables]:
        if not self._store:
            self._start()
        return self._modules

    def own(self, table: Declared) -> list[Placed]:
        return [shard for shard in table.whole.shards if shard.rank == self.group.rank()]

    def _shards(self) -> list[tuple[Declared, Placed]]:
        return [(table, shard) for table in self.tables.values() for shard in self.own(table)]

    def _start(self) -> Store:
        settings, path = self.settings, rank_path(self.path, self.group.rank())
        virtual = [name for name, table in self.tables.items() if table.whole.rows is None]
        if unknown := [name for name in settings.admit_after if name not in virtual]:
            raise InvalidValueError(
                f'admit_after names "{unknown[0]}", and the virtual tables on SSD are {virtual}; '
                "set use_virtual_table=True in the config of a table that needs admission"
            )
        needs = [request.features.needs(request.optimizer) for request in self._requests]
        on_gpu = any(checked_device(each.options["device"]) != CPU for each in self._requests)
        directory = budget.choose_directory(
            settings.directory, on_gpu, settings.cache, [*chain(*needs)]
        )
        caches = budget.shares("cache", settings.cache, needs, directory)
        hosts = budget.shares("host_cache", settings.host_cache, needs)
        opening = Store.open if inspection.holds_store(path) else Store.create
        store = opening(
            path,
            engine=settings.engine,
            io_memory=settings.io_memory,
            io_threads=settings.io_threads,
        )
        try:
            if not settings.overwrite:
                self._check_ours(store)
            self._fill(store, self.starting_point())
            shares = zip(self._requests, caches, hosts, strict=True)
            self._modules = [
                EmbeddingTables(
                    request.features.tables, feature_table_map=request.features.table_of_feature,
                    store=store, cache=cache, host_cache=host, **_training(store, request),
                    directory=settings.directory, distributed="local", **request.options,
                )
                for request, cache, host in shares
            ]  # fmt: skip
        except BaseException:
            store.close(commit=False)
            raise
        for table in self.tables.values():
            table.weight = None
        self._store = store
        return store

    def _check_ours(self, store: Store) -> None:
        if foreign := [name for name, table in store.tables.items() if not table.shard]:
            raise InvalidValueError(f"{store.path} holds other tables, {foreign}; use another path")
        if store.snapshots and not self.records.ids():
            raise InvalidValueError(
                f"{store.path} has snapshots, and {self.records.root} no checkpoint; pass the "
                "checkpoints= that they were saved with, or overwrite=True to start again"
            )

    def source_tables(self) -> list[str]:
        if self.settings.source is None:
            return []
        with Store.open(self.settings.source, True, io_memory=READER_MEMORY) as source:
            return list(source.tables)

    def _fill(self, store: Store, record: Record | None) -> None:
        if not (record and self._is_cut_alike(record)):
            upkeep.drop_all(store)
            for table, shard in self._shards():
                store.add_table(self.table(table, shard), seed=self.settings.seed)
                if shard.rows and not (record and table.name in record.tables):
                    self._fill_new(store, table, shard)
        if record:
            self._return_to(store, record)
        store.commit()

    def _fill_new(self, store: Store, table: Declared, shard: Placed) -> None:
        name, area = shard.name(table.name), table.whole.area(shard)
        fills = self.settings.bulk_init and not area.hashed
        if block := self._in_source(table):
            assemble(store, [(name, area, [block])])
            renew(store, name)  # or the first checkpoint would expire the rows of an old source
            if fills and ids_in_files(inspection.table_of(store, name)):
                store.bulk_init(name)
        elif table.weight is not None:
            weight = table.weight[:, area.columns.start : area.columns.stop]
            own = _with_hashes(weight, area) if area.hashed else weight[shard.row :][: shard.rows]
            store.bulk_load(name, own)
        elif fills:
            store.bulk_init(name)

    def _in_source(self, table: Declared) -> Block | None:
        if self.settings.source is None:
            return None
        opening = partial(Store.open, self.settings.source, True, io_memory=READER_MEMORY)
        with opening() as source:
            if not source.tables.keys() & self.tables.keys():
                raise InvalidValueError(
                    f"the source has the tables {list(source.tables)}, and none is named like "
                    f"those on SSD, {list(self.tables)}"
                )
            if table.name not in source.tables:
                return None
            _check_source(source, table)
        return Block(opening, table.name, table.whole.area())

    def _is_cut_alike(self, record: Record) -> bool:
        return record.tables == {name: table.whole for name, table in self.tables.items()} and (
            bool(self._shards())
        )

    def return_to(self, record: Record) -> None:
        """Gives the tables that the checkpoint has their state in it."""
        for table in self.tables.values():
            if table.name in record.tables:
                _check_shape(table, record)
        if self.position() != record.id:
            self._return_to(self.store, record)

    def position(self) -> str | None:
        """The checkpoint that the store was last at, unless it has changed since."""
        revisions = inspection.revisions(self.store)
        return self._position[0] if self._position and self._position[1] == revisions else None

    def is_at(self, store: Store, checkpoint: str) -> None:
        self._position = checkpoint, inspection.revisions(store)

    def _return_to(self, store: Store, record: Record) -> None:
        if self._is_cut_alike(record):
            store.restore(record.id)
            for table, shard in self._shards():
                set_admission(store, self.table(table, shard))
        else:
            jobs = [
                (shard.name(table.name), table.whole.area(shard), record.blocks(self.path, name))
                for table, shard in self._shards()
                if (name := table.name) in record.tables
            ]
            assemble(store, jobs)
        if self.settings.reset_state:
            upkeep.reset_state(store, list(store.tables))
        store.commit()
        self.is_at(store, record.id)

    def close(self) -> None:
        for module in self._modules:
            module.close(commit=False)
        if self._store:
            self._store.close(commit=False)


def _training(store: Store, request: Request) -> dict[str, Any]:
    """Tables that need not train are opened without an optimizer if theirs is another one."""
    names = [table.name for table in request.features.tables]
    others = optimizers_of(store, names) - {rule_of(request.optimizer).name}
    if others and not request.trains:
        return {"optimizer": None}
    return {"optimizer": request.optimizer, "fused": True}


def _with_hashes(weight: torch.Tensor, area: Area) -> Iterator[tuple[Ids, torch.Tensor]]:
    """Yields the rows of a whole table that belong to a shard of raw ids, with their ids."""
    for piece in pieces(len(weight), 4 * weight.shape[1], PIECE_BYTES):
        ids = np.arange(piece.start, min(piece.stop, len(weight)))
        ids = ids[area.holds(ids)]
        yield ids, weight[torch.from_numpy(ids)]


def _check_shape(table: Declared, record: Record) -> None:
    saved, whole = record.tables[table.name], table.whole
    if whole.rows is None:  # a bounded table may become virtual
        saved = replace(saved, rows=None)
    found, wanted = (Table(table.name, each.rows, each.dim, each.dtype) for each in (saved, whole))
    check_same_shape(found, wanted, f'checkpoint "{record.name or record.id}"')


def _check_source(source: Store, table: Declared) -> None:
    dim, rows = source.tables[table.name].dim, table.whole.rows
    where = f'table "{table.name}" of the source'
    if dim != table.whole.dim:
        raise InvalidValueError(f"{where} has dim {dim}, not {table.whole.dim}")
    if rows is None:
        return
    if (in_files := len(ids_in_files(source.tables[table.name]))) > rows:
        raise InvalidValueError(f"{where} has {in_files} rows in files, and the model's {rows}")
    for start in (INT64_MIN, rows):
        first = inspection.first_stored(source, table.name, start)
        if first is not None and not 0 <= first < rows:
            raise InvalidValueError(f"{where} has id {first}, and the model's has {rows} rows")

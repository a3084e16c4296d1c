"""The public face of a store."""

from __future__ import annotations

import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ssdtable._arguments import INT64_MIN, Progress, check_callback, checked_seed, integer, one_of
from ssdtable._durations import Duration
from ssdtable._sizes import Size, parse_size
from ssdtable.errors import InvalidTypeError, InvalidValueError, NotFoundError, StateError
from ssdtable.store import arrays, opening
from ssdtable.store.bulk.expiry import checked_limits, expire
from ssdtable.store.bulk.init import bulk_init
from ssdtable.store.bulk.load import bulk_load
from ssdtable.store.bulk.publishing import Published, checked_dense, publish
from ssdtable.store.catalog import Catalog
from ssdtable.store.engines import compaction
from ssdtable.store.files import PathLike, checked_path, storage_errors
from ssdtable.store.history.copying import copy_snapshot
from ssdtable.store.history.folder import LOCK, Folder
from ssdtable.store.meta import checked_meta
from ssdtable.store.rows import access, known, nearest, non_finite, overlapping
from ssdtable.store.rows import tokens as naming
from ssdtable.store.table import Table, check_same_shape, dtype_name, table_list
from ssdtable.store.tensors.choosing import Paths
from ssdtable.store.tensors.finding import checked_places
from ssdtable.store.tensors.from_files import Places
from ssdtable.store.versions import Prepare, Versions
from ssdtable.store.workspace import Settings, Workspace

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from ssdtable.store.arrays import Floats, Ids

IO_MEMORY = "256MiB"
IO_THREADS = 32
CHUNK_BYTES = "64MiB"


class Store:
    """A store is a folder on disk that holds tables. Get one from `create` or `open`.

    Changes become durable at a commit. `commit`, `snapshot`, `restore`, `publish` and `close` all
    make one, and so does a `with` block that ends without an exception. A `table` argument is a
    table's name. Any thread may call any method.
    """

    def __init__(self, space: Workspace) -> None:
        if not isinstance(space, Workspace):
            raise InvalidTypeError("get a store from Store.create(path, ...) or Store.open(path)")
        self._space = space
        self._versions = Versions(space)
        abandon = partial(opening.abandon, space)
        self._finalizer = weakref.finalize(self, space.transactions.finalize, abandon)

    @classmethod
    def create(
        cls,
        path: PathLike | None,
        tables: Iterable[Table] = (),
        seed: int = 0,
        *,
        engine: str | None = None,
        io_memory: Size = IO_MEMORY,
        io_threads: int = IO_THREADS,
        keep_snapshots: int | None = None,
    ) -> Store:
        """Makes a store in a new or empty folder. With `path=None`, closing it deletes it.

        A table's initial rows depend on `seed` and on its name. The other keywords are those of
        `open`.
        """
        settings = opening.checked_settings(engine, io_memory, io_threads, keep_snapshots)
        catalog = Catalog(checked_seed(seed))
        for table in table_list(tables):
            catalog.put(catalog.draft(table))
        with storage_errors():
            root = checked_path(tempfile.mkdtemp(prefix="ssdtable-") if path is None else path)
        store = cls(Workspace(root, replace(settings, temporary=path is None), catalog))
        opening.create(store._space)
        return store

    @classmethod
    def open(
        cls,
        path: PathLike,
        read_only: bool = False,
        *,
        snapshot: str | None = None,
        init_files: Paths | None = None,
        engine: str | None = None,
        io_memory: Size = IO_MEMORY,
        io_threads: int = IO_THREADS,
        keep_snapshots: int | None = None,
    ) -> Store:
        """Opens a store at its last commit.

        Args:
            read_only: Opens the store as a reader. A store may have one writer and any number of
                readers at once. A published store is always read-only.
            snapshot: Opens the snapshot of this name instead. Without `read_only`, that restores
                the store to the snapshot, which works even if the last commit is damaged.
            init_files: Says where the files of `FromFiles` tables are, if they have moved. It takes
                files or folders. They are checked during the call, and a writer's next commit
                records their new paths.
            engine: Chooses "native" or "rocksdict". The default is "native", if that was built.
            io_memory: Bounds the memory of RocksDB and of the queues of reads and writes.
            io_threads: Limits the number of threads that the native engine reads with.
            keep_snapshots: Makes each new snapshot delete all but this many of the newest ones.
        """
        root = checked_path(path)
        read_only = bool(read_only) or opening.is_published(Folder(root))
        settings = opening.checked_settings(engine, io_memory, io_threads, keep_snapshots)
        places = None if init_files is None else checked_places(init_files)
        settings = replace(settings, read_only=read_only, snapshot=snapshot)
        store = cls(Workspace(root, settings, Catalog()))
        opening.open_existing(store._space, None, places)
        return store

    @classmethod
    def open_or_create(
        cls,
        path: PathLike,
        tables: Iterable[Table] = (),
        seed: int = 0,
        *,
        engine: str | None = None,
        io_memory: Size = IO_MEMORY,
        io_threads: int = IO_THREADS,
        keep_snapshots: int | None = None,
    ) -> Store:
        """Opens the store at `path`, or makes one if there is none, so a script can run again.

        It adds those of `tables` that the store lacks, and checks the shapes of the others. `seed`
        applies only to a new store. The other keywords are those of `open`.
        """
        root, wanted = checked_path(path), table_list(tables)
        settings: dict[str, Any] = {
            "engine": engine,
            "io_memory": io_memory,
            "io_threads": io_threads,
            "keep_snapshots": keep_snapshots,
        }
        with storage_errors():
            exists = Folder(root).holds_store()
        if not exists:
            return cls.create(root, wanted, seed, **settings)
        with ExitStack() as on_error:
            store = on_error.enter_context(cls.open(root, **settings))
            for table in wanted:
                if stored := store._space.catalog.get(table.name):
                    check_same_shape(stored.table, table, f"the store at {root}")
                else:
                    store.add_table(table)
            on_error.pop_all()
        return store

    @classmethod
    def _open(
        cls,
        root: Path,
        settings: Settings,
        preferred: Path,
        places: Places | None = None,
    ) -> Store:
        """Opens another reader like one that is open, whose init files are at `places`."""
        store = cls(Workspace(root, settings, Catalog()))
        store._space.catalog.move_files(places or {}, lasting=False)
        opening.open_existing(store._space, preferred)
        return store

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._space.folder.root

    @property
    def engine(self) -> str:
        """The name of the engine in use, which is "native" or "rocksdict"."""
        return self._space.settings.engine

    @property
    def read_only(self) -> bool:
        """Whether this is a reader, which cannot change the store."""
        return self._space.settings.read_only

    @property
    def closed(self) -> bool:
        """Whether the store has been closed."""
        return self._space.transactions.closed

    @property
    def seed(self) -> int:
        """The seed of a new table's initial rows, unless the table is given its own."""
        return self._space.catalog.seed

    @property
    def tables(self) -> Mapping[str, Table]:
        """The store's tables, by name."""
        return self._space.catalog.tables

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of the `meta` dict that was last given to `commit` or `snapshot`."""
        return dict(json.loads(json.dumps(self._space.catalog.meta)))

    def read(self, table: str, ids: ArrayLike) -> Floats:
        """Returns the rows of `ids` as float32, in the shape `[*ids.shape, dim]`.

        An id that has no stored row gets its initial row.
        """
        return overlapping.read(self._space, table, arrays.as_array("ids", ids))

    def contains(self, table: str, ids: ArrayLike) -> NDArray[np.bool_]:
        """Returns whether each id has a row, as booleans in the shape of `ids`.

        An id has a row if it was trained, written or loaded, and has not since expired or been
        deleted. In a `FromFiles` table, every id that the files cover has one too.
        """
        return known.contains(self._space, table, arrays.as_array("ids", ids))

    def read_state(self, table: str, ids: ArrayLike) -> dict[str, Floats]:
        """Returns the rows' optimizer state, as a dict with an array for each field.

        An array has the shape `[*ids.shape, dim]`, or `[*ids.shape, 1]` for a row-wise field.
        """
        given = arrays.as_array("ids", ids)
        with self._space.transaction():
            stored = self._space.catalog[table]
            return access.read_state(self._space, stored, arrays.checked_ids(stored.table, given))

    def write(self, table: str, ids: ArrayLike, rows: ArrayLike) -> None:
        """Sets the rows of `ids`. `rows` must be finite, and have the shape `[*ids.shape, dim]`.

        If an id is repeated, its last row wins. A row keeps its optimizer state, unless that holds
        NaN or infinity.
        """
        space = self._space
        with space.transactions.job(write=True):
            shape = space.catalog[table].table
            checked, numbers = arrays.checked_ids(shape, ids), arrays.as_array("rows", rows)
            arrays.check_rows_shape(shape, checked.shape, numbers)
            narrowed = arrays.narrow(shape, checked.ravel(), numbers.reshape(-1, shape.dim))
            with space.transaction(write=True):
                stored = space.catalog[table]
                check_same_shape(stored.table, shape, "the store")
                access.write(space, stored, checked.ravel(), narrowed)

    def delete(self, table: str, ids: ArrayLike) -> None:
        """Removes stored rows, so that their ids have initial values and optimizer state again."""
        given = arrays.as_array("ids", ids)
        with self._space.transaction(write=True):
            stored = self._space.catalog[table]
            access.delete(self._space, stored, arrays.checked_ids(stored.table, given).ravel())

    def reset_non_finite(self, table: str | None = None) -> int:
        """Resets the rows that hold NaN or infinity, in one table or in all, and counts them.

        Such a row returns to its initial values and optimizer state. A row with finite values keeps
        them, and only its state is reset. The call reads every stored row.
        """
        space = self._space
        with space.transaction(write=True):
            chosen = space.catalog if table is None else [space.catalog[table]]
            return sum(non_finite.reset(space, stored) for stored in chosen)

    def scan(self, table: str, *, chunk_bytes: Size = CHUNK_BYTES) -> Iterator[tuple[Ids, Floats]]:
        """Yields the stored rows in id order, as chunks of `(ids, rows)` within `chunk_bytes`.

        It leaves out the rows of a `FromFiles` table that are only in its files.
        """
        with self._space.transaction():
            row_bytes = access.scan_row_bytes(self._space.catalog[table])
        return self._scan(table, parse_size("chunk_bytes", chunk_bytes, row_bytes))

    def _scan(self, table: str, chunk_bytes: int) -> Iterator[tuple[Ids, Floats]]:
        """As a method, it keeps the store from being collected until the scan ends."""
        yield from access.scan(self._space, table, chunk_bytes)

    def topk(
        self,
        table: str,
        queries: ArrayLike,
        k: int,
        *,
        metric: str = "dot",
        chunk_bytes: Size = CHUNK_BYTES,
    ) -> tuple[Floats, Ids]:
        """Returns `(scores, ids)` of each query's `k` best rows, among those that `contains` finds.

        It scores every row in float32, and so reads the whole table once. The highest score comes
        first, and among equal scores the lowest id does.

        Args:
            queries: Has the shape `[..., dim]`. Both results have the shape `[..., k]`, with fewer
                columns if the table has fewer than `k` rows.
            metric: Is "dot" for the inner product, or "cosine" for cosine similarity.
            chunk_bytes: Bounds the memory for rows and their scores.
        """
        with self._space.transaction():
            stored = self._space.catalog[table]
        given = arrays.as_array("queries", queries)
        flat, k = nearest.checked_queries(stored.table, given), integer("k", k, 1)
        metric = one_of("metric", metric, nearest.METRICS)
        # A third is for the chunk being read, one for that being scored, and one for the scores.
        third = parse_size("chunk_bytes", chunk_bytes, 3 * access.scan_row_bytes(stored)) // 3
        with self.pinned():
            chunks = known.chunks(self._space, table, third)
            scores, ids = nearest.top_rows(table, chunks, flat, k, metric, third)
        shape = *given.shape[:-1], ids.shape[1]
        return scores.reshape(shape), ids.reshape(shape)

    def ids_of(self, table: str, tokens: Iterable[str | bytes], missing: int | None = None) -> Ids:
        """Returns the id of each token, which is a string that named a row when it was loaded.

        A token that the table lacks gets the id `missing`. Without `missing`, it is an error.
        """
        ids = overlapping.ids_of(self._space, table, wanted := naming.encoded(tokens))
        if missing is not None:
            ids[ids < 0] = integer("missing", missing, INT64_MIN)
        elif (ids < 0).any():
            token = naming.decoded(wanted[ids.argmin()])
            raise NotFoundError(f'table "{table}" has no token {token!r:.80}')
        return ids

    def tokens_of(self, table: str, ids: ArrayLike) -> list[str | None]:
        """Returns each id's token, or None for an id that has none.

        If a token is not valid UTF-8, `token.encode(errors="surrogateescape")` gives its bytes.
        """
        found = overlapping.tokens_of(self._space, table, arrays.as_array("ids", ids))
        return [None if token is None else naming.decoded(token) for token in found]

    def bulk_init(
        self,
        table: str | None = None,
        *,
        chunk_bytes: Size = CHUNK_BYTES,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Stores every initial row of a table. If it fails, nothing is changed.

        Without `table`, it covers every table that has a number of rows.

        A table that starts from files keeps its stored rows, and gets a copy of the others. It then
        needs the files no more, and a row that is deleted afterwards returns to zeros.

        Args:
            chunk_bytes: Bounds the memory of all chunks in flight together.
            overwrite: Discards the stored rows and their optimizer state. Without it, a table that
                has stored rows is refused, unless it starts from files.
            progress: Is called on this thread as `progress(done_bytes, total_bytes)`.
        """
        check_callback(progress)
        names = [n for n, each in self.tables.items() if each.rows] if table is None else [table]
        bulk_init(self._space, names, chunk_bytes, overwrite, progress)

    def bulk_load(
        self,
        table: str,
        source: ArrayLike | Iterable[tuple[ArrayLike, ArrayLike]],
        *,
        chunk_bytes: Size = CHUNK_BYTES,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Stores many rows, with fresh optimizer state. If it fails, nothing is changed.

        Args:
            source: Is an `[n, dim]` array for the ids 0 to n - 1, a pair `(ids, rows)`, or an
                iterator of such pairs. Ids may come in any order, and if one is repeated, its last
                row wins. In place of ids, a pair may have a list of tokens, as str or bytes. A
                known token keeps its id, and a new one takes the next id.
            chunk_bytes: Bounds the memory used beyond the source's own.
            overwrite: Discards the table's tokens and all its other rows, including those of
                `FromFiles`. Without it, they stay.
            progress: Is called as `progress(done_bytes, total_bytes)`. The total is None if it is
                not known.
        """
        check_callback(progress)
        bulk_load(self._space, table, source, chunk_bytes, overwrite, progress)

    def add_table(self, table: Table, *, seed: int | None = None) -> None:
        """Adds a table. Its initial rows come from `seed`, or by default from the store's."""
        (table,), catalog = table_list([table]), self._space.catalog
        with self._space.transaction(write=True):
            catalog.put(catalog.draft(table, None if seed is None else checked_seed(seed)))

    def grow(self, table: str, rows: int | None) -> None:
        """Raises a table's number of rows. With `rows=None`, any int64 becomes an id."""
        with self._space.transaction(write=True):
            self._space.catalog.grow(table, rows)

    def drop_table(self, table: str) -> None:
        """Removes a table and its rows."""
        with self._space.transaction(write=True):
            access.drop(self._space, [table])

    def expire(
        self,
        steps: int | None = None,
        *,
        table: str | None = None,
        older_than: Duration | None = None,
        max_rows: int | None = None,
    ) -> int:
        """Drops the rows that have not been updated lately, and returns how many it dropped.

        A dropped row has its initial values and optimizer state again. Give at least one limit. If
        you give several, a row stays only if it meets them all.

        Args:
            steps: Keeps only the rows that the table's last `steps` steps updated.
            table: Names the table. By default, the limits apply separately to each table that has
                been trained, and a table that was only loaded or written keeps its rows.
            older_than: Keeps only the rows updated within this time, such as "30d" or a
                `timedelta`. An update dates from the commit that saved it.
            max_rows: Keeps at most this many rows, those that were updated last.
        """
        limits = checked_limits(steps, older_than, max_rows)
        with self._space.transaction(write=True):
            trained = [stored.table.name for stored in self._space.catalog if stored.step]
            return expire(self._space, trained if table is None else [table], limits)

    def publish(
        self,
        destination: PathLike,
        dtype: str | None = None,
        *,
        progress: Progress | None = None,
        dense: PathLike | None = None,
    ) -> Published:
        """Commits, then makes or updates a read-only store for serving, without optimizer state.

        A reader publishes the commit that it is on. An update writes only the rows that changed.

        Args:
            destination: Is a new or empty folder, or one that was published to before.
            dtype: Is "float32", "float16", "bfloat16", "int8" or "int4". By default, a new store
                has each table's own dtype, and an update keeps the published ones.
            progress: Is called as `progress(done_bytes, None)`.
            dense: Names a safetensors file of a model's other weights, which is copied into the
                same commit. `ssdtable.publish` makes that file for you.
        """
        check_callback(progress)
        folder, dtype = self._outside(destination), dtype and dtype_name(dtype)
        weights = None if dense is None else checked_dense(checked_path(dense))
        if not self.read_only:
            self.commit()
        settings = self._space.settings
        with self._space.transactions.job():
            if not self.read_only:
                settings = replace(settings, read_only=True, snapshot=None, temporary=False)
            source = Store._open(
                self.path, settings, self._space.head.path, self._space.catalog.file_places()
            )
            is_ours = source._space.head.id == self._space.head.id
        with source:
            if not is_ours:
                raise StateError(f"the store at {self.path} was replaced while it was open")
            with opening.publisher(folder, settings, self.seed) as target:
                target.set_dense(weights or source._space.head.dense)
                return publish(source._space, target, dtype, progress)

    def _outside(self, path: PathLike) -> Path:
        destination = checked_path(path)
        for folder in (destination, *destination.parents):
            if folder == self.path or (folder != destination and (folder / LOCK).exists()):
                raise InvalidValueError(
                    f"{destination} is inside the store at {folder}; choose another folder"
                )
        return destination

    def commit(self, meta: Mapping[str, Any] | None = None) -> None:
        """Makes every change durable at once, including all that the store's modules have trained.

        `meta` is a JSON-serialisable dict of your own, of at most 100 levels and 16 MiB. It
        replaces `store.meta` in the same commit. A commit never holds part of a training step, even
        if a signal handler makes it.
        """
        space, meta = self._space, None if meta is None else checked_meta(meta)
        with space.transaction(write=True):
            if meta is not None:
                space.catalog.set_meta(meta)
            if space.catalog.changed:
                space.commit()

    def refresh(self) -> bool:
        """Moves a reader and its modules to the newest commit, and returns whether they moved.

        It waits for other threads' `pinned` blocks to end, and is an error inside one of its own
        thread's. It does nothing to a writer, or to a reader of a snapshot.
        """
        return self._versions.refresh()

    def pinned(self) -> AbstractContextManager[None]:
        """Keeps a reader on its commit for a `with` block, such as one whole forward pass.

        Any number of threads may be in such blocks at once. On a writer, the block does not hide
        the changes that other threads make.
        """
        return self._versions.pinned()

    def compact(self) -> None:
        """Rewrites the store without old copies of rows. The next commit frees their disk space."""
        space = self._space
        with space.transaction(write=True):
            space.flush()
            try:
                compaction.compact(space.storage.engine, [compaction.EVERY_KEY], space.pause)
            finally:
                space.catalog.note_change()

    @property
    def snapshots(self) -> list[str]:
        """The snapshots' names, oldest first."""
        with self._space.transaction(), storage_errors():
            return self._space.snapshots.names()

    def snapshot(self, name: str, meta: Mapping[str, Any] | None = None) -> None:
        """Commits, and keeps that commit under a name that is not yet in use.

        A snapshot shares the store's files through hard links. `meta` is as for `commit`.
        """
        space, meta = self._space, None if meta is None else checked_meta(meta)
        with space.transaction(write=True), storage_errors():
            space.snapshots.check_unused(name)
            if meta is not None:
                space.catalog.set_meta(meta)
            space.snapshot(name)

    def restore(self, name: str) -> None:
        """Returns the whole store to a snapshot, and commits. All snapshots stay."""
        space = self._space
        with space.transaction(write=True), storage_errors():
            commit, pin = space.snapshots.pin(name)
            with pin:
                space.check_can_switch(commit.check().manifest, f'snapshot "{name}"')
                space.switch(commit)
            space.commit()

    def delete_snapshot(self, name: str) -> None:
        """Deletes a snapshot. That is an error while the snapshot is being read."""
        with self._space.transaction(write=True), storage_errors():
            self._space.snapshots.delete(name)

    def copy_snapshot(self, name: str, destination: PathLike) -> None:
        """Makes a new store from a snapshot. On the same disk, the two share files."""
        folder = self._outside(destination)
        self._space.transactions.check()
        with storage_errors():
            commit, pin = self._space.snapshots.pin(name)
            with pin:  # and no transaction, so that training can go on
                copy_snapshot(commit, name, folder, self.engine)

    def close(self, *, commit: bool = True) -> None:
        """Commits, unless `commit` is false, and releases the store even if the commit fails."""
        space = self._space
        with space.transactions.job(checked=False):
            if self.closed or space.transactions.inherited:
                return
            try:
                if commit and not self.read_only and not space.settings.temporary:
                    self.commit()
            finally:
                space.close()
                self._finalizer.detach()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(commit=error_type is None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A read-only store opens again, at the same commit while something holds it."""
        if not self.read_only or self.closed:
            raise StateError(
                "only a store that is open with read_only=True can be pickled or copied; "
                "pass its path instead"
            )
        space = self._space
        return Store._open, (
            self.path,
            space.settings,
            space.head.path,
            space.catalog.file_places(),
        )

    def __repr__(self) -> str:
        state = "closed" if self.closed else "read-only" if self.read_only else "writable"
        return f"<Store {str(self.path)!r}, {state}, tables {list(self.tables)}>"


def workspace_of(store: object) -> Workspace:
    """Checks a user's store, and opens it up to the other files of this package."""
    if not isinstance(store, Store):
        raise InvalidTypeError(f"store must be a Store, from Store.open(path), not {store!r}")
    return store._space


def follow_dense_weights(store: Store, follower: object, prepare: Prepare) -> bool:
    """See `Versions.follow`."""
    return store._versions.follow(follower, prepare)

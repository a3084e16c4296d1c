"""Brings a workspace to life, and lets it go."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ssdtable._arguments import integer
from ssdtable._memory import check_fits
from ssdtable._sizes import Size, parse_size
from ssdtable.errors import SsdtableWarning, StoreExistsError
from ssdtable.store import engines
from ssdtable.store.catalog import Catalog
from ssdtable.store.engines.tuning import MIN_IO_MEMORY
from ssdtable.store.files import storage_errors
from ssdtable.store.history.commit import Commit
from ssdtable.store.history.folder import Folder
from ssdtable.store.manifest import Publication, file_places, with_files
from ssdtable.store.tensors.finding import find_files
from ssdtable.store.workspace import Settings, Workspace


def checked_settings(
    engine: str | None, io_memory: Size, io_threads: int, keep: int | None
) -> Settings:
    return Settings(
        engines.choose(engine),
        check_fits("io_memory", parse_size("io_memory", io_memory, MIN_IO_MEMORY)),
        integer("io_threads", io_threads, 1, 1024),
        keep_snapshots=None if keep is None else integer("keep_snapshots", keep, 1),
    )


def create(space: Workspace) -> None:
    with _taken_back_on_failure(space), space.transaction(), storage_errors():
        space.folder.claim_new()
        space.start(None)
        space.commit()


@contextmanager
def _taken_back_on_failure(space: Workspace) -> Iterator[None]:
    try:
        yield
    except BaseException:
        space.folder.remove_on_release()
        space.close()
        raise


def open_existing(
    space: Workspace, preferred: Path | None = None, init_files: Sequence[Path] | None = None
) -> None:
    """A reader takes the commit at `preferred`, if it is still there."""
    folder, name, read_only = space.folder, space.settings.snapshot, space.settings.read_only
    with _taken_back_on_failure(space), storage_errors(), ExitStack() as pinned:
        folder.check_exists() if read_only else folder.claim()
        commit, pin = folder.pin_head(preferred) if name is None else space.snapshots.pin(name)
        pinned.enter_context(pin)
        commit.check()
        with space.transaction():
            _locate_files(space, commit, init_files)
            space.start(commit, pin if read_only else None)
            recorded = file_places(commit.manifest.tables.values())
            if not read_only and file_places(space.catalog) != recorded:
                space.catalog.note_change()
            if read_only:
                pinned.pop_all()
            elif name is not None:
                # Numbers order the snapshots, and the commits that knew the last may be lost.
                space.commit(after=space.snapshots.last_number())


def _locate_files(space: Workspace, commit: Commit, init_files: Sequence[Path] | None) -> None:
    """Tells the catalog where the commit's init files are, before it takes the commit."""
    catalog, tables = space.catalog, commit.manifest.tables.values()
    is_snapshot = space.settings.snapshot is not None
    if is_snapshot and commit.manifest.needs_files:
        catalog.move_files(
            {**space.folder.last_file_places(), **catalog.file_places()}, lasting=False
        )
    if init_files is not None:
        known = catalog.file_places()
        for name, init in with_files(stored.with_files_at(known) for stored in tables):
            catalog.move_files(find_files(name, init, init_files), lasting=False)
    if is_snapshot and not space.settings.read_only:
        space.find_new_files(tables)


def is_published(folder: Folder) -> bool:
    """Returns whether it holds a published store. An error is left for whoever opens it."""
    with suppress(OSError):
        commit, pin = folder.pin_head()
        pin.release()
        return bool(commit.record["published"])
    return False


@contextmanager
def publisher(root: Path, settings: Settings, seed: int) -> Iterator[Workspace]:
    """Opens a published store to write to it. A new one has no commit until it is whole."""
    settings = replace(settings, read_only=False, snapshot=None)
    space = Workspace(root, settings, Catalog(seed, Publication()))
    with _taken_back_on_failure(space), storage_errors():
        if space.folder.holds_store():
            open_existing(space)
        else:
            with space.transaction():
                space.folder.claim_new()
                space.start(None)
                space.catalog.note_change()
        if not space.catalog.published:
            raise StoreExistsError(f"{root} is a store for training; publish to another folder")
        yield space
        with space.transaction():
            if space.catalog.changed:
                space.commit()
    space.close()


def abandon(space: Workspace) -> None:
    """Closes a store that was collected, or is still open at exit."""
    if space.transactions.inherited or space.transactions.closed:
        return
    space.close()
    if space.catalog.changed and not space.settings.temporary:
        steps = space.catalog.steps
        lost = f"{steps} uncommitted steps" if steps else "uncommitted changes"
        warnings.warn(
            f"the store at {space.folder.root} was not closed, so its {lost} are rolled back; "
            "call commit() or close()",
            SsdtableWarning,
            stacklevel=1,
        )

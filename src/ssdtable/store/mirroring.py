"""Makes one store a copy of another, for the ranks of a job that each keep the same tables.

The first rank's store is an ordinary one, and is the original. The other ranks' are in a folder
inside it, so on one machine a copy is made of hard links. On another machine, the original's last
commit is sent file by file.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ssdtable._sizes import MIB
from ssdtable.errors import Error
from ssdtable.store import files
from ssdtable.store.history.commit import Commit
from ssdtable.store.history.folder import REPLICAS
from ssdtable.store.history.restoring import restore_tables
from ssdtable.store.store import Store, workspace_of

_PIECE_BYTES = 16 * MIB


class Piece(NamedTuple):
    file: str  # relative to the commit's folder
    start: int
    bytes: int


class Original(NamedTuple):
    """A store's last commit. It lasts until that store commits again."""

    path: Path
    id: str
    revisions: dict[str, str | None]

    def is_within_reach(self) -> bool:
        with suppress(Error, OSError):
            return Commit.load(self.path).id == self.id
        return False

    def pieces(self) -> list[Piece]:
        sizes = {file: file.stat().st_size for file in self.path.rglob("*") if file.is_file()}
        return [
            Piece(str(file.relative_to(self.path)), start, min(_PIECE_BYTES, size - start))
            for file, size in sizes.items()
            for start in range(0, size or 1, _PIECE_BYTES)
        ]

    def read(self, piece: Piece) -> bytes:
        with files.storage_errors(), (self.path / piece.file).open("rb") as file:
            file.seek(piece.start)
            return file.read(piece.bytes)


def path_of_copy(path: files.PathLike, name: str) -> Path:
    return files.checked_path(path) / REPLICAS / name


def is_a_copy(store: Store) -> bool:
    return store.path.parent.name == REPLICAS


def as_original(store: Store) -> Original:
    """Commits the store, if it has changed."""
    with (space := workspace_of(store)).transaction():
        if space.catalog.changed and not space.settings.read_only:
            space.commit()
        revisions = {stored.table.name: stored.revision for stored in space.catalog}
        return Original(space.head.path, space.head.id, revisions)


def differs(store: Store, original: Original, names: Sequence[str]) -> bool:
    catalog = workspace_of(store).catalog
    return any(catalog[name].revision != original.revisions.get(name, "") for name in names)


@contextmanager
def receiving(store: Store) -> Iterator[Path]:
    """Gives a folder on the store's disk, for `append` to fill with a commit."""
    with files.storage_errors():
        folder = workspace_of(store).folder.new_scratch()
        try:
            yield folder
        finally:
            files.remove(folder)


def append(folder: Path, piece: Piece, data: memoryview) -> None:
    with files.storage_errors():
        (path := folder / piece.file).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
        files.sync(path)


def copy_from(store: Store, commit_path: Path, names: Sequence[str]) -> None:
    """Gives these tables their state in the original's commit, and commits.

    A store from `path_of_copy` takes the other tables too, since that copies no rows.
    """
    space = workspace_of(store)
    with space.transactions.job(), files.storage_errors():
        commit = Commit.load(commit_path).check()
        with space.transaction(write=True):
            space.check_can_switch(commit.manifest, "the store of rank 0")
            if is_a_copy(store):
                space.switch(commit)
        if not is_a_copy(store):
            restore_tables(space, commit, {name: name for name in names})
    store.commit()

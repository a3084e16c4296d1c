"""A store's folder, and the commit protocol.

Invariants
- The head file names the current commit. It changes only by an atomic rename, after everything
  that it names has been synced. It names no commit only while the store is being created.
- A commit's or snapshot's files never change. The writer works on a clone, in a folder of its own
  under `work/`. Nothing relies on that folder or on `trash/`; every open and close removes both.
- A writer whose store was removed or replaced changes nothing at that path. Its own folder has a
  random name, so RocksDB's writes then fail, and so does the rename of a new head or snapshot out
  of it. Every other change comes straight after `check_ours`.
- `staging/` holds a bulk job's finished files, under the name of the commit that it began from.
  It goes when that commit is no longer current.
- The writer holds an exclusive lock on `writer.lock`. A reader holds a shared lock on the folder
  of its commit, and an old commit is removed only under an exclusive one.
- Nothing is written to a folder that holds other files and is not a store.
"""

from __future__ import annotations

import errno
import glob
import json
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssdtable.errors import (
    CorruptionError,
    StateError,
    StoreExistsError,
    StoreLockedError,
    StoreNotFoundError,
)
from ssdtable.store import files
from ssdtable.store.engines.properties import estimated_keys
from ssdtable.store.engines.protocol import Engine
from ssdtable.store.history.commit import (
    CHECKSUM,
    DENSE,
    FILES_FORMAT,
    FORMAT,
    ROWS,
    Commit,
    check_format,
    damaged,
)
from ssdtable.store.history.locks import Lock
from ssdtable.store.manifest import Manifest, file_places
from ssdtable.store.tensors.from_files import Places

HEAD = "ssdtable.json"
_NEXT_HEAD = "ssdtable.json.next"
SNAPSHOTS = "snapshots"
REPLICAS = "replicas"  # holds other ranks' stores, which may be there before this one
LOCK = "writer.lock"
_COMMIT_NAME = re.compile(r"\d{8,}-[0-9a-f]{16}")


class Folder:
    """Anyone may ask what the folder holds. Only after a `claim` may it be changed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staging = root / "staging"
        self.journal = root / "journal"
        self._commits = root / "commits"
        self._work = root / "work"
        self._trash = root / "trash"
        self._writer: Lock | None = None
        self._own: Path | None = None  # made when first needed, since a full disk has no room
        self._staging_in_use = False
        self._made_root = self._created = self._unwanted = False

    def holds_store(self) -> bool:
        return self._head_name() is not None

    def _head_name(self) -> str | None:
        head, problem = self.root / HEAD, "cannot be understood"
        try:
            record = json.loads(head.read_bytes())
            check_format(record["format"], head, FILES_FORMAT)
            name = record["commit"]
            if name is None or _COMMIT_NAME.fullmatch(name):
                return name  # type: ignore[no-any-return]
        except (FileNotFoundError, NotADirectoryError):
            problem = "is missing"
        except (ValueError, KeyError, TypeError, IsADirectoryError, CorruptionError):
            pass
        # Without commits beside it, the head file is somebody else's, by the same name.
        parts = (self._commits, self.root / SNAPSHOTS)
        if any(glob.glob(f"*/{CHECKSUM}", root_dir=part) for part in parts):  # noqa: PTH207
            raise damaged(head, problem)
        return None

    def _is_unfinished(self) -> bool:
        head = self.root / HEAD
        return head.is_file() and head.read_bytes() == _head_record(None)

    def head_path(self) -> Path:
        name = self._head_name()
        if name is None:
            found = "is not a store" if self.root.exists() else "does not exist"
            raise StoreNotFoundError(f"there is no store at {self.root}: it {found}")
        return self._commits / name

    def pin_head(self, preferred: Path | None = None) -> tuple[Commit, Lock]:
        """Returns the current commit, and a lock that keeps it from being removed."""
        if preferred:
            with suppress(OSError):
                return pin(preferred)
        while True:
            path = self.head_path()
            try:
                return pin(path)
            except OSError as error:
                if self.head_path() != path:
                    continue  # the writer has moved on
                if isinstance(error, FileNotFoundError):
                    raise damaged(self.root / HEAD, f"names {path}, which is missing") from None
                raise

    def last_file_places(self) -> Places:
        """Returns where the last commit has its tables' files, which is later than a snapshot."""
        with suppress(OSError):
            commit, lock = self.pin_head()
            lock.release()
            return file_places(commit.manifest.tables.values())
        return {}

    def claim_new(self) -> None:
        """Becomes the writer of a store that has no commit yet."""
        self._check_vacant()
        self._made_root = not self.root.exists()
        files.make_folder(self.root)
        self._lock()
        self._check_vacant()
        self._created = True
        self._set_head(None, self.root)
        files.remove(self.root / SNAPSHOTS)  # of a copy that was interrupted
        self._clean()

    def check_exists(self) -> None:
        """Raises unless there is a store, whole or damaged."""
        with suppress(CorruptionError):
            self.head_path()

    def claim(self) -> None:
        """Becomes the writer of an existing store, whole or damaged."""
        self.check_exists()
        self._lock()
        self._clean()

    def _last_number(self) -> int:
        """Returns the highest number that a commit's folder has."""
        return max((int(path.name.split("-")[0]) for path in self._commit_paths()), default=0)

    def _commit_paths(self) -> list[Path]:
        return [path for path in self._commits.glob("*") if _COMMIT_NAME.fullmatch(path.name)]

    def _check_vacant(self) -> None:
        if self.holds_store():
            raise StoreExistsError(f"there is a store at {self.root} already; use Store.open")
        if not self.root.exists() or self._is_unfinished():
            return
        if not self.root.is_dir():
            raise StoreExistsError(f"{self.root} is a file; a store needs a new or empty folder")
        for entry in self.root.iterdir():
            if entry.name not in (LOCK, _NEXT_HEAD, REPLICAS, "lost+found"):
                raise StoreExistsError(
                    f"{self.root} is not a store and holds other files, such as {entry.name}; "
                    "a store needs a new or empty folder"
                )

    def _lock(self) -> None:
        path = self.root / LOCK
        try:
            path.touch()
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EACCES):
                error.strerror = f"{error.strerror}; to read the store, pass read_only=True"
            raise
        try:
            self._writer = Lock(path, exclusive=True)
        except BlockingIOError:
            holder = path.read_text(errors="replace").strip() or "another process"
            raise StoreLockedError(
                f"the store at {self.root} is open for writing by {holder}; close it there, "
                "share it with store=, or open it with read_only=True"
            ) from None
        with suppress(OSError):  # a full disk must not keep the writer from freeing space
            path.write_text(f"process {os.getpid()} on {socket.gethostname()}\n")

    def is_lost(self) -> bool:
        """Returns whether this was the folder's writer, and the folder has been replaced."""
        if self._writer is None:
            return False
        return not (self._writer.is_on(self.root / LOCK) and (not self._own or self._own.is_dir()))

    def check_ours(self) -> None:
        if self.is_lost():
            raise StateError(
                f"the store at {self.root} was removed, moved or replaced while it was open, so "
                "nothing more can be written to it; close it with commit=False"
            )

    def remove_on_release(self) -> None:
        """Makes `release` remove the store, if this object created it."""
        self._unwanted = self._created

    def _remove(self) -> None:
        self._set_head(None, self.root)
        self._clean()
        files.remove(self._commits)
        files.remove(self.journal)
        files.remove(self.root / SNAPSHOTS)
        for name in (HEAD, LOCK):
            (self.root / name).unlink()
        if self._made_root:
            self.root.rmdir()

    def release(self) -> None:
        """Stops being the writer."""
        if self._writer:
            with suppress(OSError):  # the next writer cleans up too
                if not self.is_lost():
                    self._remove() if self._unwanted else self._clean()
            self._writer.release()
            self._writer = None

    def _clean(self) -> None:
        self._own = None
        # Writers of version 0.1.0 leave a scratch folder too.
        for folder in (self._work, self._trash, self.root / "scratch"):
            files.remove(folder)
        # If the head's commit is damaged, another may be all that is left.
        with suppress(CorruptionError):
            if not self.holds_store() or not Commit.load(self.head_path()).damage():
                self._remove_old_commits(self._head_name())

    def _own_folder(self) -> Path:
        self.check_ours()
        if self._own is None:
            self._work.mkdir(exist_ok=True)
            self._own = Path(tempfile.mkdtemp(dir=self._work))
        return self._own

    def new_scratch(self) -> Path:
        """Makes an empty folder on the store's disk, which lasts until `release` at most."""
        return Path(tempfile.mkdtemp(dir=self._own_folder()))

    @contextmanager
    def using_staging(self) -> Iterator[None]:
        """Keeps commits from removing the staging folder while a job writes to it."""
        self._staging_in_use = True
        try:
            yield
        finally:
            self._staging_in_use = False

    def clear_staging(self) -> None:
        if self._writer and not self.is_lost():
            files.remove(self.staging)

    def new_commit(
        self, after: int, seal: Callable[[str], Manifest], engine: Engine, dense: Path | None
    ) -> Commit:
        """Makes a commit of the engine's rows, which is not yet current.

        `seal` is given the commit's id, and returns its manifest.
        """
        number, commit_id = max(after, self._last_number()) + 1, secrets.token_hex(8)
        path = self._new_commit_path(number, commit_id)
        path.mkdir()
        engine.checkpoint(path / ROWS)
        if dense:
            files.copy(dense, path / DENSE)
        return Commit.seal(path, number, commit_id, seal(commit_id), estimated_keys(engine))

    def adopt(self, commit: Commit) -> Commit:
        """Clones another store's commit. It is not yet current."""
        path = self._new_commit_path(commit.number, commit.id)
        commit.clone(path)
        return Commit.load(path)

    def _new_commit_path(self, number: int, commit_id: str) -> Path:
        self.check_ours()
        files.make_folder(self._commits)
        return self._commits / f"{number:08d}-{commit_id}"

    def make_current(self, commit: Commit) -> None:
        files.sync(self._commits)
        self._set_head(commit, self._own_folder())
        self._remove_old_commits(commit.path.name)

    def _set_head(self, commit: Commit | None, draft_folder: Path) -> None:
        files.write(draft_folder / _NEXT_HEAD, _head_record(commit))
        files.rename(draft_folder / _NEXT_HEAD, self.root / HEAD)

    def _remove_old_commits(self, current: str | None) -> None:
        if not (self._staging_in_use or (current and (self.staging / current).is_dir())):
            self.clear_staging()
        for path in self._commit_paths():
            if path.name != current:
                # One that is being read, or cannot be removed now, waits for the next commit.
                with suppress(OSError), Lock(path, exclusive=True):
                    self.discard(path)

    def discard(self, path: Path) -> None:
        """Removes a commit or snapshot, even on a full disk. The caller has locked it."""
        self.check_ours()
        files.remove(self._trash)
        try:
            path.rename(self._trash)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # overlayfs cannot rename a folder of a lower layer. Without its checksum, what a
            # crash leaves of it is never taken for whole.
            (path / CHECKSUM).unlink(missing_ok=True)
            files.remove(path)
        files.sync(path.parent)
        files.remove(self._trash)


def _head_record(commit: Commit | None) -> bytes:
    version, name = (commit.record["format"], commit.path.name) if commit else (FORMAT, None)
    return json.dumps({"format": version, "commit": name}).encode()


def pin(path: Path) -> tuple[Commit, Lock]:
    """Loads a commit or snapshot under a shared lock."""
    lock = Lock(path, exclusive=False)
    try:
        return Commit.load(path), lock
    except BaseException:
        lock.release()
        path.stat()  # if it was removed before it was locked, it is not damaged but gone
        raise

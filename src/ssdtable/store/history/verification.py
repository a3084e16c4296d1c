"""Reads every checksum of a store's last commit and snapshots."""

import glob
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ssdtable._arguments import Progress
from ssdtable.errors import CorruptionError, InitFileError, NotFoundError, StorageError
from ssdtable.store import engines
from ssdtable.store.files import PathLike, checked_path, storage_errors
from ssdtable.store.history.commit import Commit
from ssdtable.store.history.folder import Folder
from ssdtable.store.history.locks import Lock
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.manifest import with_files
from ssdtable.store.tensors.choosing import Paths
from ssdtable.store.tensors.finding import checked_places, find_files
from ssdtable.store.tensors.from_files import FromFiles, placed_digest


@dataclass(frozen=True)
class Verdict:
    """What is damaged, as messages that name the file. An empty list means whole."""

    commit: list[str]
    snapshots: dict[str, list[str]]  # oldest first
    unchecked: bool = False  # whether some rows are in init files, which have no checksums

    @property
    def whole(self) -> bool:
        return not (self.commit or any(self.snapshots.values()))


def verify(
    path: PathLike,
    engine: str | None,
    progress: Progress | None = None,
    init_files: Paths | None = None,
) -> Verdict:
    places = [] if init_files is None else checked_places(init_files)
    folder = Folder(checked_path(path))
    snapshots = Snapshots(folder)
    with storage_errors():
        folder.check_exists()
        reader = _Reader(folder, engines.choose(engine), progress, places)
        verdict = Verdict(reader.damage(folder.pin_head), {})
        for name in snapshots.names():
            with suppress(NotFoundError):  # a writer has just deleted it
                verdict.snapshots[name] = reader.damage(partial(snapshots.pin, name))
    return replace(verdict, unchecked=reader.met_init_files)


class _Reader:
    """Commits share most of their SSTs by hard link, and each is read once."""

    def __init__(
        self, folder: Folder, engine: str, progress: Progress | None, places: Sequence[Path]
    ) -> None:
        self._places, self._last_places = places, folder.last_file_places()
        self._init_problems: dict[str, str | None] = {}  # by `placed_digest`
        self._engine = engine
        self._progress = progress
        self._results: dict[tuple[int, int, int], str | None] = {}
        self._done = 0
        identities = set()
        # Path.glob fails if a writer removes a folder meanwhile.
        for file in glob.glob("*/*/*/*.sst", root_dir=folder.root):  # noqa: PTH207
            with suppress(FileNotFoundError):
                identities.add(_identity(folder.root / file))
        self._total = sum(size for _, _, size in identities)

    def damage(self, pin: Callable[[], tuple[Commit, Lock]]) -> list[str]:
        try:
            commit, lock = pin()
        except CorruptionError as error:
            return [str(error)]
        with lock:
            found = commit.damage()
            ssts = {file: _identity(file) for file in commit.ssts if file not in found}
            unread = [file for file, identity in ssts.items() if identity not in self._results]
            safe = not found or engines.verifies_single_files(self._engine)
            try:
                self._read(unread if safe else [])
            except StorageError as error:
                found[commit.path] = f"cannot be read ({error})"
            for file, identity in ssts.items():
                if problem := self._results.get(identity):
                    found[file] = f"fails its checksums ({problem})"
        tables = (s.with_files_at(self._last_places) for s in commit.manifest.tables.values())
        problems = (self._init_problem(name, init) for name, init in with_files(tables))
        of_inits = dict.fromkeys(filter(None, problems))
        return [*(f"{file} {problem}" for file, problem in found.items()), *of_inits]

    @property
    def met_init_files(self) -> bool:
        return bool(self._init_problems)

    def _init_problem(self, name: str, init: FromFiles) -> str | None:
        if (key := placed_digest(init)) not in self._init_problems:
            self._init_problems[key] = None
            try:
                find_files(name, init, self._places)
            except InitFileError as error:
                self._init_problems[key] = str(error)
        return self._init_problems[key]

    def _read(self, files: list[Path]) -> None:
        for file, problem in engines.verify(self._engine, files):
            self._results[identity := _identity(file)] = problem
            self._done += identity[-1]
            if self._progress:
                self._progress(self._done, max(self._done, self._total))


def _identity(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size

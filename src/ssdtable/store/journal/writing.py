"""Keeps the journal of an open store.

Invariants
- A file's entry for a table lists every id whose row differs between two of the table's revisions.
  It may list more. Where that cannot be promised, the table has no entry.
- Keys reach an engine by a put, a delete or an ingest. The write queue notes the first two, and
  `Staging.finish` the third. Any other change of rows gives the table a new number or other
  initial rows, or replaces the engine and this object with it.
- No failure here fails a write or a commit.
"""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ssdtable._sizes import KIB, MIB
from ssdtable.store.arrays import Bytes
from ssdtable.store.history.commit import Commit
from ssdtable.store.history.folder import Folder
from ssdtable.store.journal.file import Recorder
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import keys_of

_SHARE = 1 / 32  # of the store's size, which the journal may take
_LEAST_ROOM_BYTES = 1 * MIB
_BLOCK_BYTES = 4 * KIB  # the least disk that a file takes
_MOST_FILES = 10_000


class Journal:
    """It drafts the next commit's file at `draft`. Only `note` may be called by any thread."""

    def __init__(self, folder: Folder, draft: Path, buffer_bytes: int) -> None:
        self._folder, self._draft, self._buffer_bytes = folder, draft, buffer_bytes
        self._kept: deque[tuple[Path, int]] | None = None  # oldest first, with their disk
        self._kept_bytes = 0
        self._room_bytes = _LEAST_ROOM_BYTES
        self._followed: dict[str, StoredTable] = {}  # as the last commit has them
        self._recorder = self.new_recorder(draft)

    def start_from(self, commit: Commit, tables: Iterable[StoredTable]) -> None:
        """Forgets what has been noted. The engine has exactly that commit, of these tables."""
        size = sum(each["bytes"] for each in commit.record["files"].values())
        self._room_bytes = max(_LEAST_ROOM_BYTES, int(size * _SHARE))
        self._followed = {stored.table.name: stored for stored in tables}
        self._recorder = self.new_recorder(self._draft)

    def new_recorder(self, path: Path) -> Recorder:
        return Recorder(path, self._buffer_bytes, self._room_bytes)

    def note(self, keys: Bytes) -> None:
        self._recorder.add(keys)

    def note_ingest(self, stored: StoredTable, recorder: Recorder | None) -> None:
        """Notes the files that a table took. Without a `recorder`, their keys are not known."""
        if recorder:
            with suppress(OSError):
                for ids in recorder.ids(stored.number):
                    self.note(keys_of(stored.number, ids))
                return
        self._followed.pop(stored.table.name, None)

    def save(self, commit: Commit, tables: Iterable[StoredTable]) -> None:
        """Files the changes that led to `commit`, of these tables, and starts from it."""
        pairs = [(self._followed.get(now.table.name), now) for now in tables]
        recorder, changed = (
            self._recorder,
            {
                now.table.name: (str(was.revision), was.number)
                for was, now in pairs
                if was and now.revision == commit.id and _frame(now) == _frame(was)
            },
        )
        self.start_from(commit, (now for _, now in pairs))
        if changed:
            recorder.finish(commit.id, changed)
        with suppress(OSError):
            if changed and recorder.is_whole:
                self._keep(self._folder.journal / commit.path.name)
            self._draft.unlink(missing_ok=True)

    def _keep(self, path: Path) -> None:
        if self._folder.is_lost():
            return
        path.parent.mkdir(exist_ok=True)
        if self._kept is None:
            self._kept = deque((each, _disk_bytes(each)) for each in sorted(path.parent.iterdir()))
            self._kept_bytes = sum(size for _, size in self._kept)
        self._draft.replace(path)
        self._kept.append((path, _disk_bytes(path)))
        self._kept_bytes += self._kept[-1][1]
        while self._kept_bytes > self._room_bytes or len(self._kept) > _MOST_FILES:
            oldest, size = self._kept.popleft()
            self._kept_bytes -= size
            oldest.unlink(missing_ok=True)


def _frame(stored: StoredTable) -> object:
    """Returns what must stay the same for a list of ids to describe a change of the table."""
    return stored.number, stored.key, stored.table.init, stored.table.zero_id, stored.tokens


def _disk_bytes(path: Path) -> int:
    return max(_BLOCK_BYTES, path.stat().st_size)

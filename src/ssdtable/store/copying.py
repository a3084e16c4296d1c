"""Making a store of its own from a snapshot."""

from pathlib import Path

from ssdtable.store.commit import Commit
from ssdtable.store.folder import Folder
from ssdtable.store.snapshots import Snapshots


def copy_snapshot(snapshot: Commit, name: str, destination: Path) -> None:
    """The new store has the snapshot as its commit, and under its name too."""
    folder = Folder(destination)
    try:
        folder.claim_new()
        commit = folder.adopt(snapshot.check())
        Snapshots(folder).add(name, commit)
        folder.make_current(commit)
    finally:
        folder.release()

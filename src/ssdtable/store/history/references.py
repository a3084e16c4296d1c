"""A few bytes that name some tables' state, for a checkpoint to hold in place of their rows."""

import json
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ssdtable.errors import (
    CorruptionError,
    InvalidValueError,
    NotFoundError,
    SsdtableWarning,
    StateError,
)
from ssdtable.store.files import storage_errors
from ssdtable.store.history.commit import FORMAT, Commit, check_format
from ssdtable.store.history.folder import REPLICAS, Folder
from ssdtable.store.history.locks import Lock
from ssdtable.store.history.restoring import restore_tables
from ssdtable.store.history.snapshots import Snapshots
from ssdtable.store.history.spare import Lease
from ssdtable.store.manifest import Manifest, StoredTable
from ssdtable.store.step_times import StepTimes
from ssdtable.store.table import Table, check_same_shape
from ssdtable.store.workspace import Workspace

# Much code copies one state_dict into another, which needs tensors of the same size. So the size
# of a reference depends only on its number of tables, unless its path or names are very long.
_BYTES, _BYTES_FOR_A_TABLE = 2048, 256


@dataclass(frozen=True)
class Reference:
    path: str
    snapshot: str | None  # None if a read-only store had no snapshot of its commit
    revisions: dict[str, str | None]  # by table, in the module's order
    format: int = FORMAT
    rank: int | None = None  # that saved it, if each rank of a job had tables of its own

    def encode(self) -> bytes:
        size = _BYTES + _BYTES_FOR_A_TABLE * len(self.revisions)
        return json.dumps(asdict(self)).encode().ljust(size)

    @classmethod
    def decode(cls, data: bytes) -> "Reference":
        try:
            fields = json.loads(data)
            check_format(fields["format"], Path(fields["path"]))
            return cls(
                fields["path"],
                fields["snapshot"],
                dict(fields["revisions"]),
                rank=fields.get("rank"),
            )
        except (ValueError, KeyError, TypeError):
            raise InvalidValueError("the state_dict's reference to a snapshot is damaged") from None


class Request(NamedTuple):
    """One module's part of a `load_state_dict`."""

    names: Sequence[str]  # of the module's tables
    reference: Reference
    optimizer: str | None

    def sources(self) -> dict[str, str]:
        """Pairs its tables with the reference's: by name if the names agree, else by position."""
        names, saved = self.names, list(self.reference.revisions)
        if len(names) != len(saved):
            raise InvalidValueError(f"the state_dict has the tables {saved}, not {list(names)}")
        return dict(zip(names, names if set(names) == set(saved) else saved, strict=True))

    def keeps_names(self) -> bool:
        return set(self.names) == self.reference.revisions.keys()


def refer_to(space: Workspace, names: Sequence[str]) -> tuple[Reference, Lease | None]:
    """Commits and takes a snapshot, unless the newest one has the store as it is.

    The caller holds the lease for as long as a checkpoint may be loaded over the reference.
    """
    settings = space.settings
    with space.transaction():
        lease = space.spare.lease()
        snapshot = settings.snapshot if settings.read_only else None
        snapshot = snapshot or _current_snapshot(space)
        if taken := snapshot is None and not settings.read_only:
            snapshot = f"state-{space.head.number + 1:06d}-{secrets.token_hex(2)}"
            with storage_errors():
                space.snapshots.add(snapshot, space.commit())
                if settings.keep_snapshots:
                    lease = space.spare.keep_newest(settings.keep_snapshots)
        elif space.catalog.changed and not settings.read_only:
            space.commit()
        revisions = {name: space.catalog[name].revision for name in names}
    if taken and settings.temporary:
        warnings.warn(
            "this state_dict refers to a temporary store, and is of no use once that is closed; "
            "give the module a path=",
            SsdtableWarning,
            stacklevel=1,
        )
    return Reference(str(space.folder.root), snapshot, revisions), lease


def _current_snapshot(space: Workspace) -> str | None:
    catalog = space.catalog
    if catalog.changed and any(stored.revision is None for stored in catalog):
        return None
    with suppress(CorruptionError, NotFoundError), storage_errors():
        for name in space.snapshots.names()[-1:]:
            if not catalog.changed and space.snapshots.is_of(name, space.head):
                return name
            commit, pin = space.snapshots.pin(name)
            with pin:
                theirs = commit.check().manifest
            if _state(theirs) == _state(catalog.manifest()):
                if not catalog.changed:
                    space.snapshots.note_alike(commit, space.head)
                return name
    return None


def _state(manifest: Manifest) -> object:
    """Leaves out the times of steps, which version 0.1.0's commits give as their own time."""
    tables = {name: each._replace(step_times=StepTimes()) for name, each in manifest.tables.items()}
    return tables, manifest.meta


def return_to(space: Workspace, request: Request, others: Callable[[], Iterable[Request]]) -> None:
    """Gives the request's tables their state in its snapshot. It lasts from the next commit.

    `others` lists the requests that the same load is going to make of this store. They are served
    now, so that the whole store can switch to the snapshot.
    """
    reference, sources = request.reference, request.sources()
    with space.transactions.job(), storage_errors():
        space.spare.keep()
        if {name: space.catalog[name].revision for name in sources} == reference.revisions:
            return
        if space.catalog.published:
            _check_published_from(space, request)
            return
        snapshot, pin = _find(space.folder.root, reference)
        with pin:
            theirs, requests = snapshot.check().manifest, [request]
            if request.keeps_names():
                requests += [e for e in others() if e.keeps_names() and _has(snapshot, e.reference)]
            for each in requests:
                sources |= each.sources()
                for name, source in each.sources().items():
                    _check_fits(theirs.tables[source], space.catalog[name].table, each.optimizer)
            restore_tables(space, snapshot, sources)


def _check_published_from(space: Workspace, request: Request) -> None:
    """A published store cannot go back, but may be of the very tables that a checkpoint names."""
    for name, source in request.sources().items():
        origin = space.catalog[name].origin
        if not origin or origin.revision != request.reference.revisions[source]:
            raise StateError(
                f'table "{name}" at {space.folder.root} was published at another step than that '
                "of the state_dict; ssdtable.publish and ssdtable.refresh keep a model's dense "
                "weights with its tables"
            )


def _check_fits(saved: StoredTable, table: Table, optimizer: str | None) -> None:
    check_same_shape(saved.table, table, "the state_dict")
    if optimizer and saved.optimizer not in (None, optimizer):
        raise InvalidValueError(
            f'table "{saved.table.name}" in the state_dict was trained with {saved.optimizer}, '
            f"not {optimizer}; load it with that optimizer or None, close the module, then open "
            "it with reset_state=True"
        )


def _has(snapshot: Commit, reference: Reference) -> bool:
    tables = snapshot.manifest.tables
    return all(n in tables and tables[n].revision == r for n, r in reference.revisions.items())


def _find(root: Path, reference: Reference) -> tuple[Commit, Lock]:
    """Looks in this store and in its other ranks' first, since the folder may have moved."""
    places = list(dict.fromkeys([root, Path(reference.path)]))
    original = root.parent.parent if root.parent.name == REPLICAS else root
    searched = [root, original, *original.glob(f"{REPLICAS}/*"), Path(reference.path)]
    for place in dict.fromkeys(searched) if reference.snapshot else ():
        with suppress(NotFoundError):
            snapshot, pin = Snapshots(Folder(place)).pin(str(reference.snapshot))
            if _has(snapshot, reference):
                return snapshot, pin
            pin.release()
    if reference.snapshot is None:
        raise NotFoundError(
            f"the state_dict is of a commit of {reference.path} that had no snapshot, and the "
            f"tables at {root} differ from it"
        )
    raise NotFoundError(
        f'the state_dict refers to snapshot "{reference.snapshot}", which is not in '
        f"{' or '.join(map(str, places))}; it was deleted, by keep_snapshots perhaps, or its store "
        "has moved and path= must follow"
    )

"""Where each rank keeps its copy of a replicated table, and how it becomes that of rank 0."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ssdtable.runtime.collectives import in_a_group
from ssdtable.runtime.replication import host_group, meet
from ssdtable.store import mirroring, upkeep
from ssdtable.store.files import PathLike
from ssdtable.store.inspection import holds_store
from ssdtable.store.mirroring import Original, Piece
from ssdtable.store.store import Store

_PURPOSE = "copying a table from rank 0"


def _own_name() -> str | None:
    """Returns a name that no other rank has, or None on rank 0.

    Lightning makes the model before the process group, and a launcher's variables then tell.
    """
    if in_a_group():
        name = str(dist.get_rank())
    else:
        variables = "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"
        found = next((each for each in variables if os.getenv(each)), "RANK")
        name, node = os.getenv(found) or "0", os.getenv("NODE_RANK") or "0"
        name = f"{node}-{name}" if found == "LOCAL_RANK" and node != "0" else name
    return None if name == "0" else name


def path_of_own(path: PathLike) -> Path | None:
    """Returns where this rank keeps its copy of the store at `path`, or None on rank 0."""
    return mirroring.path_of_copy(path, name) if (name := _own_name()) else None


def open_empty(path: Path, settings: Mapping[str, Any]) -> Store:
    """Opens a copy without its tables, which may be older or newer than those of rank 0.

    Its snapshots stay, since a distributed checkpoint may refer to one.
    """
    if not holds_store(path):
        return Store.create(path, **settings)
    upkeep.drop_all(store := Store.open(path, **settings))
    return store


def align(store: Store, names: Sequence[str]) -> None:
    """Gives these tables, on every rank, the state that they have on rank 0. All ranks call it."""
    first = dist.get_rank() == 0
    original = meet(_PURPOSE, lambda: mirroring.as_original(store) if first else None)[0]
    assert original

    def find_out() -> tuple[bool, bool]:
        differs = mirroring.differs(store, original, names)
        return differs, differs and not original.is_within_reach()

    differing, remote = zip(*meet(_PURPOSE, find_out), strict=True)
    if not any(differing):
        return
    with ExitStack() as stack:
        receives = remote[dist.get_rank()]
        folder = stack.enter_context(mirroring.receiving(store)) if receives else None
        if any(remote):
            for piece in meet(_PURPOSE, lambda: original.pieces() if first else [])[0]:
                meet(_PURPOSE, partial(_pass_on, original, piece, folder))
        copy = partial(mirroring.copy_from, store, folder or original.path, names)
        meet(_PURPOSE, copy if differing[dist.get_rank()] else lambda: None)


def _pass_on(original: Original, piece: Piece, folder: Path | None) -> None:
    """Every rank takes part in the broadcast, even if rank 0 has failed to read the piece."""
    data = np.empty(piece.bytes, np.uint8)
    try:
        if dist.get_rank() == 0:
            data[:] = np.frombuffer(original.read(piece), np.uint8)
    finally:
        dist.broadcast(torch.from_numpy(data), 0, host_group())
    if folder:
        mirroring.append(folder, piece, data.data)

"""Ties a snapshot of the tables to each of a Trainer's checkpoints, for as long as that lasts.

Frozen tables whose rows are all in their files get no snapshot, so their run needs no store kept.
"""

import secrets
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ssdtable.errors import InvalidValueError, NotFoundError, SsdtableWarning, StoreLockedError
from ssdtable.nn import hosts
from ssdtable.nn.callers import frame_of
from ssdtable.nn.module import groups_of
from ssdtable.store import FromFiles
from ssdtable.store.inspection import has_stored, revisions, table_of
from ssdtable.store.store import Store
from ssdtable.store.tensors.from_files import digest_of

FILE = "ssdtable.pt"
_LOADING_ADAPTERS = "peft.peft_model", "load_adapter"
_TRAINING = "ssdtable.transformers.trainer", "train"  # which restores the tables itself


class Snapshots:
    """Takes a snapshot for each checkpoint, and deletes it once no checkpoint refers to it."""

    def __init__(self) -> None:
        self._runs = set[Path]()
        self._seen = set[str]()

    def take(self, model: nn.Module, checkpoint: Path) -> None:
        """Records the tables' state in the checkpoint's folder, and commits if they have any."""
        self._runs.add(checkpoint.parent)
        self._seen |= self._named()
        record: dict[str, Any] = {}
        if have_state(model):
            # A run that resumes writes some checkpoints again, so the folder's name is not enough.
            name = f"{checkpoint.name}-{secrets.token_hex(4)}"
            for store in writable_stores(model):
                store.snapshot(name)
            self._seen.add(name)
            record = {"snapshot": name, "tables": _modules(model).state_dict()}
        checkpoint.mkdir(parents=True, exist_ok=True)
        draft = checkpoint / f".{FILE}"
        torch.save(record | {"versions": _versions(model)}, draft)
        draft.replace(checkpoint / FILE)

    def prune(self, model: nn.Module) -> None:
        """Deletes the snapshots of the checkpoints that have been deleted or written again."""
        for name in self._seen - self._named():
            with suppress(StoreLockedError):  # it is being read, so a later call deletes it
                for store in writable_stores(model):
                    with suppress(NotFoundError):
                        store.delete_snapshot(name)
                self._seen.remove(name)

    def _named(self) -> set[str]:
        pattern = f"{PREFIX_CHECKPOINT_DIR}-*/{FILE}"
        records = (_read(file.parent) for run in self._runs for file in run.glob(pattern))
        return {record["snapshot"] for record in records if "snapshot" in record}


def have_state(model: nn.Module) -> bool:
    """Returns whether a table is trained, or has any row that does not come from its files."""
    return _trains(model) or not all(_files_of(*each) for each in _tables(model))


def restore(model: nn.Module, checkpoint: Path) -> None:
    """Returns the tables to their state at the checkpoint."""
    check_can_restore(model, checkpoint)
    if (checkpoint / FILE).exists() and "tables" in (record := _read(checkpoint)):
        _modules(model).load_state_dict(record["tables"])


def check_can_restore(model: nn.Module, checkpoint: Path) -> None:
    """Frozen tables need no state, so they can resume from any Trainer's checkpoint."""
    if not (checkpoint / FILE).exists():
        if _trains(model):
            raise NotFoundError(
                f"there is no {FILE} in {checkpoint}, so the tables' state at that step is not "
                "known; resume from a checkpoint that ssdtable.transformers.Trainer wrote"
            )
        return
    record = _read(checkpoint)
    saved, tables = record["versions"], _tables(model)
    if "tables" in record:
        if (theirs := [name for name, _ in saved]) != (ours := [name for _, name in tables]):
            raise InvalidValueError(
                f"the checkpoint at {checkpoint} has the tables {theirs} on SSD, and this model "
                f"has {ours}; pass the model_class, min_bytes and exclude that it was trained with"
            )
        return
    for store, name in tables:
        if not (files := _files_of(store, name)) or files != dict(saved).get(name, files):
            raise InvalidValueError(
                f'the checkpoint at {checkpoint} was trained with "{name}" as it was in its files, '
                "and this model has other rows; open those files with a new path"
            )


def follow(model: nn.Module, checkpoint: Path) -> None:
    """Gives a model that was opened from a checkpoint's adapters the rows of that checkpoint.

    A store that has trained rows of another step is left as it is, since they would be lost.
    """
    if not (checkpoint / FILE).exists() or _read(checkpoint)["versions"] == _versions(model):
        return
    taken = [store for store, name in _tables(model) if store.read_only or has_stored(store, name)]
    if not taken:
        restore(model, checkpoint)
        for store in writable_stores(model):
            store.commit()
        return
    warnings.warn(
        f"the adapters in {checkpoint} were saved with other rows than the store at "
        f"{taken[0].path} has now; to get the checkpoint's rows, leave path out or give a new one, "
        "or pass the checkpoint to train() as resume_from_checkpoint=",
        SsdtableWarning,
        stacklevel=3,
    )


def follow_peft(model: nn.Module, _: object) -> None:
    """This hook of `load_state_dict` calls `follow` when PEFT loads a checkpoint's adapters.

    PEFT tells the model nothing of the folder, so only its own frame has the name.
    """
    frame = frame_of(_LOADING_ADAPTERS)
    if not frame or frame_of(_TRAINING) or not (folder := frame.f_locals.get("model_id")):
        return
    # Adapters that were trained over frozen tables may be put on any base model.
    if Path(folder, FILE).exists() and "tables" in _read(Path(folder)):
        follow(model, Path(folder))


def writable_stores(model: nn.Module) -> list[Store]:
    stores = dict.fromkeys(table.store for table in hosts.tables_of(model).values())
    return [store for store in stores if not store.read_only]


def _trains(model: nn.Module) -> bool:
    return any(table.optimizer for table in hosts.tables_of(model).values())


def _modules(model: nn.Module) -> nn.ModuleList:
    """Their keys depend neither on what wraps the model, nor on where its anchors have been put."""
    modules = hosts.tables_of(model)
    return nn.ModuleList(modules[name] for name in sorted(modules))


def _tables(model: nn.Module) -> list[tuple[Store, str]]:
    modules: Any = _modules(model)
    return [(module.store, name) for module in modules for name in groups_of(module).names]


def _files_of(store: Store, name: str) -> str | None:
    """Returns the digest of the table's files, if all its rows are theirs."""
    init = table_of(store, name).init
    return digest_of(init) if isinstance(init, FromFiles) and not has_stored(store, name) else None


def _versions(model: nn.Module) -> list[tuple[str, str | None]]:
    """Returns each table's name, with a value that changes when its rows do."""
    return [
        (name, _files_of(store, name) or revisions(store)[list(store.tables).index(name)])
        for store, name in _tables(model)
    ]


def _read(checkpoint: Path) -> Any:
    return torch.load(checkpoint / FILE, map_location="cpu", weights_only=True)

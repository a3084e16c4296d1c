"""Ties a snapshot of the tables to each of a Trainer's checkpoints, for as long as that lasts."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ssdtable.errors import NotFoundError, StoreLockedError
from ssdtable.nn import hosts
from ssdtable.store.store import Store

FILE = "ssdtable.pt"


class Snapshots:
    """It deletes only snapshots that it has seen a checkpoint name, and that none names now."""

    def __init__(self) -> None:
        self._runs = set[Path]()
        self._seen = set[str]()

    def take(self, model: nn.Module, checkpoint: Path) -> None:
        """Commits the tables' stores, and records their state in the checkpoint's folder."""
        self._runs.add(checkpoint.parent)
        self._seen |= self._named()
        # A run that resumes writes some checkpoints again, so the folder's name is not enough.
        name = f"{checkpoint.name}-{secrets.token_hex(4)}"
        for store in writable_stores(model):
            store.snapshot(name)
        self._seen.add(name)
        checkpoint.mkdir(parents=True, exist_ok=True)
        draft = checkpoint / f".{FILE}"
        torch.save({"snapshot": name, "tables": _tables(model).state_dict()}, draft)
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
        return {_read(file)["snapshot"] for run in self._runs for file in run.glob(pattern)}


def restore(model: nn.Module, checkpoint: Path) -> None:
    """Returns the tables to their state at the checkpoint."""
    check_has_the_tables(model, checkpoint)
    if (checkpoint / FILE).exists():
        _tables(model).load_state_dict(_read(checkpoint / FILE)["tables"])


def check_has_the_tables(model: nn.Module, checkpoint: Path) -> None:
    """Frozen tables need no state, so they can resume from any Trainer's checkpoint."""
    trains = any(table.optimizer for table in hosts.tables_of(model).values())
    if trains and not (checkpoint / FILE).exists():
        raise NotFoundError(
            f"the checkpoint at {checkpoint} has no {FILE}, so the tables' state at that step is "
            "not known; resume from one that ssdtable.transformers.Trainer wrote"
        )


def writable_stores(model: nn.Module) -> list[Store]:
    stores = dict.fromkeys(table.store for table in hosts.tables_of(model).values())
    return [store for store in stores if not store.read_only]


def _tables(model: nn.Module) -> nn.Module:
    """Their keys do not depend on what wraps the model."""
    return nn.ModuleList(hosts.tables_of(model).values())


def _read(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)

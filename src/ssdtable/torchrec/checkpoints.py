"""A whole sharded model's checkpoints: snapshots for the tables on SSD, and files for the rest.

Every rank calls each function. The protocol is in `records.py`.
"""

import io
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from ssdtable._arguments import integer, label
from ssdtable.errors import (
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
    StorageError,
    StoreLockedError,
)
from ssdtable.runtime.collectives import on_first_rank, together
from ssdtable.store import files, upkeep
from ssdtable.store.inspection import holds_store
from ssdtable.torchrec.expiry import apply_policies
from ssdtable.torchrec.rank import Rank
from ssdtable.torchrec.records import Record, rank_path
from ssdtable.torchrec.sharding import rank_of
from ssdtable.torchrec.tensors import TableTensor

_EXTRA = "extra.pt"


def save(
    model: nn.Module,
    name: str | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
) -> None:
    """Takes a checkpoint of the model and its fused optimizer. It counts only if all ranks finish.

    Every rank must call it. It first expires the old rows of the virtual tables that have a
    `TimestampBasedEvictionPolicy`.

    Args:
        name: Names the checkpoint. If several have the same name, `restore` takes the newest.
        extra: Is a dict of tensors and plain values, such as the dense optimizer's `state_dict()`.
            The checkpoint keeps rank 0's dict, and `restore` returns it.
        keep: Deletes all but this many of the newest checkpoints.
    """
    rank = rank_of(model)
    group, records = rank.group, rank.records
    name = None if name is None else label("checkpoint", name)
    keep = None if keep is None else integer("keep", keep, 1)

    def begin() -> str:
        data = _serialised({"extra": dict(extra or {}), "learning_rates": rates})
        with files.storage_errors():
            files.write(records.root / (new := records.begin()) / _EXTRA, data)
        return new

    def snapshot() -> None:
        if not (records.root / new).is_dir():
            raise InvalidValueError(
                f"this rank does not see rank 0's {records.root}; pass checkpoints=, a folder that "
                "all hosts share"
            )
        rank.store.snapshot(new)

    own = together(group, lambda: {key: each["lr"] for key, each in _groups(model).items()})
    rates = {key: rate for each in own for key, rate in each.items()}
    new = on_first_rank(group, begin)
    apply_policies(rank)
    together(group, snapshot)
    state = _without(_state(model), rank.tables)
    together(group, lambda: _checked(dcp.state_dict_saver.save, state, records.root / new, rank))
    tables = {name: table.whole for name, table in rank.tables.items()}
    on_first_rank(group, lambda: records.finish(Record(new, name, tables)))

    rank.is_at(rank.store, new)

    unwanted = on_first_rank(group, lambda: records.revoke(keep))
    busy = set().union(*together(group, lambda: _delete_snapshots(rank, unwanted)))
    on_first_rank(group, lambda: records.remove([each for each in unwanted if each not in busy]))


def restore(model: nn.Module, name: str | None = None) -> dict[str, Any] | None:
    """Returns the model to a checkpoint of any world size and sharding, by default the newest.

    Every rank must call it. It returns the checkpoint's `extra`, or None if no name is given and
    there is no checkpoint. One from before an `overwrite=True` is restored only if it is named.
    """
    rank = rank_of(model)
    group, records = rank.group, rank.records
    record = on_first_rank(
        group, lambda: records.latest() if name is None else records.required(name)
    )
    if record is None or (name is None and record.id in rank.disowned):
        return None
    together(group, lambda: rank.return_to(record))
    whole = _state(model)
    state = _without(whole, record.tables)
    together(
        group, lambda: _checked(dcp.state_dict_loader.load, state, records.root / record.id, rank)
    )
    model.load_state_dict({k: state.get(f"model.{k}", v) for k, v in whole["model"].items()})
    saved = torch.load(records.root / record.id / _EXTRA, "cpu", weights_only=True)
    _set_learning_rates(model, saved["learning_rates"])
    return dict(saved["extra"])


def close(model: nn.Module, *, commit: bool = True, extra: Mapping[str, Any] | None = None) -> None:
    """Closes the ranks' stores. Every rank must call it.

    Unless `commit` is false, it first takes a checkpoint if a table on SSD has changed since the
    last one, if `extra` is given, or if the model has no table on SSD. `extra` is as for `save`.
    """
    rank = rank_of(model)
    try:
        if commit and (
            extra is not None or not rank.tables or None in together(rank.group, rank.position)
        ):
            save(model, extra=extra)
    finally:
        rank.close()


def _groups(model: Any) -> dict[str, dict[str, Any]]:
    """The fused optimizer's param groups by table, since ranks group their tables differently."""
    optimizer = model.fused_optimizer
    keys = {id(parameter): key for key, parameter in optimizer.params.items()}
    return {keys[id(each)]: group for group in optimizer.param_groups for each in group["params"]}


def _set_learning_rates(model: Any, rates: Mapping[str, float]) -> None:
    for key, group in _groups(model).items():
        group["lr"] = rates.get(key, group["lr"])
    model.fused_optimizer.step()  # It updates nothing, and hands stock kernels their rates.


def _serialised(extra: dict[str, Any]) -> bytes:
    """Found out now, and not when it is needed, if it cannot be loaded."""
    try:
        torch.save(extra, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), "meta", weights_only=True)
    except Exception as error:
        raise InvalidTypeError(f"extra must hold tensors and plain values alone: {error}") from None
    return buffer.getvalue()


def _state(model: Any) -> dict[str, Any]:
    return {"model": model.state_dict(), "fused": model.fused_optimizer.state_dict()["state"]}


def _without(state: dict[str, Any], tables: Container[str]) -> dict[str, Any]:
    """All but these tables, which snapshots hold."""

    def is_held(value: object) -> bool:
        return isinstance(value, TableTensor) and value.table in tables

    fused = {key: own for key, own in state["fused"].items() if not any(map(is_held, own.values()))}
    return {
        **{f"model.{key}": value for key, value in state["model"].items() if not is_held(value)},
        **{f"fused.{key}.{n}": value for key, own in fused.items() for n, value in own.items()},
    }


def _checked(function: Any, state: dict[str, Any], folder: Path, rank: Rank) -> None:
    try:
        function(state, checkpoint_id=folder, process_group=rank.group)
    except dcp.CheckpointException as error:  # type: ignore[attr-defined] # not an Exception
        cause, _ = next(iter(error.failures.values()))
        raise StorageError(f"the files of {folder} failed: {cause!r}") from error


def _delete_snapshots(rank: Rank, ids: Sequence[str]) -> set[str]:
    """Also from the stores of ranks that the job no longer has. Returns those still being read."""
    busy, size = set(), rank.group.size()

    def delete_with(delete: Callable[[str], None]) -> None:
        for each in ids:
            try:
                with suppress(NotFoundError):
                    delete(each)
            except StoreLockedError:
                busy.add(each)

    delete_with(rank.store.delete_snapshot)
    number = rank.group.rank() + size
    while ids and holds_store(path := rank_path(rank.path, number)):
        delete_with(partial(upkeep.delete_snapshot, path))
        upkeep.remove_if_no_snapshots(path)
        number += size
    return busy

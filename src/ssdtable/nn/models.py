"""Calls that take a whole model, and reach every table in it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ssdtable.errors import InvalidTypeError, InvalidValueError, NotFoundError
from ssdtable.nn.module import TableModule, groups_of, upcoming_batch
from ssdtable.nn.single_table import SingleTable
from ssdtable.runtime.batch import Batch, integers
from ssdtable.runtime.groups import Groups
from ssdtable.runtime.lookahead import Lookahead, Upcoming
from ssdtable.store.store import Store

_T = TypeVar("_T")


def _modules(model: nn.Module) -> dict[str, TableModule]:
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    named = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in named if isinstance(module, TableModule)}


def store_of(model: nn.Module) -> Store:
    """Returns the store of a model's tables, to commit or close."""
    stores = {module.store for module in _modules(model).values()}
    if len(stores) != 1:
        raise InvalidValueError(f"the model's tables are in {len(stores)} stores, not one")
    return stores.pop()


def lookahead(
    model: nn.Module, loader: Iterable[_T], ids: Callable[[_T], Mapping[str, Any]], depth: int = 8
) -> Lookahead[_T]:
    """Iterates over `loader`, and reads later batches' rows of all the model's tables early.

    Results do not change. `depth` batches wait in memory, so the loader must not reuse their
    tensors.

    Args:
        ids: It takes a batch, and returns a dict of its ids by the name of their table. A key may
            also be a module's dotted name, whose value is then what that module's `prefetch` takes.
            For a table that a batch looks up more than once, give all the ids in one tensor.
    """
    modules = _modules(model)
    if not callable(ids):
        raise InvalidTypeError(f"ids must be a function of a batch, not {type(ids).__name__}")
    if not modules:
        raise InvalidValueError("the model has no table on SSD; call ssdtable.offload first")
    owners: dict[str, dict[Groups, TableModule]] = {}
    for module in modules.values():
        for name in groups_of(module).names:
            owners.setdefault(name, {}).setdefault(groups_of(module), module)

    def owner_of(name: str) -> TableModule:
        if name not in owners:
            known = ", ".join(f'"{each}"' for each in {**owners, **modules} if each)
            raise NotFoundError(f"ids names {name!r}; the model's tables and modules are {known}")
        if len(owners[name]) > 1:
            raise InvalidValueError(f'several tables are named "{name}"; name their modules')
        return next(iter(owners[name].values()))

    def upcoming(batch: _T) -> Upcoming:
        if not isinstance(given := ids(batch), Mapping):
            raise InvalidTypeError(
                f"ids must return a dict of ids by table name, not {type(given).__name__}"
            )
        by_table: dict[Groups, dict[str, Any]] = {}
        for name, value in given.items():
            module = modules[name] if name in modules else owner_of(name)
            if name in modules or isinstance(module, SingleTable):
                yield groups_of(module), partial(upcoming_batch, module, value)
            else:
                by_table.setdefault(groups_of(module), {})[name] = value
        for groups, named in by_table.items():
            yield groups, partial(_one_sample, groups, named)

    return Lookahead(loader, depth, upcoming, [groups_of(each) for each in modules.values()])


def _one_sample(groups: Groups, ids: dict[str, Any]) -> Batch:
    """Returns a batch for several tables, with each one's ids in the bag of its first feature."""
    left = {name: integers(f'the ids of "{name}"', each).reshape(-1) for name, each in ids.items()}
    nothing = next(iter(left.values()))[:0]
    bags = [left.pop(groups.names[table], nothing) for table in groups.features.table_of_feature]
    offsets = torch.tensor([0, *map(len, bags)], device="cpu").cumsum(0)
    return Batch(torch.cat([bag.to(nothing.device) for bag in bags]), offsets, True)

"""Works out which ids a model will ask of its tables for a batch, by watching its first pass.

Two cases are known. A table may be given the batch's tokens. Or the small module that holds it may
be given them, and make ids of them, as one that hashes n-grams does: that module is then run on a
later batch's tokens, up to the moment that it asks the table. A wrong guess changes no result.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ssdtable.errors import SsdtableWarning
from ssdtable.nn import hosts
from ssdtable.nn.single_table import SingleTable

_Recipe = Callable[[Tensor], Tensor]
_Call = dict[int | str, Any]  # a call's arguments, by position or by keyword


class _AskedError(Exception):
    """Ends a rehearsal, with the table that was asked and its ids."""


class Foresight:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables = {
            name: table
            for name, table in hosts.tables_of(model).items()
            if isinstance(table, SingleTable)
        }
        self._recipes: dict[SingleTable, _Recipe] = {}
        self._has_watched = False

    def ids(self, batch: Any) -> dict[str, Tensor]:
        """Returns each table's ids for a batch, which are none while it has no recipe."""
        tokens = _tokens(batch)
        nothing = torch.empty(0, dtype=torch.long)
        return {
            table.name: nothing if tokens is None or not recipe else recipe(tokens)
            for table in self._tables.values()
            for recipe in [self._recipes.get(table)]
        }

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Learns the recipes from the block's pass over `batch`, if it is the first pass."""
        if self._has_watched:
            yield
            return
        self._has_watched = True
        calls: dict[nn.Module, _Call] = {}
        holders = {
            table: self._model.get_submodule(name.rpartition(".")[0])
            for name, table in self._tables.items()
        }
        with ExitStack() as hooks:
            for module in {*holders, *holders.values()}:
                hook = partial(_record, calls)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        for table in holders.keys() & calls.keys():
            if recipe := self._recipe(table, holders[table], calls, batch):
                self._recipes[table] = recipe
            else:
                warnings.warn(
                    f'the Trainer cannot tell which ids "{table.name}" will be asked for, so its '
                    "rows are not read ahead; pass lookahead_ids=, or lookahead_depth=0",
                    SsdtableWarning,
                    stacklevel=1,
                )

    def _recipe(
        self, table: SingleTable, holder: nn.Module, calls: Mapping[nn.Module, _Call], batch: Any
    ) -> _Recipe | None:
        if (tokens := _tokens(batch)) is None:
            return None
        mask = batch.get("attention_mask")
        if _place_of(tokens, mask, calls[table]) is not None:
            return lambda later: later
        place = _place_of(tokens, mask, calls.get(holder, {}))
        if place is None or isinstance(holder, PreTrainedModel):
            return None
        # Other tensors, and a cache, belong to the batch that was watched.
        plain = {k: v if isinstance(v, int | str) else None for k, v in calls[holder].items()}
        recipe = partial(self._rehearse, table, holder, plain, place, calls[holder][place].device)
        try:
            recipe(tokens)
        except Exception:  # it is the model's own code, and may need what it was not given
            return None
        return recipe

    def _rehearse(
        self,
        table: SingleTable,
        holder: nn.Module,
        call: _Call,
        place: int | str,
        device: torch.device,
        tokens: Tensor,
    ) -> Tensor:
        call = call | {place: tokens.to(device)}
        with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng([]):
            for each in self._tables.values():
                hook = each.register_forward_pre_hook(_stop, prepend=True, with_kwargs=True)
                hooks.enter_context(hook)
            try:
                holder.forward(
                    *(value for key, value in call.items() if isinstance(key, int)),
                    **{key: value for key, value in call.items() if isinstance(key, str)},
                )
            except _AskedError as asked:
                ids: Tensor = asked.args[1]
                if asked.args[0] is table:
                    return ids
        raise LookupError(f'{type(holder).__name__} did not ask "{table.name}" first')


def _tokens(batch: Any) -> Tensor | None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return tokens if isinstance(tokens, Tensor) else None


def _record(calls: dict[nn.Module, _Call], module: nn.Module, given: Any, named: Any) -> None:
    calls.setdefault(module, dict(enumerate(given)) | named)


def _stop(table: nn.Module, given: Any, named: Any) -> None:
    raise _AskedError(table, [*given, *named.values()][0])


def _place_of(tokens: Tensor, mask: Any, call: _Call) -> int | str | None:
    """Finds the tokens among the arguments. Models replace some, such as those of padding."""
    is_mask = isinstance(mask, Tensor) and mask.shape == tokens.shape
    counted = mask.bool().cpu() if is_mask else torch.ones(tokens.shape, dtype=torch.bool)
    for place, value in call.items():
        if isinstance(value, Tensor) and value.shape == tokens.shape:
            agrees = (value.cpu() == tokens.cpu())[counted]
            if 2 * agrees.sum() > len(agrees):
                return place
    return None

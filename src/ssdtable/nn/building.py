"""Runs a function that builds a model, and keeps its large embedding tables out of memory.

torch's modules ask `torch.empty` for their weight. For a large one they get a draft: the weight of
a table in a temporary store, which the model's constructor can initialise, write, tie and move.
`offload` then takes over that table's initial rows, and any that were written.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ssdtable._sizes import MIB
from ssdtable.errors import InvalidTypeError
from ssdtable.nn.embedding import Embedding
from ssdtable.nn.weight.tensor import Weight, weight_of
from ssdtable.store import transfers, upkeep
from ssdtable.store.inspection import has_stored, key_of, table_of
from ssdtable.store.store import Store
from ssdtable.store.table import DTYPES, MAX_DIM

if TYPE_CHECKING:
    from typing_extensions import Self

# A smaller table is built in memory, where the constructor can do anything with it.
LARGE_BYTES = 4 * MIB
_CONSTRUCTORS = nn.Embedding.__init__.__code__, nn.EmbeddingBag.__init__.__code__


class Draft(Weight):
    """It can be a Parameter, and follows the model to another device or dtype."""

    _is_param = False
    _wants_grad = False

    @property
    def requires_grad(self) -> bool:
        return self._wants_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._wants_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._wants_grad = requires_grad
        return self

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch._has_compatible_shallow_copy_type:  # `Module.to` asks
            return args[0] is args[1]
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten._to_copy.default and not args[0].seen.cut:
            return args[0].viewed(**{k: kwargs[k] for k in ("dtype", "device") if kwargs.get(k)})
        return super().__torch_dispatch__(op, types, args, kwargs)


class Drafts(TorchFunctionMode):
    """The mode that hands drafts out. They last until `cleanup` unwinds."""

    def __init__(self, cleanup: ExitStack, min_bytes: int, seed: int | None) -> None:
        super().__init__()
        self._cleanup = cleanup
        self._least = max(min_bytes, LARGE_BYTES)
        self._seed = seed
        self._store: Store | None = None

    def build(self, function: Callable[[], Any]) -> nn.Module:
        with self:
            model = function()
        if not isinstance(model, nn.Module):
            raise InvalidTypeError(
                f"the function must return a torch.nn.Module, not {type(model).__name__}"
            )
        return model

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch._C._VariableFunctions.empty and _is_for_an_embedding():
            like = torch.empty(0, **kwargs)
            rows, dim = args[0]
            fits = str(like.dtype).removeprefix("torch.") in DTYPES and dim <= MAX_DIM
            if (
                fits
                and not like.is_meta
                and int(rows) * int(dim) * like.element_size() >= self._least
            ):
                return self._draft(rows, dim, like)
        return function(*args, **kwargs)

    def _draft(self, rows: int, dim: int, like: Tensor) -> Draft:
        if not self._store:
            self._store = self._cleanup.enter_context(Store.create(None))
        table = Embedding(
            rows,
            dim,
            dtype=like.dtype,
            device="cpu",
            name=f"{rows}x{dim} #{len(self._store.tables) + 1}",
            store=self._store,
            optimizer=None,
            cache=MIB + 64 * dim,
            seed=self._seed,
        )
        weight = table.weight
        return Draft(weight.owner, weight.seen._replace(device=like.device))


def _is_for_an_embedding() -> bool:
    """Returns whether the call that the running mode was given came from torch's constructor."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    # Other modes may lie between, and so may a function that has replaced `torch.empty`.
    while frame and frame.f_code.co_name in ("__torch_function__", "empty"):
        frame = frame.f_back
    return frame is not None and frame.f_code in _CONSTRUCTORS


def take_over(draft: Draft, store: Store, name: str) -> None:
    """Gives a table the draft's rows, and no others."""
    scratch, theirs = draft.part.store, draft.part.table
    drawn = table_of(scratch, theirs)
    table = replace(table_of(store, name), init=drawn.init, zero_id=drawn.zero_id)
    upkeep.start_over(store, table, key_of(scratch, theirs))
    if has_stored(scratch, theirs):
        store.bulk_load(name, transfers.chunks(scratch, theirs, dense=False))


def make_real(model: nn.Module) -> None:
    """Moves the drafts that are still the model's parameters into memory.

    Ties stay, and a parameter that was a view of a draft becomes the same view of its rows.
    """
    tables: dict[object, Tensor] = {}
    made: dict[object, nn.Parameter] = {}
    for module in model.modules():
        for key, draft in module._parameters.items():
            if not isinstance(draft, Draft):
                continue
            view = draft.seen
            table = draft.part, view.dtype, view.device
            if table not in tables:
                tables[table] = weight_of(draft.owner, view.dtype).full_tensor().to(view.device)
            if (which := (table, view.spans, view.axes)) not in made:
                block = tables[table][tuple(slice(s.start, s.stop, s.step) for s in view.spans)]
                made[which] = nn.Parameter(view.shown(block), draft.requires_grad)
            module._parameters[key] = made[which]

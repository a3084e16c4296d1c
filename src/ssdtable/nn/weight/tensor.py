"""The tensor itself.

Indexing with integers and slices, transposing and detaching give other weights, and read nothing.
Any other operation is first offered to `functions`, and then to torch, which can answer questions
about the shape. If torch needs values, the operation runs on a copy of them, provided that indexing
has chosen the rows and that they are few. A copy that the operation changed is written back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ssdtable._eager import eager
from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError, NoWeightError
from ssdtable.nn import callers
from ssdtable.nn.lookups import GivenRules
from ssdtable.nn.weight import aliases, functions, views, writing
from ssdtable.nn.weight.owner import Owner
from ssdtable.nn.weight.views import COLUMNS, ROWS, View
from ssdtable.nn.window import Window
from ssdtable.runtime.groups import Groups
from ssdtable.store import transfers
from ssdtable.store.init import Constant, Init, Normal, Uniform
from ssdtable.store.table import float_dtype

if TYPE_CHECKING:
    from typing_extensions import Self

MOST_BYTES = 256 * MIB  # of a slice that an operation copies into memory

_WAYS_ON = (
    "index the rows that you need, as in weight[ids], go through them with store.scan(name), "
    "copy them all into memory with weight.full_tensor(), or keep the table there with offload's "
    "exclude= or min_bytes="
)

# So that `module.weight is module.weight`, though a module that held it would never be collected.
_in_use = weakref.WeakKeyDictionary[Groups, "weakref.ref[Weight]"]()


class _ValuesNeededError(NoWeightError):
    """Stops an operation that has reached a weight's values."""


def weight_of(owner: Owner, dtype: torch.dtype | None) -> Weight:
    """Returns the whole table's weight. Its dtype is by default the stored one."""
    table = owner.table
    if (table.rows or 0) * table.dim >= 2**60:
        raise NoWeightError(
            f'table "{table.name}" has more values than a tensor can count; use read(ids) and '
            "write(ids, rows), or make it with num_embeddings=None"
        )
    view = View(
        (range(table.rows or 0), range(table.dim)),
        dtype or getattr(torch, float_dtype(table)),
        owner.groups.place.device,
        unbounded=table.rows is None,
    )
    known = _in_use[owner.groups]() if owner.groups in _in_use else None
    if known is None or known.seen != view or known.owner.anchor is not owner.anchor:
        _in_use[owner.groups] = weakref.ref(known := Weight(owner, view))
    return known


class Weight(Window):
    """A window on a module's table that autograd can see through, and that never reads it whole."""

    owner: Owner
    seen: View

    def __new__(cls, owner: Owner, view: View) -> Self:
        with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
            self: Self = Tensor._make_wrapper_subclass(
                cls, view.shape, dtype=view.dtype, device=view.device
            )
            self.part, self.spans, self.owner, self.seen = owner.part, view.spans, owner, view
            if self.trains:  # code that takes it for a leaf would otherwise drop its gradient
                Tensor.requires_grad_(self)
                Tensor.register_hook(self, _refuse_gradient)  # type: ignore[no-untyped-call]
        return self

    def viewed(self, **changes: Any) -> Self:
        return type(self)(self.owner, self.seen._replace(**changes))

    @property
    def trains(self) -> bool:
        anchor = self.owner.anchor
        return anchor is not None and anchor.requires_grad and not self.seen.detached

    @property
    def is_whole(self) -> bool:
        """Whether it has every value of the table, in any shape."""
        table = self.owner.table
        return self.spans == (range(table.rows or 0), range(table.dim)) and (
            self.seen.unbounded or table.rows is not None
        )

    @property
    def is_small(self) -> bool:
        rows_bytes = 4 * len(self.spans[ROWS]) * self.part.dim
        return rows_bytes <= MOST_BYTES and not self.seen.unbounded

    def is_same(self, other: Tensor) -> bool:
        if not isinstance(other, Weight) or other.owner.groups is not self.owner.groups:
            return False
        return (self.spans, self.seen.axes) == (other.spans, other.seen.axes)

    def refuse(self, operation: str, ways_on: str = _WAYS_ON) -> NoReturn:
        count, name = len(self.spans[ROWS]), self.part.table
        some = self.seen.cut and not self.is_small
        raise NoWeightError(
            f'{operation} needs {f"{count} rows" if some else "every row"} of table "{name}", '
            f"which is on SSD; {ways_on}"
        ) from None

    def rows_at(self, ids: Tensor) -> Tensor:
        """Returns its columns of those rows of the table, in the graph unless it is detached."""
        view = self.seen
        if view.detached:
            rows = self.owner.read(ids).to(view.device)
        else:
            rows = self.owner.lookups(GivenRules()).rows(ids)
        if len(view.spans[COLUMNS]) < rows.shape[-1]:
            rows = rows[..., view.columns]
        return rows.to(view.dtype)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields its values a few MiB at a time, as `[rows, columns]`, and passes the cache by."""
        view = self.seen
        self.owner.groups.check()
        with transfers.exclusive(self.part.store):
            for piece in self._pieces():
                if (span := view.spans[ROWS][piece]).step == 1:
                    rows = Window(self.part, span).full_tensor()
                else:
                    rows = self.owner.read(views.ids_in(span))
                yield piece, rows[:, view.columns].to(view.device, view.dtype)

    def full_tensor(self) -> Tensor:
        if self.seen.unbounded:
            self.refuse("full_tensor", "it has no bound, so use store.scan(name)")
        sizes = [len(span) for span in self.spans]
        out = torch.empty(sizes, dtype=self.seen.dtype, device=self.seen.device)
        for piece, block in self.blocks():
            out[piece] = block
        return self.seen.shown(out)

    def in_memory(self, operation: str) -> Tensor:
        if not (self.seen.cut and self.is_small):
            self.refuse(operation)
        return self.seen.shown(self.rows_at(views.ids_in(self.spans[ROWS])))

    def _copy(self, operation: str) -> Tensor:
        return self.detach().in_memory(operation).cpu()

    def numpy(self, *, force: bool = False) -> Any:
        return self._copy("numpy").numpy()

    def tolist(self) -> Any:
        return self._copy("tolist").tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy("pickle").__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._copy("deepcopy").to(self.seen.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._copy("repr")) if self.seen.cut and self.is_small else super().__repr__()

    def __format__(self, spec: str) -> str:
        return (
            format(self._copy("format"), spec) if not self.seen.axes else format(repr(self), spec)
        )

    def detach(self) -> Self:
        return self.viewed(detached=True)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if self.seen.cut and not self.is_same(values):
            raise NoWeightError(
                f'setting .data on a slice of table "{self.part.table}" would change no row in '
                "torch; assign to weight.data[rows] instead"
            )
        if values.shape != self.shape:
            raise InvalidValueError(
                f'table "{self.part.table}" has shape {self.seen.shape}, and cannot take data of '
                f"shape {tuple(values.shape)}; store.grow adds rows"
            )
        self.detach().copy_(values)

    @property
    def requires_grad(self) -> bool:
        return self.trains

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if not self.seen.detached and not self.seen.cut:
            self.owner.set_requires_grad(requires_grad)
        elif requires_grad != self.trains:
            self.refuse("requires_grad_ of a view")
        return self

    @property
    def _is_param(self) -> bool:
        """`torch.nn.Parameter(weight)` sets this."""
        return False

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.refuse("Parameter")

    @property
    def grad(self) -> None:
        if self.trains and self.owner.anchor is not None and self.owner.anchor.grad is not None:
            self.refuse(".grad", "the module's anchor_0.grad is the norm of its gradient")

    @grad.setter
    def grad(self, value: None) -> None:
        if value is not None:
            self.refuse("setting .grad", "call backward() on the rows that you look up")
        if self.trains and self.owner.anchor is not None:
            self.owner.anchor.grad = None

    def register_hook(self, hook: object) -> NoReturn:
        self.refuse("a gradient hook", "put it on the rows that you look up")

    register_post_accumulate_grad_hook = register_hook

    @eager
    def __getitem__(self, index: Any) -> Tensor:
        view = self.seen
        parts = views.as_tuple(index, len(view.axes))
        if len(parts) <= len(view.axes) and all(map(views.gives_a_view, parts)):
            narrowed = view.narrowed(parts)
            # `weight[:, :4]` still has every row, whereas `weight[:]` asks for them by name.
            all_rows = len(parts) > 1 and narrowed.spans[ROWS] == view.spans[ROWS]
            return type(self)(self.owner, narrowed._replace(cut=view.cut) if all_rows else narrowed)
        if view.axes != (ROWS, COLUMNS) or not views.picks_rows(parts[0]):
            values = self.in_memory("this indexing")
            return aliases.marked(values[index], [values])  # type: ignore[no-any-return]
        rows = self.rows_at(view.ids(parts[0]))
        if len(parts) == 1:
            return rows
        places = torch.arange(rows.shape[:-1].numel(), device=rows.device).view(rows.shape[:-1])
        others = (each.to(rows.device) if isinstance(each, Tensor) else each for each in parts[1:])
        return rows.flatten(0, -2)[(places, *others)]

    @eager
    def __setitem__(self, index: Any, value: Any) -> None:
        self.check_may_change()
        view = self.seen
        parts = views.as_tuple(index, len(view.axes))
        if len(parts) <= len(view.axes) and all(map(views.gives_a_view, parts)):
            self.detach()[parts].copy_(value)
        elif view.axes == (ROWS, COLUMNS) and views.picks_rows(parts[0]):
            with writing.editing(self, view.ids(parts[0])) as (block, places):
                block[(places, *map(writing.on_cpu, parts[1:]))] = writing.as_floats(value)
        else:
            values = self._copy("this assignment")
            values[index] = value
            self.copy_(values)

    def check_may_change(self) -> None:
        if self.trains and torch.is_grad_enabled():
            raise InvalidValueError(
                f'the weight of table "{self.part.table}" requires grad, so as in torch it can be '
                "changed in place only through .data, or under torch.no_grad()"
            )

    @eager
    def copy_(self, other: Any, non_blocking: bool = False) -> Self:
        self.check_may_change()
        if not self.is_same(other):
            writing.copy(self, other)
        return self

    def draw(
        self,
        operation: str,
        init: Init,
        generator: torch.Generator | None = None,
        zero_id: int | None = None,
    ) -> None:
        """Gives the whole table new initial rows."""
        self.owner.draw(operation, init, generator, zero_id)

    @eager
    def _fill(self, operation: str, init: Init, *arguments: Any, **named: Any) -> Self:
        self.check_may_change()
        # It would draw new rows first, and be refused only when it came to truncate them.
        if callers.frame_of(callers.TRUNCATING) and not (self.seen.cut and self.is_small):
            self.refuse("trunc_normal_", "use torch.nn.init.normal_ or uniform_")
        if self.is_whole:
            self.draw(operation, init, named.get("generator"))
            return self
        if not self.is_small:
            self.refuse(operation, "initialise the whole weight, and then set single rows")
        values = torch.empty(self.seen.shape, dtype=self.seen.dtype, device=self.seen.device)
        return self.copy_(getattr(values, operation)(*arguments, **named))

    def uniform_(self, low: float = 0, to: float = 1, *, generator: Any = None) -> Self:
        return self._fill("uniform_", Uniform(low, to), low, to, generator=generator)

    def normal_(self, mean: float = 0, std: float = 1, *, generator: Any = None) -> Self:
        return self._fill("normal_", Normal(mean, std), mean, std, generator=generator)

    def fill_(self, value: Any) -> Self:
        return self._fill("fill_", Constant(float(value)), value)

    def zero_(self) -> Self:
        return self.fill_(0)

    @classmethod
    @eager
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.autograd.grad, torch.autograd.backward):
            _check_not_asked_for(function.__name__, kwargs.get("inputs", args[1:2]))
        if own := functions.OWN.get(function):
            result = own(*args, **kwargs)
            if result is not NotImplemented:
                return result
        try:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        except _ValuesNeededError:
            pass
        return _on_copies(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.__name__.startswith("new_"):  # these take only its dtype and device
            like = torch.empty(0, dtype=args[0].seen.dtype, device=args[0].seen.device)
            return op(like, *args[1:], **(kwargs or {}))
        weight = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Weight))
        raise _ValuesNeededError(
            f'{op} needs the values of table "{weight.part.table}", which is on SSD; {_WAYS_ON}'
        )


def _check_not_asked_for(name: str, inputs: Any) -> None:
    """A lookup's gradient goes to the anchor, so torch would find that the weight was not used."""
    for each in tree_leaves(inputs):
        if isinstance(each, Weight):
            each.refuse(
                f"torch.autograd.{name} for a weight",
                "ask for the gradient of the rows that you look up, or give backward() the "
                "module's parameters() as inputs=",
            )


def _on_copies(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", str(function))
    if name == "__get__":  # a property, such as `.mT`
        name = function.__self__.__name__  # type: ignore[attr-defined]
    copies: list[tuple[Weight, Tensor, int, object]] = []

    def copy_of(weight: Weight) -> Tensor:
        values = weight.in_memory(name)
        if values.is_inference():  # it would not count its changes
            with torch.inference_mode(False):
                values = values.clone()
        copies.append((weight, values, values._version, _layout(values)))
        return values

    given, named = tree_map_only(Weight, copy_of, (args, kwargs))
    result = function(*given, **named)
    for weight, values, version, layout in copies:
        if values._version != version:
            if _layout(values) != layout:
                raise NoWeightError(
                    f'{name} would reshape a slice of table "{weight.part.table}" in place; use '
                    "the form without an underscore, or clone() the slice first"
                )
            weight.copy_(values)
            result = weight if result is values else result
    return aliases.marked(result, [values for _, values, *_ in copies])


def _layout(values: Tensor) -> object:
    return values.shape, values.stride(), values.storage_offset()


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise NoWeightError(
        "a custom autograd function returned a gradient for a weight that is on SSD; give it "
        "rows instead, as in weight[ids] or weight[:n].clone()"
    )

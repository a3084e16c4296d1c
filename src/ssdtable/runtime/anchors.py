"""The two tensors that torch sees of a trainable table: its anchor, and the anchor's gradient.

Each has one element, and stands for values that are elsewhere. An operation on either is passed
through if it means the same for the table, carried out on the rows' gradient if it can be, and
otherwise warned of. Going through `__torch_function__` takes some microseconds, so the code of
a training step uses them under `unwatched()`.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from ssdtable.errors import SsdtableWarning, UnsupportedError

unwatched = torch._C.DisableTorchFunctionSubclass
# Under `unwatched()`, these are faster still than `Anchor.grad`.
get_grad, set_grad = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Function = Callable[..., Any]

# These return a tensor, and either ignore the anchor's value or only carry it along.
_WITHOUT_VALUES = {
    "__get__", "contiguous", "cpu", "cuda", "detach", "empty_like", "expand_as", "full_like",
    "new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "ones_like",
    "requires_grad_", "share_memory_", "to", "type_as", "view_as", "zeros_like",
}  # fmt: skip

_DETACHING = Tensor.data.__get__, Tensor.detach  # type: ignore[attr-defined]

# These are by their names without `_foreach_` before them or an underscore after them.
_NORMS = {"linalg_norm", "linalg_vector_norm", "norm"}
_BY_ELEMENT = {"clamp", "clamp_max", "clamp_min", "clip", "nan_to_num"}
_AS_A_WHOLE = {
    "_amp_foreach_non_finite_check_and_unscale", "detach", "div", "divide", "fill", "mul",
    "multiply", "neg", "requires_grad", "share_memory", "true_divide", "zero",
}  # fmt: skip


def _become(tensor: _Tensor, kind: type[Tensor]) -> _Tensor:
    """A tensor whose device needs a subclass of its own stays as it is."""
    if type(tensor) in (Tensor, Parameter):
        tensor.__class__ = kind  # type: ignore[assignment]
    return tensor


def _warn(message: str, stacklevel: int = 3) -> None:
    warnings.warn(message, SsdtableWarning, stacklevel=stacklevel)


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _warn_of_a_change(name: str) -> None:
    _warn(
        f"{name} changed a table's anchor and none of its rows. If another optimizer holds the "
        "anchor, it can also zero its gradient early or unscale it twice. Give optimizers, "
        "initializers and averages ssdtable.dense_parameters(model)",
        stacklevel=4,
    )


def as_anchor(parameter: Parameter) -> Parameter:
    """Makes the very same object an `Anchor`."""
    return _become(parameter, Anchor)


class Anchor(Parameter):
    """A table's place among a model's parameters. Its value is zero, and means nothing."""

    @property
    def grad(self) -> Tensor | None:
        """Clipping asks for it several times a step, so it skips `__torch_function__`."""
        with unwatched():
            return get_grad(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        with unwatched():
            set_grad(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @classmethod
    def __torch_function__(
        cls, func: _Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with unwatched():
            if func in _DETACHING:
                return _become(func(*args, **kwargs), _Value)
            if name in _WITHOUT_VALUES:
                return func(*args, **kwargs)
            if func is torch.autograd.grad:
                raise UnsupportedError(
                    "torch.autograd.grad cannot return a table's gradient; ask it for "
                    "ssdtable.dense_parameters(model), or call backward()"
                )
            # A module sets `.data` to move or cast a parameter, which leaves an anchor at zero.
            if name == "__set__" and not (func.__self__.__name__ == "data" and args[1].any()):  # type: ignore[attr-defined]
                return func(*args, **kwargs)
            if name == "__set__" or _is_in_place(name):
                _warn_of_a_change("setting .data" if name == "__set__" else name)
                return func(*args, **kwargs)
            out = func(*args, **kwargs)
            if not any(isinstance(each, Tensor) for each in tree_leaves(out)):
                return out
            _warn(
                f"{name} was given a table's anchor, which has none of its rows, so a penalty, "
                "norm, vector or average over parameters() leaves the table out. Use "
                "ssdtable.dense_parameters(model), and the table's weight_decay= for a penalty"
            )
            # A gradient that reached the anchor this way would be taken for a scaling of the rows'.
            args, kwargs = tree_map_only(Anchor, Tensor.detach, (args, kwargs))
            return func(*args, **kwargs)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """The hook is shown the norm of the table's gradient, and must not change it."""

        def show(anchor: Tensor) -> None:
            assert anchor.grad is not None
            norm, given = anchor.grad.clone(), anchor.grad.clone()
            returned = hook(given)
            if not (given if returned is None else returned).isclose(norm, 0, 0, True).all():
                raise UnsupportedError(
                    "a hook on a table's anchor sees only the norm of its gradient, and cannot "
                    "change the gradient; put the hook on the module's output, or use the "
                    "optimizer's max_gradient="
                )

        return self.register_post_accumulate_grad_hook(show)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """torch itself would never call it, since a lookup's node sets `.grad` and returns None."""
        reference = weakref.ref(self)

        def call(_: None) -> None:
            if (anchor := reference()) is None or anchor.grad is None:
                _warn("a table with fused=True keeps no gradient, so its hooks are not called")
                return
            if isinstance(anchor.grad, Norm):
                anchor.grad.rows.follow_stream()
            hook(anchor)

        with unwatched():
            return super().register_hook(call)  # type: ignore[no-untyped-call, no-any-return]


class _Value(Tensor):
    """An anchor's `.data`, through which older code initialises and updates parameters."""

    @classmethod
    def __torch_function__(
        cls, func: _Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with unwatched():
            if func in _DETACHING:
                return _become(func(*args, **kwargs), _Value)
            if name in ("__deepcopy__", "__reduce_ex__"):
                return func(args[0].detach(), *args[1:])
            if _is_in_place(name) and name not in _WITHOUT_VALUES:
                _warn_of_a_change(name)
            return func(*args, **kwargs)


class Rows(Protocol):
    """The gradient of one table's rows."""

    def follow_stream(self) -> None:
        """Orders what the current stream does next after all earlier use of the gradient."""

    def read(self) -> Tensor | None:
        """Returns its elements in one dimension, or None if a later gradient has replaced it."""

    def change(self, function: Callable[[Tensor], object]) -> bool:
        """Changes it in place, and its norm with it. Returns False if it has been replaced."""


def as_norm(tensor: Tensor, rows: Rows) -> Tensor:
    """Makes the very same object the `Norm` of these rows."""
    _become(tensor, Norm).rows = rows  # type: ignore[attr-defined]
    return tensor


class Norm(Tensor):
    """An anchor's `.grad`: the 2-norm of the rows' gradient. To scale it is to scale that."""

    rows: Rows

    @classmethod
    def __torch_function__(
        cls, func: _Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        kind = name.removeprefix("_foreach_").removesuffix("_")
        with unwatched():
            if name in ("data", "detach"):
                return as_norm(func(*args, **kwargs), args[0].rows)
            if name in ("__deepcopy__", "__reduce_ex__"):
                return func(args[0].detach(), *args[1:])
            if kind in _NORMS and args:
                order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
                if order not in (2, "fro", None):
                    args = tree_map_only(Norm, _elements, args)
            elif kind in _BY_ELEMENT and _is_in_place(name):
                return _change_rows(func, args, kwargs)
            elif kind in _BY_ELEMENT or (
                _is_in_place(name)
                and kind not in _AS_A_WHOLE
                and any(isinstance(each, Norm) for each in tree_leaves(args[:1]))
            ):
                _warn(
                    f"{name} was applied to the .grad of a table's anchor, which is only the norm "
                    "of the table's gradient, so it can at most rescale that; scale or clamp it in "
                    "place, or use ssdtable.dense_parameters(model)"
                )
            return func(*args, **kwargs)


def _elements(norm: Norm) -> Tensor:
    elements = norm.rows.read()
    return norm if elements is None else elements


def _change_rows(func: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target, *rest = args
    is_list = not isinstance(target, Tensor)

    def apply(tensor: Tensor) -> None:
        func([tensor] if is_list else tensor, *rest, **kwargs)

    for each in target if is_list else [target]:
        if not (isinstance(each, Norm) and each.rows.change(apply)):
            apply(each)
    return target


# Otherwise clipping would take a model's gradients one by one. DTensor joins the list too.
_foreach_supported_types.append(Norm)

"""A module's part of `state_dict()` and `load_state_dict()`."""

import inspect
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from ssdtable.errors import InvalidValueError
from ssdtable.nn import callers
from ssdtable.store.handle import Reference
from ssdtable.store.inspection import table_of
from ssdtable.store.store import Store

REFERENCE = "snapshot"

_saves_references = ContextVar("saves_references", default=True)

_Kind = TypeVar("_Kind", bound=Module)
_LOADING = Module.load_state_dict.__code__


@contextmanager
def without_references() -> Iterator[None]:
    """Leaves the tables out of `state_dict()`, which then takes no snapshot."""
    token = _saves_references.set(False)
    try:
        yield
    finally:
        _saves_references.reset(token)


def wants_references() -> bool:
    """PEFT picks its adapters out of a state_dict, so a snapshot for that one would be wasted."""
    askers = callers.SAVING_ADAPTERS, callers.LOADING_ADAPTERS
    return _saves_references.get() and not any(map(callers.frame_of, askers))


class _Bytes(Tensor):
    """It takes the size of the reference that torch's distributed checkpoint is about to load.

    Its copies and pickles, and the results of operations on it, are plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def size(self, *args: Any, **named: Any) -> Any:
        frame = callers.frame_of(callers.PLANNING_A_LOAD)
        if saved := frame and getattr(frame.f_locals.get("md"), "size", None):
            self.resize_(saved[:1])
        return super().size(*args, **named)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def as_tensor(reference: Reference, lease: object = None) -> Tensor:
    """Returns a tensor of bytes, since much code takes every value of a state_dict for a tensor.

    The lease lives for as long as the tensor's memory.
    """
    data = torch.frombuffer(bytearray(reference.encode()), dtype=torch.uint8).clone()
    if lease:
        weakref.finalize(data.untyped_storage(), id, lease).atexit = False
    data.__class__ = _Bytes
    return data


def as_reference(data: object) -> Reference:
    if not isinstance(data, Tensor) or data.is_meta:
        raise InvalidValueError(f'"{REFERENCE}" in the state_dict is not a tensor of bytes')
    return Reference.decode(data.cpu().to(torch.uint8).numpy().tobytes())


def references_being_loaded(kind: type[_Kind]) -> Iterator[tuple[_Kind, object]]:
    """Yields other modules that the running `load_state_dict` gives a reference, with that value.

    torch shows a module only its own keys, and has no hook for the start or the end of the whole
    load, so the model is taken from torch's frames. A module that is missed loads by itself.
    """
    begun = set[Module]()
    for frame in _loading_frames():
        names = frame.f_locals
        module, given = names["module"], names["local_state_dict"]
        begun.add(module)  # its hooks have run, and `given` has their changes
        waiting = _children(module, names["prefix"])
        while waiting:
            prefix, module = waiting.pop()
            if module in begun or module._load_state_dict_pre_hooks:
                continue  # a hook, like a class's own way to load, may change what is below it
            loader = type(module)._load_from_state_dict
            if isinstance(module, kind) and loader is kind._load_from_state_dict:
                if (saved := given.get(prefix + REFERENCE)) is not None:
                    yield module, saved
            elif loader is Module._load_from_state_dict:
                waiting += _children(module, prefix)


def _loading_frames() -> Iterator[FrameType]:
    """Yields torch's frames for the module that is being loaded and its parents, inner first."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _LOADING:
        if frame.f_code.co_name == "load" and frame.f_code in _LOADING.co_consts:
            yield frame
        frame = frame.f_back


def _children(module: Module, prefix: str) -> list[tuple[str, Module]]:
    return [(f"{prefix}{name}.", child) for name, child in module.named_children()]


def load_dense(
    store: Store, weight_keys: Mapping[str, str], state: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """Loads a dense weight for each table, from under its key in `weight_keys`.

    Returns the keys that are missing, and those that are unexpected.
    """
    given = {name: state[key] for name, key in weight_keys.items() if key in state}
    for name, weight in given.items():
        table, shape = table_of(store, name), tuple(getattr(weight, "shape", ()))
        if len(shape) != 2 or shape != (table.rows or shape[0], table.dim):
            raise InvalidValueError(
                f'"{weight_keys[name]}" in the state_dict has shape {shape}, and table "{name}" '
                f"{(table.rows, table.dim)}"
            )
    for name, weight in given.items():
        store.bulk_load(name, weight, overwrite=True)
    missing = [key for key in weight_keys.values() if key not in state] if given else [REFERENCE]
    return missing, sorted(state.keys() - weight_keys.values())

"""What the libraries that a model comes from would get wrong about its tables.

transformers and PEFT are recognised by their modules' names, so neither is ever imported.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from ssdtable.errors import InvalidValueError, SsdtableWarning, StateError
from ssdtable.nn.module import TableModule, dense_parameters
from ssdtable.store import FromFiles
from ssdtable.store.files import PathLike, checked_path

_CALL = "ssdtable.transformers.save_pretrained"
_saver = ContextVar[Callable[..., None] | None]("saver", default=None)


def adapt(model: nn.Module) -> None:
    """Prepares each transformers model in `model` that has tables. A second call does nothing."""
    for host in list(model.modules()):
        if _is_of_transformers(host) and tables_of(host):
            _put_anchors_last(host)
            if not isinstance(vars(host).get("save_pretrained"), _SavePretrained):
                vars(host)["save_pretrained"] = _SavePretrained(host)
                host.register_state_dict_pre_hook(_warn_if_peft_is_saving)  # type: ignore[no-untyped-call]


def tables_of(model: nn.Module) -> dict[str, TableModule]:
    """Returns the modules whose rows are in a store, by their dotted names."""
    return {name: each for name, each in model.named_modules() if isinstance(each, TableModule)}


def saves_adapters(model: nn.Module) -> bool:
    """Returns whether the model's own `save_pretrained` writes PEFT's adapters alone."""
    is_wrapped = any(kind.__module__.startswith("peft.") for kind in type(model).__mro__)
    return is_wrapped or bool(getattr(model, "_hf_peft_config_loaded", False))


def check_spares_the_tables(model: nn.Module, folder: PathLike) -> None:
    """Raises if saving a checkpoint to `folder` could replace a file that a table is read from."""
    inside = {file.resolve() for file in checked_path(folder).glob("*.safetensors")}
    for store in {module.store for module in tables_of(model).values()}:
        for table in store.tables.values():
            sources = table.init.paths if isinstance(table.init, FromFiles) else ()
            if taken := inside & {source.resolve() for source in sources}:
                raise InvalidValueError(
                    f'table "{table.name}" is read from {min(taken)}, which saving to {folder} '
                    "could replace; save to another folder"
                )


@contextmanager
def saving_with(saver: Callable[..., None]) -> Iterator[None]:
    """Sends a model's own `save_pretrained(...)` to `saver(model, ...)`, and gives no warning."""
    token = _saver.set(saver)
    try:
        yield
    finally:
        _saver.reset(token)


def _is_of_transformers(module: nn.Module) -> bool:
    base = "transformers.modeling_utils", "PreTrainedModel"
    return any((kind.__module__, kind.__name__) == base for kind in type(module).__mro__)


def _put_anchors_last(host: nn.Module) -> None:
    """transformers takes the first parameter's dtype for the model's, and an anchor is float32."""
    dense = set(dense_parameters(host))
    for _ in tables_of(host):
        name, first = next(host.named_parameters(), ("", None))
        if first is None or first in dense:
            return
        parent = host
        for part in name.split(".")[:-1]:
            child = parent.get_submodule(part)
            if not dense_parameters(child):
                if not isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict):
                    parent._modules[part] = parent._modules.pop(part)
                break
            parent = child


class _SavePretrained:
    """Stands in for one model's `save_pretrained`.

    Its reference is weak, so that deleting the model still frees its memory and its store at once.
    """

    def __init__(self, host: nn.Module) -> None:
        self._host = weakref.ref(host)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._host(),)

    def __call__(self, save_directory: Any, *others: Any, **named: Any) -> None:
        host: Any = self._host()
        if host is None:
            raise StateError(f"the model has been deleted; keep it, and call {_CALL}")
        if saver := _saver.get():
            return saver(host, save_directory, *others, **named)
        if saves_adapters(host):
            _warn_of_adapters(host)
        else:
            check_spares_the_tables(host, save_directory)
            warnings.warn(
                f"save_pretrained leaves out the rows of {list(tables_of(host))}, which are in a "
                f"store, so transformers would load random ones; call {_CALL}(model, folder), "
                "and train with ssdtable.transformers.Trainer",
                SsdtableWarning,
                stacklevel=2,
            )
        type(host).save_pretrained(host, save_directory, *others, **named)
        return None


def _warn_if_peft_is_saving(host: nn.Module, prefix: str, keep_vars: bool) -> None:
    """PEFT wraps a model later, and all that the model sees of its saving is a `state_dict()`."""
    frame = inspect.currentframe()
    while frame and _saver.get() is None:
        place = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if place == ("peft", "save_pretrained"):
            _warn_of_adapters(host)
            return
        frame = frame.f_back


def _warn_of_adapters(host: nn.Module) -> None:
    if trained := [table for table in tables_of(host).values() if table.optimizer]:
        warnings.warn(
            "save_pretrained writes the adapters alone, and leaves the trained rows in "
            f"{trained[0].store.path}; use ssdtable.transformers.Trainer for checkpoints that "
            f"resume both, and {_CALL}(model.merge_and_unload(), folder) for a whole model",
            SsdtableWarning,
            stacklevel=1,
        )

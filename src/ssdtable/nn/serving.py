"""Publishes a whole model, and keeps a serving copy of it up to date."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ssdtable._arguments import Progress
from ssdtable.errors import InvalidTypeError, InvalidValueError, NotFoundError, StateError
from ssdtable.nn import state
from ssdtable.nn.models import store_of
from ssdtable.store import Published
from ssdtable.store.files import PathLike, storage_errors
from ssdtable.store.inspection import is_published
from ssdtable.store.store import follow_dense_weights


def publish(
    model: nn.Module,
    destination: PathLike,
    dtype: str | None = None,
    *,
    progress: Progress | None = None,
) -> Published:
    """Publishes the model's tables as `Store.publish` does, and its other weights with them.

    Both go into one commit, in which the other weights are a safetensors file. `dtype` applies
    only to the tables. No other thread may train the model during the call.
    """
    store, copy = store_of(model), torch.contiguous_format
    weights = {
        _published_key(model, key): value.to("cpu", memory_format=copy, copy=True)
        for key, value in _dense(model).items()
    }
    with storage_errors(), TemporaryDirectory(prefix="ssdtable-") as folder:
        safetensors.torch.save_file(weights, file := Path(folder, "dense.safetensors"))
        return store.publish(destination, dtype, progress=progress, dense=file)


def refresh(model: nn.Module) -> bool:
    """Gives a serving model the tables and the dense weights that were last published together.

    Call it once after building the model. From then on, every refresh of the model's store moves
    both at once, between `Store.pinned` blocks. It returns whether anything was new.
    """
    if not is_published(store := store_of(model)):
        raise StateError(
            f"the store at {store.path} is for training; build the serving model on the folder "
            "that ssdtable.publish wrote"
        )
    return follow_dense_weights(store, _unwrapped(model), _prepare)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Returns the module inside any wrappers that only change how it is run."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")  # of torch.compile
    return model if inner is None else _unwrapped(inner)


def _published_key(model: nn.Module, key: str) -> str:
    """Leaves the wrappers out of a key, since a trainer and a server may wrap different layers."""
    name, _, rest = key.partition(".")
    if (child := model._modules.get(name)) is None:
        return key
    inner = _published_key(child, rest)
    return inner if _unwrapped(model) is _unwrapped(child) else f"{name}.{inner}"


def _dense(model: nn.Module) -> dict[str, Tensor]:
    with state.without_references():
        found = model.state_dict()
    for key, value in found.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise InvalidTypeError(
                f'"{key}" in the state_dict is not a dense tensor, so safetensors cannot hold it'
            )
        if not _safetensors_has(value.dtype):
            raise InvalidTypeError(
                f'"{key}" in the state_dict is {str(value.dtype).removeprefix("torch.")}, which '
                "safetensors cannot hold; convert it, or make it a buffer with persistent=False"
            )
        if is_lazy(value) or value.is_meta:
            way = "run a forward pass" if is_lazy(value) else "move it off the meta device"
            raise InvalidValueError(f'"{key}" in the state_dict has no values yet; {way} first')
    return found


@cache
def _safetensors_has(dtype: torch.dtype) -> bool:
    try:
        safetensors.torch.save({"sample": torch.empty(1, dtype=dtype, device="cpu")})
    except KeyError:
        return False
    return True


def _prepare(model: nn.Module, file: Path | None) -> Callable[[], object]:
    """Does all that can fail. The serving model may lack some of the trainer's layers."""
    if file is None:
        raise NotFoundError(
            f"the store at {store_of(model).path} has no dense weights; publish it with "
            "ssdtable.publish(model, ...), or call store.refresh() for the tables alone"
        )
    published, present, weights = safetensors.torch.load_file(file), _dense(model), {}
    for key, own in present.items():
        if (given := published.get(_published_key(model, key))) is None or given.shape != own.shape:
            has = "nothing" if given is None else f"the shape {tuple(given.shape)}"
            raise InvalidValueError(
                f'the model has "{key}" of shape {tuple(own.shape)}, and the published weights '
                f"have {has} under that key"
            )
        weights[key] = given

    def load() -> None:
        # Tensors that were made in inference mode can be changed only in that mode.
        with torch.inference_mode(any(own.is_inference() for own in present.values())):
            model.load_state_dict(weights, strict=False)

    return load

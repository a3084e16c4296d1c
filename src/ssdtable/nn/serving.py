"""Publishes a whole model, and keeps a serving copy of it up to date."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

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

    Both are in one commit, where the dense weights are a safetensors file. `dtype` is for the
    tables alone. No other thread may train the model meanwhile.
    """
    store, copy = store_of(model), torch.contiguous_format
    weights = {k: v.to("cpu", memory_format=copy, copy=True) for k, v in _dense(model).items()}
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
    """The keys of a model's weights do not depend on how it is run."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")  # of torch.compile
    return model if inner is None else _unwrapped(inner)


def _dense(model: nn.Module) -> dict[str, Tensor]:
    with state.without_references():
        found = _unwrapped(model).state_dict()
    for key, value in found.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise InvalidTypeError(
                f'"{key}" in the state_dict is not a dense tensor, so safetensors cannot hold it'
            )
    return found


def _prepare(model: nn.Module, file: Path | None) -> Callable[[], object]:
    """Does all that can fail. The serving model may lack some of the trainer's layers."""
    if file is None:
        raise NotFoundError(
            f"the store at {store_of(model).path} has no dense weights; publish it with "
            "ssdtable.publish(model, ...), or call store.refresh() for the tables alone"
        )
    published, weights = safetensors.torch.load_file(file), {}
    for key, own in _dense(model).items():
        if (given := published.get(key)) is None or given.shape != own.shape:
            has = "nothing" if given is None else f"the shape {tuple(given.shape)}"
            raise InvalidValueError(
                f'the model has "{key}" of shape {tuple(own.shape)}, and the published weights '
                f"have {has} under that key"
            )
        weights[key] = given
    return partial(model.load_state_dict, weights, strict=False)

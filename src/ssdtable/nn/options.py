"""The keywords that all modules take, and the store that they lead to."""

from __future__ import annotations

from contextlib import nullcontext
from difflib import get_close_matches
from typing import TypedDict

import torch

from ssdtable._arguments import checked_seed, one_of
from ssdtable._sizes import Size
from ssdtable.cache import budget, directory
from ssdtable.cache.device.devices import CPU
from ssdtable.errors import InvalidTypeError, InvalidValueError, StateError
from ssdtable.nn import copies, replicas
from ssdtable.optim.base import Optimizer
from ssdtable.runtime import shared_cache
from ssdtable.runtime.collectives import several_ranks
from ssdtable.runtime.features import Features
from ssdtable.runtime.shared_cache import Budgets, SharedCache, Want
from ssdtable.store.files import PathLike
from ssdtable.store.inspection import holds_store
from ssdtable.store.store import Store

CACHE = "256MiB"


class _StoreOptions(TypedDict, total=False):
    engine: str | None
    io_memory: Size
    io_threads: int
    keep_snapshots: int | None


class OptionsButPath(_StoreOptions, total=False):
    optimizer: Optimizer | None
    store: Store | None
    read_only: bool
    cache: Size | SharedCache
    host_cache: Size | None
    seed: int | None
    fused: bool
    reset_state: bool
    kernels: str | None
    directory: str | None
    output_dtype: torch.dtype | None
    distributed: str | None
    missing: str


class Options(OptionsButPath, total=False):
    """See `TableModule`."""

    path: PathLike | None


OPENING = ("path", "read_only", *_StoreOptions.__annotations__)


def check(options: Options) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        close = get_close_matches(name, Options.__annotations__, 1)
        hint = f"; did you mean {close[0]}=?" if close else ""
        raise InvalidTypeError(f"{name}= is not an argument of this module{hint}")
    if "optimizer" not in options:
        raise InvalidTypeError(
            "optimizer= is required: pass one from ssdtable.optim, or None to freeze the table"
        )
    if not isinstance(options["optimizer"], Optimizer | None):
        raise InvalidTypeError(
            f"optimizer must be an instance from ssdtable.optim, such as SGD(lr=0.1), or None; "
            f"it is {options['optimizer']!r:.60}"
        )
    if (seed := options.get("seed")) is not None:
        checked_seed(seed)
    one_of("distributed", options.get("distributed"), (None, replicas.LOCAL, replicas.REPLICATED))
    if options.get("fused") and options["optimizer"]:
        replicas.check_not_replicated(options.get("distributed"), "fused=True", "a backward pass")
    one_of("missing", options.get("missing", "init"), ("init", "zeros"))
    one_of("directory", options.get("directory"), (None, *directory.NAMES))
    output = options.get("output_dtype")
    if output is not None and not (isinstance(output, torch.dtype) and output.is_floating_point):
        raise InvalidTypeError(f"output_dtype must be a floating torch dtype, not {output!r}")
    if isinstance(options.get("cache"), SharedCache) and options.get("host_cache"):
        raise InvalidValueError("with a SharedCache, give host_cache= to that and not to a module")
    store = options.get("store")
    if store is not None:
        if not isinstance(store, Store):
            raise InvalidTypeError(f"store must be a Store, not {store!r}; give a folder as path=")
        replicas.check_may_share(options.get("distributed"), store)
        for name in OPENING:
            if options.get(name) is not None:
                raise InvalidValueError(
                    f"{name}= is for opening a store, so not for use with store="
                )
    if options["optimizer"] and (store.read_only if store else options.get("read_only")):
        raise StateError("a read-only store cannot be trained; pass optimizer=None")


def budgets(options: Options, features: Features, device: torch.device) -> Budgets | SharedCache:
    needs, host = features.needs(options["optimizer"]), options.get("host_cache")
    cache = options.get("cache", CACHE)
    size = shared_cache.whole_budgets(cache)[0] if isinstance(cache, SharedCache) else cache
    chosen = budget.choose_directory(options.get("directory"), device != CPU, size, needs)
    if isinstance(cache, SharedCache):
        shared_cache.check_room(cache, Want(needs, chosen))
        return cache
    return Budgets(
        budget.divide("cache", size, needs, device == CPU, chosen)[0],
        0 if host in (None, 0) else budget.divide("host_cache", host or "", needs, True)[0],
    )


def open_store(options: Options) -> tuple[Store, bool]:
    """Returns the module's store, and whether this call created it."""
    seed = options.get("seed")
    if seed is None:
        # Drawn even for an existing store, so that the rest of the model starts alike either way.
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    if store := options.get("store"):
        return store, False
    path, read_only = options.get("path"), options.get("read_only")
    replicated = options.get("distributed") == replicas.REPLICATED and not read_only
    # Every rank can then open the one store.
    shared = read_only is None and not options["optimizer"] and not replicated and several_ranks()
    settings: _StoreOptions = {
        k: v for k, v in options.items() if k in _StoreOptions.__annotations__
    }  # type: ignore[assignment]
    if replicated and path is not None and (own := copies.path_of_own(path)):
        return copies.open_empty(own, settings), False
    with nullcontext() if replicated else replicas.explaining_a_clash():
        if read_only or (path is not None and holds_store(path)):
            return Store.open(path, bool(read_only or shared), **settings), False  # type: ignore[arg-type]
        return Store.create(path, seed=seed, **settings), True

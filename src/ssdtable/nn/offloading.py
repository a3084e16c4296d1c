"""Moves the embedding modules of an existing model into a store."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor, nn

from ssdtable._sizes import Size, parse_size
from ssdtable.cache import budget
from ssdtable.cache.device.devices import CPU, Device, checked_device
from ssdtable.cache.directory import HOST
from ssdtable.errors import InvalidTypeError, InvalidValueError, SsdtableWarning
from ssdtable.nn import building, hosts, offloaded
from ssdtable.nn import options as keywords
from ssdtable.nn.choosing import Chosen, choose
from ssdtable.nn.module import give_store_to
from ssdtable.nn.offloaded import TorchModule
from ssdtable.nn.options import Options, OptionsButPath
from ssdtable.nn.single_table import SingleTable, note_rows_are_its_own
from ssdtable.runtime.features import Features
from ssdtable.runtime.shared_cache import SharedCache
from ssdtable.store import upkeep
from ssdtable.store.files import PathLike
from ssdtable.store.init import Init, Normal
from ssdtable.store.inspection import find_table, has_stored
from ssdtable.store.store import Store
from ssdtable.store.table import Table, check_same_shape
from ssdtable.store.tensors.from_files import FromFiles

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Model = TypeVar("_Model", bound=nn.Module)


class _Start(NamedTuple):
    """The arguments of `offload` that say where a table's rows come from."""

    inits: Mapping[str, Init]  # by table
    overwrite: bool
    reopen: bool


def offload(
    model: _Model | Callable[[], _Model],
    path: PathLike | None = None,
    *,
    min_bytes: Size = 0,
    exclude: Collection[str] = (),
    overwrite: bool = False,
    reopen: bool = False,
    init: Mapping[str, Init] | None = None,
    **options: Unpack[OptionsButPath],
) -> _Model:
    """Moves the model's `nn.Embedding` and `nn.EmbeddingBag` modules to SSD, and returns it.

    Each becomes a table with the module's dotted name, and the store is committed. The keywords are
    those of `TableModule`, and `cache` and `host_cache` are for all the tables together. Make the
    dense optimizer afterwards, from `dense_parameters(model)`.

    Args:
        model: It is a model, or a function that builds one. While such a function runs, each table
            of 4 MiB or more is made on SSD, and is never allocated.
        path: The store is in this folder. By default it is in a temporary one.
        min_bytes: A module whose weight is smaller than this stays in memory.
        exclude: The modules with these dotted names stay in memory. Name any module whose whole
            weight the model reads.
        overwrite: If the store already has rows for a table, the module's weight replaces them.
            Without this or `reopen`, such rows are an error.
        reopen: If the store already has rows for a table, the module goes on from them, and its
            weight is dropped.
        init: It maps a module's dotted name to an init, such as `Normal(0, 0.01)`, whose rows are
            used in place of that module's weight.
    """
    if not callable(model):
        raise InvalidTypeError(
            f"model must be a torch.nn.Module, or a function that builds one, not {model!r:.60}"
        )
    if not isinstance(init, Mapping | None):
        raise InvalidTypeError(f"init must be a dict by the names of modules, not {init!r}")
    if overwrite and reopen:
        raise InvalidValueError("overwrite and reopen exclude each other; choose one")
    whole: Options = {**options, "path": path}
    keywords.check(whole)
    least, inits = parse_size("min_bytes", min_bytes, 0), init or {}
    with ExitStack() as cleanup:
        given: Any = model
        if built := not isinstance(model, nn.Module):
            given = building.Drafts(cleanup, least, options.get("seed")).build(model)
        chosen = choose(given, least, [exclude] if isinstance(exclude, str) else exclude, inits)
        by_table = {t: inits[m] for t, each in chosen.items() for m in each.modules if m in inits}
        tables = _make_tables(chosen, _Start(by_table, overwrite, reopen), whole) if chosen else {}
        weights = {t: _watch(c.first.weight) for t, c in chosen.items() if c.first is not given}
        result = _put_in(given, chosen, tables, in_place=built)
        weights |= {
            name.removesuffix(".weight"): _watch(each)
            for name, each in result.named_parameters()
            if isinstance(each, building.Draft)  # it stays in memory, as another tensor
        }
        building.make_real(result)
    if result is not given or any(each.first is given for each in chosen.values()):
        weights.clear()  # the caller has the module itself
        if options.get("store") is None:
            give_store_to(result)
    del chosen
    _warn_if_held(weights)
    hosts.adapt(result)
    return result  # type: ignore[no-any-return]


def _make_tables(
    chosen: dict[str, Chosen], start: _Start, options: Options
) -> dict[str, SingleTable]:
    """Fills the store and commits it, and leaves the model as it is."""
    modules = {name: each.first for name, each in chosen.items()}
    budgets = _budgets(modules, options)
    passed_on = {k: v for k, v in options.items() if k not in keywords.OPENING}
    store, created = keywords.open_store(options)
    made: dict[str, SingleTable] = {}
    try:
        filled = [name for name in modules if _needs_rows(store, name, modules[name], start)]
        for name in filled:
            _fill(store, name, modules[name], start.inits.get(name), options.get("seed"))
        for name, module in modules.items():
            own = {"store": store, "overwrite": start.overwrite, **budgets[name]}
            if name in start.inits:
                own["init"] = start.inits[name]
            made[name] = _counterpart(name, module, {**passed_on, **own})
            if name in filled:
                note_rows_are_its_own(made[name])
        if not store.read_only:
            store.commit()
    except BaseException:
        for table in made.values():
            table.close(commit=False)
        if created:
            upkeep.take_back(store)
        if options.get("store") is None:
            store.close(commit=False)
        raise
    return made


def _put_in(
    model: nn.Module, chosen: dict[str, Chosen], tables: dict[str, SingleTable], *, in_place: bool
) -> Any:
    """A plain module is replaced by another, so that whoever holds it keeps a working one."""
    made: dict[nn.Module, nn.Module] = {}
    for name, each in chosen.items():
        for module in each.modules.values():
            itself = in_place or not offloaded.is_plain(module)
            made[module] = offloaded.convert(module, tables[name], in_place=itself)
    for parent in list(model.modules()):
        parent._modules.update({k: made[m] for k, m in parent._modules.items() if m in made})
    return made.get(model, model)


def _watch(weight: Tensor) -> Callable[[], object]:
    """Returns a weak reference to its memory, which `weight.data` holds too, or else to itself."""
    if isinstance(weight, building.Draft):
        return weakref.ref(weight.part.owner)  # every view of the draft holds this
    if weight.is_meta:
        return weakref.ref(weight)
    memory = weight.untyped_storage()
    return weakref.ref(memory if memory.nbytes() == weight.nbytes else weight)


def _warn_if_held(weights: Mapping[str, Callable[[], object]]) -> None:
    if any(weight() is not None for weight in weights.values()):
        gc.collect()
    if held := [f'"{name}"' for name, weight in weights.items() if weight() is not None]:
        warnings.warn(
            f"something still holds the old weight of {', '.join(held)}, such as a list of "
            "parameters, an optimizer, the old module or the tensor that it was made from. Its "
            "memory is not freed, and it no longer follows the table, so a penalty on it has no "
            "effect. Drop it, make optimizers after offload, and use the table's weight_decay= "
            "for a penalty",
            SsdtableWarning,
            stacklevel=3,
        )


def _table(name: str, module: TorchModule, init: Init | None = None) -> Table:
    rows, dim = module.weight.shape
    dtype: Any = module.weight.dtype
    padding = offloaded.arguments_of(module)["padding_idx"]
    zero_id = None if isinstance(init, FromFiles) else padding  # a file has that row too
    return Table(name, rows, dim, dtype, init or Normal(), zero_id=zero_id)


def _budgets(modules: dict[str, TorchModule], options: Options) -> dict[str, dict[str, Any]]:
    """Returns each table's share of `cache` and `host_cache`, as keywords."""
    cache = options.get("cache", keywords.CACHE)
    if isinstance(cache, SharedCache):
        return {name: {} for name in modules}
    features = [Features([_table(name, module)], [0], None) for name, module in modules.items()]
    needs = [each.needs(options["optimizer"]) for each in features]
    on_gpu = any(checked_device(_device(module, options)) != CPU for module in modules.values())
    directory = budget.choose_directory(options.get("directory"), on_gpu, cache, [*chain(*needs)])
    own = budget.shares("cache", cache, needs, directory)
    below = budget.shares("host_cache", options.get("host_cache"), needs, HOST)
    shares = zip(modules, own, below, strict=True)
    return {name: {"cache": cache, "host_cache": host} for name, cache, host in shares}


def _device(module: TorchModule, options: Mapping[str, Any]) -> Device:
    given: Device = options.get("device", None if module.weight.is_meta else module.weight.device)
    return given


def _needs_rows(store: Store, name: str, module: TorchModule, start: _Start) -> bool:
    if not (found := find_table(store, name)):
        return True
    check_same_shape(found, _table(name, module), f"the store at {store.path}")
    stored, weight = has_stored(store, name), module.weight
    # With no stored rows, the table's initial rows may be all that an earlier run had.
    computed = weight.is_meta or isinstance(weight, building.Draft) or name in start.inits
    if start.reopen and (stored or computed):
        return False
    if stored and not start.overwrite:
        raise InvalidValueError(
            f'table "{name}" at {store.path} has stored rows; pass reopen=True to open it and go '
            "on from them, or overwrite=True to replace them"
        )
    return True


def _fill(
    store: Store, name: str, module: TorchModule, init: Init | None, seed: int | None
) -> None:
    weight, table = module.weight, _table(name, module, init)
    if init and find_table(store, name):
        store.drop_table(name)
    if not find_table(store, name):
        store.add_table(table, seed=seed)
    if init:
        return
    if isinstance(weight, building.Draft):
        building.take_over(weight, store, name)
    else:
        store.bulk_load(name, [] if weight.is_meta else weight, overwrite=True)


def _counterpart(name: str, module: TorchModule, options: dict[str, Any]) -> SingleTable:
    weight = module.weight
    options |= offloaded.arguments_of(module)
    options.setdefault("output_dtype", weight.dtype)
    options["device"] = _device(module, options)
    kind: Callable[..., SingleTable] = offloaded.kind_for(module)
    made = kind(*weight.shape, name=name, dtype=weight.dtype, **options)
    return made if weight.requires_grad else made.requires_grad_(False)

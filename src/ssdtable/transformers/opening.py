"""Opens a checkpoint with its large tables left in their files."""

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ssdtable._sizes import Size, parse_size
from ssdtable.errors import SsdtableWarning
from ssdtable.nn import hosts, offload, store_of
from ssdtable.nn import options as of_modules
from ssdtable.optim import Optimizer
from ssdtable.store import FromFiles, Store
from ssdtable.store.files import PathLike
from ssdtable.store.inspection import has_stored, holds_store
from ssdtable.transformers import snapshots
from ssdtable.transformers.classes import concrete_class
from ssdtable.transformers.loading import LeftOut, embeddings, load_without_tables, unsupported

# A table's rows come from its files and not from a seed, while some configs have a `seed`.
_OURS = of_modules.OptionsButPath.__annotations__.keys() - {"seed"}


def from_pretrained(
    name_or_folder: PathLike,
    path: PathLike | None = None,
    *,
    model_class: type | None = None,
    min_bytes: Size = "1GiB",
    exclude: Collection[str] = (),
    optimizer: Optimizer | None = None,
    cache: Size = of_modules.CACHE,
    **keywords: Any,
) -> Any:
    """Opens a checkpoint as transformers does, but leaves its large tables in their files.

    The store at `path` holds only the rows that training changes, and a later call goes on from
    them. The checkpoint's files are never written, and must stay unchanged while the store uses
    them. The keywords of `TableModule`, except `seed`, go to the tables, and all other keywords go
    to transformers. A table that is tied to another weight is loaded into memory, with a warning.

    Args:
        name_or_folder: The hub name or the folder of a checkpoint in safetensors, or of PEFT's
            adapters for one.
        path: The store's folder, which is created if needed. By default the store is temporary.
        model_class: A model class, or an auto class such as `AutoModelForCausalLM`. By default it
            is the class that the checkpoint's config names.
        min_bytes: A table that is smaller than this is loaded into memory.
        exclude: The dotted names of modules to load into memory whatever their size.
        optimizer: An optimizer from `ssdtable.optim` to train the tables, or None to freeze them.
        cache: The memory for cached rows, which all the tables share.
    """
    options: Any = {key: keywords.pop(key) for key in _OURS & keywords.keys()}
    options |= {"optimizer": optimizer, "cache": cache}
    of_modules.check(options | {"path": path})
    least = parse_size("min_bytes", min_bytes, 0)
    kind = concrete_class(name_or_folder, model_class, keywords)
    keywords.pop("code_revision", None)  # only an auto class takes it
    excluded = [exclude] if isinstance(exclude, str) else exclude
    loaded, tables = load_without_tables(kind, name_or_folder, keywords, least, excluded)
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # with output_loading_info=True
    folder = Path(name_or_folder, keywords.get("subfolder") or "")
    if not tables:
        snapshots.follow(model, folder)  # it raises if the checkpoint has trained tables
        if path is not None and holds_store(path):
            with Store.open(path, True, engine=options.get("engine")) as store:
                _warn_of_unused_rows(store, ())
        return loaded
    inits, devices = _prepare(model, tables)
    del tables  # offload replaces some modules, and warns if the old ones are still held
    others = embeddings(model).keys() - inits.keys()
    # With a seed, opening draws nothing from torch's generator, as transformers' does not.
    offload(model, path, exclude=others, reopen=True, init=inits, seed=0, **options)
    owns_store = options.get("store") is None
    try:
        _place(model, devices)
        if owns_store:
            _warn_of_unused_rows(store_of(model), inits.keys())
        snapshots.follow(model, folder)
    except BaseException:
        for table in hosts.tables_of(model).values():
            table.close(commit=False)
            if owns_store:
                table.store.close(commit=False)
        raise
    model.register_load_state_dict_post_hook(snapshots.follow_peft)
    return loaded


def _place(model: nn.Module, devices: Mapping[str, torch.device]) -> None:
    """Moves each table's cache to the device that transformers chose for the table."""
    tables = hosts.tables_of(model)
    for name, device in devices.items():
        if name not in tables:
            raise unsupported(name, "offload cannot move it, as its warning says")
        if tables[name].device != device:
            tables[name].to(device)


def _warn_of_unused_rows(store: Store, opened: Collection[str]) -> None:
    if unused := [name for name in store.tables if name not in opened and has_stored(store, name)]:
        warnings.warn(
            f'the store at {store.path} has trained rows for "{unused[0]}", and this model does '
            "not use them; pass the model_class, min_bytes and exclude that it was trained with",
            SsdtableWarning,
            stacklevel=3,
        )


def _prepare(
    model: nn.Module, tables: Mapping[str, LeftOut]
) -> tuple[dict[str, FromFiles], dict[str, torch.device]]:
    """Gives each table its shape back, on the meta device, and returns its files and its device."""
    # An adapter that came with the checkpoint may have wrapped a module, and so renamed it.
    names = {module: name for name, module in embeddings(model).items()}
    inits, devices = {}, {}
    for table in tables.values():
        name, empty = names[table.module], table.module.weight
        files = list(dict.fromkeys(part.file for part in table.parts))
        inits[name] = FromFiles(files, [part.name for part in table.parts])
        devices[name] = empty.device
        whole = torch.empty(table.shape, dtype=empty.dtype, device="meta")
        table.module.weight = nn.Parameter(whole, empty.requires_grad)
        table.module.padding_idx = table.padding_idx
    return inits, devices

"""Has transformers load a checkpoint, all but its large tables.

While the model loads, each such table has a weight of no rows, and its tensors in the checkpoint
are given as having none. So transformers applies all its usual rules, reports no key as missing,
and gives the empty weight the table's dtype and device, while a `device_map` sets no room aside.
"""

import warnings
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig

from ssdtable._sizes import format_size
from ssdtable.errors import BadFileError, InvalidValueError, SsdtableWarning, UnsupportedError
from ssdtable.store.files import PathLike
from ssdtable.store.table import DTYPES
from ssdtable.transformers.checkpoint import Checkpoint, Part, parts_of

Embedding = nn.Embedding | nn.EmbeddingBag


@dataclass
class LeftOut:
    """A table that was not loaded."""

    module: Embedding
    shape: tuple[int, ...]
    padding_idx: int | None
    parts: list[Part] = field(default_factory=list)


def embeddings(model: nn.Module) -> dict[str, Embedding]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Embedding)}


def load_without_tables(
    kind: type[PreTrainedModel],
    name: PathLike,
    keywords: Mapping[str, Any],
    min_bytes: int,
    exclude: Collection[str],
) -> tuple[Any, dict[str, LeftOut]]:
    """Returns what `kind.from_pretrained` does, and the tables by their modules' dotted names."""
    tables: dict[str, LeftOut] = {}
    notices: list[str] = []

    def build(_: type, *arguments: Any, **named: Any) -> PreTrainedModel:
        model = kind(*arguments, **named)
        tables.update(_empty_the_tables(model, min_bytes, exclude, notices))
        return model

    def load(model: PreTrainedModel, given: Any, files: Any, config: LoadStateDictConfig) -> Any:
        with ExitStack() as open_files:
            if tables:
                checkpoint = Checkpoint(files, open_files)
                given = _tensors(checkpoint, tables, model, config)
            return kind._load_pretrained_model(model, given, files, config)

    # This class only runs the loading: calling it gives a model of the stock class. transformers
    # has no public hook between finding a checkpoint's files and reading them.
    members = {"__new__": build, "_load_pretrained_model": load, "__module__": kind.__module__}
    loader: Any = type(kind.__name__, (kind,), members)
    try:
        loaded = loader.from_pretrained(name, **keywords)
        for notice in notices:
            warnings.warn(notice, SsdtableWarning, stacklevel=3)
        for table_name, table in tables.items():
            _check_loaded(table_name, table)
        return loaded, dict(tables)
    finally:
        tables.clear()  # a class lives until the next collection, and must not keep the modules


def _empty_the_tables(
    model: PreTrainedModel, min_bytes: int, exclude: Collection[str], notices: list[str]
) -> dict[str, LeftOut]:
    found = embeddings(model)
    if unknown := set(exclude) - found.keys():
        raise InvalidValueError(f'exclude names "{min(unknown)}", and the model has {list(found)}')
    tables = {}
    for name, module in found.items():
        if name in exclude or module.weight.nbytes < max(1, min_bytes):
            continue
        if reason := _obstacle(model, name, module.weight):
            notices.append(
                f'from_pretrained leaves "{name}" in memory, because {reason}; name it in '
                "exclude= if that is as you intend"
            )
        else:
            tables[name] = LeftOut(module, tuple(module.weight.shape), module.padding_idx)
            module.weight = nn.Parameter(module.weight[:0], module.weight.requires_grad)
            module.padding_idx = None  # some models index that row as they finish loading
    if not tables:
        sizes = {name: format_size(module.weight.nbytes) for name, module in found.items()}
        notices.append(
            f"from_pretrained found no table to leave on disk, so the whole model is in memory; "
            f"min_bytes is {format_size(min_bytes)}, and the model has {sizes}"
        )
    return tables


def _obstacle(model: PreTrainedModel, name: str, weight: torch.Tensor) -> str | None:
    key, ties = f"{name}.weight", model.all_tied_weights_keys
    others = {target if source == key else source for target, source in ties.items()
              if key in (source, target)}  # fmt: skip
    others |= {k for k, each in model.named_parameters(remove_duplicate=False) if each is weight}
    if others := others - {key}:
        return f'its weight is tied to "{min(others)}"'
    if str(weight.dtype).removeprefix("torch.") not in DTYPES:
        return f"its weight is of {weight.dtype}"
    return None


def _tensors(
    checkpoint: Checkpoint,
    tables: Mapping[str, LeftOut],
    model: PreTrainedModel,
    config: LoadStateDictConfig,
) -> dict[str, Any]:
    """Finds each table's parts, and returns the checkpoint's tensors with those emptied."""
    checkpoint.check_index((config.sharded_metadata or {}).get("weight_map", {}))
    keys = [f"{name}.weight" for name in tables]
    found = parts_of(keys, checkpoint, model, config.weight_mapping or [])
    empty: dict[str, torch.Tensor] = {}
    for name, table in tables.items():
        if model.get_submodule(name) is not table.module:
            raise unsupported(name, "transformers has replaced its module, to quantize it perhaps")
        table.parts = found[f"{name}.weight"]
        _check_parts(name, table, config.pretrained_model_name_or_path)
        empty |= {part.name: torch.empty(0, table.shape[1]) for part in table.parts}
    files = {part.file for table in tables.values() for part in table.parts}
    return checkpoint.lazy_tensors(files, not config.disable_mmap) | empty


def _check_parts(name: str, table: LeftOut, where: object) -> None:
    if not table.parts:
        raise BadFileError(
            f'the checkpoint at {where} has no tensor for "{name}.weight"; if a Trainer wrote it, '
            "open the checkpoint that training began with, and pass this one to train() as "
            "resume_from_checkpoint="
        )
    rows, dim = table.shape
    odd = [part for part in table.parts if len(part.shape) != 2 or part.shape[1] != dim]
    if odd:
        raise BadFileError(
            f'tensor "{odd[0].name}" in {odd[0].file} has shape {odd[0].shape}, and the rows of '
            f'"{name}" have {dim} values; the file does not belong with this config'
        )
    if (total := sum(part.shape[0] for part in table.parts)) != rows:
        raise BadFileError(
            f'the config gives "{name}" {rows} rows, and its {len(table.parts)} tensors in '
            f"{', '.join(dict.fromkeys(str(part.file) for part in table.parts))} have {total}; "
            "the files do not belong with this config"
        )


def _check_loaded(name: str, table: LeftOut) -> None:
    weight = table.module.weight
    if not table.parts or type(weight) is not nn.Parameter:
        raise unsupported(name, "transformers has sharded it among ranks")
    if weight.is_meta:
        raise unsupported(name, "device_map offloads it or the layer that it is in")


def unsupported(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f'"{name}" cannot stay in its files, because {reason}; change that, or pass '
        f'exclude=["{name}"] to leave it to transformers'
    )

"""Writes a checkpoint that transformers loads by itself, with the tables streamed into it."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ssdtable.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from ssdtable.nn import dense_parameters, hosts, state
from ssdtable.nn.single_table import SingleTable
from ssdtable.store import files
from ssdtable.store.files import PathLike
from ssdtable.transformers.shards import Piece, write_shard


def save_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    save_original_format: bool = True,
    is_main_process: bool = True,
) -> None:
    """Writes a checkpoint that transformers loads by itself, and streams each table's rows into it.

    Each keyword means what it does in the model's own `save_pretrained`. A model with PEFT's
    adapters must first go through `merge_and_unload()`. The tables get files of their own, after
    the other weights. The store is not changed, and `folder` keeps what it had until every new
    file is complete. It is an error to save to a folder that a table is read from.
    """
    if not isinstance(model, PreTrainedModel) or hosts.saves_adapters(model):
        raise InvalidTypeError(
            f"model must be a model of transformers without adapters, and this one is a "
            f"{type(model).__name__}; with PEFT, pass model.merge_and_unload(), and load saved "
            "adapters with PeftModel.from_pretrained so that the model has that method"
        )
    target = files.checked_path(folder)
    if target.exists() and not target.is_dir():
        raise InvalidValueError(f"{target} is a file; give the name of a folder")
    hosts.check_spares_the_tables(model, target)
    pieces = _pieces(model, save_original_format)
    if not model.should_save_on_this_rank(is_main_process):
        return
    stem = f"model.{variant}" if variant else "model"
    with files.storage_errors():
        files.make_folder(target)
        needed = sum(piece.nbytes for piece in pieces.values())
        files.check_free_space(target, needed, "save to another disk")
        with tempfile.TemporaryDirectory(prefix=".ssdtable-", dir=target) as scratch:
            draft = Path(scratch)
            with state.without_references():
                type(model).save_pretrained(
                    model,
                    draft,
                    max_shard_size=max_shard_size,
                    variant=variant,
                    save_original_format=save_original_format,
                )
            index = f"model.safetensors.index.{variant + '.' if variant else ''}json"
            if pieces:
                _add_tables(model, pieces, draft, stem, index, max_shard_size)
            _move_into(target, draft, stem, index)


def _pieces(model: PreTrainedModel, original_format: bool) -> dict[str, Piece]:
    """Returns the tables' tensors by the names that transformers would save them under."""
    pieces = {}
    for name, table in hosts.tables_of(model).items():
        if not isinstance(table, SingleTable) or table.num_embeddings is None:
            raise UnsupportedError(
                f'"{name}" is not a bounded Embedding or EmbeddingBag, so transformers has no '
                "tensor for it; export it with ssdtable.formats.export"
            )
        whole = torch.empty(table.weight.shape, dtype=table.weight.dtype, device="meta")
        tensors = {f"{name}.weight": whole}
        if original_format:
            tensors = revert_weight_conversion(model, tensors)
        for key, part in tensors.items():
            pieces[key] = Piece(table, _rows_of(part, whole, name), whole.dtype)
    return pieces


def _rows_of(part: Tensor, whole: Tensor, name: str) -> range:
    """Returns which rows of `whole` a conversion has given as `part`."""
    is_view = part.untyped_storage() is whole.untyped_storage()
    if not (is_view and part.shape[1:] == whole.shape[1:] and part.is_contiguous()):
        raise UnsupportedError(
            f'transformers rearranges the values of "{name}" to save them, which needs the whole '
            "table in memory; pass save_original_format=False"
        )
    start = int(part.storage_offset()) // whole.shape[1]
    return range(start, start + len(part))


def _add_tables(
    model: PreTrainedModel,
    pieces: dict[str, Piece],
    draft: Path,
    stem: str,
    index: str,
    max_shard_size: int | str,
) -> None:
    """Writes the tables' files after those in `draft`, numbers them all, and writes the index."""
    dense = sorted(draft.glob("*.safetensors"))
    shapes = {key: torch.empty(p.shape, dtype=p.dtype, device="meta") for key, p in pieces.items()}
    groups = split_torch_state_dict_into_shards(shapes, max_shard_size=max_shard_size)
    count = len(dense) + len(groups.filename_to_tensors)
    shards = [draft / f"{stem}-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    for file, shard in zip(dense, shards, strict=False):
        file.rename(shard)
    for keys, shard in zip(groups.filename_to_tensors.values(), shards[len(dense) :], strict=True):
        write_shard(shard, {key: pieces[key] for key in keys})
    weight_map: dict[str, str] = {}
    for shard in shards:
        with safe_open(shard, "pt", backend="pread") as opened:
            weight_map |= dict.fromkeys(opened.keys(), shard.name)
    metadata = {
        "total_parameters": sum(t.numel() for t in (*dense_parameters(model), *shapes.values())),
        "total_size": sum(map(_bytes_of_tensors, shards)),
    }
    contents: dict[str, Any] = {"metadata": metadata, "weight_map": weight_map}
    (draft / index).write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")


def _bytes_of_tensors(shard: Path) -> int:
    with shard.open("rb") as file:
        return shard.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def _move_into(target: Path, draft: Path, stem: str, index: str) -> None:
    """The old weights go first and the new index comes last, so no reader gets a mix of them."""
    made = sorted(draft.iterdir(), key=lambda file: file.name == index)
    for file in made:
        files.sync(file)
    (target / index).unlink(missing_ok=True)
    weights = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?\.safetensors")
    for file in target.iterdir():
        if weights.fullmatch(file.name):
            file.unlink()
    for file in made:
        files.rename(file, target / file.name)

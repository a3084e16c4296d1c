"""A checkpoint's files, and which of their tensors make up each table, by transformers' rules."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from ssdtable.errors import BadFileError, UnsupportedError


class Part(NamedTuple):
    """One tensor of a checkpoint."""

    name: str
    file: Path
    shape: tuple[int, ...]


class Checkpoint:
    """Open safetensors files. Opening reads their headers, and checks each against its size."""

    def __init__(self, files: Sequence[str], open_files: ExitStack) -> None:
        self._open_files = open_files
        self.parts: dict[str, Part] = {}
        self._files = {Path(file): self._open(Path(file), "pread") for file in files}
        for file, opened in self._files.items():
            for name in opened.keys():  # noqa: SIM118 (it is not a mapping)
                self.parts[name] = Part(name, file, tuple(opened.get_slice(name).get_shape()))

    def _open(self, file: Path, backend: str) -> Any:
        if file.suffix != ".safetensors":
            raise UnsupportedError(
                f"a table is read in place only from safetensors, and the checkpoint has {file}; "
                "load it with transformers, then call ssdtable.offload"
            )
        try:
            return self._open_files.enter_context(safe_open(file, "pt", backend=backend))
        except FileNotFoundError:
            raise BadFileError(f"{file} of the checkpoint is missing; put it back") from None
        except SafetensorError as error:
            raise BadFileError(
                f"{file} of the checkpoint is cut short or damaged ({error}); fetch it again"
            ) from None

    def check_index(self, weight_map: Mapping[str, str]) -> None:
        """Raises if a file lacks a tensor that the index gives it, and no other file has it."""
        if missing := weight_map.keys() - self.parts.keys():
            name = min(missing)
            file = next((f for f in self._files if f.name == weight_map[name]), weight_map[name])
            raise BadFileError(
                f'{file} lacks tensor "{name}", which the checkpoint\'s index says that it has; '
                "fetch it again"
            )

    def lazy_tensors(self, unmapped: Collection[Path], mmap: bool) -> dict[str, Any]:
        """Returns each tensor as transformers takes it, to be read when it is indexed.

        The `unmapped` files are never mapped, which fails for one that is larger than memory.
        """
        opened = {
            file: self._open(file, "mmap") if mmap and file not in unmapped else read
            for file, read in self._files.items()
        }
        return {name: opened[part.file].get_slice(name) for name, part in self.parts.items()}


def parts_of(
    keys: Collection[str],
    checkpoint: Checkpoint,
    model: PreTrainedModel,
    rules: Sequence[WeightTransform],
) -> dict[str, list[Part]]:
    """Returns the tensors that transformers would join into each of these weights, in row order."""
    rules = deepcopy(rules)  # they remember what they have matched
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix, expected = model.base_model_prefix, model.state_dict()
    found: dict[str, list[tuple[int, Part]]] = {key: [] for key in keys}
    for name in sorted(checkpoint.parts, key=dot_natural_key):
        key, pattern = rename_source_key(name, renamings, converters, prefix, expected)
        if key not in expected and name in expected:
            key, pattern = rename_source_key(name, [], [], prefix, expected)
        if key in found:
            place = 0 if pattern is None else _place(key, by_pattern[pattern], pattern)
            found[key].append((place, checkpoint.parts[name]))
    return {
        key: [part for _, part in sorted(parts, key=lambda each: each[0])]
        for key, parts in found.items()
    }


def _place(key: str, converter: WeightConverter, pattern: str) -> int:
    """Returns where a pattern's tensors come among those that the converter stacks."""
    for operation in converter.operations:
        if type(operation) is not Concatenate or operation.dim not in (0, -2):
            raise UnsupportedError(
                f'transformers makes "{key}" by {type(operation).__name__}, so the files do not '
                f'hold its rows as they are; pass exclude=["{key.removesuffix(".weight")}"] to '
                "load it into memory"
            )
    return int(converter.source_patterns.index(pattern))

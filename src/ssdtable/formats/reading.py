"""From the paths that a user gives to one stream of chunks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import one_of
from ssdtable.errors import BadFileError, InvalidValueError
from ssdtable.formats import safetensors, text
from ssdtable.formats.registry import FORMATS, by_extension
from ssdtable.formats.source import Choices, Chunk, Labels, Source
from ssdtable.store.arrays import BadRowError
from ssdtable.store.tensors.choosing import Paths, is_pattern, natural_order, path_list
from ssdtable.store.tensors.headers import check_is_file
from ssdtable.store.tensors.problems import bad, reading

_FOLDER_FORMATS = ("parquet", "arrow")
_ZIP = b"PK\3\4"


def read(
    files: Paths,
    *,
    format: str | None = None,
    tensor: str | None = None,
    id_column: str | None = None,
    vector_column: str | None = None,
    string_ids: bool = False,
    header: bool | None = None,
) -> Iterator[tuple[Labels, NDArray[Any]]]:
    """Chunks of `(ids, rows)`, as `Store.bulk_load` takes them. The arguments are as for `load`.

    `ids` is an int64 array, or a list of tokens as bytes. `rows` is `[n, dim]`, in the file's
    precision, and its values have not been checked.
    """
    sources = open_sources(
        files, format, Choices(tensor, id_column, vector_column, string_ids, header)
    )
    return ((labels, chunk.rows) for _, _, labels, chunk in chunks(sources))


def open_sources(files: Paths, format: str | None, choices: Choices) -> list[Source]:
    """Those that have rows. They agree in dim, and in the kind of their ids."""
    name = None if format is None else one_of("format", str(format).lower(), FORMATS)
    paths = path_list("files", files)
    parts = [part for path in paths for part in _parts(path, name)]
    sources = [source for source in _open_all(parts, choices) if source.rows]
    if not sources:
        raise bad(paths[0], "it has no rows") if paths else InvalidValueError("no file was given")
    first = sources[0]
    for each in sources:
        if each.dim != first.dim:
            raise bad(each.path, f"its rows have {each.dim} values, and {first.path}'s {first.dim}")
        if each.labels != first.labels:
            ours, theirs = (source.labels or "no ids" for source in (each, first))
            raise bad(each.path, f"it has {ours}, and {first.path} has {theirs}")
    return sources


def _parts(path: Path, name: str | None) -> list[tuple[Path, str | None]]:
    if not path.is_dir():
        return [(path, name)]
    found = sorted(filter(Path.is_file, path.rglob("*")), key=natural_order)
    visible = [f for f in found if not any(p[0] in "._" for p in f.relative_to(path).parts)]
    weights = any(by_extension(f) == "safetensors" and f.parent == path for f in visible)
    if name == "safetensors" or (weights and not name):
        return [(path, "safetensors")]
    for kind in [name] if name else _FOLDER_FORMATS:
        if parts := [f for f in visible if by_extension(f) == kind]:
            return [(part, kind) for part in parts]
    if name and visible:
        return [(part, name) for part in visible]
    raise bad(path, "it is a folder with no Parquet, Arrow or safetensors files; name the files")


def _open_all(parts: Sequence[tuple[Path, str | None]], choices: Choices) -> list[Source]:
    """A pattern's matches are in the order of their numbers, whichever files they are in."""
    kinds = {name or by_extension(path) for path, name in parts}
    if not is_pattern(choices.tensor) or kinds != {"safetensors"}:
        return [_open(*part, choices) for part in parts]
    _check_choices(parts[0][0], "safetensors", choices)
    return safetensors.open_tensors([path for path, _ in parts], choices.tensor)


def _check_choices(path: Path, name: str, choices: Choices) -> None:
    for field in fields(choices):
        given = getattr(choices, field.name) != field.default
        if given and field.name not in FORMATS[name].choices:
            raise bad(path, f"--{field.name.replace('_', '-')} means nothing for the {name} format")


def _open(path: Path, name: str | None, choices: Choices) -> Source:
    with reading(path):
        if not path.is_dir():
            check_is_file(path)
        known = name or _format_of(path)
        chosen = FORMATS[known or "text"]
        if text.is_gzipped(path) and not chosen.gzips:
            raise bad(path, f"the {known} format cannot be read through gzip; unpack it first")
        _check_choices(path, known or "text", choices)
        if known:
            return chosen.open(path, choices)
    try:
        with reading(path):
            return chosen.open(path, choices)
    except BadFileError:
        problem = "its extension names no format, and it is not word2vec or GloVe text"
        raise bad(path, f"{problem}; choose a --format from {', '.join(FORMATS)}") from None


def _format_of(path: Path) -> str | None:
    name = by_extension(path)
    if name == "word2vec-binary":  # or pytorch_model.bin
        with path.open("rb") as file:
            return "torch" if file.read(len(_ZIP)) == _ZIP else name
    return name


def chunks(sources: Sequence[Source]) -> Iterator[tuple[Source, int, Labels, Chunk]]:
    """Each with its first row's place in its source, and with ids in file order if it has none."""
    total = 0
    for source in sources:
        start = total
        with reading(source.path, lambda: f"after {total - start} rows"):  # noqa: B023
            for chunk in source.chunks():
                if count := len(chunk.rows):
                    ids = np.arange(total, total + count) if chunk.labels is None else chunk.labels
                    yield source, total - start, ids, chunk
                    total += count


@contextmanager
def locating(source: Source, first: int, chunk: Chunk) -> Iterator[None]:
    """Names the file and the row in the store's complaint about a chunk."""
    try:
        yield
    except BadRowError as error:
        at = error.position
        place = f"row {first + at}" if chunk.lines is None else f"line {chunk.lines[at]}"
        raise bad(source.path, f"it has {error.problem}", place) from None

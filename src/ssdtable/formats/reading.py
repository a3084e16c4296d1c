"""Turns the paths that a user gives into one stream of chunks."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import one_of
from ssdtable.errors import BadFileError, InvalidValueError
from ssdtable.formats import cells, compression, folders
from ssdtable.formats.registry import FORMATS, by_extension
from ssdtable.formats.signatures import cause, explained
from ssdtable.formats.source import Account, Choices, Chunk, Labels, Part, Source
from ssdtable.store.arrays import BadRowError
from ssdtable.store.table import Table
from ssdtable.store.tensors.choosing import Paths, path_list
from ssdtable.store.tensors.headers import check_is_file
from ssdtable.store.tensors.problems import bad, listing, option, quoted, reading, warn

_ZIP = b"PK\3\4"
_ZIP_FORMATS = ("npy", "pytorch")  # the modules of npz and torch files, which are zips themselves
_MOST_WARNINGS = 8  # each of a thousand parts may quote another cell for one doubt


class Input(NamedTuple):
    """All that a call reads."""

    sources: list[Source]  # those that have rows; they agree in dim and in the kind of their ids
    note: str
    left_out: tuple[str, ...]

    def new_table(self, name: str, dtype: str | None) -> Table:
        """A new table is unbounded until its ids have been seen."""
        dtypes = {source.dtype for source in self.sources}
        usual = dtypes.pop() if len(dtypes) == 1 else "float32"
        return Table(name, None, self.sources[0].dim, dtype or usual)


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
    """Reads files in chunks of `(ids, rows)`, which `Store.bulk_load` takes.

    `ids` is an int64 array, or a list of tokens as bytes. `rows` is `[n, dim]` numbers, whose dtype
    depends on the file. The arguments are as for `load`, and so are the warnings about how a file
    is read. Unlike `load`, it does not look for repeated ids, NaN or infinity.
    """
    given = open_input(files, format, Choices(tensor, id_column, vector_column, string_ids, header))
    return ((labels, chunk.rows) for _, _, labels, chunk in chunks(given.sources))


def open_input(files: Paths, format: str | None, choices: Choices) -> Input:
    """Opens the files, and warns of each doubt about how to read them."""
    name = None if format is None else one_of("format", str(format).lower(), FORMATS)
    if not (paths := path_list("files", files)):
        raise InvalidValueError("no file was given")
    parts, accounts = [], []
    for path in paths:
        found = [Part(path, name)]
        if path.is_dir():
            found, account = folders.parts_of(path, name)
            accounts.append((path, account))
        parts += [_checked(part, choices) for part in found]
    seen = set()
    for part in parts:
        if (target := part.path.resolve()) in seen:
            accounts.append((part.path, Account(doubts=("it is given twice, and read twice",))))
        seen.add(target)
    groups = groupby(parts, lambda part: part.format)
    sources = [each for kind, group in groups for each in _open(kind, list(group), choices)]
    return input_of(paths[0], sources, accounts)


def input_of(
    where: Path, opened: Sequence[Source], others: Sequence[tuple[Path, Account]] = ()
) -> Input:
    """Checks that the sources agree, and warns of their doubts and of those in `others`."""
    if not (sources := [source for source in opened if source.rows]):
        raise bad(where, "it has no rows")
    for each in sources:
        _check_alike(each, sources[0])
    accounts = [*others, *((source.path, source.account) for source in sources)]
    doubts: dict[str, Path] = {}
    for path, account in accounts:
        doubts |= {doubt: path for doubt in account.doubts if doubt not in doubts}
    for doubt, path in list(doubts.items())[:_MOST_WARNINGS]:
        warn(path, doubt)
    notes = list(dict.fromkeys(account.note for _, account in accounts if account.note))
    left_out = dict.fromkeys(each for _, account in accounts for each in account.left_out)
    return Input(sources, "; and ".join(notes[:_MOST_WARNINGS]), tuple(left_out))


def _check_alike(source: Source, first: Source) -> None:
    if source.dim != first.dim:
        problem = f"its rows have {source.dim} values, and {first.path}'s {first.dim}"
        raise bad(source.path, problem)
    if source.labels != first.labels:
        ours, theirs = (each.labels or "no ids" for each in (source, first))
        raise bad(source.path, f"it has {ours}, and {first.path} has {theirs}")
    if source.names != first.names and sorted(source.names) == sorted(first.names):
        problem = f"its columns are in another order than {first.path}'s: {listing(source.names)}"
        raise bad(source.path, problem)


def _checked(part: Part, choices: Choices) -> Part:
    """Returns the part with its format, unless its name gives none."""
    path = part.path
    with explained(path, part.format):
        if not path.is_dir():
            check_is_file(path)
        known = part.format or _format_of(path)
    name = known or "text"
    chosen = FORMATS[name]
    is_itself = part.format and chosen.module in _ZIP_FORMATS and path.suffix.lower() == ".zip"
    if compression.is_compressed(path) and path.is_file() and not (chosen.gzips or is_itself):
        raise bad(path, f"the {name} format cannot be read while it is compressed; unpack it first")
    for field in fields(choices):
        if getattr(choices, field.name) != field.default and field.name not in chosen.choices:
            raise bad(path, f"{option(field.name)} means nothing for the {name} format")
    return part._replace(format=known)


def _format_of(path: Path) -> str | None:
    name = by_extension(compression.inner_name(path))
    if name == "word2vec-binary":  # or pytorch_model.bin
        with compression.opened(path) as file:
            return "torch" if file.read(len(_ZIP)) == _ZIP else name
    return name


def _open(name: str | None, parts: list[Part], choices: Choices) -> list[Source]:
    if name:
        return FORMATS[name].open(parts, choices)
    return [_open_unknown(part.path, choices) for part in parts]


def _open_unknown(path: Path, choices: Choices) -> Source:
    try:
        return FORMATS["text"].open([Part(path, "text")], choices)[0]
    except BadFileError as error:
        if cause(path, "text"):
            raise
        reason = str(error).removeprefix(str(path)).lstrip(",: ")
        problem = f"its extension names no format, so choose a {option('format')} from "
        raise bad(path, f"{problem}{', '.join(FORMATS)}; as text, {reason}") from None


def chunks(sources: Sequence[Source]) -> Generator[tuple[Source, int, Labels, Chunk], None, None]:
    """Yields each chunk after its source, its first row's place there, and its ids or tokens."""
    total = 0
    for source in sources:
        start = total
        ends: dict[str, bytes] = {}  # its first and last tokens
        with reading(source.path, lambda: f"after {total - start} rows"):  # noqa: B023
            for chunk in source.chunks():
                if count := len(chunk.rows):
                    ids = np.arange(total, total + count) if chunk.labels is None else chunk.labels
                    yield source, total - start, ids, chunk
                    total += count
                    if isinstance(ids, list):
                        ends = {"first": ends.get("first", ids[0]), "last": ids[-1]}
        for place, token in ends.items():
            word = token.decode(errors="replace").strip()
            if cells.TOTAL.fullmatch(word) and not word.islower():
                doubt = f"its {place} token is {quoted(word)}; if that row has totals, delete it"
                warn(source.path, doubt)


@contextmanager
def locating(source: Source, first: int, chunk: Chunk) -> Iterator[None]:
    """Names the file and the row in the store's complaint about a chunk."""
    try:
        yield
    except BadRowError as error:
        at = error.position
        place = f"row {first + at}" if chunk.lines is None else f"line {chunk.lines[at]}"
        raise bad(source.path, f"it has {error.problem}", place) from None

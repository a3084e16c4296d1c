"""word2vec's text and binary formats. fastText's .vec is the first, and GloVe's has no header."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ssdtable import _core
from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError
from ssdtable.formats import compression, text
from ssdtable.formats.lines import fields_of, first_or_none
from ssdtable.formats.source import (
    NO_COLUMN,
    Account,
    Choices,
    Chunk,
    Contents,
    Source,
    check_shape,
)
from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.table import MAX_TOKEN_BYTES
from ssdtable.store.tensors.problems import bad, option

_HEADER = re.compile(rb"\s*(\d{1,30})[ \t]+(\d{1,30})[ \t\r]*(?:\n|\r|\Z)")
_ODD = re.compile("[\0-\x1f\udc80-\udcff]")  # a control byte, or one that is not UTF-8
_BLOCK_BYTES = 1 * MIB
_PARSERS = 4
_MOST_COMPRESSION = 4096


class _Layout(NamedTuple):
    dim: int
    claimed: int | None  # the header's rows
    tokens: bool
    comma: bool
    newline: bytes


def _claim(path: Path, header: re.Match[bytes], value_bytes: int) -> tuple[int, int]:
    rows, dim = map(int, header.groups())
    check_shape(path, rows, dim)
    size = path.stat().st_size * (_MOST_COMPRESSION if compression.is_compressed(path) else 1)
    # A small file is read to its end, which gives a more exact message.
    if rows * dim * value_bytes > max(size, _BLOCK_BYTES):
        problem = f"the header says {rows} rows of {dim}, which is more than the file can hold"
        raise bad(path, problem)
    return rows, dim


def _counted(path: Path, claimed: int | None, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    count = 0
    for chunk in chunks:
        count += len(chunk.rows)
        yield chunk
    if claimed not in (None, count):
        raise bad(path, f"the header says {claimed} rows, and the file has {count}")


def _tokens(data: bytes, places: Ids) -> list[bytes]:
    return [data[start:end] for start, end in places[:, :2].tolist()]


def open_text(path: Path, choices: Choices, header: bool | None = None) -> Source:
    """`header` is None to tell from the file, which may then also be of numbers alone."""
    data, share = text.sample(path)
    newline = b"\n" if b"\n" in data else b"\r"
    if choices.id_column not in (None, "0", NO_COLUMN):
        raise bad(path, f"in this format the ids are first or absent; pass {first_or_none()}")
    bare = header is False or choices.id_column == NO_COLUMN
    found = None if bare else _HEADER.match(data)
    if header and not found:
        problem = f"it does not start with its rows and dim; try {option('format', 'glove')}"
        raise bad(path, problem, "line 1")
    body = data[found.end() :] if found else data
    decoded = (each.decode(errors="surrogateescape") for each in body.split(newline))
    lines = [re.findall(r"[^ \t\r]+", each) for each in decoded]
    lines = [fields for fields in lines if fields]
    comma = bool(lines) and not any("." in fields[-1] for fields in lines)
    comma = comma and any("," in field for fields in lines for field in fields[1:])
    doubts: tuple[str, ...] = ()
    if found:
        rows, dim = _claim(path, found, 2)
        layout = _Layout(dim, rows, True, comma, newline)
    else:
        rows = int(len(lines) / share)
        tokens, dim, doubts = fields_of(path, lines, choices, is_glove=header is False)
        layout = _Layout(dim, None, tokens, comma, newline)
    chunks, labels = partial(_text_chunks, path, layout), "tokens" if layout.tokens else None
    return Source(path, rows, dim, chunks, labels, account=Account(doubts=doubts))


open_word2vec = partial(open_text, header=True)
open_glove = partial(open_text, header=False)


def _blocks(path: Path, layout: _Layout) -> Iterator[tuple[bytes, int, int]]:
    """Whole lines, with the number of the first and their count."""
    line = 1
    with compression.opened(path) as file:
        data = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
        if layout.claimed is not None and (header := _HEADER.match(data)):
            line, data = 1 + header[0].count(layout.newline), data[header.end() :]
        while (more := file.read(_BLOCK_BYTES)) or data:
            cut = data.rfind(layout.newline) + 1 if more else len(data)
            block, data = data[:cut].replace(layout.newline, b"\n"), data[cut:] + more
            count = block.count(b"\n")
            yield block, line, count + 1
            line += count
            if len(data) - len(more) > text.MAX_LINE_BYTES:
                raise text.too_long(path, line)


def _text_chunks(path: Path, layout: _Layout) -> Iterator[Chunk]:
    filled = int(layout.claimed is not None)  # the last line that was not blank

    def start(pool: Executor, block: bytes, first_line: int, lines: int) -> Callable[[], Chunk]:
        # Allocated on this thread, since malloc keeps freed memory apart for each.
        most = min(lines, len(block) // (2 * layout.dim) + 2)
        rows, places = np.empty((most, layout.dim), np.float32), np.empty((most, 3), np.int64)
        style = layout.tokens, layout.comma
        parsing = pool.submit(_core.parse_lines, block, first_line, *style, rows, places)

        def finish() -> Chunk:
            nonlocal filled
            try:
                count = parsing.result()
            except InvalidValueError as error:
                place, _, problem = str(error).partition(": ")
                raise bad(path, problem, place) from None
            edges = np.r_[filled, places[:count, 2], first_line + lines - 1]
            for at in np.flatnonzero(np.diff(edges) > text.MAX_BLANK_LINES + 1)[:1]:
                raise text.too_blank(path, f"line {edges[at] + 1}")
            filled = edges[-2]
            labels = _tokens(block, places[:count]) if layout.tokens else None
            return Chunk(labels, rows[:count], places[:count, 2])

        return finish

    def parsed() -> Iterator[Chunk]:
        ahead: deque[Callable[[], Chunk]] = deque()
        with ThreadPoolExecutor(_PARSERS) as pool:
            for block in _blocks(path, layout):
                ahead.append(start(pool, *block))
                if len(ahead) > _PARSERS:
                    yield ahead.popleft()()
            yield from (finish() for finish in ahead)

    return _counted(path, layout.claimed, parsed())


def open_binary(path: Path, choices: Choices) -> Source:
    with compression.opened(path) as file:
        first = file.readline(100)
    if not (header := _HEADER.fullmatch(first)):
        problem = "it does not start with word2vec's rows and dim"
        raise bad(path, f"{problem}; say what it is with {option('format')}")
    claimed, dim = _claim(path, header, 4)

    def parsed() -> Iterator[Chunk]:
        data, done, previous = b"", 0, np.zeros(dim, np.float32)
        with compression.opened(path) as file:
            file.readline()
            while more := file.read(_BLOCK_BYTES):
                data += more
                most = len(data) // (4 * dim + 1)
                rows, places = np.empty((most, dim), np.float32), np.empty((most, 3), np.int64)
                count, used = _core.parse_records(data, rows, places)
                labels = _tokens(data, places[:count])
                if _is_odd(labels):
                    _check_aligned(path, labels, [previous, *rows[: count - 1]], done)
                previous = rows[count - 1] if count else previous
                yield Chunk(labels, rows[:count])
                data, done = data[used:], done + count
                if (blank := len(data) - len(data.lstrip(b"\n"))) > text.MAX_BLANK_LINES:
                    raise text.too_blank(path, f"row {done}")
                if len(data) - blank > MAX_TOKEN_BYTES + 1 + 4 * dim:
                    raise bad(path, f"its token is over {MAX_TOKEN_BYTES} bytes", f"row {done}")
        if data.strip():
            problem = f"the file ends within it; the header says {claimed} rows of {dim}"
            raise bad(path, problem, f"row {done}")

    return Source(path, claimed, dim, lambda: _counted(path, claimed, parsed()), "tokens")


def _is_odd(tokens: list[bytes]) -> bool:
    return bool(_ODD.search(b" ".join(tokens).decode(errors="surrogateescape")))


def _check_aligned(path: Path, tokens: list[bytes], rows_before: list[Floats], first: int) -> None:
    """If a row is read from too early, its last bytes become part of the next token."""
    for at, (token, row) in enumerate(zip(tokens, rows_before, strict=False)):
        words = _is_odd([token]) and re.match(rb"[^\0- ]{1,40} ", row.tobytes())
        if words and _is_shifted(row, token, len(words[0])):
            problem = "its token seems to hold a space, which this format cannot; save it as text"
            raise bad(path, problem, f"row {first + at - 1}")
        if b"\n" in token:
            problem = "its token holds a newline, so the header's dim is wrong or the file is text"
            raise bad(path, problem, f"row {first + at}")


def _is_shifted(row: Floats, following: bytes, shift: int) -> bool:
    """Says whether the row's numbers are more usual if they are read from `shift` bytes later."""

    def wildness(data: bytes) -> int:
        exponents = (np.frombuffer(data, "<u4") >> 23 & 255).astype(np.int64)
        return int(np.abs(exponents[np.frombuffer(data, "<u4") << 1 != 0] - 127).sum())

    later = row.tobytes()[shift:] + following.ljust(shift)[:shift]
    return wildness(later) < wildness(row.tobytes())


def write(file: IO[bytes], contents: Contents) -> None:
    count = sum(len(ids) for ids, _ in contents.chunks())
    file.write(b"%d %d\n" % (count, contents.table.dim))
    for ids, rows in contents.chunks():
        labels = (
            contents.tokens(ids) if contents.tokens else [b"%d" % each for each in ids.tolist()]
        )
        lines = _core.format_rows(rows).splitlines(keepends=True)
        for label in filter(_UNSAFE.search, labels):
            raise InvalidValueError(
                f"the token {label!r:.80} would not read back from word2vec text; export to Parquet"
            )
        file.write(b"".join(map(bytes.__add__, labels, lines)))


# A newline; a blank at either end of a word; or a last word that is a number.
_UNSAFE = re.compile(
    rb"\n|\A[ \t\r]+[^ \t\r]|[^ \t\r][ \t\r]+\Z|[ \t\r]%b[,;]?\Z" % text.NUMBER.pattern.encode(),
    re.I,
)

"""word2vec's text and binary formats. fastText's .vec is the first, and GloVe's has no header."""

import codecs
import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ssdtable import _core
from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError
from ssdtable.formats import text
from ssdtable.formats.source import NO_COLUMN, Choices, Chunk, Contents, Source, check_shape
from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.table import MAX_TOKEN_BYTES
from ssdtable.store.tensors.problems import bad

_HEADER = re.compile(rb"\s*(\d{1,30})[ \t]+(\d{1,30})[ \t\r]*(?:\n|\r|\Z)")
_ODD = re.compile("[\0-\x1f\udc80-\udcff]")  # a control byte, or one that is not UTF-8
_BLOCK_BYTES = 1 * MIB
_PARSERS = 4
_MOST_GZIP_RATIO = 1032
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")


class _Layout(NamedTuple):
    dim: int
    claimed: int | None  # the header's rows
    tokens: bool
    comma: bool
    newline: bytes


def _claim(path: Path, header: re.Match[bytes], value_bytes: int) -> tuple[int, int]:
    rows, dim = map(int, header.groups())
    check_shape(path, rows, dim)
    size = path.stat().st_size * (_MOST_GZIP_RATIO if text.is_gzipped(path) else 1)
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
        raise bad(path, "in this format --id-column is 0, for a token first, or none")
    bare = header is False or choices.id_column == NO_COLUMN
    found = None if bare else _HEADER.match(data)
    if header and not found:
        raise bad(path, "it does not start with its rows and dim; try --format glove", "line 1")
    body = data[found.end() :] if found else data
    lines = [re.findall(r"[^ \t\r]+", each.decode("latin-1")) for each in body.split(newline)]
    lines = [fields for fields in lines if fields]
    comma = bool(lines) and not any("." in fields[-1] for fields in lines)
    comma = comma and any("," in field for fields in lines for field in fields[1:])
    if found:
        rows, dim = _claim(path, found, 2)
        layout = _Layout(dim, rows, True, comma, newline)
    else:
        rows, firsts = int(len(lines) / share), [fields[0] for fields in lines]
        tokens = _has_tokens(path, firsts, choices, known=header is False)
        dim = statistics.mode(_trailing_numbers(fields[tokens:]) for fields in lines)
        if dim == 0:
            raise bad(path, "its lines are not a token and numbers; try --format csv", "line 1")
        layout = _Layout(dim, None, tokens, comma, newline)
    chunks = partial(_text_chunks, path, layout)
    return Source(path, rows, dim, chunks, "tokens" if layout.tokens else None)


open_word2vec = partial(open_text, header=True)
open_glove = partial(open_text, header=False)


def _has_tokens(path: Path, firsts: list[str], choices: Choices, known: bool) -> bool:
    """Distinct integers are tokens, as in a graph's node embeddings."""
    if choices.id_column or choices.string_ids or known:
        return choices.id_column != NO_COLUMN
    if not all(map(text.INTEGER.fullmatch, firsts)):
        return not all(map(text.NUMBER.fullmatch, firsts))
    if len(set(firsts)) < 0.9 * len(firsts):
        problem = "its lines start with integers that repeat, which may be tokens or values"
        raise bad(path, f"{problem}; say which with --id-column 0 or --id-column none")
    return True


def _trailing_numbers(fields: list[str]) -> int:
    return len(list(takewhile(text.NUMBER.fullmatch, reversed(fields))))


def _blocks(path: Path, layout: _Layout) -> Iterator[tuple[bytes, int, int]]:
    """Whole lines, with the number of the first and their count."""
    line = 1
    with text.opened(path) as file:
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
    def start(pool: Executor, block: bytes, first_line: int, lines: int) -> Callable[[], Chunk]:
        # Allocated on this thread, since malloc keeps freed memory apart for each.
        most = min(lines, len(block) // (2 * layout.dim) + 2)
        rows, places = np.empty((most, layout.dim), np.float32), np.empty((most, 3), np.int64)
        style = layout.tokens, layout.comma
        parsing = pool.submit(_core.parse_lines, block, first_line, *style, rows, places)

        def finish() -> Chunk:
            try:
                count = parsing.result()
            except InvalidValueError as error:
                place, _, problem = str(error).partition(": ")
                raise bad(path, problem, place) from None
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
    with text.opened(path) as file:
        first = file.readline(100)
    if first.startswith(_FASTTEXT_MODEL):
        raise bad(path, "it is a fastText model, with subwords; load its .vec file")
    if not (header := _HEADER.fullmatch(first)):
        raise bad(path, "it does not start with word2vec's rows and dim; choose a --format")
    claimed, dim = _claim(path, header, 4)

    def parsed() -> Iterator[Chunk]:
        data, done, previous = b"", 0, np.zeros(dim, np.float32)
        with text.opened(path) as file:
            file.readline()
            while more := file.read(_BLOCK_BYTES):
                data += more
                most = len(data) // (4 * dim + 1)
                rows, places = np.empty((most, dim), np.float32), np.empty((most, 3), np.int64)
                count, used = _core.parse_records(data, rows, places)
                labels = _tokens(data, places[:count])
                _check_aligned(
                    path, labels, [previous, *rows[: count - 1]] if _is_odd(labels) else [], done
                )
                previous = rows[count - 1] if count else previous
                yield Chunk(labels, rows[:count])
                data, done = data[used:].lstrip(b"\n"), done + count
                if len(data) > MAX_TOKEN_BYTES + 1 + 4 * dim:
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
        if words and not _is_odd([words[0]]):
            problem = "its token seems to hold a space, which this format cannot; save it as text"
            raise bad(path, problem, f"row {first + at - 1}")
        if b"\n" in token:
            problem = "its token holds a newline, so the header's dim is wrong or the file is text"
            raise bad(path, problem, f"row {first + at}")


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

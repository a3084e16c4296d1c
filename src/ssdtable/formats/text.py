"""What the text formats share: their limits, and a sample to learn a file's layout from."""

import codecs
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ssdtable._sizes import KIB, MIB
from ssdtable.formats import compression
from ssdtable.store.tensors.problems import bad

MAX_LINE_BYTES = 4 * MIB
MAX_BLANK_LINES = 2**20  # in a row; a spreadsheet may save all of its rows, and has this many

_SAMPLE_BYTES = 64 * KIB
_FEWEST_SAMPLE_LINES = 8
_FILLED_LINE = re.compile(rb"\S[^\r\n]*")
_BLANK_LINES = re.compile(rb"(?<=[\r\n])\s*[\r\n]")

NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
INTEGER = re.compile(r"[+-]?\d+", re.A)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


class Sample(NamedTuple):
    data: bytes  # a file's first whole lines, without the blank ones
    share: float  # of the file that they are, roughly


def sample(path: Path) -> Sample:
    with path.open("rb") as raw, compression.unpacked(path, raw) as file:
        data = b""
        while not _has_enough_lines(data) and len(data) <= 2 * MAX_LINE_BYTES:
            if not (more := file.read(max(_SAMPLE_BYTES, len(data)))):
                break
            data += more
        ended, share = not file.read(1), raw.tell() / max(1, path.stat().st_size)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise bad(path, "it is in UTF-16; save it as UTF-8")
    data = data.removeprefix(codecs.BOM_UTF8)
    for blank in _BLANK_LINES.finditer(data):
        if _count_lines(blank[0]) > MAX_BLANK_LINES:
            raise too_blank(path, f"line {1 + _count_lines(data[: blank.start()])}")
    for line in _FILLED_LINE.finditer(data):
        if len(line[0]) > MAX_LINE_BYTES:
            raise too_long(path, 1 + _count_lines(data[: line.start()]))
    if not ended:
        data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
    if not data.strip():
        raise bad(path, "it has no rows") if ended else too_long(path, 1)
    data = _BLANK_LINES.sub(lambda blank: b"\n" * blank[0].startswith(b"\n"), data)
    return Sample(data, 1.0 if ended else share)


def _has_enough_lines(data: bytes) -> bool:
    return any(islice(_FILLED_LINE.finditer(data), _FEWEST_SAMPLE_LINES, None))


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def too_long(path: Path, line: int) -> Exception:
    return bad(path, f"it is longer than the limit of {MAX_LINE_BYTES} bytes", f"line {line}")


def too_blank(path: Path, place: str) -> Exception:
    problem = f"more than the limit of {MAX_BLANK_LINES} blank lines follow each other"
    return bad(path, problem, place)

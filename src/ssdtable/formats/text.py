"""What the text formats share: gzip, and a sample to learn a file's layout from."""

import codecs
import gzip
import re
from pathlib import Path
from typing import IO, NamedTuple, cast

from ssdtable._sizes import KIB, MIB
from ssdtable.store.tensors.problems import bad

MAX_LINE_BYTES = 4 * MIB

_SAMPLE_BYTES = 64 * KIB
_FEWEST_SAMPLE_LINES = 8

NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
INTEGER = re.compile(r"[+-]?\d+", re.A)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def opened(path: Path) -> IO[bytes]:
    return cast("IO[bytes]", gzip.open(path)) if is_gzipped(path) else path.open("rb")


class Sample(NamedTuple):
    data: bytes  # a file's first whole lines
    share: float  # of the file that they are, roughly


def sample(path: Path) -> Sample:
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if is_gzipped(path) else raw
        data = b""
        while len(data.splitlines()) <= _FEWEST_SAMPLE_LINES and len(data) <= 2 * MAX_LINE_BYTES:
            if not (more := file.read(max(_SAMPLE_BYTES, len(data)))):
                break
            data += more
        ended, share = not file.read(1), raw.tell() / max(1, path.stat().st_size)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise bad(path, "it is in UTF-16; save it as UTF-8")
    data = data.removeprefix(codecs.BOM_UTF8)
    if not ended:
        data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
    for number, line in enumerate(data.splitlines(), 1):
        if len(line) > MAX_LINE_BYTES:
            raise too_long(path, number)
    if not data.strip():
        raise bad(path, "it has no rows") if ended else too_long(path, 1)
    return Sample(data, 1.0 if ended else share)


def too_long(path: Path, line: int) -> Exception:
    return bad(path, f"it is longer than the limit of {MAX_LINE_BYTES} bytes", f"line {line}")

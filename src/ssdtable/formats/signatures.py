"""Says what a file that would not load really is, where its first bytes tell."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ssdtable.errors import BadFileError
from ssdtable.store.tensors.problems import bad, option, reading

_HEAD_BYTES = 512
_PICKLE = re.compile(rb"\x80[\x02-\x05][\x8a\x8c\x95c}\](]")
_OLD_TORCH = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_FASTTEXT = (793712314).to_bytes(4, "little")
_FASTTEXT_SETTINGS = struct.Struct("<8i")  # the oldest models start with these, and no mark
_COMPRESSED = {
    rb"\x1f\x8b\x08": ("gzip", ".gz"),
    rb"BZh[1-9]1AY": ("bzip2", ".bz2"),
    rb"\xfd7zXZ": ("xz", ".xz"),
}
_READABLE = {rb"\x93NUMPY": "npy", rb"PAR1": "parquet", rb"ARROW1": "arrow"}
_UNREADABLE = {
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar": (
        "it is a Zstandard, 7z, RAR or tar archive; unpack it first"
    ),
    rb"PK\x03\x04.*(\[Content_Types\]|docProps/|xl/)|\xd0\xcf\x11\xe0": (
        "it is a spreadsheet's workbook; save the sheet as CSV"
    ),
    rb"\x89HDF": "it is an HDF5 file; save its array as npy",
    rb"(?i:\s*<(!doctype html|html))": "it is a web page, so its download probably failed",
}


@contextmanager
def explained(path: Path, format: str | None) -> Iterator[None]:
    """Turns a failure to open the file as `format` into an error with the best cause known."""
    try:
        with reading(path):
            yield
    except BadFileError:
        if path.is_file() and (problem := cause(path, format)):
            raise bad(path, problem) from None
        raise


def cause(path: Path, format: str | None) -> str | None:
    """Returns why the file is not of `format`, or None if its first bytes do not say."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)

    def starts(pattern: bytes) -> bool:
        return bool(re.match(pattern, head, re.DOTALL))

    if _PICKLE.match(head):
        return _pickle_cause(head)
    if head.startswith(_FASTTEXT) or (format == "word2vec-binary" and _is_old_fasttext(head)):
        return "it is a fastText model, with subwords; load its .vec file"
    for pattern, (name, suffix) in _COMPRESSED.items():
        if starts(pattern) and path.suffix.lower() != suffix:
            return f"it is compressed with {name}; unpack it, or end its name with {suffix}"
    for pattern, name in _READABLE.items():
        if starts(pattern) and format != name:
            return f"it is of the {name} format; pass {option('format', name)}"
    return next((problem for pattern, problem in _UNREADABLE.items() if starts(pattern)), None)


def _pickle_cause(head: bytes) -> str:
    if _OLD_TORCH in head:
        return (
            "it is a pickle in the format of torch before 1.6; "
            "load it with torch, and save its tensors again"
        )
    if b"gensim" in head:
        return (
            "it is a pickle from gensim's save(), and a pickle can run any code; "
            "load it with gensim, and call save_word2vec_format()"
        )
    return "it is a plain pickle, which can run any code; save its array with numpy.save()"


def _is_old_fasttext(head: bytes) -> bool:
    if len(head) < _FASTTEXT_SETTINGS.size:
        return False
    *sizes, loss, model = _FASTTEXT_SETTINGS.unpack_from(head)
    return all(0 <= size < 2**16 for size in sizes) and 1 <= loss <= 4 and 1 <= model <= 3

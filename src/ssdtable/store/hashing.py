"""Turns strings into ids, for tables that take any int64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdtable import _core
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store.arrays import Ids


def hash_ids(strings: Any) -> Ids:
    """Returns an int64 id for each string, for a table with `rows=None`. It needs no store.

    An id is the XXH64, with seed 0, of the string's UTF-8 bytes, read as a signed number. That will
    never change. `strings` is a list, a NumPy array whose shape the result keeps, or a column of
    Arrow, pandas or polars. It must hold str or bytes, with no missing values.
    """
    import pyarrow as pa  # it takes longer to import than the rest of the store

    if isinstance(strings, str | bytes):
        raise InvalidTypeError(f"strings is one string; pass a list, as in [{strings!r:.40}]")
    shape = strings.shape if isinstance(strings, np.ndarray) else (-1,)
    try:
        if hasattr(strings, "__arrow_c_stream__"):
            column = pa.chunked_array(strings)
        else:
            flat = _flat(strings) if isinstance(strings, np.ndarray) else strings
            column = pa.chunked_array(_chunks(pa.array(flat)))
        if len(column) == 0:
            return np.empty(shape if shape != (-1,) else 0, np.int64)
        binary = column.cast(_values_type(column.type)).cast(pa.large_binary())
        binary.validate(full=True)
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise InvalidTypeError(f"strings must hold only str or bytes: {error}") from None
    if binary.null_count:
        first = binary.is_null().index(True).as_py()
        raise InvalidValueError(f"string {first} is missing; fill or drop the missing values first")
    return np.concatenate([_hashed(chunk) for chunk in binary.chunks if len(chunk)]).reshape(shape)


def _flat(strings: NDArray[Any]) -> NDArray[Any]:
    """Returns an array that Arrow reads rightly. It would end a fixed-width string at any NUL."""
    flat, kind = strings.ravel(), strings.dtype.kind
    if kind in "SU" and flat.dtype.isnative:
        characters = np.asarray(flat).view(np.uint8 if kind == "S" else np.uint32)
        if np.count_nonzero(characters) == np.char.str_len(flat).sum():
            return flat
    return flat.astype(object) if kind in "SUT" else flat


def _chunks(array: Any) -> Any:
    """Arrow splits an array whose strings pass 2 GiB."""
    return getattr(array, "chunks", [array])


def _values_type(kind: Any) -> Any:
    """Numbers are refused, since their text is not one thing: 7 may be "7", "7.0" or "007"."""
    values = getattr(kind, "value_type", kind) if hasattr(kind, "index_type") else kind
    if not any(word in str(values).split("<")[0] for word in ("string", "binary", "null")):
        advice = ", and integers are ids as they are" if "int" in str(values) else ""
        raise TypeError(f"it holds {values}{advice}")
    return values


def _hashed(chunk: Any) -> Ids:
    _, offsets, data = chunk.buffers()
    own = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
    ids = np.empty(len(chunk), np.int64)
    _core.hash_strings(np.frombuffer(data or b"", np.uint8), own, ids)
    return ids

"""Arrow's types as kinds of column, and its arrays as ids, tokens and rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from ssdtable.formats import parsing
from ssdtable.formats.columns import Column, Kind
from ssdtable.formats.parsing import Fault
from ssdtable.formats.source import NO_COLUMN, Labels
from ssdtable.store.tensors.problems import option

_SPARK_VECTOR = ["type", "size", "indices", "values"]
_SPARK_SPARSE = 0
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_VIEWS = (pa.string_view(), pa.binary_view())
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), *_VIEWS)


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_dictionary(kind) else getattr(kind, "storage_type", kind)


def _is_spark(kind: pa.DataType) -> bool:
    return bool(types.is_struct(kind)) and [each.name for each in kind] == _SPARK_VECTOR


def is_list(kind: pa.DataType) -> bool:
    return isinstance(_storage(kind), _LISTS)


def element(kind: pa.DataType) -> pa.DataType:
    """Returns the type of a vector's values, or the type itself if it is not of vectors."""
    kind = _storage(kind)
    kind = kind.field("values").type if _is_spark(kind) else kind
    return _storage(kind.value_type) if isinstance(kind, _LISTS) else kind


def _kind(kind: pa.DataType) -> Kind:
    if types.is_integer(kind) or (types.is_decimal(kind) and kind.scale == 0):
        return Kind.INTEGERS
    if types.is_floating(kind) or types.is_decimal(kind):
        return Kind.NUMBERS
    return Kind.TEXT if kind in _TEXTS or types.is_fixed_size_binary(kind) else Kind.OTHER


def column(name: str, declared: pa.DataType, index: bool) -> Column:
    kind = inner = _kind(element(declared))
    if element(declared) != _storage(declared):
        packed = Kind.LISTS if is_list(declared) else Kind.JOINED
        kind = {Kind.TEXT: Kind.WORDS, Kind.OTHER: Kind.OTHER}.get(inner, packed)
    return Column(name, kind, inner is Kind.INTEGERS, type=str(declared), index=index)


def decodable(values: pa.Array) -> pa.Array:
    """Arrow cannot decode a dictionary of views, which is how polars saves a category."""
    if types.is_dictionary(values.type) and values.type.value_type in _VIEWS:
        words = values.dictionary.cast(pa.large_binary())
        return pa.DictionaryArray.from_arrays(values.indices, words)
    return values


def plain(values: pa.Array) -> pa.Array:
    if types.is_dictionary(values.type):
        return values.dictionary_decode()
    return getattr(values, "storage", values)


def _present(values: pa.Array, what: str, fault: Fault, dim: int = 1) -> pa.Array:
    values = plain(values)
    if values.null_count:
        raise fault(f"{what} is null", pc.index(values.is_null(), True).as_py() // dim)
    return values


def _bytes(values: pa.Array) -> list[Any]:
    text = values if _kind(values.type) is Kind.TEXT else values.cast(pa.string())
    return list(text.cast(pa.large_binary()).to_numpy(zero_copy_only=False))


def texts(values: pa.Array) -> list[str]:
    """A null is an empty string."""
    return [(each or b"").decode(errors="surrogateescape") for each in _bytes(plain(values))]


def labels(values: pa.Array, tokens: bool, fault: Fault) -> Labels:
    advice = f"fill it in, or number the rows with {option('id_column', NO_COLUMN)}"
    values = _present(values, "the id", lambda problem, at: fault(f"{problem}; {advice}", at))
    if tokens:
        return _bytes(values)
    if types.is_decimal(values.type):
        return parsing.ids(texts(values), fault)
    ids: Labels = values.to_numpy().astype(np.int64)  # a uint64 keeps its bits
    return ids


def _lists(values: pa.Array, fault: Fault) -> pa.Array:
    values = _present(values, "the vector", fault)
    if not _is_spark(values.type):
        return values
    if (at := pc.index(values.field("type"), _SPARK_SPARSE).as_py()) >= 0:
        raise fault("it is one of Spark's sparse vectors; save vector_to_array() of them", at)
    return _present(values.field("values"), "the vector", fault)


def _numbers(values: pa.Array) -> NDArray[Any]:
    exact = values.cast(pa.string()).cast(pa.float64()) if types.is_decimal(values.type) else values
    numbers: NDArray[Any] = exact.to_numpy()
    return numbers


def are_varied_integers(values: pa.Array) -> bool:
    numbers = np.unique(_numbers(plain(values).drop_null()))
    numbers = numbers[np.isfinite(numbers)]
    return len(numbers) > 1 and bool((numbers % 1 == 0).all())


def first_length(values: pa.Array, fault: Fault) -> int:
    return len(_lists(values, fault)[0])


def packed_rows(values: pa.Array, dim: int, fault: Fault) -> NDArray[Any]:
    """Returns `[n, dim]` numbers from a column that has a vector in each cell."""
    values = _lists(values, fault)
    if _kind(values.type) is Kind.TEXT:
        return parsing.vectors(texts(values), dim, fault)
    lengths = pc.list_value_length(values).to_numpy()
    if len(wrong := np.flatnonzero(lengths != dim)):
        raise fault(f"it has {lengths[wrong[0]]} values, not {dim}", wrong[0])
    return _numbers(_present(values.flatten(), "a value", fault, dim)).reshape(-1, dim)


def wide_rows(columns: Sequence[pa.Array], fault: Fault) -> NDArray[Any]:
    """Returns `[n, dim]` numbers from a column for each value."""
    return np.stack([_numbers(_present(each, "a value", fault)) for each in columns]).T

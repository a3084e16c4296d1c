"""Rows to and from the keys and values of an engine."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from ssdtable import _core
from ssdtable._arguments import INT64_MIN
from ssdtable.store import init
from ssdtable.store.arrays import Addresses, Bytes, Ids, Records
from ssdtable.store.engines.protocol import KEY_BYTES, MISSING, Lengths
from ssdtable.store.fields import Layout
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.init_files import InitFiles
from ssdtable.store.tensors.from_files import FromFiles


class Codec:
    """Converts the rows of tables of one dim and dtype, with `fields` as their state.

    Any thread may use it.
    """

    def __init__(self, tables: Sequence[StoredTable], fields: Layout = ()) -> None:
        shape = tables[0].table
        self.row_bytes = shape.row_bytes
        self.state_floats = sum(field.count for field in fields)
        self.value_bytes = _value_bytes(shape.row_bytes, fields)
        self.widest_value = max(size for table in tables for size in value_sizes(table))
        self._in_files = [
            (index, each)
            for index, each in enumerate(tables)
            if isinstance(each.table.init, FromFiles)
        ]
        initial = [field.initial for field in fields for _ in range(field.count)]
        codecs = [_table_codec(table, fields) for table in tables]
        self._native = _core.Codec(shape.dim, _core.Dtype[shape.dtype], initial, codecs)

    def empty(self, count: int) -> Records:
        return Records.empty(count, self.row_bytes, self.state_floats)

    def keys(self, addresses: Addresses) -> Bytes:
        keys = np.empty((len(addresses.ids), KEY_BYTES), np.uint8)
        self._native.keys(addresses.tables, addresses.ids, keys)
        return keys

    def encode(self, addresses: Addresses, records: Records) -> Bytes:
        values = np.empty((len(addresses.ids), self.value_bytes), np.uint8)
        self._native.encode(addresses.tables, records.rows, records.state, values)
        return values

    def decode(
        self,
        addresses: Addresses,
        values: Bytes,
        lengths: Lengths,
        out: Records,
        files: InitFiles | None,
    ) -> int:
        """Fills `out`, and returns how many rows were in neither the values nor files.

        Without `files`, only the state of a missing row is sure to be right.
        """
        computed = self._native.decode(*addresses, values, lengths, out.rows, out.state)
        if files and computed:
            for index, stored in self._in_files:
                places = np.flatnonzero((lengths == MISSING) & (addresses.tables == index))
                computed -= files.read(stored, addresses.ids, places, out.rows)
        return computed

    def initial_records(self, addresses: Addresses, files: InitFiles | None) -> Records:
        count = len(addresses.ids)
        out, values = self.empty(count), np.empty((count, self.widest_value), np.uint8)
        self.decode(addresses, values, np.full(count, MISSING, np.int32), out, files)
        return out

    def initial(self, first_id: int, keys: Bytes, values: Bytes) -> None:
        """Fills in the first table's initial rows, from `first_id` up. None is in a file."""
        assert not self._in_files
        self._native.initial(first_id, keys, values)


def key_range(number: int, count: int = 1) -> tuple[bytes, bytes]:
    return _core.key(number, INT64_MIN), _core.key(number + count, INT64_MIN)


def keys_of(number: int, ids: Ids) -> Bytes:
    keys = np.empty((len(ids), KEY_BYTES), np.uint8)
    _core.keys_of(number, np.ascontiguousarray(ids), keys)
    return keys


def ids_of(keys: Bytes) -> Ids:
    ids = np.empty(len(keys), np.int64)
    _core.ids_of(keys, ids)
    return ids


def value_sizes(stored: StoredTable) -> list[int]:
    """Returns each size, in bytes, that one of the table's stored rows may have."""
    return [_value_bytes(stored.table.row_bytes, layout) for layout in stored.layouts]


def _value_bytes(row_bytes: int, layout: Layout) -> int:
    return 1 + row_bytes + 4 * sum(field.count for field in layout)


def _table_codec(stored: StoredTable, fields: Layout) -> _core.TableCodec:
    table = stored.table
    state_offsets = {f.name: sum(g.count for g in fields[:i]) for i, f in enumerate(fields)}
    layouts = [
        _core.Layout(
            _value_bytes(table.row_bytes, layout),
            [
                _core.FieldCopy(
                    _value_bytes(table.row_bytes, layout[:i]), state_offsets[f.name], f.count
                )
                for i, f in enumerate(layout)
                if f.name in state_offsets
            ],
        )
        for layout in stored.layouts
    ]
    computed = init.computed_part(table.init)
    first, second = (*astuple(computed), 0.0)[:2]
    distribution = _core.Distribution[init.kind_of(computed)]
    initializer = _core.Initializer(distribution, first, second, stored.stream, table.zero_id)
    tag = stored.layouts.index(fields) if fields in stored.layouts else -1
    trained = _core.Dtype[stored.trained_dtype]
    return _core.TableCodec(table.name, stored.number, initializer, layouts, tag, trained)

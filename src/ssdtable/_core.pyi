"""The C++ core. The headers in csrc document it. Arrays must be contiguous."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Int32s = NDArray[np.int32]
_Int64s = NDArray[np.int64]
_Tables = NDArray[np.uint16]

def skip_exit_handlers() -> None: ...

# csrc/store

class Dtype(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    int4 = 4

class Distribution(Enum):
    constant = 0
    uniform = 1
    normal = 2

class Stream:
    key: int
    row_offset: int
    column_offset: int
    def __init__(self, key: int, row_offset: int, column_offset: int, /) -> None: ...

class Initializer:
    def __init__(
        self,
        kind: Distribution,
        first: float,
        second: float,
        stream: Stream,
        zero_id: int | None,
        /,
    ) -> None: ...

class FieldCopy:
    def __init__(self, value_offset: int, state_offset: int, floats: int, /) -> None: ...

class Layout:
    def __init__(self, value_bytes: int, fields: Sequence[FieldCopy], /) -> None: ...

class TableCodec:
    def __init__(
        self,
        name: str,
        number: int,
        init: Initializer,
        layouts: Sequence[Layout],
        write_tag: int,
        trained: Dtype,
        /,
    ) -> None: ...

class Codec:
    def __init__(
        self,
        dim: int,
        dtype: Dtype,
        initial_state: Sequence[float],
        tables: Sequence[TableCodec],
        /,
    ) -> None: ...
    def keys(self, tables: _Tables, ids: _Int64s, keys: _Bytes, /) -> None: ...
    def encode(self, tables: _Tables, rows: _Bytes, state: _Floats, values: _Bytes, /) -> None: ...
    def decode(
        self,
        tables: _Tables,
        ids: _Int64s,
        values: _Bytes,
        lengths: _Int32s,
        rows: _Bytes,
        state: _Floats,
        /,
    ) -> int: ...
    def initial(self, first_id: int, keys: _Bytes, values: _Bytes, /) -> None: ...

def direct_alignment(path: Path, /) -> int: ...

class FileReader:
    reads: int
    def __init__(
        self, alignment: int, most_descriptors: int, most_threads: int, most_queues: int, /
    ) -> None: ...

class RowFile:
    def __init__(self, path: Path, inode: int, size: int, modified_ns: int, /) -> None: ...

class RowSpan:
    def __init__(self, file: int, offset: int, rows: int, /) -> None: ...

class RowWindow:
    def __init__(
        self,
        table: str,
        row_offset: int,
        column_offset: int,
        dim: int,
        dtype: Dtype,
        trained: Dtype,
        /,
    ) -> None: ...

class FileRows:
    def __init__(
        self,
        reader: FileReader,
        files: Sequence[RowFile],
        spans: Sequence[RowSpan],
        dtype: Dtype,
        dim: int,
        /,
    ) -> None: ...
    def read(self, window: RowWindow, ids: _Int64s, places: _Int64s, out: _Bytes, /) -> int: ...

def key(table: int, id: int, /) -> bytes: ...
def hash_strings(data: _Bytes, offsets: _Int64s, ids: _Int64s, /) -> None: ...
def keys_of(table: int, ids: _Int64s, keys: _Bytes, /) -> None: ...
def ids_of(keys: _Bytes, ids: _Int64s, /) -> None: ...
def find_in_writes(
    keys: _Bytes, writes: Sequence[tuple[_Bytes, _Bytes]], values: _Bytes, lengths: _Int32s, /
) -> None: ...
def narrow(dtype: Dtype, values: _Floats, rows: _Bytes, /) -> None: ...
def widen(dtype: Dtype, rows: _Bytes, values: _Floats, /) -> None: ...

# csrc/formats

def parse_lines(
    text: bytes, first_line: int, tokens: bool, comma: bool, rows: _Floats, places: _Int64s, /
) -> int: ...
def parse_records(data: bytes, rows: _Floats, places: _Int64s, /) -> tuple[int, int]: ...
def format_rows(rows: _Floats, /) -> bytes: ...

# csrc/cache

MOST_SLOTS: int
MOST_ANNOUNCED: int

class Purpose(Enum):
    lookup = 0
    revisit = 1
    announce = 2
    prefetch = 3

class RowSet:
    starts: _Int64s
    ids: _Int64s
    lookups: _Int32s
    slots: _Int32s
    @staticmethod
    def of(tables: _Tables, ids: _Int64s, /) -> RowSet: ...
    def __len__(self) -> int: ...

class SlotList:
    tables: _Tables
    ids: _Int64s
    slots: _Int64s
    def __len__(self) -> int: ...

class Transfer:
    evicted: SlotList
    missing: SlotList
    load: int
    joins: list[int]

class Counters:
    lookups: int
    lookup_misses: int
    distinct: int
    distinct_misses: int

class Directory:
    capacity: int
    size: int
    dirty: int
    memory_bytes: int
    counters: Counters
    spared_since: int
    @property
    def clock(self) -> int: ...
    def __init__(self, slots: int, /) -> None: ...
    @staticmethod
    def bytes(slots: int, /) -> int: ...
    def find(self, rows: RowSet, purpose: Purpose, threads: int, /) -> Transfer | None: ...
    def place(self, rows: RowSet, purpose: Purpose, most: int, transfer: Transfer, /) -> None: ...
    def wanted(self, transfer: Transfer, /) -> _Int64s: ...
    def complete(self, transfer: Transfer, /) -> None: ...
    def abandon(self, transfer: Transfer, /) -> None: ...
    def withdraw_announcements(self) -> None: ...
    def mark_dirty(self, rows: RowSet, threads: int, /) -> None: ...
    def take_dirty(self, most: int, /) -> SlotList: ...
    def peek(self, tables: _Tables, ids: _Int64s, slots: _Int64s, /) -> None: ...
    def evict(self, tables: _Tables, ids: _Int64s, /) -> SlotList: ...
    def forget_tables(self, tables: Sequence[int], /) -> None: ...

WAYS: int

class Cells:
    places: _Int64s
    ids: _Int64s
    slots: _Int32s

class Ledger:
    size: int
    dirty: int
    changed: int
    multipliers: list[int]
    def __init__(self, slots: int, tables: int, /) -> None: ...
    @staticmethod
    def buckets(slots: int, tables: int, /) -> int: ...
    @staticmethod
    def bytes(slots: int, tables: int, /) -> int: ...
    def place(self, tables: _Tables, ids: _Int64s, transfer: Transfer, /) -> NDArray[np.int8]: ...
    def remember(self, slots: _Int64s, counts: NDArray[np.int8], /) -> None: ...
    def age(self) -> None: ...
    def release(self, slots: _Int64s, /) -> SlotList: ...
    def wanted(self, transfer: Transfer, /) -> _Int64s: ...
    def complete(self, transfer: Transfer, /) -> None: ...
    def take_dirty(self, most: int, /) -> SlotList: ...
    def mark_dirty(self, slots: _Int64s, /) -> None: ...
    def occupied(self, slots: _Int64s, out: NDArray[np.bool_], /) -> None: ...
    def find(self, tables: _Tables, ids: _Int64s, ready: bool, /) -> _Int64s: ...
    def slots_of_tables(self, tables: Sequence[int], /) -> _Int64s: ...
    def changes(self, most: int, /) -> Cells: ...
    def drop_changes(self, count: int, /) -> None: ...

# csrc/kernels

class Feature:
    def __init__(self, index: int, column: int, mean: bool, /) -> None: ...

class TableFeatures:
    def __init__(self, name: str, rows: int | None, features: Sequence[Feature]) -> None: ...

class BatchLayout:
    def __init__(
        self, tables: Sequence[TableFeatures], features: int, columns: int, pooled: bool, /
    ) -> None: ...
    def plan(
        self,
        ids: _Int64s,
        offsets: _Int64s,
        closed: bool,
        weighted: bool,
        threads: int,
        earlier: Sequence[Lookup] = (),
        /,
    ) -> Lookup: ...

class Lookup:
    rows: RowSet
    output_rows: int
    offsets: _Int64s
    targets: _Int64s
    divisors: _Floats
    entries: _Int32s
    positions: _Int32s
    @staticmethod
    def of(
        offsets: _Int64s, targets: _Int64s, divisors: _Floats, entries: _Int32s, slots: _Int32s, /
    ) -> Lookup: ...
    def transpose(self, active: Sequence[bool], threads: int, /) -> Transposed: ...

class Transposed:
    rows: RowSet
    offsets: _Int64s
    sources: _Int64s
    shares: _Floats
    positions: _Int32s
    @staticmethod
    def of(
        offsets: _Int64s, sources: _Int64s, starts: _Int64s, ids: _Int64s, slots: _Int32s, /
    ) -> Transposed: ...

def check_offsets(offsets: _Int64s, ids: int, closed: bool, /) -> None: ...

class Optimizer(Enum):
    sgd = 0
    adagrad = 1
    rowwise_adagrad = 2
    adam = 3
    partial_rowwise_adam = 4

class TableStep:
    stream: Stream
    number: int
    rate: float
    eps: float
    mean_gain: float
    square_gain: float
    scale: float
    max_gradient: float
    l2: float
    shrink: float
    def __init__(
        self,
        stream: Stream,
        number: int,
        rate: float = ...,
        eps: float = ...,
        mean_gain: float = ...,
        square_gain: float = ...,
        scale: float = ...,
        max_gradient: float = ...,
        l2: float = ...,
        shrink: float = ...,
    ) -> None: ...

def bytes_of_steps(steps: Sequence[TableStep], /) -> bytes: ...

class Arena:
    def __init__(self, rows: _Bytes, state: _Floats, dim: int, dtype: Dtype, /) -> None: ...

def instruction_sets() -> list[str]: ...

class CpuKernels:
    def __init__(self, instruction_set: str, /) -> None: ...
    def pool(
        self, arena: Arena, lookup: Lookup, weights: _Floats | None, out: _Floats, threads: int, /
    ) -> None: ...
    def weight_gradients(
        self, arena: Arena, lookup: Lookup, gradient: _Floats, out: _Floats, threads: int, /
    ) -> None: ...
    def sum_gradients(
        self,
        plan: Transposed,
        gradient: _Floats,
        scales: _Floats | None,
        out: _Floats,
        threads: int,
        /,
    ) -> list[float]: ...
    def update(
        self,
        arena: Arena,
        plan: Transposed,
        gradient: _Floats,
        scales: _Floats | None,
        fused: bool,
        optimizer: Optimizer,
        steps: Sequence[TableStep],
        tally: _Int64s,
        threads: int,
        /,
    ) -> None: ...

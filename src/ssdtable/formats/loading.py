"""Loads files into a table."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, replace
from itertools import accumulate

import numpy as np

from ssdtable._arguments import Progress, check_callback
from ssdtable._sizes import Size
from ssdtable.errors import InvalidValueError
from ssdtable.formats import reading, safetensors
from ssdtable.formats.reading import Input
from ssdtable.formats.repeats import Repeats
from ssdtable.formats.source import NO_COLUMN, Choices, Chunk, Labels, Source
from ssdtable.store import arrays, transfers, upkeep
from ssdtable.store.arrays import BadRowError, Bytes, Ids
from ssdtable.store.files import storage_errors
from ssdtable.store.inspection import find_table, has_stored
from ssdtable.store.store import CHUNK_BYTES, Store
from ssdtable.store.table import Table, check_same_shape
from ssdtable.store.tensors.choosing import Paths, find_tensors, path_list
from ssdtable.store.tensors.from_files import FromFiles
from ssdtable.store.tensors.problems import bad, option, warn
from ssdtable.store.transfers import Job, Loader


@dataclass(frozen=True)
class Loaded:
    """Says what `load` did.

    Attributes:
        table: The table as it is after the load.
        rows: The number of rows in the input.
        repeated_tokens: The number of rows whose token a later row has too. Looking such a
            token up finds its last row.
        note: Names the tensor or columns that were read. It is empty if there was no choice.
        left_out: Names the columns, tensors, lines and files of the input that were not loaded.
        repeated_ids: The number of rows that were not kept, because a later row has their id.
    """

    table: Table
    rows: int
    repeated_tokens: int
    note: str
    left_out: tuple[str, ...] = ()
    repeated_ids: int = 0


def load(
    store: Store,
    table: str,
    files: Paths,
    *,
    format: str | None = None,
    tensor: str | None = None,
    id_column: str | None = None,
    vector_column: str | None = None,
    string_ids: bool = False,
    header: bool | None = None,
    dtype: str | None = None,
    chunk_bytes: Size = CHUNK_BYTES,
    overwrite: bool = False,
    merge: bool = False,
    resume: bool = False,
    in_place: bool = False,
    progress: Progress | None = None,
) -> Loaded:
    """Loads files into a table, which is created if need be, and commits.

    It loads all the rows or none. It warns where the files could be read in another way, and
    where repeated integer ids lose rows. It raises `BadFileError` for a file that it cannot read.

    Args:
        files: A file, a folder of parts, or a list of those, which are read in that order.
        format: The name of the files' format. By default, each file's extension decides.
        tensor: The name of the tensor to load. The default is a file's only 2-D one. In
            safetensors files, a pattern with `*` takes all its matches, in the order of their
            numbers.
        id_column: The column of ids, by its name or by its number from 0, as a string. With
            "none", the rows are numbered in file order. By default, it is detected.
        vector_column: The column of vectors, or "FIRST:LAST" if each value has its own column.
            By default, it is detected.
        string_ids: Keeps ids as tokens even if they are integers.
        header: Says whether a CSV's first row names its columns. By default, that is detected.
        dtype: The dtype of a new table. The default is the input's if that is 16-bit, and is
            otherwise float32.
        chunk_bytes: The memory for the rows that are being loaded.
        overwrite: Replaces all of the table's rows and tokens. If the table has stored rows, you
            must pass this or `merge`.
        merge: Replaces the rows that the input has, and keeps the other stored rows.
        resume: Goes on from the files that the same call had finished when it was stopped.
        in_place: Copies no row, and makes a table that starts from the files: see `FromFiles`.
        progress: A function that is given the bytes of rows done, and an estimate of their total.
    """
    check_callback(progress)
    if overwrite and merge:
        raise InvalidValueError("overwrite and merge exclude each other; choose one")
    choices = Choices(tensor, id_column, vector_column, string_ids, header)
    if in_place:
        unfit = {"format": format, "merge": merge, "resume": resume}
        return _load_in_place(store, table, *open_in_place(files, choices, unfit), dtype, overwrite)
    given = reading.open_input(files, format, choices)
    sources = given.sources
    with transfers.exclusive(store, write=True):
        old = find_table(store, table)
        shape = _shape(store, given.new_table(table, dtype), sources[0], dtype)
        if old and not (overwrite or merge) and (held := _rows_held(store, old)):
            raise InvalidValueError(
                f'table "{table}" has {held}; pass {option("overwrite", True)} to replace them '
                f"all, or {option('merge', True)} to keep those that the input lacks"
            )
        request = [table, shape.dtype, format, overwrite, *astuple(choices)]
        job = Job({"input": list(map(_identity, sources)), "command": request}, resume)
        labels, expected = sources[0].labels, sum(source.rows for source in sources)
        grows = (overwrite and labels != "ids") or (merge and labels == "tokens")
        bounds = replace(shape, rows=None) if grows else shape
        with (
            transfers.loading(
                store, shape, bounds, chunk_bytes, expected, overwrite, job
            ) as loader,
            closing(Repeats(store.path)) as repeats,
        ):
            if all(source.read for source in sources):
                _add_matrices(loader, sources, bounds, progress)
            else:
                # Tokens share an id only if the table has them already.
                may_repeat = labels == "ids" or (labels == "tokens" and merge)
                _add_chunks(loader, sources, bounds, progress, repeats if may_repeat else None)
            if (repeated := repeats.count()) and labels == "ids":
                warn(sources[0].path, _lost(repeated, loader.count))
            needed, dense = loader.highest + 1, loader.lowest == 0 and loader.highest < loader.count
            rows = needed if dense and not old else shape.rows and max(shape.rows, needed)
            loaded = loader.finish(rows)
        store.commit()
    tokens = 0 if labels == "ids" else max(repeated, loader.repeated_tokens)
    lost = max(0, repeated - loader.repeated_tokens)
    return Loaded(loaded, loader.count, tokens, given.note, given.left_out, lost)


def _lost(repeated: int, count: int) -> str:
    return (
        f"{repeated:,} of the input's {count:,} rows are lost, since a later row has the same id; "
        f"to keep them, choose other ids with {option('id_column')}, "
        f"or {option('id_column', NO_COLUMN)}"
    )


def _rows_held(store: Store, table: Table) -> str | None:
    if has_stored(store, table.name):
        return "stored rows"
    return "rows in files" if isinstance(table.init, FromFiles) else None


def open_in_place(
    files: Paths, choices: Choices, unfit: Mapping[str, object]
) -> tuple[Input, FromFiles]:
    """Opens the files of a load in place. `unfit` has the other options that it cannot take."""
    for name, value in {**unfit, **asdict(replace(choices, tensor=None))}.items():
        if value or (name == "header" and value is not None):
            raise InvalidValueError(f"{option(name)} means nothing for a load in place")
    paths = path_list("files", files)
    init = FromFiles(paths, choices.tensor)
    sources = safetensors.sources_of(paths, find_tensors(paths, choices.tensor))
    return reading.input_of(paths[0], sources), init


def _load_in_place(
    store: Store, name: str, given: Input, init: FromFiles, dtype: str | None, overwrite: bool
) -> Loaded:
    table = Table(name, *init.shape, dtype or init.dtype, init)
    with transfers.exclusive(store, write=True):
        old = find_table(store, name)
        if old and not overwrite and (held := _rows_held(store, old)):
            raise InvalidValueError(
                f'table "{name}" has {held}; pass {option("overwrite", True)} to replace them '
                "all, or use `ssdtable relocate` if its files have moved"
            )
        if old:
            table = replace(table, dtype=dtype or old.dtype)
            check_same_shape(old, replace(table, rows=old.rows), f"the store at {store.path}")
            table = replace(old, rows=table.rows, init=init, shard=None)
            upkeep.start_over(store, table)
        else:
            store.add_table(table)
        store.commit()
    return Loaded(table, init.shape[0], 0, given.note, given.left_out)


def _shape(store: Store, wanted: Table, first: Source, dtype: str | None) -> Table:
    if not (found := find_table(store, wanted.name)):
        return wanted
    if found.dim != wanted.dim:
        problem = f'its rows have {wanted.dim} values, and table "{found.name}" has dim {found.dim}'
        raise bad(first.path, problem)
    wanted = replace(found, dtype=wanted.dtype if dtype else found.dtype)
    check_same_shape(found, wanted, f"the store at {store.path}")
    return found


def _identity(source: Source) -> list[object]:
    with storage_errors():
        status = source.path.stat()
    return [str(source.path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _add_chunks(
    loader: Loader,
    sources: Sequence[Source],
    bounds: Table,
    progress: Progress | None,
    repeats: Repeats | None,
) -> None:
    expected = sum(source.rows for source in sources)
    for source, first, labels, chunk in reading.chunks(sources):
        with reading.locating(source, first, chunk):
            try:
                loader.add(labels, chunk.rows)
            except IndexError as error:
                raise BadRowError("", *_outside(bounds, labels, loader.count)) from error
        if repeats:
            repeats.add(labels)
        if progress:
            progress(
                loader.count * bounds.row_bytes, max(expected, loader.count) * bounds.row_bytes
            )


def _outside(bounds: Table, labels: Labels, loaded: int) -> tuple[int, str]:
    """Returns the place of the first label that the table has no row for, and what is wrong."""
    rows = bounds.rows or 0
    where = f'table "{bounds.name}" ({rows} rows)'
    if isinstance(labels, list):
        return max(0, rows - loaded), f"no room in {where}; {option('overwrite', True)} grows it"
    at = int(np.flatnonzero((labels < 0) | (labels >= rows))[0])
    return at, f"id {labels[at]}, which is out of range for {where}; Store.grow raises those"


def _add_matrices(
    loader: Loader, sources: Sequence[Source], bounds: Table, progress: Progress | None
) -> None:
    """Matrices can be read from any row, so several threads copy them."""
    starts = [0, *accumulate(each.rows for each in sources)]
    if (count := starts[-1]) > (bounds.rows or count):
        problem = f'the input has {count} rows, and table "{bounds.name}" only {bounds.rows}'
        raise bad(sources[-1].path, f"{problem}; {option('overwrite', True)} grows it")

    def fill(ids: Ids, out: Bytes) -> None:
        done = 0
        while done < len(ids):
            index = bisect_right(starts, int(ids[done])) - 1
            source, start = sources[index], int(ids[done]) - starts[index]
            assert source.read
            with storage_errors():
                rows = source.read(start, min(start + len(ids) - done, source.rows))
            with reading.locating(source, start, Chunk(None, rows)):
                out[done : done + len(rows)] = arrays.narrow(bounds, ids, rows)
            done += len(rows)

    loader.add_range(count, fill, progress)

"""Exports a table to a file, which appears whole or not at all."""

from __future__ import annotations

import gzip
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from ssdtable._arguments import Progress, check_callback, one_of
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.formats import compression, text
from ssdtable.formats.registry import FORMATS, by_extension
from ssdtable.formats.source import Contents
from ssdtable.store import changes, files, transfers
from ssdtable.store.arrays import Floats, Ids
from ssdtable.store.files import PathLike, checked_path
from ssdtable.store.inspection import has_tokens, table_of
from ssdtable.store.store import Store
from ssdtable.store.table import Table, float_dtype
from ssdtable.store.tensors.from_files import FromFiles
from ssdtable.store.tensors.problems import option

_WRITABLE = {name: each for name, each in FORMATS.items() if each.writes}
_Chunk = TypeVar("_Chunk", tuple[Ids, Floats], changes.Chunk)


def export(
    store: Store,
    table: str,
    path: PathLike,
    *,
    format: str | None = None,
    tensor: str | None = None,
    since: str | None = None,
    progress: Progress | None = None,
) -> int:
    """Writes a table's rows, without optimizer state, and returns how many.

    npy and safetensors hold every row of a bounded table. Parquet and word2vec text hold the rows
    that are stored, or in the files that the table starts from, with their ids or tokens. A file
    that is at `path` is replaced.

    `format` is "npy", "safetensors", "parquet" or "word2vec". By default, the extension decides.
    `tensor` names the tensor of a safetensors file, which otherwise has the table's name.

    `since` names a snapshot. The file, which must be Parquet, then holds only the rows that are
    new, changed or deleted since then. Its column `deleted` is true for a deleted row.
    """
    check_callback(progress)
    target = checked_path(path)
    name = by_extension(Path(path)) if format is None else str(format).lower()
    if format is None and name not in _WRITABLE:
        raise InvalidValueError(
            f"the extension of {target} names no format to export to; use .npy, .safetensors, "
            f".parquet or .txt, or give {option('format')}"
        )
    chosen = _WRITABLE[one_of("format", name or "", _WRITABLE)]
    if tensor is not None:
        _check_tensor(tensor, name)
    if since is not None and name != "parquet":
        raise InvalidValueError(
            f"{option('since')} writes Parquet, and the {name} format cannot mark a deleted row; "
            "export to a .parquet file"
        )
    with transfers.exclusive(store), files.storage_errors():
        _check_target(target, store, chosen.gzips)
        shape, dense = table_of(store, table), chosen.writes == "all"
        if since is not None:
            return _export_changes(_Rows(store, shape, dense, progress), since, target)
        if dense and shape.rows is None:
            raise InvalidValueError(
                f'table "{table}" is unbounded, so it has no dense form; export it to Parquet'
            )
        if dense:
            size = (shape.rows or 0) * shape.row_bytes
            files.check_free_space(target.parent, size, "Parquet would hold the stored rows alone")
        rows = _Rows(store, shape, dense, progress)
        tokens = rows.tokens if has_tokens(store, table) else None
        with _whole_or_not_at_all(target) as file:
            written = Table(table, shape.rows, shape.dim, float_dtype(shape))
            chosen.write(file, Contents(written, rows.chunks, tokens, tensor or table))
    return rows.count


def _export_changes(rows: _Rows, since: str, target: Path) -> int:
    from ssdtable.formats import updates  # pyarrow is imported only when it is needed

    store, table = rows.store, rows.table
    tokens = rows.tokens if has_tokens(store, table.name) else None
    with changes.since(store, table.name, since, target.parent) as found:
        is_text = not tokens or all(_is_text(tokens(chunk.ids)) for chunk in found.chunks())
        with _whole_or_not_at_all(target) as file:
            updates.write(file, table, rows.counted(found.chunks()), tokens, is_text)
    return rows.count


def _is_text(tokens: list[bytes]) -> bool:
    try:
        b" ".join(tokens).decode()
    except UnicodeDecodeError:
        return False
    return True


def _check_tensor(tensor: object, format: str | None) -> None:
    if not isinstance(tensor, str):
        raise InvalidTypeError(f"tensor must be a name, not {tensor!r:.80}")
    if format != "safetensors":
        raise InvalidValueError(f"{option('tensor')} means nothing for the {format} format")
    if not tensor.isprintable() or tensor in ("", "__metadata__"):
        raise InvalidValueError(f"tensor is {tensor!r:.80}, which cannot name a tensor")


def _check_target(target: Path, store: Store, gzips: bool) -> None:
    for table in store.tables.values():
        if isinstance(table.init, FromFiles) and target in map(checked_path, table.init.paths):
            raise InvalidValueError(
                f'table "{table.name}" starts from {target}, which must not change; '
                "export to another file"
            )
    if target.is_relative_to(store.path):
        raise InvalidValueError(f"{target} is inside the store; export to another folder")
    if not target.parent.is_dir():
        raise InvalidValueError(f"there is no folder {target.parent} to export to")
    if target.exists() and not target.is_file():
        raise InvalidValueError(f"{target} is a folder or a device; give a file's name")
    if compression.is_compressed(target) and not (gzips and text.is_gzipped(target)):
        raise InvalidValueError(
            f"{target} ends in {target.suffix}, but only text is exported compressed, as .gz"
        )


@contextmanager
def _whole_or_not_at_all(target: Path) -> Iterator[IO[bytes]]:
    draft = target.with_name(f".ssdtable-{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as raw:
            zipped = text.is_gzipped(target)
            with gzip.GzipFile(target.name, "wb", 1, raw) if zipped else nullcontext(raw) as file:
                yield file  # type: ignore[misc]
        files.sync(draft)
        files.rename(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@dataclass
class _Rows:
    store: Store
    table: Table
    dense: bool
    progress: Progress | None
    count: int = 0

    def chunks(self) -> Iterator[tuple[Ids, Floats]]:
        return self.counted(transfers.chunks(self.store, self.table.name, dense=self.dense))

    def counted(self, chunks: Iterator[_Chunk]) -> Iterator[_Chunk]:
        table, self.count = self.table, 0
        total = table.rows * table.row_bytes if self.dense and table.rows else None
        for chunk in chunks:
            yield chunk
            self.count += len(chunk[0])
            if self.progress:
                self.progress(self.count * table.row_bytes, total)

    def tokens(self, ids: Ids) -> list[bytes]:
        found = zip(ids.tolist(), self.store.tokens_of(self.table.name, ids), strict=True)
        return [(str(n) if t is None else t).encode(errors="surrogateescape") for n, t in found]

"""`ssdtable load`."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields

from ssdtable import _core
from ssdtable.cli.display import advising, print_rate, progress_bar, shown_token
from ssdtable.cli.opening import opened_or_created
from ssdtable.formats import load, loading, reading
from ssdtable.formats.previewing import preview
from ssdtable.formats.source import Choices
from ssdtable.store.tensors.problems import listing, printable

_PASSED_ON = (
    "format", "tensor", "id_column", "vector_column", "string_ids", "header", "dtype",
    "chunk_bytes", "overwrite", "merge", "resume", "in_place",
)  # fmt: skip
_SHOWN_VALUES = 8


def run(arguments: Namespace) -> int:
    with advising():
        (_dry_run if arguments.dry_run else _load)(arguments)
    return 0


def _load(arguments: Namespace) -> None:
    start, options = time.perf_counter(), {name: getattr(arguments, name) for name in _PASSED_ON}
    with opened_or_created(arguments.store) as store, progress_bar() as progress:
        loaded = load(store, arguments.table, arguments.files, progress=progress, **options)
    table = loaded.table
    rows = "any int64 as an id" if table.rows is None else f"{table.rows:,} rows"
    _print_layout(loaded.note, loaded.left_out, listing)
    print(printable(f'Table "{table.name}" has {rows}, at dim {table.dim} in {table.dtype}.'))
    if loaded.repeated_tokens:
        print(f"Repeated tokens: {loaded.repeated_tokens:,}. Each names the last of its rows.")
    if loaded.repeated_ids:
        print(f"Repeated ids: {loaded.repeated_ids:,}. Each keeps only the last of its rows.")
    if arguments.in_place:
        print("Its rows stay in the files, so those must not be changed or removed.")
    else:
        print_rate("Loaded", loaded.rows, loaded.rows * table.row_bytes, start)


def _dry_run(arguments: Namespace) -> None:
    choices = Choices(*(getattr(arguments, field.name) for field in fields(Choices)))
    if arguments.in_place:
        unfit = {name: getattr(arguments, name) for name in ("format", "merge", "resume")}
        given, _ = loading.open_in_place(arguments.files, choices, unfit)
    else:
        given = reading.open_input(arguments.files, arguments.format, choices)
    table, labels, rows = preview(arguments.table, given, arguments.dtype)
    _print_layout(given.note, given.left_out, ", ".join)
    kind = given.sources[0].labels
    named = f"have {kind}" if kind else "are numbered in file order"
    print(f"The rows {named}, at dim {table.dim}. A new table would hold them in {table.dtype}:")
    lines = _core.format_rows(rows[:, :_SHOWN_VALUES].copy()).decode().splitlines()
    for label, line in zip(labels, lines, strict=True):
        token = label if isinstance(label, bytes) else b"%d" % label
        shown = shown_token(token).decode(errors="backslashreplace")
        print(shown + line + " ..." * (table.dim > _SHOWN_VALUES))
    print("Nothing was written.")


def _print_layout(note: str, left_out: Sequence[str], join: Callable[[Sequence[str]], str]) -> None:
    if note:
        print(printable(f"Read {note}."))
    if left_out:
        print(printable(f"Left out: {join(left_out)}."))

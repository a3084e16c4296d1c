"""Progress bars and tables for the terminal. Users' text is never read as markup."""

import json
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from ssdtable._arguments import Progress
from ssdtable._sizes import format_size
from ssdtable.errors import SsdtableWarning
from ssdtable.store.tensors.problems import as_flags, printable

# Control characters, as text or as lone bytes, and those that break or reverse a line.
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\udc80-\udc9f\u2028-\u202e\u2066-\u2069]")


@contextmanager
def advising() -> Iterator[None]:
    """Within the block, messages name flags, and each warning is a line on standard error."""
    with as_flags(), warnings.catch_warnings():
        warnings.filterwarnings("always", "/", SsdtableWarning)  # those that start with a path
        warnings.showwarning = lambda message, *_: print(
            f"ssdtable: warning: {message}", file=sys.stderr
        )
        yield


def shown_token(token: bytes) -> bytes:
    """Escapes what a terminal would obey, and keeps every other byte."""

    def escaped(found: re.Match[str]) -> str:
        return repr(found[0])[1:-1].replace("udc", "x")

    text = _CONTROL.sub(escaped, token.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Shows bytes, rate and time left on a terminal, and nothing in a pipe."""
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def status_line() -> Iterator[Callable[[str], object]]:
    """Shows what is going on, on a terminal alone."""
    with Console(stderr=True).status("") as status:
        yield status.update


def print_rate(verb: str, rows: int, size: int, start: float) -> None:
    seconds = time.perf_counter() - start
    rate = format_size(size / seconds)
    print(f"{verb} {rows:,} rows ({format_size(size)}) in {seconds:.1f} s, {rate}/s.")


def print_json(data: object) -> None:
    """JSON has no NaN or infinity, which a user's meta may hold, so they print as null."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    first, *others = header
    columns = [Column(first), *(Column(name, justify="right") for name in others)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # Wide enough that no cell is cut short; the table takes only what it needs.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)

"""Errors and warnings that name a file, and say what is wrong with it and how to go on."""

import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ssdtable.errors import BadFileError, Error, SsdtableWarning
from ssdtable.store.files import storage_errors

_LONGEST_MESSAGE = 600
_LONGEST_QUOTE = 60
_MOST_LISTED = 12
_AS_FLAGS = ContextVar("as_flags", default=False)


def bad(path: Path, problem: str, place: str = "") -> BadFileError:
    return BadFileError(_message(path, problem, place))


def warn(path: Path, doubt: str, place: str = "") -> None:
    warnings.warn(_message(path, doubt, place), SsdtableWarning, stacklevel=2)


def _message(path: Path, problem: str, place: str) -> str:
    """Returns one line, whatever the file holds."""
    text = f"{path}, {place}: {problem}" if place else f"{path}: {problem}"
    return printable(text[: len(str(path)) + _LONGEST_MESSAGE])


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(text: str) -> str:
    return f'"{text}"' if len(text) <= _LONGEST_QUOTE else f'"{text[:_LONGEST_QUOTE]}..."'


def listing(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return (", ".join(names[:_MOST_LISTED]) or "none") + (f" and {more} more" if more > 0 else "")


@contextmanager
def as_flags() -> Iterator[None]:
    """Within the block, `option` gives the command's flags in place of Python's arguments."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def option(name: str, value: str | bool | None = None) -> str:
    """Spells an option as its caller would type it: `id_column='item'` or `--id-column item`."""
    if not _AS_FLAGS.get():
        return f"{name}=" + ("" if value is None else repr(value))
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    if not isinstance(value, str):
        return flag
    return flag + ("=" if value.startswith("-") else " ") + shlex.quote(value)


@contextmanager
def reading(path: Path, place: Callable[[], str] = str) -> Iterator[None]:
    """Libraries raise all manner of things for a damaged file."""
    with storage_errors():
        try:
            yield
        except (Error, MemoryError, SsdtableWarning):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            problem = f"it is cut off, damaged or of another format ({cause})"
            raise bad(path, problem, place()) from None

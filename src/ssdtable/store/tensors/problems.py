"""Errors that name a file that cannot be read, and say what is wrong with it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ssdtable.errors import BadFileError, Error
from ssdtable.store.files import storage_errors

_LONGEST_MESSAGE = 600
_MOST_LISTED = 12


def bad(path: Path, problem: str, place: str = "") -> BadFileError:
    """One line, whatever the file holds."""
    text = f"{path}, {place}: {problem}" if place else f"{path}: {problem}"
    shown = text[: len(str(path)) + _LONGEST_MESSAGE]
    return BadFileError("".join(c if c.isprintable() else repr(c)[1:-1] for c in shown))


@contextmanager
def reading(path: Path, place: Callable[[], str] = str) -> Iterator[None]:
    """Libraries raise all manner of things for a damaged file."""
    with storage_errors():
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            problem = f"it is cut off, damaged or of another format ({cause})"
            raise bad(path, problem, place()) from None


def listing(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return (", ".join(names[:_MOST_LISTED]) or "none") + (f" and {more} more" if more > 0 else "")

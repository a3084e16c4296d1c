"""Checks that a table's files are the recorded ones, and finds them after a move."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ssdtable.errors import InitFileError
from ssdtable.store.tensors.choosing import Paths, describe, is_index, natural_order, path_list
from ssdtable.store.tensors.from_files import FromFiles, Places, Record, places_of, record_of
from ssdtable.store.tensors.problems import option


class _MismatchError(Exception):
    """Says how a file differs from the recorded one."""


def _advice() -> str:
    where = f"{option('init_files')} or `ssdtable relocate`"
    return f"put the original back or, if it has moved, tell this table's store where with {where}"


def _examine(record: Record, number: int, path: Path) -> os.stat_result:
    """Returns the status that the file had before it was read, if it is the recorded one."""
    wanted = record.files[number]
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise _MismatchError("is not a file")
        if status.st_size != wanted.bytes:
            raise _MismatchError(f"has {status.st_size} bytes, not {wanted.bytes}")
        with path.open("rb", 0) as file:
            if record.sample_hash(number, file.fileno()) != wanted.sha256:
                raise _MismatchError("has other contents than were recorded")
    except (FileNotFoundError, NotADirectoryError):
        raise _MismatchError("is missing") from None
    except OSError as error:
        raise _MismatchError(f"cannot be read ({error.strerror})") from None
    return status


def check_files(table: str, init: FromFiles) -> list[os.stat_result]:
    """Raises unless each file is whole and where `init` says. Returns the status of each."""
    statuses = []
    for number, path in enumerate(init.paths):
        try:
            statuses.append(_examine(record_of(init), number, path))
        except _MismatchError as problem:
            message = f'table "{table}" starts from {path}, which {problem}; {_advice()}'
            raise InitFileError(message) from None
    return statuses


def checked_places(given: Paths) -> list[Path]:
    """Checks the files and folders that a user says to look in. An index stands for its folder."""
    places = path_list("init_files", given)
    if absent := next((place for place in places if not os.path.exists(place)), None):  # noqa: PTH110 (Path's can raise)
        raise InitFileError(f"there is no {absent} to look in for the files that tables start from")
    return [place.parent if is_index(place) else place for place in places]


def find_files(table: str, init: FromFiles, places: Sequence[Path]) -> Places:
    """Looks for each file among these files and folders, and then where `init` says."""
    record, found = record_of(init), list[Path]()
    for number, wanted in enumerate(record.files):
        problems = {}
        for path in _candidates(wanted.path, places):
            try:
                if path in found:
                    raise _MismatchError("has been taken for another of the table's files")
                _examine(record, number, path)
            except _MismatchError as problem:
                if path.name == wanted.path.name or list(places) == [path]:
                    problems[path] = f"{path} {problem}"
            else:
                found.append(path)
                break
        else:
            raise InitFileError(
                f'table "{table}" starts from {wanted.path.name}, and '
                f"{', and '.join(problems.values())}; {_advice()}"
            )
    return places_of(init, found)


def _candidates(recorded: Path, places: Sequence[Path]) -> Iterator[Path]:
    """A file may have been renamed, so the folders' other files count too, but they come last."""
    folders = [place for place in places if place.is_dir()]
    yield from (place for place in places if place.name == recorded.name)
    yield from (folder / recorded.name for folder in folders)
    yield from (place for place in places if place not in folders)
    yield recorded
    for folder in folders:
        with suppress(OSError):
            yield from sorted(folder.iterdir(), key=natural_order)


def check_same_files(table: str, recorded: FromFiles, given: FromFiles) -> None:
    """Raises unless `given` has the recorded rows, and names the first file that differs."""
    if given == recorded:
        return
    ours, theirs = record_of(recorded), record_of(given)
    old, new = ([part.name for part in each.tensors] for each in (ours, theirs))
    problem = f"{recorded}, and not from {given}"
    if old != new:
        problem = f"{recorded} {describe(old)}, and not from {given} {describe(new)}".rstrip()
    else:
        for was, now in zip(ours.files, theirs.files, strict=False):
            if (was.bytes, was.sha256) != (now.bytes, now.sha256):
                problem = f"{was.path}, and {now.path} has other contents than were recorded"
                break
    raise InitFileError(
        f'table "{table}" starts from {problem}; give the files that it was created with, or use '
        "a new store"
    )

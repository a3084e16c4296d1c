"""Which of a folder's files are the parts of a table, and which are left out."""

import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

from ssdtable.formats import compression
from ssdtable.formats.registry import by_extension
from ssdtable.formats.source import NO_ACCOUNT, Account, Part
from ssdtable.store.tensors.choosing import natural_order
from ssdtable.store.tensors.problems import bad, listing, option, quoted, reading

_USUAL_FORMATS = ("parquet", "arrow")
_NOT_VECTORS = (None, "text")  # a folder's notes and lists are often .txt
_MOST_STATE_BYTES = 2**24
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # as Hugging Face's datasets name theirs


def parts_of(folder: Path, format: str | None) -> tuple[list[Part], Account]:
    """Returns the parts in their order. A model's folder is one part, with any index."""
    found = files_in(folder)
    visible = [file for file in found if not (_is_hidden(folder, file) or file.is_dir())]
    weights = any(_format_of(f) == "safetensors" and f.parent == folder for f in visible)
    if format == "safetensors" or (weights and not format):
        return [Part(folder, "safetensors")], NO_ACCOUNT
    present = set(map(_format_of, visible))
    name = format or next((each for each in _USUAL_FORMATS if each in present), None)
    if not name or not visible:
        problem = "it is a folder with no Parquet, Arrow or safetensors files"
        raise bad(folder, f"{problem}; name the files, or their format with {option('format')}")
    paths = [f for f in visible if _format_of(f) == name or name not in present]
    states = [file for file in visible if file.name == "state.json"] if name == "arrow" else []
    saved = {state.parent: files for state in states if (files := _saved_files(state))}
    if saved:
        paths = [file for files in saved.values() for file in files]
    taken = set(paths)
    left = [f for f in found if f not in taken and (_format_of(f) or not _is_hidden(folder, f))]
    doubts = []
    if rivals := [f for f in left if _format_of(f) not in _NOT_VECTORS and f.parent not in saved]:
        names = listing([quoted(str(file.relative_to(folder))) for file in rivals[:3]])
        doubts.append(f"only its {name} files are read, and not {names}; name any to load them")
    if shut := [quoted(str(each.relative_to(folder))) for each in left if each.is_dir()]:
        problem = f"the folders {listing(shut)} are links or cannot be read, and are left out"
        doubts.append(f"{problem}; name any to load them")
    if 0 < len(caches := [each for each in paths if _CACHE.fullmatch(each.name)]) < len(paths):
        problem = f"{quoted(caches[0].name)} is read too, and seems to be a cache of the same rows"
        doubts.append(f"{problem}; name the files to load")
    if len(saved) > 1:
        splits = listing([quoted(each.name) for each in saved])
        doubts.append(f"its splits {splits} are read one after another; for one, name its folder")
    if (folder / "_delta_log").is_dir():
        doubts.append("it is a Delta table, and files of its old versions are read too; vacuum it")
    parts = [Part(path, name, _keys(folder, path)) for path in paths]
    return parts, NO_ACCOUNT.leaving_out(named(folder, left), doubts)


def files_in(folder: Path) -> list[Path]:
    """Returns the files at any depth, in natural order, but for those that start with a dot.

    Among them are the folders that it does not enter: links, and those that cannot be read.
    """
    found: list[Path] = []
    walk = os.walk(folder, onerror=lambda error: found.append(Path(error.filename)))
    for root, inner, names in walk:
        inner[:] = [name for name in inner if name[0] != "."]
        found += filter(Path.is_symlink, (Path(root, name) for name in inner))
        found += (Path(root, name) for name in names if name[0] != ".")
    return sorted(found, key=natural_order)


def named(folder: Path, files: list[Path]) -> list[str]:
    kinds = ("folder" if file.is_dir() else "file" for file in files)
    return [f"{k} {quoted(str(f.relative_to(folder)))}" for k, f in zip(kinds, files, strict=True)]


def _format_of(file: Path) -> str | None:
    return by_extension(file.with_suffix("") if compression.is_compressed(file) else file)


def _is_hidden(folder: Path, file: Path) -> bool:
    """Spark and Hive skip a name that starts with an underscore."""
    return any(part[0] == "_" for part in file.relative_to(folder).parts)


def _saved_files(state: Path) -> list[Path]:
    """Hugging Face's `save_to_disk` lists its parts. The other Arrow files there are caches."""
    with reading(state), state.open("rb") as file:
        if b'"_data_files"' not in (data := file.read(_MOST_STATE_BYTES)):
            return []
        return [state.with_name(each["filename"]) for each in json.loads(data)["_data_files"]]


def _keys(folder: Path, file: Path) -> tuple[tuple[str, str], ...]:
    """Returns the columns that a partitioned table keeps in folders' names, as in `year=2024`."""
    pairs = (name.partition("=") for name in file.relative_to(folder).parent.parts)
    return tuple((unquote(key), unquote(value)) for key, equals, value in pairs if equals)

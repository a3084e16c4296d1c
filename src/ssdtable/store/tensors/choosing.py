"""From the paths and names that a user gives to the tensors that they mean, in row order."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store.files import PathLike, checked_path
from ssdtable.store.tensors import headers
from ssdtable.store.tensors.headers import Tensor
from ssdtable.store.tensors.problems import bad, listing, option, reading

Paths = PathLike | Iterable[PathLike]
Wanted = str | Sequence[str] | None

_INDEX = ".safetensors.index.json"


def path_list(argument: str, paths: Paths) -> list[Path]:
    """Checks a user's path or list of paths, and makes them absolute."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Iterable):
        raise InvalidTypeError(f"{argument} must be a path or a list of paths, not {paths!r}")
    return list(map(absolute, given))


def absolute(path: PathLike) -> Path:
    """A link to a file keeps its name, and so its extension, as in the Hugging Face cache."""
    resolved = checked_path(path)
    return resolved if resolved.is_dir() else checked_path(Path(path).parent) / Path(path).name


def natural_order(name: object) -> list[Any]:
    """Returns a key by which part-2 comes before part-10."""
    return [int(s) if i % 2 else s for i, s in enumerate(re.split("([0-9]+)", str(name)))]


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(_INDEX)


def is_pattern(wanted: Wanted) -> bool:
    return isinstance(wanted, str) and "*" in wanted


def describe(names: Sequence[str | None]) -> str:
    """Says which tensors were taken, unless they have no names."""
    if names[0] is None:
        return ""
    if len(set(names)) == 1:
        return f'tensor "{names[0]}"'
    return f'{len(names)} tensors, from "{names[0]}" to "{names[-1]}"'


def choose_tensor(path: Path, shapes: Mapping[str, Sequence[int]], wanted: str | None) -> str:
    """Returns the name `wanted` once it is checked, or by default that of the only matrix."""
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    if wanted in matrices or (wanted is None and len(matrices) == 1):
        return wanted or matrices[0]
    if wanted and wanted in shapes:
        raise bad(path, f'tensor "{wanted}" has shape {tuple(shapes[wanted])}; it must be 2-D')
    largest = sorted(matrices or shapes, key=lambda name: -max(shapes[name], default=0))
    found = listing([f"{name} {tuple(shapes[name])}" for name in largest])
    if not matrices:
        raise bad(path, f"it has no 2-D tensor; its tensors are {found}")
    problem = "it has several 2-D tensors" if wanted is None else f'it has no tensor "{wanted}"'
    raise bad(path, f"{problem}; choose with {option('tensor')} from {found}")


def find_tensors(paths: Sequence[Path], wanted: Wanted) -> list[Tensor]:
    """Returns the matrices that `wanted` names in these files, models' indexes or folders.

    A single name, or none, takes a tensor from each path that has it, in the order of the paths.
    """
    if not paths:
        raise InvalidValueError("no file was given")
    if wanted is None:
        return [tensor for path in paths for tensor in _only_matrix(path)]
    groups = [_tensors_at(path, wanted) for path in paths]
    everything = [tensor for group in groups for tensor in group]
    if not isinstance(wanted, str):
        return _each_once(paths[0], everything, wanted)
    if is_pattern(wanted):
        names = sorted(_matches(wanted, {each.name for each in everything}), key=natural_order)
        _check_no_gap(paths[0], names)
        return _each_once(paths[0], everything, names or [wanted])
    found = [
        tensor
        for path, group in zip(paths, groups, strict=True)
        if any(each.name == wanted for each in group)
        for tensor in _each_once(path, group, [wanted])
    ]
    return found or _each_once(paths[0], everything, [wanted])


def _matches(wanted: str | Sequence[str], names: Iterable[str | None]) -> set[str]:
    known = {name for name in names if name is not None}
    if not isinstance(wanted, str):
        return known.intersection(wanted)
    if wanted in known:
        return {wanted}
    return set(filter(re.compile(".*".join(map(re.escape, wanted.split("*")))).fullmatch, known))


def _check_no_gap(where: Path, names: Sequence[str]) -> None:
    """If names count up by one and then skip, a part is missing, and later rows would shift."""
    steps = {}
    for pair in pairwise(names):
        parts = zip(*map(natural_order, pair), strict=False)
        changes = [(old, new) for old, new in parts if old != new]
        if len(changes) == 1 and isinstance(changes[0][0], int):
            steps[pair] = changes[0][1] - changes[0][0]
    if 1 in steps.values() and (gaps := [pair for pair, step in steps.items() if step > 1]):
        problem = 'no tensor comes between "{}" and "{}", so a file may be missing'.format(*gaps[0])
        raise bad(where, f"{problem}; if none is, give FromFiles a list of the names")


def _only_matrix(path: Path) -> list[Tensor]:
    """npy files have one array each, so a folder of them gives them all."""
    tensors = _tensors_at(path, None)
    if tensors and all(each.name is None for each in tensors):
        return tensors
    return _each_once(path, tensors, [choose_tensor(path, _shapes(tensors), None)])


def _shapes(tensors: Sequence[Tensor]) -> dict[str, tuple[int, ...]]:
    return {each.name: each.shape for each in tensors if each.name is not None}


def _each_once(where: Path, tensors: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
    by_name: dict[str | None, list[Tensor]] = {}
    for tensor in tensors:
        by_name.setdefault(tensor.name, []).append(tensor)
    if None in by_name:
        raise bad(by_name[None][0].path, "its one array has no name, so leave the tensor out")
    for name in names:
        found = by_name.get(name, [])
        if not found or len(found[0].shape) != 2:
            choose_tensor(found[0].path if found else where, _shapes(tensors), name)
        if len(found) > 1:
            both = f"{found[0].path.name} and {found[1].path.name}"
            raise bad(where, f'tensor "{name}" is in both {both}; name the files to load, in order')
    return [by_name[name][0] for name in names]


def _tensors_at(path: Path, wanted: Wanted) -> list[Tensor]:
    with reading(path):
        files = _files_at(path, wanted)
    return [tensor for file in files for tensor in headers.tensors_in(file)]


def _files_at(path: Path, wanted: Wanted) -> list[Path]:
    """Of the files in a model's index, it takes only those with a wanted tensor, if any has one."""
    indexes = sorted(path.glob(f"*{_INDEX}")) if path.is_dir() else [path]
    if indexes and is_index(indexes[0]):
        places = headers.weight_map(indexes[0])
        names = (_matches(wanted, places) if wanted else ()) or places
        return [indexes[0].with_name(file) for file in sorted({places[name] for name in names})]
    if not path.is_dir():
        return [path]
    for suffix in (".safetensors", ".npy"):
        if files := [file for file in path.glob("[!.]*") if file.suffix.lower() == suffix]:
            return sorted(files, key=natural_order)
    raise bad(path, "it is a folder with no safetensors or npy files; name the files")

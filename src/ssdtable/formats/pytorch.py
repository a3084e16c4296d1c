"""What `torch.save` writes. torch finds the tensors, weights only, and reads none of their data.

`mmap=True` would not do: its private, writable mapping is refused for a file larger than memory.
"""

import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from ssdtable.formats.matrix import Matrix, named_dtype, tensor_account
from ssdtable.formats.source import Choices, Source
from ssdtable.store.tensors.choosing import choose_tensor
from ssdtable.store.tensors.problems import bad

_AGAIN = "load it with torch, and save its tensors again"
_SAFE_PROTOCOL = 2
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of a name and of an extra field


def _entries(saved: object, name: str) -> Iterator[tuple[str, Tensor | Sized]]:
    """Yields the tensors, and any list or dict of plain values, which may be a vocabulary."""
    if isinstance(saved, Tensor):
        yield name or "tensor", saved
    elif isinstance(saved, Mapping | list | tuple):
        if all(
            isinstance(v, str | int)
            for v in (saved.values() if isinstance(saved, Mapping) else saved)
        ):
            yield name, saved
            return
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _entries(value, f"{name}.{key}" if name else str(key))


def _protocol(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            head = file.read(2)
    return head[1] if head.startswith(pickle.PROTO) else 1


def _members(path: Path) -> dict[int, int]:
    """Checks the archive, and gives each member's size by the offset of its data."""
    with path.open("rb") as file:
        archive, sizes = zipfile.ZipFile(file), {}
        for member in archive.infolist():
            if "/data/" in member.filename and member.compress_type != zipfile.ZIP_STORED:
                raise bad(path, f"it was compressed after it was saved; {_AGAIN}")
            if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
                raise bad(path, f"it was saved on a big-endian machine; {_AGAIN}")
            file.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            sizes[file.tell() + sum(lengths)] = member.file_size
        return sizes


def open_torch(path: Path, choices: Choices) -> Source:
    sizes = _members(path)
    try:
        with path.open("rb") as file, FakeTensorMode(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            entries = dict(_entries(torch.load(file, "meta", weights_only=True), ""))
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error) and (protocol := _protocol(path)) != _SAFE_PROTOCOL:
            problem = f"it uses pickle protocol {protocol}, which torch's safe loader lacks"
            raise bad(path, f"{problem}; save it again with torch's default protocol") from None
        culprit = "".join(f" ({name})" for name in re.findall(r"GLOBAL (\S+)", str(error))[:1])
        problem = f"it pickles more than tensors{culprit}, and a pickle can run any code"
        raise bad(path, f"{problem}; save a state_dict() alone") from None
    except RuntimeError as error:
        if "not allocated yet" not in str(error):  # torch 2.7 checks a sparse tensor's values
            raise
        raise bad(path, "it has a sparse tensor; save the dense ones alone") from None
    tensors = {key: each for key, each in entries.items() if isinstance(each, Tensor)}
    name = choose_tensor(path, {key: t.shape for key, t in tensors.items()}, choices.tensor)
    tensor = tensors[name]
    storage = tensor.untyped_storage() if tensor.layout is torch.strided else None
    start = getattr(storage, "_checkpoint_offset", None)
    if start is None:
        raise bad(path, f'tensor "{name}" is sparse, quantised or without data')
    # torch works the offset out from how it would have laid the archive out. 2.7 also takes a
    # storage's bytes for its elements.
    size = tensor.untyped_storage().nbytes()
    if sizes.get(start) not in (size, size // tensor.element_size()):
        raise bad(path, f"it was repacked or altered after it was saved; {_AGAIN}")
    dtype = named_dtype(path, str(tensor.dtype).removeprefix("torch."))
    down, across = (stride * dtype.itemsize for stride in tensor.stride())
    offset = start + int(tensor.storage_offset()) * dtype.itemsize
    matrix = Matrix(path, offset, tuple(tensor.shape), dtype, (down, across))
    if matrix.end(len(tensor)) - start > sizes[start]:
        raise bad(path, f'tensor "{name}" claims a shape of {matrix.shape}, and has less data')
    others = {
        key: (each.shape, not each.is_floating_point())
        if isinstance(each, Tensor)
        else ((len(each),), True)
        for key, each in entries.items()
        if key != name and (key in tensors or len(each) == len(tensor))
    }
    return matrix.source(tensor_account(f'tensor "{name}"', len(tensor), others))

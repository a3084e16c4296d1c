"""A sharded table, or one field of its optimizer state, as a value of a `state_dict()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

import torch
from torch import Size, Tensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from ssdtable._sizes import MIB
from ssdtable.cache.device.devices import CPU
from ssdtable.errors import InvalidValueError, UnsupportedError
from ssdtable.nn.window import Window
from ssdtable.store.arrays import pieces

_CHUNK_BYTES = 16 * MIB

Offsets = tuple[int, ...]


class TableTensor(Tensor):
    """It has the whole table's shape, and holds this rank's shards where they are, in the store.

    `torch.distributed.checkpoint` reads and writes them a chunk at a time.
    """

    table: str
    shards: Callable[[], list[tuple[Offsets, Window]]]

    def __new__(
        cls,
        table: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        shards: Callable[[], list[tuple[Offsets, Window]]],
    ) -> TableTensor:
        self: TableTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        self.table, self.shards = table, shards
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _twin(self) -> TableTensor:
        return TableTensor(self.table, tuple(self.shape), self.dtype, self.shards)

    def _chunks(self) -> Iterator[tuple[Offsets, Window]]:
        for (row, *rest), window in self.shards():
            for piece in pieces(len(window), 4 * Size(window.shape[1:]).numel(), _CHUNK_BYTES):
                yield (row + piece.start, *rest), window.rows(piece.start, piece.stop - piece.start)

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, Size(offsets)),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(Size(offsets), window.shape),
                    TensorProperties(self.dtype),
                    self.shape,
                ),
            )
            for offsets, window in self._chunks()
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(Size(at), window.shape) for at, window in self._chunks()]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        row, *rest = index.offset or (0,)
        for (first, *others), window in self.shards():
            if others == rest and first <= row < first + len(window):
                most = max(1, _CHUNK_BYTES // (4 * Size(window.shape[1:]).numel()))
                return window.rows(row - first, min(most, first + len(window) - row))
        raise InvalidValueError(f'this rank has no chunk of table "{self.table}" at {index.offset}')

    def fill_from(self, source: Tensor) -> None:
        """From the whole tensor, or from one whose shards on this rank cover ours."""
        if source.shape != self.shape:
            raise InvalidValueError(
                f'table "{self.table}" has shape {tuple(self.shape)}, not {tuple(source.shape)}'
            )
        given, copies = _local_shards(source), []
        for offsets, window in self.shards():
            overlaps = [_overlap(offsets, window, *each) for each in given]
            if sum(target.numel() for target, _ in overlaps) != window.numel():
                raise InvalidValueError(
                    f'table "{self.table}" is sharded otherwise in the state_dict; move it '
                    "through torch.distributed.checkpoint"
                )
            copies += [(to, origin) for to, origin in overlaps if not to.is_same(origin)]
        for target, origin in copies:
            target.copy_(origin)

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f'table "{self.table}" is on SSD, and cannot be copied to memory as torch.save and '
            "async_save would; use ssdtable.torchrec.save, or torch.distributed.checkpoint.save"
        )

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._refuse()

    def __deepcopy__(self, memo: object) -> NoReturn:
        self._refuse()

    def untyped_storage(self) -> NoReturn:
        self._refuse()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f'<table "{self.table}", sharded on SSD: {tuple(self.shape)}, {self.dtype}>'

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = args[0]
        if isinstance(self, cls) and op is torch.ops.aten.detach.default:
            return self._twin()
        flat = torch.utils._pytree.tree_leaves((args, kwargs))
        return next(each for each in flat if isinstance(each, TableTensor))._refuse()  # noqa: SLF001

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        self.fill_from(other)
        return self


class VirtualTensor(TableTensor):
    """It only stands for a table of raw ids, whose rows have no place in a dense tensor."""

    identity: object  # equal for tensors that stand for the same values

    def __new__(cls, table: str, dim: int, dtype: torch.dtype, identity: object) -> VirtualTensor:
        def refuse() -> NoReturn:
            raise UnsupportedError(
                f'table "{table}" is virtual, so it has no dense form for a state_dict or '
                "torch.distributed.checkpoint; use ssdtable.torchrec.save and restore"
            )

        self = cast("VirtualTensor", super().__new__(cls, table, (0, dim), dtype, refuse))
        self.identity = identity
        return self

    def _twin(self) -> TableTensor:
        return VirtualTensor(self.table, self.shape[1], self.dtype, self.identity)

    def fill_from(self, source: Tensor) -> None:
        if not (isinstance(source, VirtualTensor) and source.identity == self.identity):
            self.shards()


def _local_shards(tensor: Tensor) -> list[tuple[Offsets, Any]]:
    if isinstance(tensor, TableTensor):
        return list(tensor.shards())
    if isinstance(tensor, ShardedTensor):
        return [(tuple(each.metadata.shard_offsets), each.tensor) for each in tensor.local_shards()]
    return [((0,) * tensor.dim(), tensor)]


def _overlap(ours: Offsets, target: Any, theirs: Offsets, origin: Tensor) -> tuple[Window, Tensor]:
    for dim, (here, there) in enumerate(zip(ours, theirs, strict=True)):
        start = max(here, there)
        count = max(0, min(here + target.shape[dim], there + origin.shape[dim]) - start)
        target = target.narrow(dim, start - here if count else 0, count)
        origin = origin.narrow(dim, start - there if count else 0, count)
    return target, origin

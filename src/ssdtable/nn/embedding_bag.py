"""The counterpart of `torch.nn.EmbeddingBag`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ssdtable._eager import eager
from ssdtable.cache.device.devices import Device
from ssdtable.nn.lookups import checked_mode
from ssdtable.nn.single_table import SingleTable, TableOptions, TorchArguments, pretrained, twin_of
from ssdtable.runtime.batch import Batch

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class EmbeddingBag(SingleTable):
    """Pools bags of rows. It takes the arguments of `torch.nn.EmbeddingBag`.

    `dtype` is that of the stored rows, and `sparse` has no effect. The keyword `optimizer` is
    required. The base classes `TableModule` and `SingleTable` describe it and the other keywords,
    such as `path` and `cache`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        self.mode = checked_mode(mode, scale_grad_by_freq)
        self.include_last_offset = bool(include_last_offset)
        given = TorchArguments(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq,
            sparse, _weight, device, dtype,
        )  # fmt: skip
        super().__init__(given, mode == "mean", options)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[TableOptions],
    ) -> Self:
        """Returns a bag whose table is a copy of `embeddings`: see `Embedding.from_pretrained`."""
        weight = pretrained(embeddings, freeze, options)
        rows, dim = weight.shape
        return cls(
            rows, dim, max_norm, norm_type, scale_grad_by_freq, mode, sparse, weight,
            include_last_offset, padding_idx, device, dtype, **options,
        )  # fmt: skip

    @classmethod
    def tied_to(
        cls, module: SingleTable, mode: str = "mean", include_last_offset: bool = False
    ) -> Self:
        """Returns a bag that pools the rows of another module's table: see `Embedding.tied_to`."""
        bag = twin_of(module, cls)
        bag.mode = checked_mode(mode, bag.scale_grad_by_freq)
        bag.include_last_offset = bool(include_last_offset)
        return bag

    @eager
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns `[bags, dim]`, given `[N]` ids and `offsets`, or `[bags, length]` ids alone."""
        lookups, closed = self._lookups(self), self.include_last_offset
        return self._cast(lookups.bags(input, offsets, per_sample_weights, self.mode, closed))

    def _upcoming(self, input: Tensor, offsets: Any = None, *others: Any, **named: Any) -> Batch:
        lookups = self._lookups(self)
        return lookups.upcoming_bags(input, offsets, self.mode, self.include_last_offset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

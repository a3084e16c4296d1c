"""The counterpart of `torch.nn.Embedding`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ssdtable._eager import eager
from ssdtable.cache.device.devices import Device
from ssdtable.nn.single_table import SingleTable, TableOptions, TorchArguments, pretrained, twin_of
from ssdtable.runtime.batch import Batch

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Embedding(SingleTable):
    """Looks rows up by id. It takes the arguments of `torch.nn.Embedding`.

    `dtype` is that of the stored rows, and `sparse` has no effect. The keyword `optimizer` is
    required. The base classes `TableModule` and `SingleTable` describe it and the other keywords,
    such as `path` and `cache`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        given = TorchArguments(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq,
            sparse, _weight, device, dtype,
        )  # fmt: skip
        super().__init__(given, None, options)
        if _freeze:
            self.requires_grad_(False)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[TableOptions],
    ) -> Self:
        """Returns a module whose table is a copy of `embeddings`, which is `[rows, dim]`.

        The table is frozen unless you pass `freeze=False` and an `optimizer`. If it has stored rows
        already, that is an error unless you pass `overwrite=True`. Copying takes bounded memory.
        """
        weight = pretrained(embeddings, freeze, options)
        rows, dim = weight.shape
        return cls(
            rows, dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, weight,
            freeze, device, dtype, **options,
        )  # fmt: skip

    @classmethod
    def tied_to(cls, module: SingleTable) -> Self:
        """Returns a module that looks rows up in the table of another, such as a bag.

        The two have one cache and one optimizer, and are frozen together. Closing or moving one
        does the same to the other.
        """
        return twin_of(module, cls)

    @eager
    def forward(self, input: Tensor) -> Tensor:
        """Returns the row of each id in `input`, as `[*input.shape, dim]`."""
        return self._cast(self._lookups(self).rows(input))

    def _upcoming(self, input: Tensor, *others: Any, **named: Any) -> Batch:
        return self._lookups(self).upcoming_rows(input)

"""The counterpart of `torch.nn.Embedding`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ssdtable.cache.devices import Device
from ssdtable.nn.batch import Batch, integers
from ssdtable.nn.single_table import SingleTable, TableOptions, TorchArguments, pretrained

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Embedding(SingleTable):
    """Looks rows up by id. It takes the arguments of `torch.nn.Embedding`, and the keywords of
    `SingleTable` and `TableModule`. `dtype` is the stored one; `sparse` has no effect.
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
        self.requires_grad_(not _freeze)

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
        """Copies `[rows, dim]` weights into a table that has no stored rows, in bounded memory."""
        weight = pretrained(embeddings, freeze, options)
        rows, dim = weight.shape
        return cls(
            rows, dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, weight,
            freeze, device, dtype, **options,
        )  # fmt: skip

    def forward(self, input: Tensor) -> Tensor:
        """`[*input.shape, dim]`."""
        ids = integers("input", input)
        if self.padding_idx is None:
            rows = self._look_up(Batch.of_one_bag(ids))
            return rows.view(*ids.shape, self.embedding_dim)
        # The padding row is read outside the graph, so that no step or decay touches it.
        flat = ids.view(-1)
        kept = (flat != self.padding_idx).nonzero().view(-1)
        rows = self._look_up(Batch.of_one_bag(flat[kept]))
        if len(kept) < len(flat):
            with torch.no_grad():
                padding = self._look_up(Batch.of_one_bag(flat.new_tensor(self.padding_idx)))
            rows = padding.expand(len(flat), -1).index_copy(0, self._bring(kept), rows)
        return rows.view(*ids.shape, self.embedding_dim)

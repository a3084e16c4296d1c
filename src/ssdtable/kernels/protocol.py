"""What a kernel backend does. Plans are described in csrc/kernels/lookup.h."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ssdtable._core import Lookup, Optimizer, TableStep, Transposed
from ssdtable.cache.arena import Arena


class Kernels(Protocol):
    """Tensors are contiguous float32. A plan's rows have been staged in `arena`.

    A backend's results do not depend on the slots or on the number of threads.
    """

    name: str

    def pool(self, arena: Arena, lookup: Lookup, out: Tensor) -> None:
        """Writes each bag's vector to its place in `out`."""

    def weight_gradients(self, arena: Arena, lookup: Lookup, gradient: Tensor) -> Tensor:
        """`[entries]`: the gradients of the per-sample weights, given that of the output."""

    def sum_gradients(
        self, plan: Transposed, gradient: Tensor, dim: int
    ) -> tuple[Tensor, list[float]]:
        """`[rows, dim]`: each row's gradient, given that of the output. Also each table's norm."""

    def update(
        self,
        arena: Arena,
        plan: Transposed,
        gradient: Tensor,
        fused: bool,
        optimizer: Optimizer,
        steps: Sequence[TableStep],
    ) -> None:
        """Steps each row once. `gradient` is the output's if `fused`, else `sum_gradients`'."""

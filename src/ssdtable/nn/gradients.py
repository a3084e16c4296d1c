"""A group's gradient between `backward()` and `step()`.

The rows' gradients are kept here, out of torch's sight. Each table's anchor, a one-element
Parameter, has their 2-norm as its `.grad`. Clipping and unscaling multiply that by a factor, which
is read back and applied to the rows; setting it to None or zero discards them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from ssdtable import _core
from ssdtable.kernels.protocol import Kernels


class Sums(NamedTuple):
    plan: _core.Transposed
    values: Tensor  # [rows, dim]

    def of_table(self, table: int) -> tuple[np.ndarray, Tensor]:
        begin, end = self.plan.rows.starts[table : table + 2]
        return self.plan.rows.ids[begin:end], self.values[begin:end]


class Gradients:
    def __init__(self, anchors: Sequence[Parameter], dim: int, kernels: Kernels) -> None:
        self._anchors = anchors
        self._dim = dim
        self._kernels = kernels
        self._sums: Sums | None = None
        self._norms: list[float | None] = [None] * len(anchors)  # as they were handed to torch

    def _factors(self) -> list[float | None]:
        """What torch has multiplied each table's gradient by; None if it has no gradient."""
        factors: list[float | None] = []
        for anchor, norm in zip(self._anchors, self._norms, strict=True):
            if anchor.grad is None or norm is None:
                factors.append(None)
                continue
            now = anchor.grad.item()
            if now == norm or norm == 0 or (math.isnan(now) and math.isnan(norm)):
                factors.append(1.0)
            else:
                factors.append(now and now / norm)  # zeroing discards a NaN too
        return factors

    def was_discarded(self) -> bool:
        """Whether a finite gradient has been thrown away. GradScaler throws away the others."""
        norms = [norm for norm in self._norms if norm is not None]
        return bool(norms) and all(map(math.isfinite, norms)) and not any(self._factors())

    def add(self, plan: _core.Transposed, gradient: Tensor, active: Sequence[bool]) -> None:
        """Adds the gradients of a batch's rows, given that of its output."""
        factors = self._factors()
        for table, (anchor, norm) in enumerate(zip(self._anchors, self._norms, strict=True)):
            # Zeroing a norm of zero leaves no trace but the tensor's count of changes.
            if norm == 0 and anchor.grad is not None and anchor.grad._version:
                factors[table] = 0.0
        if not any(factors):
            self._sums = None  # before the new buffer is allocated
        values, norms = self._kernels.sum_gradients(plan, gradient, self._dim)
        sums = Sums(plan, values)
        if self._sums:
            sums, norms = self._merge([(self._sums, factors), (sums, [1.0] * len(factors))])
        self._sums = sums
        for table, anchor in enumerate(self._anchors):
            if active[table] or factors[table] is not None:
                anchor.grad = torch.tensor([norms[table]], dtype=anchor.dtype, device=anchor.device)
                self._norms[table] = anchor.grad.item()
            else:
                self._norms[table] = None

    def pending(self) -> tuple[Sums, list[float | None]] | None:
        """The gradient for a step, and each table's factor. As in torch, a step leaves it there."""
        factors = self._factors()
        if self._sums is None or all(factor is None for factor in factors):
            return None
        sizes = np.diff(self._sums.plan.rows.starts)
        if any(size and not factor for size, factor in zip(sizes, factors, strict=True)):
            kept = [1.0 if factor else None for factor in factors]
            return self._merge([(self._sums, kept)])[0], factors
        return self._sums, factors

    def _merge(
        self, parts: Sequence[tuple[Sums, Sequence[float | None]]]
    ) -> tuple[Sums, list[float]]:
        """Sums scaled gradients by treating them as the output's of one unpooled batch."""
        count = len(self._anchors)
        ids, values, offsets = [np.empty(0, np.int64)], [parts[0][0].values[:0]], [0]
        for table in range(count):
            offsets.append(offsets[-1])
            for sums, factors in parts:
                if factor := factors[table]:
                    table_ids, table_values = sums.of_table(table)
                    ids.append(table_ids)
                    values.append(table_values if factor == 1 else table_values * factor)
                    offsets[-1] += len(table_ids)
        tables = [_core.TableFeatures("", None, [_core.Feature(t, 0, False)]) for t in range(count)]
        layout, threads = (
            _core.BatchLayout(tables, count, self._dim, False),
            torch.get_num_threads(),
        )
        lookup = layout.plan(np.concatenate(ids), np.array(offsets), True, None, threads)
        plan = lookup.transpose([True] * count, threads)
        merged, norms = self._kernels.sum_gradients(plan, torch.cat(values), self._dim)
        return Sums(plan, merged), norms

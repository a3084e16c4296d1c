"""The threaded SIMD backend, in csrc/kernels/cpu. It uses as many threads as torch does."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssdtable import _core
from ssdtable.cache.arena import Arena


class CpuKernels:
    """See `protocol.Kernels`."""

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._native = _core.CpuKernels(instruction_set)

    def pool(self, arena: Arena, lookup: _core.Lookup, out: Tensor) -> None:
        self._native.pool(arena.native, lookup, out.numpy(), torch.get_num_threads())

    def weight_gradients(self, arena: Arena, lookup: _core.Lookup, gradient: Tensor) -> Tensor:
        out = np.empty(len(lookup.entries), np.float32)
        threads = torch.get_num_threads()
        self._native.weight_gradients(arena.native, lookup, gradient.numpy(), out, threads)
        return torch.from_numpy(out)

    def sum_gradients(
        self, plan: _core.Transposed, gradient: Tensor, dim: int
    ) -> tuple[Tensor, list[float]]:
        out = np.empty((len(plan.rows), dim), np.float32)
        norms = self._native.sum_gradients(plan, gradient.numpy(), out, torch.get_num_threads())
        return torch.from_numpy(out), norms

    def update(
        self,
        arena: Arena,
        plan: _core.Transposed,
        gradient: Tensor,
        fused: bool,
        optimizer: _core.Optimizer,
        steps: Sequence[_core.TableStep],
    ) -> None:
        threads = torch.get_num_threads()
        self._native.update(arena.native, plan, gradient.numpy(), fused, optimizer, steps, threads)

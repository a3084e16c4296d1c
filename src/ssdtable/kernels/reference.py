"""The backend in plain torch operations, which the others are tested against."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, from_numpy

from ssdtable._core import Lookup, Optimizer, TableStep, Transposed
from ssdtable.cache.arena import Arena
from ssdtable.kernels.rounding import round_stochastically


class ReferenceKernels:
    """See `protocol.Kernels`."""

    name = "reference"

    def pool(self, arena: Arena, lookup: Lookup, out: Tensor) -> None:
        rows = _entry_rows(arena, lookup)
        if len(lookup.weights):
            rows = rows * from_numpy(lookup.weights)[:, None]
        pooled = _sum_segments(rows, from_numpy(lookup.offsets))
        if len(lookup.divisors):
            pooled /= from_numpy(lookup.divisors)[:, None]
        out.view(-1)[_places(from_numpy(lookup.targets), rows.shape[1])] = pooled

    def weight_gradients(self, arena: Arena, lookup: Lookup, gradient: Tensor) -> Tensor:
        rows = _entry_rows(arena, lookup)
        bags = torch.repeat_interleave(from_numpy(lookup.offsets).diff())
        places = _places(from_numpy(lookup.targets)[bags], rows.shape[1])
        products = (rows * gradient.view(-1)[places]).sum(1)
        return products / from_numpy(lookup.divisors)[bags] if len(lookup.divisors) else products

    def sum_gradients(
        self, plan: Transposed, gradient: Tensor, dim: int
    ) -> tuple[Tensor, list[float]]:
        terms = gradient.view(-1)[_places(from_numpy(plan.sources), dim)]
        if len(plan.scales):
            terms *= from_numpy(plan.scales)[:, None]
        sums = _sum_segments(terms, from_numpy(plan.offsets))
        return sums, [float(sums[a:b].double().norm()) for a, b in pairwise(plan.rows.starts)]

    def update(
        self,
        arena: Arena,
        plan: Transposed,
        gradient: Tensor,
        fused: bool,
        optimizer: Optimizer,
        steps: Sequence[TableStep],
    ) -> None:
        sums = self.sum_gradients(plan, gradient, arena.rows.shape[1])[0] if fused else gradient
        for (begin, end), step in zip(pairwise(plan.rows.starts), steps, strict=True):
            if begin == end:
                continue
            slots = from_numpy(plan.rows.slots[begin:end]).long()
            rows, state = arena.rows[slots].float(), arena.state[slots]
            g = (sums[begin:end] * step.scale).clamp(-step.max_gradient, step.max_gradient)
            if step.l2:
                g += rows * step.l2
            rows = rows * step.shrink - _RULES[optimizer](step, g, state)
            ids = from_numpy(plan.rows.ids[begin:end])
            arena.rows[slots] = round_stochastically(rows, arena.rows.dtype, ids, step)
            arena.state[slots] = state


def _entry_rows(arena: Arena, lookup: Lookup) -> Tensor:
    return arena.rows[from_numpy(lookup.rows.slots[lookup.entries]).long()].float()


def _places(starts: Tensor, dim: int) -> Tensor:
    return starts[:, None] + torch.arange(dim, device=starts.device)


def _sum_segments(terms: Tensor, offsets: Tensor) -> Tensor:
    sums = terms.new_zeros(len(offsets) - 1, terms.shape[1])
    return sums.index_add_(0, torch.repeat_interleave(offsets.diff()), terms)


# Each rule updates `state` in place, and returns what to subtract from the rows.


def _sgd(step: TableStep, g: Tensor, state: Tensor) -> Tensor:
    return g * step.rate


def _adagrad(step: TableStep, g: Tensor, state: Tensor) -> Tensor:
    state += g * g
    return g / (state.sqrt() + step.eps) * step.rate


def _rowwise_adagrad(step: TableStep, g: Tensor, state: Tensor) -> Tensor:
    state += (g * g).mean(1, keepdim=True)
    return g / (state.sqrt() + step.eps) * step.rate


def _adam(step: TableStep, g: Tensor, state: Tensor) -> Tensor:
    return _moments(step, g, g * g, state)


def _partial_rowwise_adam(step: TableStep, g: Tensor, state: Tensor) -> Tensor:
    return _moments(step, g, (g * g).mean(1, keepdim=True), state)


def _moments(step: TableStep, g: Tensor, squared: Tensor, state: Tensor) -> Tensor:
    mean, square = state[:, : g.shape[1]], state[:, g.shape[1] :]
    mean += (g - mean) * step.mean_gain
    square += (squared - square) * step.square_gain
    return mean / (square.sqrt() + step.eps) * step.rate


_RULES = {
    Optimizer.sgd: _sgd,
    Optimizer.adagrad: _adagrad,
    Optimizer.rowwise_adagrad: _rowwise_adagrad,
    Optimizer.adam: _adam,
    Optimizer.partial_rowwise_adam: _partial_rowwise_adam,
}

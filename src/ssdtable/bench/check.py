"""A short comparison of every kernel with the reference, on one device."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from ssdtable import optim
from ssdtable.nn import EmbeddingTables
from ssdtable.optim.rules import RULES
from ssdtable.store import Normal, Store, Table
from ssdtable.store.table import DTYPES

# Widths that take the scalar path, part of a warp, and a warp more than once.
_TABLES = [
    Table(f"{dtype}-{dim}", 3000, dim, dtype, Normal(0, 0.1))
    for dtype, dim in product(DTYPES, (3, 16, 200))
]
_BAGS, _BAG_SIZE = 40, 8

Results = dict[str, list[tuple[Tensor, float]]]  # by kernel: values, each with a tolerance


def differences(device: torch.device, kernels: str) -> Iterator[tuple[str, bool]]:
    """Yields each kernel's name, and whether it gave other results than the reference."""
    differs: dict[str, bool] = {}
    for rule in RULES:
        found, expected = (_train(device, name, rule) for name in (kernels, "reference"))
        for name, results in found.items():
            differs[name] = differs.get(name, False) or not all(
                torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance)
                for (ours, tolerance), (theirs, _) in zip(results, expected[name], strict=True)
            )
    yield from differs.items()


def _tolerance(table: Table) -> float:
    """A rounding may go either way."""
    return max(1e-4, 3.8 * torch.finfo(getattr(torch, table.dtype)).eps)


def _train(device: torch.device, kernels: str, rule: type[optim.Optimizer]) -> Results:
    generator, count = torch.Generator().manual_seed(0), len(_TABLES) * _BAGS * _BAG_SIZE
    ids = (torch.rand(count, generator=generator) ** 16 * 3000).long()  # with one very hot row
    weights = torch.rand(count, generator=generator).to(device).requires_grad_()
    optimizer = rule(0.1, **({} if rule is optim.SGD else {"eps": 0.01}))  # type: ignore[arg-type]
    with Store.create(None) as store:
        module = EmbeddingTables(
            _TABLES, mode="mean", store=store, optimizer=optimizer, device=device, kernels=kernels
        )
        out = module(ids, torch.arange(0, count + 1, _BAG_SIZE), weights)
        out.backward(torch.randn(out.shape, generator=generator).to(device))
        norms = torch.cat(
            [anchor.grad for anchor in module.parameters() if anchor.grad is not None]
        )
        rows = [torch.from_numpy(store.read(table.name, ids)) for table in _TABLES]
        optimizer.step()
        updated = [
            (torch.from_numpy(store.read(table.name, ids)), _tolerance(table)) for table in _TABLES
        ]
        module.close(commit=False)
    assert weights.grad is not None
    return {
        "staging": [(each, 0.0) for each in rows],
        "pooling": [(out.detach().cpu(), 1e-5)],
        "weights' gradient": [(weights.grad.cpu(), 1e-4)],
        "rows' gradient": [(norms.cpu(), 1e-4)],
        rule.__name__: updated,
    }

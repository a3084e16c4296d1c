"""Builds a model that was written for torch's own tables, and takes its first step."""

import time
from pathlib import Path

import torch
from torch import nn

import ssdtable
from benchmarks.isolated import peak_memory_mib
from ssdtable.optim import SGD


class TwoTowers(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.users = nn.Embedding(rows, 64, sparse=True)
        self.items = nn.Embedding(rows, 64, sparse=True)
        for table in (self.users, self.items):
            nn.init.xavier_normal_(table.weight)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return (self.users(users) * self.items.weight[items]).sum(1)


def first_step(rows: int, path: Path | None) -> tuple[float, float]:
    """Returns the seconds, and the process's peak MiB. Without a path, the model is in memory."""
    start = time.perf_counter()
    optimizer: torch.optim.Optimizer
    if path:
        model = ssdtable.offload(lambda: TwoTowers(rows), path, optimizer=(optimizer := SGD()))
    else:
        optimizer = torch.optim.SGD((model := TwoTowers(rows)).parameters())
    model(*torch.randint(rows, (2, 4096))).sigmoid().mean().backward()
    optimizer.step()
    elapsed = time.perf_counter() - start
    if path:
        ssdtable.store_of(model).close()
    return elapsed, peak_memory_mib()

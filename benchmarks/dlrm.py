"""The dense part of a DLRM with 26 tables at dim 128."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ssdtable.bench.workload import Batch


def mlp(*widths: int) -> nn.Module:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Dlrm(nn.Module):
    def __init__(self, embeddings: nn.Module, batch_size: int, device: str = "cpu") -> None:
        super().__init__()
        torch.manual_seed(0)
        pairs = torch.triu_indices(27, 27, 1).to(device)
        self.pairs = pairs[0] * 27 + pairs[1]
        self.bottom = mlp(13, 512, 256, 128).to(device)
        self.top = mlp(128 + len(self.pairs), 1024, 1024, 512, 256, 1).to(device)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        self.embeddings = embeddings
        self.dense = torch.rand(batch_size, 13).to(device)
        self.labels = torch.rand(batch_size, 1).round().to(device)

    def step(self, batch: Batch) -> Tensor:
        bottom = self.bottom(self.dense).relu()
        vectors = torch.cat([bottom, self.embeddings(*batch)], 1).view(len(bottom), 27, 128)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits = self.top(torch.cat([bottom, products], 1))
        nn.functional.binary_cross_entropy_with_logits(logits, self.labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits.detach()

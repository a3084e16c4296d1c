"""A model with replicated tables, and its twin in memory, for the ranks of a job to train."""

import torch
import torch.distributed as dist

import ssdtable
from ssdtable.optim import Adagrad, combine

ROWS = 20
REPLICATED = {"distributed": "replicated", "cache": "64kB", "io_memory": "8MiB"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding(ROWS, 4)
        self.items = torch.nn.EmbeddingBag(ROWS, 4, mode="sum")
        self.head = torch.nn.Linear(4, 1)

    def forward(self, ids, tables=("users", "items")):
        hidden = torch.ones(len(ids), 4)
        if "users" in tables:
            hidden = hidden * self.users(ids[:, 0])
        if "items" in tables:
            hidden = hidden + self.items(ids)
        return (self.head(hidden) - 1).square().sum()


def build(path, ours, seed=0, **options):
    """Returns the model and its optimizer. With the same seed, both kinds start alike."""
    torch.manual_seed(seed)
    model, settings = Model(), {"lr": 0.1, "initial_accumulator_value": 0.1}
    if not ours:
        return model, torch.optim.Adagrad(model.parameters(), **settings)
    options = REPLICATED | {"optimizer": Adagrad(**settings)} | options
    model = ssdtable.offload(model, path, **options)
    dense = torch.optim.Adagrad(ssdtable.dense_parameters(model), **settings)
    return model, combine(options["optimizer"], dense)


def batch(step, rank=None):
    """The ranks' batches differ in size, and one in four is empty."""
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(ROWS, (3 * ((step + rank) % 4), 2), generator=generator)


@torch.no_grad()
def values(model):
    ids = torch.arange(ROWS)
    return [model.users(ids), model.items(ids[:, None]), model.head.weight.clone()]


def assert_the_same_on_every_rank(tensors):
    own, everyones = [each.tolist() for each in tensors], [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    assert everyones == [own] * len(everyones)

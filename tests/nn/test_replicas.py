"""Under DistributedDataParallel, with real processes."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ssdtable
from ssdtable.optim import SGD
from tests.support.ranks import on_ranks

WEIGHT = torch.arange(24.0).view(8, 3)


def wrapped(table):
    torch.manual_seed(0)
    return DistributedDataParallel(torch.nn.Sequential(table, torch.nn.Linear(3, 1)))


def scenarios(path):
    ids = torch.tensor([[dist.get_rank()] * (1 + dist.get_rank())])
    options = {"freeze": False, "mode": "sum", "optimizer": SGD(1.0)}
    with ssdtable.EmbeddingBag.from_pretrained(WEIGHT, **options) as table:
        model = wrapped(table)
        with torch.no_grad():
            model(ids)
        for call in (model, table):
            with pytest.raises(RuntimeError, match=r'TorchRec plugin.*distributed="local"'):
                call(ids)

    with ssdtable.EmbeddingBag.from_pretrained(WEIGHT, distributed="local", **options) as table:
        model = wrapped(table)
        for _ in range(3):
            (model(ids) * (1 + dist.get_rank())).backward()
            table.optimizer.step()
            model.zero_grad()
        change = 3 * (1 + dist.get_rank()) ** 2 * model.module[1].weight[0]
        torch.testing.assert_close(table.read(ids[0, 0]), WEIGHT[ids[0, 0]] - change)

    with ssdtable.EmbeddingBag(8, 3, path=path, optimizer=None) as table:
        (model := wrapped(table))(ids).backward()
        torch.testing.assert_close(model.module[1].weight.grad[0], WEIGHT[:2].mean(0))


def test_training_is_refused_unless_local_and_frozen_tables_share_a_store(path):
    ssdtable.EmbeddingBag.from_pretrained(WEIGHT, path=path).close()
    assert on_ranks(2, scenarios, path) == [None, None]

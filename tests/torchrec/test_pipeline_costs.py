"""What a step of the plugin's pipeline launches and waits for, on the stand-in for a GPU."""

import pytest
import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward

from ssdtable import torchrec as plugin
from ssdtable.runtime.trainer import Trainer
from ssdtable.torchrec import collection, kernel, sharding
from tests.support import recommender as r
from tests.support.ranks import on_ranks

pytest.importorskip("ssdtable._cuda_emulator")

from tests.support import costs, stand_in


class TwoGroups(torch.nn.Module):
    def __init__(self):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(4, 8, name, feature_names=[name], pooling=pooling)
            for name, pooling in zip(
                "abc", [r.PoolingType.SUM, r.PoolingType.MEAN] * 2, strict=False
            )
        ]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.scale = torch.nn.Parameter(torch.ones(1))
        _apply_optimizer_in_backward(torch.optim.SGD, self.bags.parameters(), {"lr": 0.1})

    def forward(self, batch):
        loss = (self.bags(batch.plain).values() * self.scale).sum()
        return loss, loss.detach()


def pipeline_costs(path):
    """TorchRec does not know the stand-in, so each batch moves there after its distribution.

    Returns what the tables' calls cost in each step.
    """
    stand_in.install()
    model = plugin.shard(TwoGroups(), path, cache="1MiB", tables=list("abc"), directory="device")
    for module in sharding.rank_of(model).modules:
        module.to(stand_in.NAME)
    moved, calls = {}, []

    def on_the_device(method):
        def call(self, sparse_features, **named):
            if id(sparse_features) not in moved:
                there = sparse_features.sync().to(torch.device(stand_in.NAME))
                there._offsets = None  # as after a distribution
                moved[id(sparse_features)] = sparse_features, there
            out = method(self, moved[id(sparse_features)][1], **named)
            return out if out is None else out.cpu()

        return call

    def measured(method):
        def call(*arguments):
            before = costs.so_far()
            out = method(*arguments)
            calls.append(costs.since(before))
            return out

        return call

    for name in ("prefetch", "forward"):
        setattr(collection._BagLookup, name, on_the_device(getattr(collection._BagLookup, name)))
        setattr(kernel.Kernel, name, measured(getattr(kernel.Kernel, name)))
    Trainer.backward = measured(Trainer.backward)

    def batch(size):
        lengths = torch.full((3 * size,), 2)
        features = torchrec.KeyedJaggedTensor(
            list("abc"), torch.arange(6 * size) % 4, None, lengths
        )
        return r.Batch(features, features)

    pipeline, steps = plugin.TrainPipeline(model, r.dense_optimizer(model), r.device()), []
    batches = map(batch, [40] * 13 + [400] * 6)
    for _ in range(16):
        pipeline.progress(batches)
        stand_in.work_so_far()()
        steps.append(costs.Costs(*map(sum, zip(*calls, strict=True))))
        assert len(calls) >= 2 * 3
        calls.clear()
    return steps


def test_a_cached_step_of_the_pipeline_waits_for_nothing(path):
    (steps,) = on_ranks(1, pipeline_costs, path)
    small, large = steps[11], steps[-1]
    assert small == large
    assert (large.synchronisations, large.event_waits) == (0, 0)
    assert large.launches < 2 * 80

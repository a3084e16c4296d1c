"""The plugin beside TorchRec's own fused kernel, on one rank."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.planner import ParameterConstraints

from benchmarks import peers
from benchmarks.baseline import EPS, LR
from benchmarks.page import at_most
from benchmarks.rounds import interleave
from ssdtable import torchrec as plugin


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_every_row_cached(benchmark, group, zipf, folder, scale, page):
    tables = zipf.workload.tables
    names = [table.name for table in tables]

    def sharded(on_ssd):
        torch.manual_seed(0)
        configs = [
            torchrec.EmbeddingBagConfig(t.rows, t.dim, t.name, feature_names=[t.name])
            for t in tables
        ]
        return plugin.shard(
            torch.nn.Sequential(torchrec.EmbeddingBagCollection(configs)),
            folder / str(len(on_ssd)),
            tables=on_ssd,
            cache=zipf.workload.table_bytes * 5 // 4,
            constraints={name: ParameterConstraints(["table_wise"]) for name in names},
            fused_params={
                "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
                "learning_rate": LR,
                "eps": EPS,
            },
        )

    def step(model, batch):
        ids, offsets = batch
        out = model(torchrec.KeyedJaggedTensor(names, ids, offsets=offsets))
        columns = out.values() if out.keys() == names else torch.cat([out[n] for n in names], 1)
        columns.backward(zipf.gradient)
        return columns.detach()

    models = {"ssdtable": sharded(names), "stock": sharded([])}
    steps = {name: partial(step, model) for name, model in models.items()}
    peers.check_same_numbers(*zipf.take(1), list(steps.values()))
    batches = zipf.take(scale.steps(20))
    peers.seconds_per_step(steps["ssdtable"], batches)
    misses = [each.lookup_misses for each in plugin.stats(models["ssdtable"])]
    contestants = {name: partial(peers.seconds_per_step, s, batches) for name, s in steps.items()}
    times = interleave(benchmark, 3 * scale.rounds, contestants)
    assert [each.lookup_misses for each in plugin.stats(models["ssdtable"])] == misses
    for model in models.values():
        plugin.close(model, commit=False)
    ratio = times["ssdtable"].median / times["stock"].median
    page.table(
        "torchrec",
        ("Kernel", "ms a step", "Time ÷ the stock kernel's"),
        ("ssdtable", times["ssdtable"].show(1e-3, 1), at_most(ratio, 1.2)),
        ("TorchRec's fused kernel", times["stock"].show(1e-3, 1), ""),
    )

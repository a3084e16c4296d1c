import itertools

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan

from ssdtable import torchrec as plugin
from ssdtable.errors import Error, SsdtableWarning
from tests.support import recommender as r
from tests.support.processes import memory_mib

SHARDINGS = ["table_wise", "row_wise", "column_wise"]


def every_sharding(folder):
    initial = []
    for sharding in SHARDINGS:
        # As in TorchRec, each band of columns would have a row-wise sum of its own.
        rule = torch.optim.Adagrad if sharding == "column_wise" else torchrec.optim.RowWiseAdagrad
        model, reference = r.sharded(r.Model(rule), folder / sharding, sharding), r.Model(rule)
        assert r.train(model, range(60)) == pytest.approx(
            r.train_unsharded(reference, range(60)), abs=1e-5
        )
        torch.testing.assert_close(
            r.whole_tables(model), r.unsharded_tables(reference), atol=1e-5, rtol=0
        )
        stats = plugin.stats(model)
        assert all(each.rows_written > each.capacity_rows / 4 for each in stats), stats
        assert sum(each.cache_budget_bytes for each in stats) <= r.CACHE
        plugin.close(model, commit=False)
        model = r.sharded(r.Model(where="meta"), folder / sharding, sharding)
        initial.append(r.whole_tables(model))
        plugin.close(model, commit=False)
    return initial


def test_every_sharding_matches_the_unsharded_model_and_starts_alike(ranks, tmp_path):
    first, *others = itertools.chain(
        *(ranks(size, every_sharding, tmp_path / str(size))[0] for size in (1, 2, 3))
    )
    assert 0.9 * r.ROWS**-0.5 < first["mean"].max() <= r.ROWS**-0.5
    assert not torch.equal(first["mean"], first["shared"])
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def pipelines(folder):
    expected = r.train(r.sharded(r.Model(), folder / "plain"), range(8))
    for kind in (plugin.TrainPipeline, TrainPipelineSparseDist):
        model = r.sharded(r.Model(), folder / kind.__name__, cache="1MiB")
        pipeline = kind(model, r.dense_optimizer(model), r.device())
        batches, losses = map(r.own_batch, range(8)), []
        for _ in range(8):
            dist.all_reduce(loss := pipeline.progress(batches).clone())
            losses.append(loss.item() / 2)
            if len(losses) == 1 and kind is plugin.TrainPipeline:
                stats = plugin.stats(model)  # the second batch's rows have slots already
                assert sum(each.cached_rows - each.distinct for each in stats) > 0
        assert losses == pytest.approx(expected, abs=1e-6)


def test_pipelines_give_the_same_losses_and_ours_reads_ahead(ranks, tmp_path):
    ranks(2, pipelines, tmp_path)


def bags(*sizes, where="meta"):
    configs = [
        torchrec.EmbeddingBagConfig(rows, 64, f"t{i}", feature_names=[f"f{i}"])
        for i, rows in enumerate(sizes)
    ]
    return torch.nn.Sequential(torchrec.EmbeddingBagCollection(configs, device=torch.device(where)))


def features(*ids):
    keys = [f"f{index}" for index in range(len(ids))]
    return torchrec.KeyedJaggedTensor(
        keys, torch.tensor(ids), None, torch.ones(len(ids), dtype=torch.int64)
    ).to(r.device())


def by_hand(path):
    model, params = bags(10), {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 1.0}
    sharders = plugin.sharders(path, cache="1MiB", fused_params=params)
    placed = {"t0": sharding_plan.table_wise(1, compute_kernel="customized_kernel")}
    layout = sharding_plan.construct_module_sharding_plan(
        model[0], placed, sharders[0], device_type=r.device().type
    )
    model = DistributedModelParallel(
        model, device=r.device(), plan=ShardingPlan({"0": layout}), sharders=sharders
    )
    optimizer = model.fused_optimizer
    assert list(optimizer.params) == ["0.embedding_bags.t0.weight"] * dist.get_rank()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if optimizer.params else None
    first = model(features(3)).values().detach()
    for _ in range(3):
        model(features(3)).values().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    torch.testing.assert_close(model(features(3)).values(), first - 1.75)


def test_a_plain_distributed_model_parallel_with_fused_params_and_a_scheduler(ranks, path):
    ranks(2, by_hand, path)


def variable_batches(folder):
    def outputs(tables):
        torch.manual_seed(0)
        constraints = {name: r.ParameterConstraints(["table_wise"]) for name in ("t0", "t1", "t2")}
        model = plugin.shard(
            bags(9, 9, 9, where="cpu"),
            folder / str(len(tables)),
            tables=tables,
            constraints=constraints,
        )
        inverse = torch.tensor([[0, 0, 0], [0, 1, 0], [2, 1, 0]])
        batch = torchrec.KeyedJaggedTensor(
            ["f0", "f1", "f2"], torch.arange(7), lengths=torch.tensor([2, 1, 1, 0, 1, 2]),
            stride_per_key_per_rank=[[1], [2], [3]], inverse_indices=(["f0", "f1", "f2"], inverse),
        ).to(r.device())  # fmt: skip
        model(batch).values().square().sum().backward()
        return model(batch).to_dict()

    torch.testing.assert_close(outputs(["t0", "t2"]), outputs([]))


def test_a_batch_size_for_each_feature(ranks, tmp_path):
    ranks(1, variable_batches, tmp_path)


def planning(folder):
    def kernels(model):
        return [table.compute_kernel for table in model.plan.plan["0"].values()]

    with pytest.warns(SsdtableWarning, match="rows never trained take no space"):
        model = plugin.shard(bags(2**42, 100, 2**32), folder / "a", cache="64MiB")
    assert [kernel == "customized_kernel" for kernel in kernels(model)] == [True, False, True]
    for step in range(20):
        model(features(2**41 + step, 5, 2**32 - 1 - step)).values().sum().backward()
    peak = memory_mib("VmHWM")

    small = plugin.shard(
        bags(10**5, 4 * 10**5), folder / "b", cache="1MiB", memory="40MiB", bulk_init=True
    )
    assert kernels(small) == ["fused", "customized_kernel"]
    small(features(1, 399_999 * dist.get_rank()))
    assert plugin.stats(small)[0].rows_read == 1
    for options, message in (
        ({"bulk_init": True}, "needs .* of disk"),
        ({"ssd_cap": "1TB"}, "no plan fits"),
        ({"tables": ["t9"]}, 'names "t9"'),
        ({"cash": 1}, "cash= is not an argument"),
    ):
        with pytest.raises(Error, match=message):
            plugin.shard(bags(2**42), folder / "c", **options)
    return peak


def test_huge_tables_are_planned_onto_ssd_and_train_in_little_memory(ranks, tmp_path):
    peaks = ranks(2, planning, tmp_path)
    assert torch.cuda.is_available() or max(peaks) < 1024

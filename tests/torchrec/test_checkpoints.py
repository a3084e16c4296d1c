import io
import os
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from ssdtable import FromFiles, Store, Table
from ssdtable import torchrec as plugin
from ssdtable.errors import Error
from ssdtable.torchrec.records import Records
from tests.support import recommender as r
from tests.support.processes import memory_mib
from tests.support.stores import stored
from tests.torchrec.test_training import bags, features

BEFORE, AFTER = range(15), range(15, 30)


def save_and_go_on(path, sharding, rule):
    model = r.sharded(r.Model(rule), path, sharding)
    assert plugin.restore(model) is None
    r.train(model, BEFORE)
    plugin.save(model, "half", extra={"step": 15})
    tables, losses = r.whole_tables(model), r.train(model, AFTER)
    assert plugin.restore(model, "half") == {"step": 15}
    assert r.train(model, AFTER) == losses
    plugin.close(model, commit=False)
    return tables, losses


def resume(path, shardings, rule):
    with pytest.raises(Error, match=r"has stored rows.*reopen=True.*overwrite=True"):
        r.sharded(r.Model(rule), path)
    results = []
    for sharding in shardings:
        model = r.sharded(r.Model(rule, "meta"), path, sharding)
        tables = r.whole_tables(model)
        assert plugin.restore(model) == {"step": 15}
        results.append((tables, r.train(model, AFTER)))
        plugin.close(model, commit=False)
    return results


def for_each(function, cases):
    """Runs several cases in one group of ranks."""
    return [function(*case) for case in cases]


def test_saved_at_two_ranks_it_resumes_at_one_and_three(ranks, tmp_path):
    rules = [torch.optim.Adagrad, torchrec.optim.RowWiseAdagrad]
    paths, saved = [tmp_path / rule.__name__ for rule in rules], ["column_wise", "row_wise"]
    resumed = [["row_wise", "column_wise"], ["table_wise", "row_wise"]]
    wanted = ranks(2, for_each, save_and_go_on, list(zip(paths, saved, rules, strict=True)))[0]
    for size in (1, 3):
        found = ranks(size, for_each, resume, list(zip(paths, resumed, rules, strict=True)))[0]
        for expected, results in zip(wanted, found, strict=True):
            for tables, losses in results:
                torch.testing.assert_close(tables, expected[0], rtol=0, atol=0)
                assert losses == pytest.approx(expected[1], abs=1e-5)
    for path, expected in zip(paths, wanted, strict=True):
        plugin.merge(path, path / "merged")
        with Store.open(path / "merged", True) as store:
            rows = {n: torch.from_numpy(store.read(n, range(r.ROWS))) for n in store.tables}
            assert store._space.catalog["mean"].step == 15
        torch.testing.assert_close(rows, expected[0], rtol=0, atol=0)


def die_while_saving(path, point):
    model = r.sharded(r.Model(), path, reopen=True)
    if not plugin.restore(model):
        r.train(model, BEFORE)
        plugin.save(model, extra={"losses": None})
    losses = r.train(model, AFTER)
    if point is None:
        plugin.save(model, keep=1)
        return losses
    owner, name, victim = {
        "snapshot": (Store, "snapshot", 1),
        "files": (dcp.state_dict_saver, "save", 1),
        "record": (Records, "finish", 0),
    }[point]
    if dist.get_rank() == victim:
        setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(Error, match="another rank has died"):
        plugin.save(model, keep=1)
    return losses


def test_a_rank_killed_in_a_checkpoint_leaves_the_last_one(ranks, path):
    survivors = []
    for point in ("snapshot", "files", "record"):
        results = ranks(2, die_while_saving, path, point, check=False)
        assert results.count("killed") == 1
        survivors += [each for each in results if each != "killed"]
    (losses,) = ranks(1, die_while_saving, path, None)
    assert survivors == [pytest.approx(losses, abs=1e-5)] * 3
    # Nothing is left of the unfinished checkpoints, the old one or the second rank.
    assert [
        len(list(path.glob(each))) for each in ("checkpoints/*", "rank-*", "rank-0/snapshots/*")
    ] == [1, 1, 1]


def state_of(model):
    return {"model": model.state_dict(), "fused": model.fused_optimizer.state_dict()}


def through_dcp(folder, rule, stages):
    """Each stage loads the last one's checkpoint, trains and saves."""
    losses = []
    for index, (on_ssd, sharding) in enumerate(stages):
        model = r.sharded(
            r.Model(rule, "meta" if index else "cpu"), folder / f"run-{index}", sharding, on_ssd
        )
        if index:
            dcp.load(state := state_of(model), checkpoint_id=folder / f"saved-{index - 1}")
            model.load_state_dict(state["model"])
            model.fused_optimizer.load_state_dict(state["fused"])
        losses += r.train(model, range(8 * index, 8 * index + 8))
        dcp.save(state_of(model), checkpoint_id=folder / f"saved-{index}")
    return losses


def test_torchs_checkpoints_pass_to_and_from_stock_tables(ranks, tmp_path):
    cases = [
        (
            tmp_path / rule.__name__,
            rule,
            [(r.ON_SSD, first), (r.ON_SSD, second), ([], "table_wise"), (r.ON_SSD, first)],
        )
        for rule, first, second in (
            (torch.optim.Adagrad, "column_wise", "row_wise"),
            (torchrec.optim.RowWiseAdagrad, "row_wise", "table_wise"),
        )
    ]
    for (_, rule, _), losses in zip(cases, ranks(2, for_each, through_dcp, cases)[0], strict=True):
        assert losses == pytest.approx(r.train_unsharded(r.Model(rule), range(32)), abs=1e-5)


def large_table(folder):
    def make(name, seed):
        params = {"optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM}
        return plugin.shard(
            bags(500_000),
            folder / name,
            tables="t0",
            cache="1MiB",
            io_memory="16MiB",
            seed=seed,
            fused_params=params,
        )

    def step(model):
        (out := model(features(499_999)).values()).square().sum().backward()
        return out.detach()

    first, second = make("first", 0), make("second", 1)
    step(first)
    step(first)
    before = memory_mib("VmHWM")
    dcp.save(state_of(first), checkpoint_id=folder / "saved")
    dcp.load(state := state_of(second), checkpoint_id=folder / "saved")
    second.fused_optimizer.load_state_dict(state["fused"])
    growth = memory_mib("VmHWM") - before
    for _ in range(2):
        assert torch.equal(step(first), step(second))

    state = first.state_dict()
    with pytest.raises(Error, match=r"ssdtable\.torchrec\.save"):
        torch.save(state, io.BytesIO())
    with pytest.raises(Error, match=r"ssdtable\.torchrec\.save"):
        dcp.async_save(state, checkpoint_id=folder / "async")
    with pytest.raises(dcp.CheckpointException, match="no address in memory"):
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "other")))
    return growth


def test_torchs_checkpoints_take_bounded_memory_and_other_ways_are_refused(ranks, tmp_path):
    assert ranks(1, large_table, tmp_path)[0] < 122  # the rows and their state are 246 MiB
    shutil.rmtree(tmp_path)


def from_a_store(path, source):
    model = r.sharded(
        r.Model(where="meta"),
        path,
        "column_wise" if dist.get_world_size() == 2 else None,
        on_ssd=None,
        source=source,
        bulk_init=dist.get_world_size() == 3,
    )
    tables = r.whole_tables(model)
    plugin.close(model)
    return tables


def test_a_run_starts_from_a_store_and_merges_back_only_its_stored_rows(ranks, tmp_path):
    np.save(file := tmp_path / "a.npy", in_file := torch.randn(r.ROWS, r.DIM))
    tables = [Table("mean", None, r.DIM), Table("weighted", r.ROWS, r.DIM, init=FromFiles(file))]
    with Store.create(source := tmp_path / "source", tables, seed=5) as store:
        for name in store.tables:
            store.write(name, [7, 300], torch.ones(2, r.DIM))
        rows = {"mean": torch.from_numpy(store.read("mean", range(r.ROWS)))}
    rows["weighted"] = in_file.index_fill(0, torch.tensor([7, 300]), 1)
    for size, of_files in ((2, [7, 300]), (3, list(range(r.ROWS)))):
        path = tmp_path / str(size)
        found = ranks(size, from_a_store, path, source)[0]
        plugin.merge(path, path / "merged")
        with Store.open(path / "merged", True) as store:
            assert stored(store, "mean")[0].tolist() == [7, 300]
            assert stored(store, "weighted")[0].tolist() == of_files
            for name, expected in rows.items():
                assert torch.equal(found[name], expected)
                assert torch.equal(torch.from_numpy(store.read(name, range(r.ROWS))), expected)


def running_again(path):
    def sharded(rule=EmbOptimType.EXACT_ADAGRAD, **options):
        params = {"optimizer": rule, "learning_rate": 0.5}
        return plugin.shard(bags(2**33, 8), path, fused_params=params, cache="1MiB", **options)

    def step(model):
        batch = features(1001, 3)
        batch._values = batch.values().int()
        model(batch).values().sum().backward()

    with pytest.raises(Error, match="max_norm"):
        plugin.shard(bags(2**33), path, sharding="table_wise", fused_params={"max_norm": 1.0})
    step(model := sharded())
    for group in model.fused_optimizer.param_groups:
        group["lr"] = 0.125
    plugin.save(model, "first", extra={"step": 1})
    plugin.close(model)
    model = sharded()
    assert plugin.restore(model) == {"step": 1}
    assert {group["lr"] for group in model.fused_optimizer.param_groups} == {0.125}
    plugin.close(model)
    with pytest.raises(Error, match="has snapshots"):
        sharded(checkpoints=path / "elsewhere")
    model = sharded(overwrite=True)
    assert plugin.restore(model) is None
    plugin.close(model, commit=False)
    step(model := sharded(EmbOptimType.EXACT_SGD, reset_state=True))
    plugin.restore(model, "first")
    step(model)
    plugin.close(model, commit=False)


def test_running_again_with_other_settings_and_int32_ids(ranks, path):
    ranks(2, running_again, path)
    plugin.merge(path, path / "merged")
    with Store.open(path / "merged", True) as store:
        assert stored(store, "t0")[0].tolist() == [1001]

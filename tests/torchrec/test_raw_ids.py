"""Virtual tables, against ssdtable's own modules on whole tables with rows=None."""

import json
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.tbe.ssd.ssd_config import KVZCHTBEConfig
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.modules import embedding_configs as configs

import ssdtable
from ssdtable import Store, Table, Uniform
from ssdtable import torchrec as plugin
from ssdtable.errors import Error, NewerFormatError
from ssdtable.store import catalog, spread
from ssdtable.store.bulk import assembling
from ssdtable.store.bulk import expiry as store_expiry
from ssdtable.store.history.commit import check_format
from ssdtable.torchrec import expiry
from ssdtable.torchrec.sharding import rank_of
from tests.support import recommender as r
from tests.support.stores import stored

DIM, BATCH, HALF, END = 8, 6, 9, 18
ADMIT = {"goods": 2, "history": 3}
IDS = torch.tensor([-(2**63), 2**63 - 1, 0, -1, *range(1, 15), *(n << 57 for n in range(-20, 20))])
LIMITS = {5: {"steps": 4}, 11: {"max_rows": 7}, 15: {"steps": 6, "max_rows": 12}}  # by step


def virtual(kind, name, policy=None, rows=2**50, **options):
    options = {"weight_init_min": -1, "weight_init_max": 1, "use_virtual_table": True} | options
    return kind(
        rows, DIM, name, feature_names=[name], total_num_buckets=2,
        virtual_table_eviction_policy=policy, **options,
    )  # fmt: skip


class Model(torch.nn.Module):
    """A bounded table on SSD and a stock one share the virtual table's distribution of ids."""

    def __init__(self):
        super().__init__()
        bag = torchrec.EmbeddingBagConfig
        tables = [
            virtual(bag, "bounded", rows=50, use_virtual_table=False),
            virtual(bag, "goods", configs.NoEvictionPolicy(), pooling=torchrec.PoolingType.MEAN),
            bag(50, DIM, "stock", feature_names=["stock"]),
        ]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        history = virtual(torchrec.EmbeddingConfig, "history")
        self.sequences = torchrec.EmbeddingCollection([history], device=torch.device("meta"))
        _apply_optimizer_in_backward(
            torch.optim.Adagrad, self.parameters(), {"lr": 0.1, "eps": 0.01}
        )

    def forward(self, batch):
        bags, rows = self.bags(batch), self.sequences(batch)["history"].values()
        parts = [bags["bounded"], bags["goods"], rows, 0 * bags["stock"]]
        return sum(part.square().sum() for part in parts)


def batch(step, rank=0, size=1):
    generator, own = torch.Generator().manual_seed(step), slice(rank, None, size)
    lengths = torch.randint(5, (4, BATCH), generator=generator)
    draws = (torch.rand(4, BATCH, 4, generator=generator) ** 1.5 * 50).long()
    if step == 3:  # so that some ranks get no id at all
        lengths[:], lengths[:, 0] = 0, 1
    draws[1], draws[3] = IDS[draws[1]], IDS[draws[3] + 8]
    lengths, draws = lengths[:, own], draws[:, own]
    ids = draws[torch.arange(4) < lengths[..., None]]
    keys = ["bounded", "goods", "stock", "history"]
    return torchrec.KeyedJaggedTensor(keys, ids, None, lengths.flatten().clone())


def sharded(path, sharding="row_wise", **options):
    constraints = {
        name: r.ParameterConstraints([sharding], min_partition=4) for name in ("bounded", *ADMIT)
    }
    constraints["stock"] = r.ParameterConstraints(["row_wise"])
    usual = {"tables": ["bounded"], "admit_after": ADMIT, "sketch_bytes": "64KiB", "cache": "1MiB"}
    return plugin.shard(Model(), path, constraints=constraints, **usual | options)


def train(model, steps):
    """Returns the number of rows that each expiry dropped."""
    rank, size, dropped = dist.get_rank(), dist.get_world_size(), []
    for step in steps:
        (model(batch(step, rank, size).to(r.device())) * size).backward()
        if step in LIMITS:
            dropped.append(plugin.expire(model, **LIMITS[step]))
    return dropped


def contents(store):
    return {name: tuple(map(torch.from_numpy, stored(store, name))) for name in store.tables}


def merged(model, path):
    """Returns each table's stored ids and rows, through a checkpoint that is then revoked."""
    plugin.save(model, "last")
    found = [None]
    if dist.get_rank() == 0:
        plugin.merge(path, folder := path / f"merged-{time.time_ns()}")
        with Store.open(folder, True) as store:
            found = [contents(store)]
    dist.broadcast_object_list(found)
    return found[0]


def unsharded():
    """Returns the counts of dropped rows, and the contents at the end."""
    modes = {"bounded": "sum", "goods": "mean", "history": None}
    tables = [
        Table(n, None if n in ADMIT else 50, DIM, init=Uniform(-1, 1), admit_after=ADMIT.get(n))
        for n in modes
    ]
    with Store.create(None, tables) as store:
        modules = {
            table.name: ssdtable.EmbeddingTables(
                [table], mode=modes[table.name], store=store, cache="1MiB", device="cpu",
                optimizer=ssdtable.optim.Adagrad(0.1, eps=0.01), fused=True,
            )
            for table in tables
        }  # fmt: skip
        dropped = []
        for step in range(END):
            for name, module in modules.items():
                feature = batch(step)[name]
                module(feature.values(), feature.offsets()).square().sum().backward()
            if step in LIMITS:
                dropped.append(store.expire(**LIMITS[step]))
        return dropped, contents(store)


def at_two_ranks(folder):
    model = sharded(folder / "run")
    dropped = train(model, range(HALF))
    plugin.save(model, "half")
    dropped += train(model, range(HALF, END))
    tables = merged(model, folder / "run")
    ids = stored(rank_of(model).store, f"goods@{2**31 * dist.get_rank()},0")[0]
    assert 0 < len(ids) < len(tables["goods"][0])
    with pytest.raises(dcp.CheckpointException, match=r"is virtual.*ssdtable\.torchrec\.save"):
        dcp.save(model.state_dict(), checkpoint_id=folder / "dense")
    plugin.close(model, commit=False)

    # A resumed run with a tiny cache gives the same bits.
    model = sharded(folder / "run", cache=4 * 1024)
    plugin.restore(model, "half")
    assert train(model, range(HALF, END)) == dropped[1:]
    assert max(each.capacity_rows for each in plugin.stats(model)) < 20
    torch.testing.assert_close(merged(model, folder / "run"), tables, rtol=0, atol=0)
    plugin.close(model, commit=False)

    bands = resharded(folder / "run", "column_wise")
    variable_batches(folder / "variable")
    by_the_clock(folder / "clock")
    from_bounded_rows(folder)
    return (dropped, tables), bands


def resharded(path, sharding="row_wise"):
    """Small chunks make the copying, and the search for a budget's cut, take several rounds."""
    with (
        mock.patch.object(assembling, "_CHUNK_BYTES", 512),
        mock.patch.object(store_expiry, "_CHUNK_BYTES", 512),
        mock.patch.multiple(expiry, _MOST_BINS=4, _MOST_IDS=2),
    ):
        model = sharded(path, sharding, admit_after={})  # the checkpoint has its own
        plugin.restore(model, "half")
        result = train(model, range(HALF, END)), merged(model, path)
    plugin.close(model, commit=False)
    return result


def one_table(path, config, where="meta", **options):
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device(where))
    return plugin.shard(torch.nn.Sequential(bags), path, cache="1MiB", **options)


def look_up(model, ids):
    lengths = torch.ones(len(ids), dtype=torch.int64)
    features = torchrec.KeyedJaggedTensor(["t"], torch.tensor(ids), None, lengths)
    return model(features.to(r.device())).values()


def by_the_clock(path):
    clock = SimpleNamespace(now=time.time(), time=lambda: clock.now)
    config = virtual(torchrec.EmbeddingBagConfig, "t", configs.TimestampBasedEvictionPolicy())
    with (
        mock.patch.object(catalog, "time", clock),
        mock.patch.object(store_expiry, "time", clock),
    ):
        model = one_table(path, config, sharding="table_wise")
        for ids in ([-5, 1, 2], [2, 3, 4]):
            look_up(model, ids).sum().backward()
            plugin.save(model)
            clock.now += 13 * 3600
        plugin.close(model)
        model = one_table(path, config)  # row-wise now, and its rows keep their ages
        look_up(model, [4, 9]).sum().backward()
        assert merged(model, path)["t"][0].tolist() == [2, 3, 4, 9]
        clock.now += 3600
        assert plugin.expire(model, older_than="2h", table="t") == 2
        assert plugin.expire(model, older_than="30m") == 2
        plugin.close(model, commit=False)

        # FBGEMM's setting for no eviction wins over the policy.
        params = {"kvzch_tbe_config": KVZCHTBEConfig(kvzch_eviction_trigger_mode=0)}
        model = one_table(path, config, fused_params=params, admit_after={"t": 2})
        plugin.restore(model)
        clock.now += 100 * 3600
        look_up(model, [77]).sum().backward()  # and the new admit_after over the checkpoint's
        assert merged(model, path)["t"][0].tolist() == [2, 3, 4, 9]
        plugin.close(model, commit=False)


def from_bounded_rows(folder):
    """A table's rows stay when it becomes virtual: from weights, a checkpoint and a store."""
    kind, ids = torchrec.EmbeddingBagConfig, list(range(10))
    fill = {"init_fn": lambda weight: weight.data.copy_(torch.arange(10.0)[:, None])}
    wanted = torch.arange(10.0)[:, None].expand(10, DIM).to(r.device())
    with pytest.warns(ssdtable.errors.SsdtableWarning, match="init_fn"):
        model = one_table(folder / "weights", virtual(kind, "t", rows=10, **fill), "cpu")
    assert torch.equal(look_up(model, ids), wanted)
    plugin.close(model, commit=False)

    bounded = virtual(kind, "t", rows=10, use_virtual_table=False)
    model = one_table(path := folder / "bounded", bounded, tables=["t"])
    look_up(model, ids[3:]).sum().backward()
    wanted = look_up(model, ids)
    plugin.close(model)
    model = one_table(path, virtual(kind, "t"))
    assert torch.equal(look_up(model, ids), wanted)
    look_up(model, [-7]).sum().backward()
    wanted = look_up(model, [*ids, -7, -8])
    merged(model, path)
    plugin.close(model)
    with pytest.raises(Error, match="rows=None, not 10"):
        one_table(path, bounded)
    model = one_table(folder / "again", virtual(kind, "t"), source=next(path.glob("merged-*")))
    assert torch.equal(look_up(model, [*ids, -7, -8]), wanted)
    plugin.close(model, commit=False)


def variable_batches(path):
    """Each feature has its own number of bags, and only the second has raw ids."""
    kind, keys = torchrec.EmbeddingBagConfig, ["s", "t"]
    tables = [virtual(kind, "s", rows=9, use_virtual_table=False), virtual(kind, "t")]
    inverse = keys, torch.tensor([[0, 0], [0, 1]])
    ragged = torchrec.KeyedJaggedTensor(
        keys, torch.tensor([3, 4, -1, 2**62]), lengths=torch.tensor([2, 1, 1]),
        stride_per_key_per_rank=[[1], [2]], inverse_indices=inverse,
    )  # fmt: skip
    even = torchrec.KeyedJaggedTensor(
        keys, torch.tensor([3, 4, 3, 4, -1, 2**62]), lengths=torch.tensor([2, 2, 1, 1])
    )
    results = []
    for name, batch in (("ragged", ragged), ("even", even)):  # TorchRec's modules take one kind
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        model = torch.nn.Sequential(bags)
        model = plugin.shard(model, path / name, tables=keys, sharding="row_wise", seed=0)
        results.append(model(batch.to(r.device())).values())
        plugin.close(model, commit=False)
    torch.testing.assert_close(*results)


def at_one_rank(folder):
    timed = configs.TimestampBasedEvictionPolicy
    publishing = {"kvzch_tbe_config": KVZCHTBEConfig(optimizer_type_for_st="adam")}
    for policy, options, message in (
        (configs.CountBasedEvictionPolicy(), {}, 'CountBasedEvictionPolicy of table "t"'),
        (configs.CountTimestampMixedEvictionPolicy(), {}, "CountTimestampMixed"),
        (configs.FeatureL2NormBasedEvictionPolicy(), {}, "FeatureL2Norm"),
        (configs.FeatureScoreBasedEvictionPolicy(), {}, "FeatureScore"),
        (timed(training_id_eviction_trigger_count=9), {}, "training_id_eviction_trigger_count"),
        (timed(inference_eviction_ttl_mins=5), {}, "inference_eviction_ttl_mins"),
        (timed(max_inference_id_num_per_rank=5), {}, "max_inference_id_num_per_rank"),
        (None, {"fused_params": {"embedding_cache_mode": True}}, "embedding_cache_mode"),
        (None, {"fused_params": publishing}, 'optimizer_type_for_st of table "t"'),
        (None, {"admit_after": 2}, "must be a dict"),
        (None, {"admit_after": {"t": 256}}, "at most 255"),
        (None, {"admit_after": {"u": 2}}, r"""names "u", and the virtual .* \['t'\]"""),
    ):
        with pytest.raises(Error, match=message):
            one_table(folder / "no", virtual(torchrec.EmbeddingBagConfig, "t", policy), **options)
    # TorchRec's de-duplication of ids is for bounded ones, so it must be left out.
    with mock.patch.object(torchrec.distributed.embedding, "get_ec_index_dedup", return_value=True):
        return resharded(folder / "run")


def test_raw_ids_are_admitted_and_expire_as_in_one_store_however_they_are_sharded(ranks, tmp_path):
    dropped, tables = unsharded()
    assert all(dropped)
    whole, bands = ranks(2, at_two_ranks, tmp_path)[0]
    torch.testing.assert_close(whole, (dropped, tables))
    others = [bands, ranks(3, resharded, tmp_path / "run")[0], ranks(1, at_one_rank, tmp_path)[0]]
    torch.testing.assert_close(others, [(dropped[1:], tables)] * 3)

    # Only a checkpoint with a virtual table has the format that version 0.1.0 refuses.
    records = sorted(tmp_path.glob("bounded/checkpoints/*/ssdtable-checkpoint.json"))
    old, new = (json.loads(each.read_text()) for each in records)
    check_format(old["format"], records[0], 1)
    with pytest.raises(NewerFormatError):
        check_format(new["format"], records[1], 1)
    assert new["tables"]["t"]["rows"] is None
    assert new["tables"]["t"]["shards"][1] == {
        "rank": 1, "row": 2**31, "column": 0, "rows": 2**31, "columns": DIM,
    }  # fmt: skip


@pytest.mark.parametrize("count", [1, 3, 64])
def test_the_hash_is_fixed_and_spreads_regular_ids_evenly(count):
    wanted = [(each * 0xD1342543DE82EF95) % 2**64 >> 32 for each in IDS.tolist()]
    assert spread.hash_of(IDS).tolist() == spread.hash_of(IDS.numpy()).tolist() == wanted
    for each, owner in zip(wanted, spread.shard_of(IDS, count).tolist(), strict=True):
        assert each in spread.hashes_of_shard(owner, count)
    for stride in (1, 64, 1000, 2**22, 2**40):
        sizes = np.bincount(spread.shard_of(np.arange(100_000) * stride, count), minlength=count)
        assert sizes.max() < 1.1 * sizes.min()

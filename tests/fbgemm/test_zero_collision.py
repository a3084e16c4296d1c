import time
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("fbgemm_gpu")

from fbgemm_gpu.tbe.ssd.ssd_config import EnrichmentPolicy, EvictionPolicy, KVZCHParams

from ssdtable.errors import Error, SsdtableWarning
from ssdtable.fbgemm import SSDTableBatchedEmbeddingBags as Bags
from ssdtable.fbgemm import zero_collision
from ssdtable.store import catalog
from ssdtable.store.bulk import expiry

BUCKET = 2**48
HOURLY = EvictionPolicy(1, 0, eviction_step_intervals=2, ttls_in_mins=[60])


@pytest.fixture
def make(tmp_path, device):
    made = []

    def call(params, rows=2 * BUCKET, sets=1, **options):
        torch.manual_seed(0)
        module = Bags([(rows, 4)], None, sets, str(tmp_path), kv_zch_params=params, **options)
        made.append(module.to(device))
        return module

    yield call
    for module in made:
        module.close()


def look_up(module, ids):
    return module(torch.tensor(ids), torch.arange(len(ids) + 1)).cpu()


def stored_ids(module):
    return module.split_embedding_weights()[1][0].view(-1).tolist()


def test_buckets_give_global_ids_and_their_rows_and_state(make):
    module = make(KVZCHParams([(2, 4)], [BUCKET], enable_optimizer_offloading=True))
    local = [5, BUCKET + 1, 2 * BUCKET - 1]
    whole = make(KVZCHParams([(0, 4)], [BUCKET]), 4 * BUCKET)
    assert torch.equal(look_up(module, local), look_up(whole, [n + 2 * BUCKET for n in local]))
    assert module.get_optimizer_state([torch.tensor([2 * BUCKET])])[0]["momentum1"].tolist() == [0]
    (look_up(module, local) * torch.tensor([[1.0], [2], [3]])).sum().backward()

    (weights,), (ids,), (counts,), _ = module.split_embedding_weights(no_snapshot=False)
    assert ids.tolist() == [[n + 2 * BUCKET] for n in local]
    assert counts.tolist() == [[1], [2]]
    assert module.split_optimizer_states([ids])[0][0].tolist() == [1, 4, 9]
    rows = look_up(module, local).detach()
    assert torch.equal(weights.narrow(0, 1, 2), rows[1:])
    weights.wrapped.set_range(0, 1, 1, torch.ones(1, 4))
    assert look_up(module, local)[1].tolist() == [1] * 4
    assert torch.equal(weights.full_tensor(), rows)  # it reads its own commit

    with pytest.raises(IndexError, match="id 5 is not in the buckets"):
        weights.get_weights_by_ids(torch.tensor([5]))
    with pytest.raises(Error, match="sorted_id_tensor"):
        module.get_optimizer_state(None)
    with pytest.warns(SsdtableWarning, match="taken as 0"):
        look_up(module, [2 * BUCKET])


def test_without_buckets_any_int64_has_a_row_at_any_cache_size_and_across_a_resume(make):
    ids = [-(2**63), -1, *range(0, 2**62, 2**56), 2**63 - 1]
    small, large, resumed = (make(KVZCHParams(), sets=sets) for sets in (1, 64, 1))
    for module in (small, large):
        for start in range(3):
            look_up(module, ids[start::3]).square().sum().backward()
    resumed.load_state_dict(small.state_dict())
    for module in (resumed, large):
        look_up(module, ids[::4]).square().sum().backward()
    torch.testing.assert_close(
        *(each.debug_split_embedding_weights() for each in (resumed, large)), rtol=0, atol=0
    )
    assert stored_ids(resumed) == ids


@pytest.mark.parametrize(
    ("policy", "left"),
    [
        (HOURLY, [2, 3, 4, 5, 6]),
        (HOURLY._replace(interval_for_sufficient_eviction_s=10**6), list(range(7))),
        (HOURLY._replace(ttls_in_mins=[0]), list(range(7))),
        (HOURLY._replace(eviction_trigger_mode=0), list(range(7))),
    ],
)
def test_rows_expire_by_their_timestamps(policy, left, make, monkeypatch):
    clock = SimpleNamespace(now=time.time(), time=lambda: clock.now, monotonic=lambda: clock.now)
    for each in (catalog, expiry, zero_collision):
        monkeypatch.setattr(each, "time", clock)
    module = make(KVZCHParams(eviction_policy=policy))
    for step in range(7):
        look_up(module, [step]).sum().backward()
        clock.now += 20 * 60
    assert stored_ids(module) == left


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"embedding_cache_mode": True}, "embedding_cache_mode"),
        ({"backend_return_whole_row": True}, "backend_return_whole_row"),
        ({"load_ckpt_without_opt": True}, "load_ckpt_without_opt"),
        ({"enrichment_policy": EnrichmentPolicy()}, "enrichment_policy"),
        ({"feature_score_collection_enabled": True}, "feature_score_collection_enabled"),
        ({"eviction_policy": HOURLY._replace(eviction_strategy=1)}, "eviction_strategy=1"),
        ({"eviction_policy": HOURLY._replace(eviction_trigger_mode=2)}, "trigger_mode=2"),
        ({"eviction_policy": HOURLY._replace(ttls_in_mins=[1, 2])}, "ttls_in_mins"),
        ({"bucket_offsets": [(0, 1)], "bucket_sizes": [BUCKET]}, "must cover its rows"),
        ({"bucket_offsets": [(0, 2)]}, "bucket_sizes"),
    ],
)
def test_other_meanings_are_refused_by_name(fields, message, make, tmp_path):
    with pytest.raises(Error, match=message):
        make(KVZCHParams(**fields))
    assert not list(tmp_path.iterdir())


def test_bulk_init_is_refused(make):
    with pytest.raises(Error, match="bulk_init_chunk_size with kv_zch_params"):
        make(KVZCHParams(), bulk_init_chunk_size=1)

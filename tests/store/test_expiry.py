"""Expiry by the clock and to a budget. Expiry by steps is in tests/nn/test_growth.py."""

import shutil
import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ssdtable
from ssdtable import Store, Table
from ssdtable.optim import SGD
from ssdtable.store import catalog, upkeep
from ssdtable.store.bulk import expiry
from ssdtable.store.history.commit import Commit
from ssdtable.store.history.folder import Folder
from ssdtable.store.step_times import StepTimes
from tests.support.processes import ROOT
from tests.support.stores import stored

DAY = 86400


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(now=float(int(time.time())), time=lambda: fake.now)
    for module in (catalog, expiry):
        monkeypatch.setattr(module, "time", fake)
    return fake


def trainer(path=None, **options):
    return ssdtable.Embedding(None, 2, path=path, optimizer=SGD(), fused=True, **options)


def step(module, ids):
    module(torch.tensor(ids)).sum().backward()


def stored_ids(store, table="weight"):
    return stored(store, table)[0].tolist()


def test_rows_date_from_the_commit_that_saved_them(path, clock):
    for day in range(5):
        with trainer(path) as module:
            step(module, [day, 9])
        clock.now += DAY
    with trainer(path) as module:
        step(module, [0])
        assert module.store.expire(older_than="1w") == 0
        assert module.store.expire(older_than="72.1h") == 1
        assert module.store.expire(older_than=timedelta(days=2)) == 2
        assert stored_ids(module.store) == [0, 4, 9]
        clock.now += 100 * DAY
        assert module.store.expire(older_than="1s") == 2
        assert stored_ids(module.store) == [0]


@pytest.mark.parametrize("load", [False, True])
def test_a_late_write_is_new_and_renews_only_the_last_step(load, clock):
    with trainer() as module:
        store = module.store
        for ids in ([1], [2]):
            step(module, ids)
        store.commit()
        clock.now += 10 * DAY
        pair = [3], np.ones((1, 2))
        store.bulk_load("weight", pair) if load else store.write("weight", *pair)
        store.commit()
        clock.now += DAY
        assert (store.expire(older_than="2d"), stored_ids(store)) == (1, [2, 3])
        store.commit()
        clock.now += DAY
        assert store.expire(older_than="2d") == 2


def test_times_go_with_a_table_that_is_copied_and_end_with_its_steps(path, clock):
    with trainer(path) as first, trainer() as second:
        for ids in ([1], [2], [3]):
            step(first, ids)
            state = first.state_dict()
            clock.now += DAY
        second.store.add_table(Table("other", 1, 1))  # so that the table is copied
        second.load_state_dict(state)
        assert second.store.expire(older_than="3d") == 1
        upkeep.set_step(second.store, ["weight"], 2)
        step(second, [4])
        assert second.store.expire(older_than="1s") == 0
        upkeep.reset_state(first.store, ["weight"])
        step(first, [4])
        assert first.store.expire(older_than="1s") == 0


def test_rows_of_a_store_without_times_date_from_its_last_commit(path, clock):
    shutil.copytree(ROOT / "tests/fixtures/format-1", path)
    committed = Commit.load(Folder(path).head_path()).record["time"]
    clock.now = datetime.fromisoformat(committed).timestamp() + 2 * DAY
    with Store.open(path) as store:
        store.commit({})
        count = len(stored_ids(store, "sgd"))
        assert store.expire(older_than="2d") == 0
        assert store.expire(older_than="47h", table="sgd") == count > 0
    assert Commit.load(Folder(path).head_path()).record["format"] == 1


def test_thinned_times_are_few_never_early_and_at_most_a_32nd_late():
    times, moments = StepTimes(), np.random.default_rng(0).exponential(600, 3000).cumsum()
    for number, now in enumerate(moments.tolist()):
        times = times.committed(number, now)
    assert len(times.marks) < 300
    for number, moment in list(enumerate(moments))[::7]:
        assert times.last_step_by(moment - 1e-3) < number
        assert times.last_step_by(moment + (now - moment) / 32) >= number
    assert times.committed(3000, now - DAY).last_step_by(now - 1e-3) < 2999


@pytest.mark.parametrize("bins", [2, 2**20])
def test_a_budget_keeps_exactly_the_rows_updated_last(bins, monkeypatch):
    monkeypatch.setattr(expiry, "_MOST_BINS", bins)
    rng, last = np.random.default_rng(0), dict.fromkeys(range(30), 0)
    with trainer(cache="8KiB") as module:
        module.store.bulk_load("weight", np.ones((30, 2)))
        for number in range(1, 10):
            step(module, ids := rng.integers(-60, 60, 12).tolist())
            last |= dict.fromkeys(ids, number)
        order = sorted(last, key=lambda each: (-last[each], each))
        newest = sum(number >= 8 for number in last.values())
        for budget in (len(order) + 1, len(order), len(order) - 3, 50, newest, 5):
            assert module.store.expire(max_rows=budget) == len(order[budget:])
            order = order[:budget]
            assert stored_ids(module.store) == sorted(order)


def test_a_budget_holds_over_several_chunks_and_for_each_table():
    with Store.create(None, [Table("a", 2500, 1024), Table("b", 9, 1)]) as store:
        store.bulk_init()
        upkeep.set_step(store, "ab", 1)
        assert store.expire(max_rows=2300) == 200
        assert (stored_ids(store, "a"), len(stored_ids(store, "b"))) == (list(range(2300)), 9)


@pytest.mark.parametrize("limit", [{"older_than": "1d"}, {"max_rows": 1}])
def test_a_table_that_was_never_trained_expires_only_by_name(limit, clock):
    with trainer() as module:
        store = module.store
        store.add_table(Table("pretrained", 3, 2))
        store.bulk_load("pretrained", np.ones((3, 2)))
        step(module, [1])
        store.commit()
        clock.now += 2 * DAY
        step(module, [2])
        assert (store.expire(**limit), stored_ids(store, "pretrained")) == (1, [0, 1, 2])
        assert store.expire(table="pretrained", **limit) == 3 - limit.get("max_rows", 0)


@pytest.mark.parametrize(("max_rows", "kept"), [(4, [2, 3, 4]), (1, [3])])
def test_the_strictest_limit_decides_and_an_expired_id_waits_for_admission(max_rows, kept):
    with trainer(admit_after=2) as module:
        for ids in ([1, 2, 3, 4], [1, 2, 3, 4], [2, 3, 4], [3, 4]):
            step(module, ids)
        assert module.store.expire(2, max_rows=max_rows, older_than="1d") == 4 - len(kept)
        step(module, [1, 2, 3, 4])
        assert stored_ids(module.store) == kept


def test_bad_limits_change_nothing():
    with Store.create(None, [Table("t", 5, 1)]) as store:
        store.bulk_init()
        for limits, error, message in (
            ({}, TypeError, "needs a limit"),
            ({"older_than": 30}, TypeError, "older_than is 30; pass a timedelta"),
            ({"older_than": "30", "max_rows": 1}, ValueError, "'30', which is not a duration"),
            ({"older_than": "3M"}, ValueError, "not a duration"),
            ({"older_than": "0d"}, ValueError, "more than zero"),
            ({"older_than": timedelta(-1)}, ValueError, "more than zero"),
            ({"max_rows": 0}, ValueError, "max_rows is 0"),
            ({"max_rows": 1.0}, TypeError, "max_rows must be an integer"),
            ({"max_rows": 1, "table": "u"}, KeyError, 'no table "u"'),
        ):
            with pytest.raises(error, match=message):
                store.expire(**limits)
        assert len(stored_ids(store, "t")) == 5

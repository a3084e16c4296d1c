"""What the directory on a GPU costs the host, and what it makes of ids that are already there."""

import warnings
from contextlib import suppress
from importlib import import_module

import pytest
import torch

import ssdtable
from ssdtable import Table
from ssdtable.errors import IdOutOfRangeError, InvalidValueError, SsdtableWarning, StateError
from ssdtable.optim import SGD, Adagrad
from tests.support.stores import same_bits, stored

ROWS = 50


def counted(*arguments, **keywords):
    """Its module needs the emulator, which a build for a real GPU lacks."""
    return import_module("tests.support.costs").counted(*arguments, **keywords)


def tables_on(gpu, count, dims=(4,), **options):
    tables = [Table(f"t{i}", ROWS, dims[i % len(dims)]) for i in range(count)]
    options = {"optimizer": SGD(lr=0.1), "fused": True, "seed": 0} | options
    return ssdtable.EmbeddingTables(tables, device=gpu, **options)


def batches_for(module, size, count, where):
    """`size` bags of two ids for each feature. The first names every row."""
    features, generator = len(module.feature_table_map), torch.Generator().manual_seed(0)
    ids = torch.randint(ROWS, (count, features, 2 * size), generator=generator)
    ids[0, :, :ROWS] = torch.arange(ROWS)
    offsets = torch.arange(0, ids[0].numel() + 1, 2)
    return [(each.view(-1).to(where), offsets.to(where)) for each in ids]


def step(module, *batch):
    out = module(*batch)
    out.backward(out.detach())
    if not module.fused:
        module.optimizer.step()
        module.zero_grad()
    return out.detach()


def steady(module, batches):
    """The counts of the steps with lookahead that follow the first and precede the last few."""
    step(module, *batches[0])
    steps = (step(module, *batch) for batch in module.lookahead(batches[1:], depth=4))
    return counted(steps)[3:-3]


KINDS = {
    "unpooled": {"mode": None},
    "sum": {},
    "mean, unfused": {"mode": "mean", "fused": False, "optimizer": Adagrad()},
    "shared tables": {"feature_table_map": [1, 0, 1]},
    "two groups, unfused": {"dims": (4, 6), "fused": False},
}


@pytest.mark.parametrize("ids_on_device", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_step_with_lookahead_waits_for_nothing_and_costs_the_same_at_any_size(
    gpu, stand_in, kind, ids_on_device
):
    def costs(tables, size):
        options = dict(KINDS[kind])
        if "feature_table_map" in options:
            options["feature_table_map"] = [*options["feature_table_map"], *range(tables)]
        with tables_on(gpu, tables, **options) as module:
            batches = batches_for(module, size, 9, gpu if ids_on_device else "cpu")
            steps = steady(module, batches)
        given = 0 if ids_on_device else sum(each.nbytes for each in batches[0])
        assert {(each.synchronisations, each.event_waits) for each in steps} == {(0, 0)}
        return max(each.launches for each in steps), max(s.copied_bytes for s in steps) - given

    (launches, copied), large, many = costs(2, 520), costs(2, 700), costs(5, 520)
    assert launches == large[0] == many[0]
    assert launches < 80 * len(KINDS[kind].get("dims", [4]))
    assert abs(large[1] - copied) < 512  # an upload is padded


def test_with_ids_on_the_cpu_nothing_waits_for_the_models_stream(gpu, runtime, stand_in):
    """The rows are not all cached, and nothing on the device runs until it is waited for."""
    with runtime.device(gpu), tables_on(gpu, 2) as module:
        batches = batches_for(module, 25, 6, "cpu")
        reached = runtime.current_stream().record_event()
        for batch in module.lookahead(batches[1:], depth=2):
            step(module, *batch)
        assert runtime.current_stream().done <= reached.count


@pytest.mark.parametrize("ids_on_device", [False, True])
def test_a_cached_step_without_lookahead_waits_once(gpu, stand_in, ids_on_device):
    with tables_on(gpu, 4, dims=(4, 6)) as module:
        batches = batches_for(module, 40, 5, gpu if ids_on_device else "cpu")
        steps = counted((step(module, *batch) for batch in batches), lag=False)[1:]
    assert {(each.synchronisations, each.event_waits) for each in steps} == {(0, 1)}


@pytest.mark.parametrize("form", ["ids", "column", "square", "offsets"])
def test_a_single_table_recognises_the_ids_that_it_looked_ahead_at(gpu, stand_in, form):
    kind = ssdtable.Embedding if form in ("ids", "column") else ssdtable.EmbeddingBag
    ids, offsets = (torch.arange(200) % ROWS).int().to(gpu), torch.arange(0, 200, 8).to(gpu)
    arguments = {
        "ids": lambda: [ids.clone()],
        "column": lambda: [ids.repeat(2, 1).T.contiguous()[:, 1]],
        "square": lambda: [ids.clone().view(-1, 4)],
        "offsets": lambda: [ids.clone(), offsets],
    }[form]
    with kind(ROWS, 4, optimizer=SGD(), fused=True, device=gpu) as module:
        steps = steady(module, [arguments() for _ in range(9)])
    assert {(each.synchronisations, each.event_waits) for each in steps} == {(0, 0)}


def test_ids_that_change_after_their_prefetch_are_planned_again(gpu):
    with ssdtable.Embedding(ROWS, 4, optimizer=None, device=gpu) as module:
        module.prefetch(ids := torch.arange(10).to(gpu))
        ids += 20
        assert same_bits(module(ids).cpu(), module.read(range(20, 30)).cpu())


@pytest.mark.parametrize("noticed_by", ["commit", "a later lookup"])
def test_ids_that_change_unseen_by_torch_are_an_error_before_any_commit(gpu, path, noticed_by):
    module = ssdtable.Embedding(ROWS, 4, optimizer=SGD(), fused=True, device=gpu, path=path)
    module.prefetch(ids := torch.arange(10).to(gpu))
    ids.data.add_(20)

    def go_on():  # a fast GPU may have noticed by the time of the first lookup
        step(module, ids).cpu()
        module.commit() if noticed_by == "commit" else module(torch.arange(3))

    with pytest.raises(StateError, match="overwritten between their prefetch and their lookup"):
        go_on()
    with suppress(StateError):
        module.close()
    with ssdtable.Store.open(path) as store:
        assert len(stored(store, "weight")[0]) == 0


def test_what_follows_a_bags_ids_need_not_be_offsets(gpu, directory):
    with torch.inference_mode():
        ids = torch.arange(8).to(gpu)
    offsets, labels = torch.tensor([0, 4]).to(gpu), torch.tensor([1, 0]).to(gpu)
    with ssdtable.EmbeddingBag(ROWS, 4, optimizer=SGD(), device=gpu, directory=directory) as bag:
        bag.prefetch(ids, labels)
        assert bag.stats().cached_rows == 8
        expected = bag.read(range(8)).cpu().view(2, 4, 4).mean(1)
        torch.testing.assert_close(step(bag, ids, offsets).cpu(), expected)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(("spoiled", "error"), [(0, IdOutOfRangeError), (1, InvalidValueError)])
def test_a_bad_batch_on_the_device_raises_and_changes_no_row(gpu, spoiled, error, ahead):
    """By then the prefetch has seen so many hits that it no longer waits for the check."""

    def train(bad):
        with tables_on(gpu, 2) as module, warnings.catch_warnings():
            warnings.simplefilter("ignore", SsdtableWarning)
            batches = batches_for(module, 25, 16, gpu)
            if bad:
                batches.insert(14, [each.clone() for each in batches[0]])
                batches[14][spoiled][3:4].fill_(1000)
            for index, batch in enumerate(module.lookahead(batches, depth=2) if ahead else batches):
                if bad and index == 14:
                    with pytest.raises(error, match="1000"):
                        step(module, *batch)
                else:
                    step(module, *batch)
            return torch.cat([module.read(t.name, range(ROWS)).cpu() for t in module.tables])

    assert same_bits(train(bad=True), train(bad=False))


def test_the_default_is_the_devices_if_the_budget_has_room_for_it(gpu):
    def chosen(**options):
        with ssdtable.Embedding(None, 4, optimizer=None, **options) as module:
            first = module.stats().directory
            return first, module.to("cpu" if options["device"] == gpu else gpu).stats().directory

    assert chosen(device=gpu) == ("device", "host")
    assert chosen(device="cpu") == ("host", "device")
    assert chosen(device=gpu, directory="host") == ("host", "host")
    assert chosen(device=gpu, cache=700) == ("host", "host")
    with pytest.raises(InvalidValueError, match="too small"):
        chosen(device=gpu, cache=700, directory="device")


def test_a_batch_that_bypasses_the_cache_notices_refilled_ids_at_once(gpu):
    with ssdtable.Embedding(
        None, 4, optimizer=SGD(), fused=True, device=gpu, cache="4kB"
    ) as module:
        module.prefetch(ids := torch.arange(100).to(gpu))
        ids.data.add_(20)
        with pytest.raises(StateError, match="overwritten"):
            module(ids)

"""Several modules together: one store, one budget, one table and one lookahead."""

import pytest
import torch
from torch import nn

import ssdtable
from ssdtable import SharedCache, Store, Table
from ssdtable.errors import NotFoundError, SsdtableWarning
from ssdtable.optim import Adagrad

KIB = 1024


class Model(nn.Module):
    def __init__(self, store, cache, directory="host"):
        super().__init__()
        self.optimizer = Adagrad(0.1)
        options = {
            "store": store,
            "cache": cache,
            "optimizer": self.optimizer,
            "directory": directory,
        }
        self.users = ssdtable.Embedding(10**9, 8, name="people", **options)
        self.items = ssdtable.Embedding(10**9, 8, name="items", **options)
        self.history = ssdtable.EmbeddingBag.tied_to(self.items, mode="sum")
        tables = [Table("shops", 10**6, 4), Table("days", 7, 4)]
        self.context = ssdtable.EmbeddingTables(tables, feature_table_map=[1, 0, 0], **options)

    def train_on(self, batches):
        losses = []
        for users, items, history in batches:
            features = torch.cat([users % 7, items % 10**6, users % 10**6])
            context = self.context(features, torch.arange(len(features) + 1))
            score = self.users(users) * (self.items(items) + self.history(history))
            (loss := score.sum(1).sin().sum() + context.cos().sum()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


def batches():
    ids = torch.randint(10**9, (6, 16, 5), generator=torch.Generator().manual_seed(0))
    return [(each[:, 0], each[:, 1], each[:, 1:]) for each in ids.repeat(2, 1, 1)]


def ids_of(batch):
    users, items, history = batch
    shops = torch.cat([items, users]) % 10**6
    return {"people": users, "history": history, "shops": shops, "days": users % 7}


def test_open_or_create_lets_a_script_run_again(path):
    with Store.open_or_create(path, [Table("a", 5, 2)], seed=3) as store:
        store.write("a", [1], [[1, 2]])
    with Store.open_or_create(path, [Table("a", 5, 2), Table("b", 5, 2)], seed=4) as store:
        assert (store.seed, store.read("a", [1]).tolist()) == (3, [[1, 2]])
    with pytest.raises(ValueError, match="dim=2, not 3"):
        Store.open_or_create(path, [Table("c", 5, 2), Table("a", 5, 3)])
    with Store.open_or_create(path) as store:
        assert list(store.tables) == ["a", "b"]


def test_lookahead_reads_every_table_early_and_changes_no_result(directory):
    with Store.create(None) as plain, Store.create(None) as store:
        expected = Model(plain, "1MiB").train_on(batches())
        model = Model(store, SharedCache("1MiB"), directory)
        loader = ssdtable.lookahead(model, batches(), ids_of, depth=3)
        assert len(loader) == 12
        next(begun := iter(loader))
        # The first batch, and the two after it, have slots before any is looked up.
        early = [each.stats().cached_rows for each in (model.users, model.items, model.context)]
        assert early == [3 * 16, 3 * 16 * 4, 3 * 16 * 2 + 7]
        begun.close()
        assert model.train_on(loader) == expected


def test_lookahead_names_what_is_wrong():
    model = nn.Sequential(*(ssdtable.Embedding(9, 2, optimizer=None) for _ in range(2)))
    for error, message, ids in (
        (NotFoundError, r"'x'; .* \"weight\", \"0\", \"1\"", lambda ids: {"x": ids}),
        (ValueError, 'several tables are named "weight"', lambda ids: {"weight": ids}),
        (TypeError, "must return a dict", lambda ids: ids),
        (TypeError, "must be a function", None),
    ):
        with pytest.raises(error, match=message):
            list(ssdtable.lookahead(model, [[1]], ids))
    with pytest.warns(SsdtableWarning, match="id 9 is out of range"):
        assert list(ssdtable.lookahead(model, [[9], [1]], lambda ids: {"1": ids})) == [[9], [1]]
    with pytest.raises(ValueError, match="no table on SSD"):
        ssdtable.lookahead(nn.Linear(1, 1), [], dict)


def test_modules_stay_within_one_budget_as_others_join(directory):
    cache, ids = SharedCache(400 * KIB, host_cache=200 * KIB), torch.arange(50)
    options = {"cache": cache, "optimizer": Adagrad(0.1), "directory": directory}
    modules, trained = [], []
    for rows, dim in ((10**9, 8), (60, 8), (10**9, 32)):
        modules.append(module := ssdtable.Embedding(rows, dim, **options))
        module(ids).sum().backward()
        module.optimizer.step()
        module.optimizer.zero_grad()
        trained.append(module.read(ids))
        assert all(
            torch.equal(each(ids), rows) for each, rows in zip(modules, trained, strict=True)
        )
        stats = [each.stats() for each in modules]
        assert 390 * KIB < sum(each.cache_budget_bytes for each in stats) <= 400 * KIB
        assert 190 * KIB < sum(each.host_cache_budget_bytes for each in stats) <= 200 * KIB
        assert all(each.capacity_rows * 64 < each.cache_budget_bytes for each in stats)
    assert [each.capacity_rows for each in stats] == [
        stats[0].capacity_rows,
        60,
        stats[0].capacity_rows,
    ]


def test_a_module_that_the_budget_cannot_take_changes_nothing(path):
    options = {"cache": SharedCache(64 * KIB), "optimizer": None}
    first = ssdtable.Embedding(10**6, 8, **options)
    slots = first.stats().capacity_rows
    with pytest.raises(ValueError, match="cache"):
        ssdtable.Embedding(10**6, 4096, path=path, **options)
    with pytest.raises(ValueError, match="give host_cache= to that"):
        ssdtable.Embedding(10**6, 8, host_cache="1MiB", **options)
    assert (first.stats().capacity_rows, path.exists()) == (slots, False)


@pytest.mark.parametrize("fused", [False, True])
def test_one_table_serves_as_rows_and_as_bags(path, directory, fused):
    ids, rows = torch.tensor([[1, 2, 0], [2, 7, 7]]), nn.Embedding(9, 4, padding_idx=0)
    bag = nn.EmbeddingBag(9, 4, padding_idx=0)
    bag.weight, optimizer = rows.weight, ssdtable.optim.SGD(0.1)
    options = {"path": path, "optimizer": optimizer, "directory": directory, "fused": fused}
    with ssdtable.EmbeddingBag.from_pretrained(rows.weight, False, padding_idx=0, **options) as own:
        ours = nn.ModuleList([ssdtable.Embedding.tied_to(own), own])
        saved, first = ours.state_dict(), own(ids)
        assert (list(saved), len(list(ours.parameters()))) == (["0.snapshot", "1.snapshot"], 1)
        for (one, many), step in (
            ((rows, bag), torch.optim.SGD(bag.parameters(), 0.1)),
            (ours, optimizer),
        ):
            (one(ids).sum(1) * many(ids)).sum().backward()
            step.step()
        torch.testing.assert_close(ours[0].read(range(9)).cpu(), rows.weight.detach())
        ours.load_state_dict(saved)
        assert torch.equal(own(ids), first)
    with pytest.raises(RuntimeError, match="closed"):
        ours[0](ids)
    with pytest.raises(TypeError, match="tied_to takes"):
        ssdtable.EmbeddingBag.tied_to(rows)

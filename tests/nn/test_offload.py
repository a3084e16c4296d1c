import copy

import pytest
import torch
from torch import nn

import ssdtable
from ssdtable.errors import SsdtableWarning
from ssdtable.optim import Adagrad

IDS = torch.tensor([[1, 2, 0], [2, 7, 7]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(5000, 8, padding_idx=0)
        self.inner = nn.ModuleDict(
            {"bag": nn.EmbeddingBag(9000, 8, mode="max"), "again": self.words}
        )
        self.frozen = nn.Embedding.from_pretrained(torch.randn(3000, 8).half())
        self.small = nn.Embedding(8, 8)

    def forward(self, ids):
        rows = self.words(ids) * self.inner["again"](ids + 1) + self.frozen(ids) + self.small(ids)
        return (rows.sum(1) * self.inner["bag"](ids)).sum()


def offloaded(path, model=None, **options):
    options = {"cache": "200KiB", "optimizer": Adagrad(0.1), "min_bytes": "1KiB", **options}
    return ssdtable.offload(model or Model(), path, **options)


def step(model, *optimizers):
    (loss := model(IDS)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def test_the_model_trains_as_before_within_one_budget(path):
    theirs, ours = Model(), offloaded(path)
    tables = ours.words, ours.inner["bag"], ours.frozen
    assert list(ssdtable.store_of(ours).tables) == ["words", "inner.bag", "frozen"]
    assert (ours.inner["again"], type(ours.small)) == (ours.words, nn.Embedding)
    assert (ours.frozen(IDS).requires_grad, ours.frozen(IDS).dtype) == (False, torch.float16)
    assert 190 * 1024 < sum(table.stats().cache_budget_bytes for table in tables) <= 200 * 1024
    reference = torch.optim.Adagrad(theirs.parameters(), 0.1)
    dense = torch.optim.Adagrad(ssdtable.dense_parameters(ours), 0.1)
    expected = [step(theirs, reference) for _ in range(4)]
    assert [step(ours, dense, ours.words.optimizer) for _ in range(4)] == pytest.approx(
        expected, 1e-5
    )
    ssdtable.store_of(ours).close()


def test_running_again_never_destroys_training(path):
    model = offloaded(path)
    first, trained = step(model, model.words.optimizer), model(IDS).item()
    ssdtable.store_of(model).close()
    with pytest.raises(ValueError, match=r"has stored rows.*reopen=True.*overwrite=True"):
        offloaded(path, untouched := Model())
    assert type(untouched.words) is nn.Embedding
    for option, expected in (("reopen", trained), ("overwrite", first)):
        model = offloaded(path, **{option: True})
        assert model(IDS).item() == expected
        ssdtable.store_of(model).close()


def test_what_cannot_move_stays_with_a_notice(path):
    class Named(nn.Embedding):
        name = "mine"

    model = nn.Sequential(
        *(kind(9, 4) for kind in (nn.Embedding, Named, nn.Embedding)), nn.Linear(4, 9)
    )
    model[3].weight = model[0].weight
    with pytest.warns(SsdtableWarning) as notices:
        ssdtable.offload(model, path, optimizer=None)
    assert sorted(str(notice.message) for notice in notices) == [
        'offload leaves "0" in memory, because its weight is tied to another layer\'s',
        'offload leaves "1" in memory, because it has a `name` of its own, which is a name that '
        "ssdtable's modules need",
    ]
    assert list(ssdtable.store_of(model).tables) == ["2"]


def test_a_weight_on_the_meta_device_is_never_made(path):
    with ssdtable.offload(nn.Embedding(10**12, 64, device="meta"), path, optimizer=None) as table:
        table.write([1], torch.ones(1, 64))
    with pytest.raises(ValueError, match="has stored rows"):
        ssdtable.offload(nn.Embedding(10**12, 64, device="meta"), path, optimizer=None)
    fresh = nn.Embedding(10**12, 64, device="meta")
    with ssdtable.offload(fresh, path, optimizer=None, overwrite=True) as table:
        assert table(IDS).max() > 1 > table.read([1]).min()


def test_exclusion_weight_hooks_a_flat_buffer_and_unfreezing(path):
    model = nn.Sequential(*(nn.Embedding(9, 4) for _ in range(3)))
    nn.utils.vector_to_parameters(torch.randn(108), model.parameters())
    model[0].requires_grad_(False)
    model[1].weight.register_hook(torch.neg)
    with pytest.warns(SsdtableWarning, match='"1" in memory, because it has hooks'):
        ssdtable.offload(model, path, optimizer=Adagrad(), exclude=["2"])
    assert list(ssdtable.store_of(model).tables) == ["0"]
    assert model.requires_grad_(True)[0](IDS).requires_grad


def test_a_failure_leaves_the_model_and_no_store(path):
    model = Model()
    model.frozen.weight[5] = torch.nan
    before = copy.copy(model._modules)
    with pytest.raises(ValueError, match='row 5 of table "frozen" has nan'):
        offloaded(path, model)
    assert (model._modules, path.exists()) == (before, False)

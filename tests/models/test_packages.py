"""Models from other packages, unchanged, against their own selves in memory.

`make test-long` installs the packages and runs this.
"""

from types import SimpleNamespace

import pytest
import torch
from recbole.model.general_recommender.bpr import BPR
from torch import nn
from torch_geometric.nn import TransE
from torch_geometric.nn.models import node2vec
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM
from torch_rechub.trainers import CTRTrainer

import ssdtable
from ssdtable.errors import NoWeightError
from ssdtable.optim import Adagrad, combine
from ssdtable.store.inspection import has_stored

IDS = torch.randint(1, 50, (6, 3, 32), generator=torch.Generator().manual_seed(0))


def both(build):
    """Returns a model in memory and the same model on SSD, each with its optimizer."""
    torch.manual_seed(0)
    theirs = build()
    torch.manual_seed(0)
    ours = ssdtable.offload(build, optimizer=(tables := Adagrad(0.1)))
    assert len(tables.param_groups) == sum(type(each) is nn.Embedding for each in theirs.modules())
    dense = [torch.optim.Adagrad(found, 0.1)] if (found := ssdtable.dense_parameters(ours)) else []
    return (theirs, torch.optim.Adagrad(theirs.parameters(), 0.1)), (ours, combine(tables, *dense))


def assert_trains_alike(build, loss, predict):
    results = []
    for model, optimizer in both(build):
        torch.manual_seed(1)
        losses = []
        for batch in IDS:
            optimizer.zero_grad()
            losses.append(loss(model, batch))
            losses[-1].backward()
            optimizer.step()
        with torch.no_grad():
            results.append((torch.stack(losses), predict(model.eval())))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)
    ssdtable.store_of(model).close()


@pytest.fixture
def graph_model(monkeypatch):
    """Node2Vec asks for pyg-lib, which PyPI lacks, only to sample walks. The tests give them."""
    monkeypatch.setattr(node2vec, "WITH_PYG_LIB", True)
    monkeypatch.setattr(torch.ops.pyg, "random_walk", None, raising=False)
    return lambda: node2vec.Node2Vec(IDS[0, :2], 16, 5, 3, num_nodes=50, sparse=True)


def test_node2vec(graph_model):
    assert_trains_alike(
        graph_model, lambda model, ids: model.loss(ids.T, ids.flip(1).T), lambda model: model(IDS)
    )
    model = ssdtable.offload(graph_model(), optimizer=None)
    model.reset_parameters()
    assert (repr(model), model().full_tensor().shape) == ("Node2Vec(50, 16)", (50, 16))


def test_transe():
    assert_trains_alike(
        lambda: TransE(50, 50, 16),
        lambda model, ids: model.loss(*ids),
        lambda model: model.test(*IDS[0], batch_size=20, log=False),
    )


def recommender(rows):
    names = {"USER_ID_FIELD": "user", "ITEM_ID_FIELD": "item", "NEG_PREFIX": "neg_"}
    return BPR(
        {**names, "embedding_size": 16, "device": "cpu"}, SimpleNamespace(num=lambda _: rows)
    )


def bpr_loss(model, ids):
    return model.calculate_loss(dict(zip(("user", "item", "neg_item"), ids, strict=True)))


def test_bpr():
    assert_trains_alike(
        lambda: recommender(50),
        bpr_loss,
        lambda model: model.full_sort_predict({"user": IDS[0, 0]}),
    )


def click_model(rows):
    sparse = [SparseFeature(name, rows, 8, padding_idx=0) for name in ("user", "item")]
    return DeepFM([DenseFeature("price"), *sparse], sparse, {"dims": [16], "activation": "relu"})


def clicks(ids):
    return {"user": ids[0], "item": ids[1], "price": ids[2] / 50}, ids[2] % 2


def click_loss(model, ids):
    features, labels = clicks(ids)
    return nn.functional.binary_cross_entropy(model(features), labels.float())


def test_deepfm_under_its_own_trainer():
    results = []
    for model, optimizer in both(lambda: click_model(50)):
        trainer = CTRTrainer(model, optimizer_fn=lambda *_, given=optimizer, **__: given)
        loss = trainer.train_one_epoch(list(map(clicks, IDS)))
        # In training mode, since a bias before a batch norm learns from rounding errors alone.
        results.append((loss, model(clicks(IDS[0])[0])))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
    ssdtable.store_of(model).close()


@pytest.mark.parametrize(
    ("build", "loss", "table", "init"),
    [
        (lambda n: TransE(n, 50, 16), lambda m, ids: m.loss(*ids), "node_emb", (-1.5, 1.5)),
        (recommender, bpr_loss, "item_embedding", (0, (2 / (10**9 + 16)) ** 0.5)),
        (click_model, click_loss, "embedding.embed_dict.item", (0, 1e-4)),
    ],
)
def test_a_billion_rows_start_as_the_model_asks_and_take_a_step(build, loss, table, init):
    model = ssdtable.offload(lambda: build(10**9), optimizer=(optimizer := Adagrad(0.1)))
    with ssdtable.store_of(model) as store:
        assert tuple(vars(store.tables[table].init).values()) == pytest.approx(init)
        before = store.read(table, IDS[0, 1:])
        loss(model, IDS[0]).backward()
        optimizer.step()
        assert has_stored(store, table)
        assert (store.read(table, IDS[0, 1:]) != before).any()


def test_scoring_every_item_with_gradients_is_refused():
    model = ssdtable.offload(recommender(50), optimizer=Adagrad())
    with pytest.raises(NoWeightError, match=r'matmul with gradients .* "item_embedding".*no_grad'):
        model.full_sort_predict({"user": IDS[0, 0]})

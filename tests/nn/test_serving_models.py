"""Serving a whole model: unknown ids, one version for a request, and its dense weights."""

import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import ssdtable
from ssdtable import Store, Table
from ssdtable.errors import BadFileError, CorruptionError, NotFoundError, StateError
from ssdtable.optim import SGD, Adagrad
from ssdtable.store.inspection import verify

IDS = torch.tensor([[1, 2], [3, 4]])


def test_modules_take_uint64_ids_by_their_bits():
    wide = np.array([[2**64 - 1, 2**63]], np.uint64)
    with ssdtable.Embedding(None, 2, optimizer=None) as module:
        module.write(wide, rows := torch.ones(1, 2, 2))
        for ids in (wide, torch.from_numpy(wide), torch.tensor([[-1, -(2**63)]])):
            for found in (module(ids), module.read(ids), module.weight[ids]):
                assert torch.equal(found.cpu(), rows)


@pytest.mark.parametrize("host_cache", [None, "64KiB"])
def test_unknown_ids_give_zeros_in_evaluation_and_train_as_before(directory, host_cache):
    results = []
    for missing in ("init", "zeros"):
        options = {"missing": missing, "directory": directory, "host_cache": host_cache, "seed": 0}
        with ssdtable.Embedding(None, 4, optimizer=Adagrad(), **options) as module:
            for ids in IDS:
                module.train()(ids).square().sum().backward()
                module.eval()(IDS)  # between a backward pass and its step
                module.optimizer.step()
                module.optimizer.zero_grad()
            assert module.store.expire(1) == 2
            known = torch.from_numpy(module.store.contains("weight", IDS))
            assert known.tolist() == [[False, False], [True, True]]
            served = [module(ids).cpu() for ids in module.lookahead(IDS)]
            rows = module.read(IDS).cpu()
            assert rows.all()
            assert torch.equal(torch.stack(served), rows * (known[..., None] | (missing == "init")))
            results.append(module.train()(IDS))
    assert torch.equal(*results)


def test_a_server_gives_zeros_until_an_id_is_published(path, tmp_path):
    with Store.create(path, [Table("weight", None, 4)]) as store:
        store.write("weight", [1], np.ones((1, 4)))
        store.publish(served := tmp_path / "served", "int8")
        options = {"mode": "sum", "path": served, "optimizer": None, "missing": "zeros"}
        with ssdtable.EmbeddingBag(None, 4, **options) as server:
            assert server(IDS)[:, 0].tolist() == [1, 0]
            store.write("weight", [3], np.full((1, 4), 5))
            store.delete("weight", [1])
            store.publish(served)
            assert (server.refresh(), server(IDS)[:, 0].tolist()) == (True, [0, 5])


class Model(nn.Module):
    """Every weight holds the number of its version."""

    def __init__(self, store, optimizer=None):
        super().__init__()
        options = {"store": store, "optimizer": optimizer, "cache": "64KiB"}
        self.users = ssdtable.Embedding(9, 1, name="users", **options)
        self.items = ssdtable.Embedding(9, 1, name="items", **options)
        self.head = nn.Linear(1, 1, dtype=torch.bfloat16)
        self.head.bias = self.tied = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
        self.register_buffer("count", torch.tensor(0))

    @torch.no_grad()
    def become(self, version):
        for each in (self.users.weight[1], self.items.weight[1], self.tied, self.count):
            each.fill_(version)

    def forward(self, between=lambda: None):
        first = self.users(IDS[0, 0]).item()
        between()
        return {first, self.items(IDS[0, 0]).item(), self.head.bias.item(), self.count.item()}


@pytest.fixture
def both(path, tmp_path):
    """A trainer at version 1, a function that publishes another version, and a server."""
    with Store.create(path) as store:
        trainer = Model(store, SGD())

        def publish(version):
            trainer.become(version)
            return ssdtable.publish(trainer, tmp_path / "served")

        publish(1)
        with Store.open(tmp_path / "served") as served:
            yield trainer, publish, Model(served)


def test_dense_weights_move_with_the_tables(both):
    trainer, publish, server = both
    assert (ssdtable.refresh(server), ssdtable.refresh(server), server()) == (True, False, {1})
    publish(2)
    assert (server.users.refresh(), server()) == (True, {2})
    trainer.count += 1
    assert ssdtable.publish(trainer, server.users.store.path).written == 0
    assert (ssdtable.refresh(server), server()) == (True, {2, 3})
    ssdtable.publish(trainer, server.users.store.path)
    assert (ssdtable.refresh(server), trainer.users.store.snapshots) == (False, [])


def test_either_side_may_compile_a_layer_and_a_server_may_be_built_in_inference_mode(both):
    trainer, publish, server = both
    trainer.head = torch.compile(trainer.head, backend="eager")
    publish(2)
    assert (ssdtable.refresh(torch.compile(server, backend="eager")), server()) == (True, {2})
    with torch.inference_mode():
        server.count = torch.tensor(0)
    trainer.head, server.head = trainer.head._orig_mod, torch.compile(server.head, backend="eager")
    publish(3)
    assert (server.users.refresh(), server()) == (True, {3})


@pytest.mark.parametrize("layer", [nn.LazyLinear(1), nn.Linear(1, 1, device="meta")])
def test_weights_without_values_are_neither_published_nor_refreshed(layer, both):
    trainer, publish, server = both
    publish(2)
    trainer.head = server.head = layer
    for call in (lambda: publish(3), lambda: ssdtable.refresh(server)):
        with pytest.raises(ValueError, match=r'"head.weight" .* has no values yet'):
            call()
    assert server.users(IDS[0, 0]).item() == 1


def test_a_dtype_that_safetensors_lacks_is_refused_by_its_key(both):
    trainer, publish, server = both
    trainer.register_buffer("phase", torch.zeros(2, dtype=torch.complex128))
    with pytest.raises(TypeError, match=r'"phase" .* is complex128, which safetensors cannot'):
        publish(2)
    assert (ssdtable.refresh(server), server()) == (True, {1})


def test_dense_weights_must_be_a_safetensors_file(tmp_path):
    torch.save({"bias": torch.ones(1)}, file := tmp_path / "weights.pt")
    with Store.create(None) as store, pytest.raises(BadFileError, match=r"weights\.pt"):
        store.publish(tmp_path / "served", dense=file)
    assert not (tmp_path / "served").exists()


def test_a_server_loads_only_the_checkpoint_that_it_was_published_from(both):
    trainer, publish, server = both
    saved = trainer.state_dict()
    server.load_state_dict(saved)
    assert server() == {1}
    publish(2)
    ssdtable.refresh(server)
    with pytest.raises(StateError, match="published at another step"):
        server.users.load_state_dict({"snapshot": saved["users.snapshot"]})


def test_weights_that_do_not_fit_leave_the_server_as_it_was(both, tmp_path):
    trainer, publish, server = both
    store, served = trainer.users.store, server.users.store
    ssdtable.refresh(server)
    with pytest.raises(ValueError, match="has dense weights, which would no longer match"):
        store.publish(served.path)
    trainer.head.weight = nn.Parameter(torch.ones(2, 1))
    publish(2)
    with pytest.raises(ValueError, match=r'"head.weight" of shape \(1, 1\).*\(2, 1\)'):
        served.refresh()
    file = max(served.path.glob("commits/*/dense.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(CorruptionError, match=r"dense\.safetensors does not match"):
        served.refresh()
    assert (server(), verify(served.path, None).whole) == ({1}, False)
    store.publish(tmp_path / "tables")
    with Store.open(tmp_path / "tables") as tables, pytest.raises(NotFoundError, match="no dense"):
        ssdtable.refresh(Model(tables))
    store.snapshot("s")
    with Store.open(store.path, True, snapshot="s") as snapshot:
        for model in (trainer, Model(snapshot)):
            with pytest.raises(StateError, match="is for training"):
                ssdtable.refresh(model)


def test_a_pin_delays_a_refresh_and_no_other_caller(both):
    _, publish, server = both
    store = server.users.store
    ssdtable.refresh(server)

    def request():
        with store.pinned():
            return server()

    with ThreadPoolExecutor(2) as others:
        with store.pinned():
            publish(2)
            refreshing = others.submit(store.refresh)
            with pytest.raises(futures.TimeoutError):
                refreshing.result(0.2)
            assert others.submit(request).result(60) == request() == {1}
            with pytest.raises(StateError, match="inside pinned"):
                store.refresh()
        assert (refreshing.result(60), request()) == (True, {2})


def test_requests_never_mix_versions_and_never_starve_a_refresh(both):
    _, publish, server = both
    store, done, seen = server.users.store, threading.Event(), []
    ssdtable.refresh(server)

    def serve():
        while not done.is_set():
            with store.pinned():
                seen.append(server(between=lambda: done.wait(0.005)))

    with ThreadPoolExecutor(3) as pool:
        serving = [pool.submit(serve) for _ in range(3)]
        try:
            for version in range(2, 8):
                publish(version)
                assert store.refresh()
        finally:
            done.set()
    assert [each.result() for each in serving] == [None] * 3
    assert ({len(versions) for versions in seen}, server()) == ({1}, {7})

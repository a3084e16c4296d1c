"""How modules find, share and keep their stores."""

import copy
import gc

import pytest
import torch

import ssdtable
from ssdtable import Embedding, Store, Table, Uniform
from ssdtable.errors import InvalidValueError, SsdtableWarning, StateError
from ssdtable.optim import SGD, Adagrad, Adam, RowwiseAdagrad
from tests.support.processes import command, run, run_python
from tests.support.stores import stored

IDS = torch.arange(5)


def train(module, ids=IDS):
    module(ids).square().sum().backward()
    module.optimizer.step()
    module.optimizer.zero_grad()


def test_new_tables_differ_and_manual_seed_repeats_them():
    def first_rows():
        with Embedding(5000, 8, optimizer=None) as module:
            return module.read(range(5000))

    torch.manual_seed(1)
    one, two = first_rows(), first_rows()
    torch.manual_seed(1)
    assert torch.equal(first_rows(), one)
    assert not torch.equal(one, two)
    assert one.std().item() == pytest.approx(1, abs=0.02)


def test_the_stored_init_and_seed_win_and_other_tables_stay(path):
    with Store.create(path, [Table("weight", 5, 2), Table("other", 1, 1)], seed=4) as store:
        expected = store.read("weight", IDS)
    with Embedding(5, 2, path=path, seed=9, init=Uniform(5, 6), optimizer=None) as module:
        assert module(IDS).tolist() == expected.tolist()
        assert not module(IDS).requires_grad
        assert list(module.store.tables) == ["weight", "other"]


def test_a_table_of_another_shape_is_refused_by_its_differences(path):
    Embedding(5, 2, path=path, optimizer=None).close()
    with pytest.raises(InvalidValueError, match="rows=5, not 6; dtype='float32', not 'float16'"):
        Embedding(6, 2, dtype=torch.float16, path=path, optimizer=None)
    Store.open(path).close()


def test_from_pretrained_never_destroys_training(path):
    def load(**options):
        return Embedding.from_pretrained(torch.ones(5, 2), False, path=path, **options)

    with load(optimizer=SGD(lr=0.25)) as module:
        train(module)
    with pytest.raises(InvalidValueError, match=r"has stored rows; open it .* overwrite=True"):
        load(optimizer=SGD())
    with Embedding(5, 2, path=path, optimizer=None) as module:
        assert (module(IDS) == 0.5).all()
    with load(optimizer=Adam(), overwrite=True) as module:
        assert (module(IDS) == 1).all()
        train(module)


def test_a_failed_from_pretrained_leaves_a_shared_store_as_it_was():
    with Store.create(None) as store:
        with pytest.raises(InvalidValueError, match="nan"):
            Embedding.from_pretrained(torch.full((5, 2), torch.nan), store=store)
        assert not store.tables


def test_changing_optimizer_needs_reset_state_and_then_starts_afresh(path):
    Embedding(5, 2, path=path, optimizer=Adam()).close()  # untrained, so any optimizer will do
    with Embedding(5, 2, path=path, optimizer=Adagrad(lr=0.1)) as module:
        train(module)
        rows = module.read(IDS)
    with pytest.raises(InvalidValueError, match=r"adagrad, not adam.*reset_state=True"):
        Embedding(5, 2, path=path, optimizer=Adam())
    for kind in (RowwiseAdagrad, Adagrad, Adagrad, SGD):
        with (
            Embedding(5, 2, path=path, optimizer=kind(lr=0.1), reset_state=True) as module,
            Embedding.from_pretrained(rows, False, optimizer=kind(lr=0.1)) as fresh,
        ):
            train(module, IDS[:3])
            train(fresh, IDS[:3])
            rows = module.read(IDS)
            assert torch.equal(rows, fresh.read(IDS))


def test_write_keeps_optimizer_state_and_delete_resets_it():
    with Embedding(5, 2, optimizer=Adagrad(initial_accumulator_value=1)) as module:
        module(IDS[:3]).backward(torch.full((3, 2), 2.0))
        module.optimizer.step()
        module.write([0, 4], torch.ones(2, 2))
        module.store.delete("weight", [1])
        assert module.store.read_state("weight", IDS)["sum"][:, 0].tolist() == [5, 1, 5, 1, 1]


def test_a_module_follows_its_table_as_it_grows():
    with Embedding(5, 2, optimizer=SGD()) as module:
        train(module)
        module.store.grow("weight", 50)
        train(module, IDS + 45)
        assert module.num_embeddings == module.stats().capacity_rows == 50
        assert stored(module.store, "weight")[0].tolist() == [*range(5), *range(45, 50)]


def test_modules_that_share_a_store_and_an_optimizer_commit_together(path):
    optimizer = SGD(lr=0.1)
    store = Store.create(path)
    a, b = (Embedding(5, 2, store=store, name=name, optimizer=optimizer) for name in "ab")
    assert [group["name"] for group in optimizer.param_groups] == ["a", "b"]
    optimizer.param_groups[1]["lr"] = 1
    before = a.read(IDS), b.read(IDS)
    (a(IDS) + b(IDS)).sum().backward()
    optimizer.step()
    a.commit()
    optimizer.step()
    store.close(commit=False)
    with Store.open(path) as store:
        after = [torch.tensor(store.read(name, IDS)) for name in "ab"]
    torch.testing.assert_close(after, [before[0] - 0.1, before[1] - 1])


def test_a_table_belongs_to_one_module_and_outlives_it():
    with Store.create(None) as store:
        module = Embedding(5, 2, store=store, optimizer=SGD(lr=0.1))
        with pytest.raises(InvalidValueError, match="another module"):
            Embedding(5, 2, store=store, optimizer=None)
        with pytest.raises(StateError, match="close the module"):
            store.drop_table("weight")
        train(module)
        expected = module.read(IDS)
        del module
        gc.collect()
        with Embedding(5, 2, store=store, optimizer=None) as module:
            assert torch.equal(module(IDS), expected)
        with pytest.raises(StateError, match="module is closed"):
            module(IDS)
        store.drop_table("weight")


def test_deleting_a_module_lets_go_of_its_store(path):
    optimizer = SGD()
    module = Embedding(5, 2, path=path, optimizer=optimizer)
    train(module)
    module.commit()
    del module
    Store.open(path).close()
    optimizer.step()


def test_exit_without_a_commit_warns_and_rolls_back(path):
    code = """
        import sys, torch, ssdtable
        optimizer = ssdtable.optim.SGD()
        module = ssdtable.Embedding(5, 2, path=sys.argv[1], optimizer=optimizer, fused=True)
        for step in range(4):
            module(torch.tensor([step])).sum().backward()
            if step == 0:
                module.commit()
    """
    assert "3 uncommitted steps" in run(command(code, path)).stderr
    with Store.open(path) as store:
        assert stored(store, "weight")[0].tolist() == [0]


def test_training_changes_no_global_setting():
    code = """
        import json, torch
        def settings():
            return torch.get_num_threads(), torch.get_default_dtype()
        before = settings()
        import ssdtable
        with ssdtable.Embedding(5, 2, optimizer=ssdtable.optim.Adam()) as module:
            module(torch.tensor([1])).sum().backward()
            module.optimizer.step()
        print(json.dumps(settings() == before))
    """
    assert run_python(code) is True


def test_lookahead_yields_every_batch_each_epoch_and_keeps_errors_in_their_place():
    def loader():
        yield from (IDS, IDS + 99, IDS)
        raise OSError

    with ssdtable.Embedding(5, 2, optimizer=None) as module:
        ahead = module.lookahead([{"ids": IDS[:n]} for n in range(4)], lambda b: b["ids"], depth=2)
        assert len(ahead) == 4
        assert [len(batch["ids"]) for _ in range(2) for batch in ahead] == [0, 1, 2, 3] * 2
        batches = iter(module.lookahead(loader()))
        with pytest.warns(SsdtableWarning, match="id 99"):
            assert [next(batches)[0] for _ in range(3)] == [0, 99, 0]
        with pytest.raises(OSError):  # noqa: PT011
            next(batches)


def test_lookahead_takes_a_data_loaders_lists():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(IDS, IDS.float()), 2)
    with Embedding(5, 2, optimizer=None) as module:
        next(iter(module.lookahead(loader)))
        assert module.stats().cached_rows == 5


def test_a_shared_optimizer_outlives_a_closed_module_and_a_copy_works():
    optimizer = copy.deepcopy(Adagrad(lr=1, initial_accumulator_value=3))
    with Embedding(5, 2, optimizer=optimizer) as kept:
        with Embedding(5, 2, optimizer=optimizer) as closed:
            (closed(IDS) + kept(IDS)).sum().backward()
        before = kept.read(IDS)
        optimizer.step()
        torch.testing.assert_close(kept.read(IDS), before - 0.5)


def test_the_padding_row_is_zero_when_computed_bulk_initialised_or_read_only(path):
    Embedding(5, 2, padding_idx=-1, path=path, optimizer=None).close()
    for _ in range(2):
        with Embedding(5, 2, padding_idx=4, path=path, read_only=True, optimizer=None) as module:
            assert module(IDS).any(1).tolist() == [True] * 4 + [False]
        with Store.open(path) as store:
            store.bulk_init(overwrite=True)

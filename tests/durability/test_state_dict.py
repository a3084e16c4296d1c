import io
import shutil

import pytest
import torch

import ssdtable
from ssdtable import Embedding, Store, Table
from ssdtable.errors import CorruptionError, InvalidValueError, NotFoundError, SsdtableWarning
from ssdtable.optim import SGD, Adagrad, Adam
from tests.support.processes import run_python
from tests.support.stores import spoil_first_block

IDS = torch.arange(6)

TRAIN = """
    import hashlib, json, sys, torch, ssdtable
    from ssdtable.optim import Adam, combine
    folder, engine, *runs = sys.argv[1:]

    def train(path, resume):
        exists = ssdtable.store.history.folder.Folder(path).holds_store()
        store = (ssdtable.Store.open if exists else ssdtable.Store.create)(path, engine=engine)
        sparse = Adam(lr=0.1)
        options = {"store": store, "optimizer": sparse, "cache": "24kB", "seed": len(str(path))}
        model = torch.nn.ModuleDict({
            "users": ssdtable.Embedding(None, 8, name="users", dtype=torch.bfloat16, **options),
            "films": ssdtable.EmbeddingBag(500, 8, name="items", **options),
            "head": torch.nn.Linear(8, 1),
        })
        optimizer = combine(sparse, torch.optim.Adam(ssdtable.dense_parameters(model)))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        parts = model, optimizer, scheduler
        if resume:
            for part, state in zip(parts, torch.load(f"{folder}/{resume}.pt", weights_only=True)):
                part.load_state_dict(state)
        for epoch in range(resume + 1, 5):
            generator = torch.Generator().manual_seed(epoch)
            for ids in torch.randint(500, (10, 16, 4), generator=generator):
                model.head(model.users(ids[:, 0]) * model.films(ids)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            if not resume:
                torch.save([part.state_dict() for part in parts], f"{folder}/{epoch}.pt")
        rows = [store.read(name, range(600 if name == "users" else 500)) for name in store.tables]
        store.close(commit=False)
        return hashlib.sha256(b"".join(map(bytes, rows))).hexdigest()

    from pathlib import Path
    print(json.dumps([train(Path(folder, r.split(":")[0]), int(r.split(":")[1])) for r in runs]))
"""


def test_any_epoch_resumes_bit_for_bit_in_a_new_process_after_a_move_too(tmp_path, engine):
    (expected,) = run_python(TRAIN, tmp_path, engine, "store:0")
    assert (tmp_path / "1.pt").stat().st_size < 20_000
    runs = "store:1", "store:3", "another path:2", "store:4"
    assert run_python(TRAIN, tmp_path, engine, *runs) == [expected] * 4
    shutil.move(tmp_path / "store", tmp_path / "moved")
    assert run_python(TRAIN, tmp_path, engine, "moved:2") == [expected]


def table(**options):
    return Embedding(9, 2, **{"optimizer": Adagrad(lr=0.5), "fused": True} | options)


def train(*modules):
    for module in modules:
        module(IDS).square().sum().backward()


def rows(module):
    return module.read(range(9)).tolist()


def test_state_dict_takes_no_snapshot_unless_something_changed(path):
    with table(path=path) as module:
        train(module)
        first = module.state_dict()
        module(IDS + 3)
        module.commit()
        assert torch.equal(module.state_dict()["snapshot"], first["snapshot"])
        train(module)
        module.state_dict()
        assert (list(first), len(module.store.snapshots)) == (["snapshot"], 2)


def test_loading_one_module_leaves_the_others_of_its_store_alone(path, engine):
    with Store.create(path, engine=engine) as store:
        a, b = (table(store=store, name=name) for name in "ab")
        train(a, b)
        saved, before = a.state_dict(), rows(a)
        train(a, b)
        after = rows(a), rows(b)
        a.load_state_dict(saved)
        assert (rows(a), rows(b)) == (before, after[1])
        train(a)
        assert rows(a) == after[0], "its optimizer state came back too"


def test_loading_a_whole_model_copies_no_rows(path, monkeypatch):
    with Store.create(path, [Table("unused", 1, 1)]) as store:
        model = torch.nn.ModuleList(table(store=store, name=name) for name in "ab")
        train(*model)
        saved, before = model.state_dict(), list(map(rows, model))
        train(*model)
        monkeypatch.delattr(ssdtable.store.history.restoring, "_copy")
        model.load_state_dict(saved)
        assert list(map(rows, model)) == before


def test_a_hook_that_changes_the_keys_decides_what_is_loaded(path):
    with Store.create(path) as store:
        a, b = (table(store=store, name=name) for name in "ab")
        model = torch.nn.Sequential(a, torch.nn.Sequential(b))
        saved, first = model.state_dict(), rows(a)
        train(a, b)
        trained = rows(b)
        model[1].register_load_state_dict_pre_hook(lambda _, state, *__: state.clear())
        model.load_state_dict(saved, strict=False)
        assert (rows(a), rows(b)) == (first, trained)


def test_state_dict_commits_even_if_it_takes_no_snapshot(path):
    with table(path=path) as module:
        saved, first = module.state_dict(), rows(module)
        train(module)
        module.commit()
        module.load_state_dict(saved)
        module.state_dict()
        module.close(commit=False)
    with table(path=path) as module:
        assert rows(module) == first


def test_a_state_dict_loads_into_a_table_of_another_name_and_seed(path):
    with table(path=path, seed=1) as source, table(name="other", seed=2) as target:
        train(source)
        target.load_state_dict(source.state_dict())
        train(source, target)
        assert rows(target) == rows(source)


def test_a_state_dict_loads_into_another_table_of_the_same_commit(path):
    with Store.create(path) as store:
        a, b = (table(store=store, name=name) for name in "ab")
        train(a, b)
        b.load_state_dict(a.state_dict())
        assert rows(b) == rows(a)


def test_a_load_that_meets_damage_says_so_and_leaves_the_store_usable(path, engine):
    with table(path=path.with_name("source")) as source, Store.create(path, engine=engine) as store:
        train(source)
        source.store.add_table(ssdtable.Table("padding", 1, 2000))
        source.store.write("padding", [0], torch.ones(1, 2000))
        saved = source.state_dict()
        spoil_first_block(*source.store.path.glob("snapshots/*/rocksdb/*.sst"))
        module, _ = (table(store=store, name=name) for name in "ab")
        before = rows(module)
        with pytest.raises(CorruptionError, match=r"\.sst"):
            module.load_state_dict(saved)
        assert rows(module) == before


def test_a_load_that_is_never_committed_destroys_nothing(path):
    with table(path=path) as module:
        saved = module.state_dict()
        train(module)
        trained = rows(module)
    module = table(path=path)
    module.load_state_dict(saved)
    assert rows(module) != trained
    module.close(commit=False)
    with table(path=path) as module:
        assert rows(module) == trained


def test_a_torch_modules_weight_loads():
    dense = torch.nn.Sequential(torch.nn.Embedding(9, 2))
    with table() as module:
        train(module)
        torch.nn.Sequential(module).load_state_dict(dense.state_dict())
        assert rows(module) == dense[0].weight.tolist()
        with pytest.raises(RuntimeError, match=r"shape \(8, 2\)"):
            module.load_state_dict({"weight": torch.ones(8, 2)})
        assert tuple(module.load_state_dict({"bias": 1}, strict=False)) == (["snapshot"], ["bias"])


def test_a_state_dict_that_cannot_load_says_why_and_changes_nothing(path):
    with table(path=path, keep_snapshots=1) as module:
        train(module)
        saved = module.state_dict()
        for other, message in (
            (Embedding(9, 3, optimizer=SGD()), "dim=2, not 3"),
            (table(optimizer=Adam()), "trained with adagrad, not adam"),
        ):
            with other, pytest.raises(InvalidValueError, match=message):
                other.load_state_dict(saved)
        train(module)
        module.state_dict()
        before = rows(module)
        with pytest.raises(NotFoundError, match="keep_snapshots"):
            module.load_state_dict(saved)
        with pytest.raises(InvalidValueError, match="damaged"):
            module.load_state_dict({"snapshot": saved["snapshot"][:9]})
        assert rows(module) == before


def test_a_frozen_module_on_a_read_only_store_saves_and_loads(path):
    table(path=path).close()
    with table(path=path, read_only=True, optimizer=None) as module:
        file = io.BytesIO()
        torch.save(module.state_dict(), file)
        loaded = module.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert (loaded.missing_keys, module.store.snapshots) == ([], [])


def test_a_state_dict_of_a_temporary_store_warns():
    with table() as module, pytest.warns(SsdtableWarning, match="path="):
        module.state_dict()


def two_tables(store, second=Embedding):
    kinds = {"a": Embedding, "b": second}
    model = torch.nn.ModuleDict(
        {name: kind(9, 1, store=store, name=name, optimizer=None) for name, kind in kinds.items()}
    )
    for value in (1, 2):
        saved = model.state_dict()
        for name in kinds:
            store.write(name, [0], [[value]])
        store.commit({"value": value})
    return model, saved


def test_a_hook_on_the_model_does_not_make_its_load_copy_rows(path):
    with Store.create(path) as store:
        model, saved = two_tables(store)
        model.register_load_state_dict_pre_hook(lambda *_: None)
        model.load_state_dict(saved)
        assert [store.read(name, [0]).item() for name in "ab"] == [1, 1]
        assert store.meta == {"value": 1}  # it comes back only if the whole store switches


def test_a_subclass_that_declines_to_load_keeps_its_rows(path):
    class Kept(Embedding):
        def _load_from_state_dict(self, *_):
            pass

    with Store.create(path) as store:
        model, saved = two_tables(store, Kept)
        model.load_state_dict(saved)
        assert [store.read(name, [0]).item() for name in "ab"] == [1, 2]


def test_a_load_that_one_module_of_a_store_refuses_changes_none(path):
    with ssdtable.Store.create(path) as store:
        model = torch.nn.ModuleList(
            ssdtable.Embedding(4, 2, name=name, store=store, optimizer=None) for name in "ab"
        )
        saved = model.state_dict()
        model[0].write([1], torch.full((1, 2), 7))
        store.grow("b", 8)
        with pytest.raises(ValueError, match="state_dict"):
            model.load_state_dict(saved)
        assert model[0].read([1]).tolist() == [[7, 7]]

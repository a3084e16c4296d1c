"""A table that starts from files has their rows, wherever a row is read."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import ssdtable
from ssdtable import Constant, FromFiles, Shard, Store, Table, formats
from ssdtable.errors import InitFileError, InvalidValueError
from ssdtable.store import files
from tests.support.checkpoints import DIM, PATTERN, ROWS, save_checkpoint
from tests.support.processes import run_python
from tests.support.stores import same_bits, stored

EVERY = np.arange(ROWS)
DTYPES = ("float32", "float16", "bfloat16")


def rounded(rows, dtype):
    return torch.from_numpy(rows).to(getattr(torch, dtype)).float().numpy()


def format_of(path):
    head = json.loads((path / "ssdtable.json").read_text())
    manifest = json.loads((path / "commits" / head["commit"] / "manifest.json").read_text())
    assert head["format"] == manifest["format"]
    return head["format"]


@pytest.mark.parametrize("in_file", DTYPES)
def test_rows_are_the_files_rounded_to_the_tables_dtype(in_file, folder, path, engine):
    rows = save_checkpoint(folder, in_file)
    init, ids = FromFiles(folder, PATTERN), np.random.default_rng(0).integers(ROWS, size=900)
    assert (init.shape, init.dtype) == ((ROWS, DIM), in_file)
    tables = [Table(dtype, ROWS, DIM, dtype, init) for dtype in DTYPES]
    Store.create(path, tables, engine=engine).close()
    with Store.open(path, True, engine=engine) as store:
        for dtype in DTYPES:
            assert same_bits(store.read(dtype, ids), rounded(rows, dtype)[ids])
            assert len(stored(store, dtype)[0]) == 0


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize(("count", "dim"), [(300_000, 3), (40, 65_536)])
def test_scattered_and_consecutive_rows_of_any_width(direct, count, dim, tmp_path, monkeypatch):
    if not direct:
        monkeypatch.setattr(files, "has_direct_io", lambda _: False)
    rows = np.arange(count * dim, dtype=np.float32).reshape(count, dim)
    np.save(tmp_path / "a.npy", rows)
    table = Table("t", count, dim, init=FromFiles(tmp_path / "a.npy"))
    with Store.create(tmp_path / "store", [table]) as store:
        for ids in (
            np.arange(count),
            np.arange(count)[::-401],
            np.arange(0, count, 30),
            [count - 1],
        ):
            assert same_bits(store.read("t", ids), rows[ids])


def test_a_table_of_95_gib_in_512_tensors_takes_little_memory_and_few_descriptors(folder, path):
    folder.mkdir()
    count, size = 625_000, 625_000 * 320
    for number in range(128):  # the files have holes, but for their last rows
        entries = {
            f"shard_{4 * number + n}": {
                "dtype": "BF16",
                "shape": [count, 160],
                "data_offsets": [n * size, (n + 1) * size],
            }
            for n in range(4)
        }
        with (folder / f"{number}.safetensors").open("wb") as file:
            header = json.dumps(entries).encode()
            file.write(len(header).to_bytes(8, "little") + header)
            file.seek(4 * size - 2, os.SEEK_CUR)
            file.write(np.float32(number).tobytes()[2:])
    code = """
        import resource, sys
        from ssdtable import FromFiles, Store, Table
        from tests.support.processes import memory_mib
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        before, init = memory_mib("VmHWM"), FromFiles(sys.argv[1], "shard_*")
        with Store.create(sys.argv[2], [Table("t", *init.shape, init.dtype, init)]) as store:
            last = store.read("t", range(2_499_999, 320_000_000, 2_500_000))[:, -1].tolist()
        print([last, memory_mib("VmHWM") - before])
    """
    last, added_mib = run_python(code, folder, path)
    assert last == list(range(128))
    assert added_mib < 64


def test_threads_read_while_the_files_are_checked_again(tmp_path):
    np.save(tmp_path / "a.npy", rows := np.arange(2**22, dtype="f4").reshape(-1, 2))
    table = Table("t", *rows.shape, init=FromFiles(tmp_path / "a.npy"))

    def read(seed):
        ids = np.random.default_rng(seed).integers(len(rows), size=2000)
        return same_bits(store.read("t", ids), rows[ids])

    with Store.create(tmp_path / "store", [table]) as store, ThreadPoolExecutor(3) as pool:
        results = pool.map(read, range(12))
        for _ in range(3):
            ssdtable.EmbeddingTables([table], store=store, cache="1MiB", optimizer=None).close()
        assert all(results)


def test_shards_growth_and_padding(rows, init, path):
    block = Table("block", 50, 3, init=init, shard=Shard("t", 40, 2))
    with Store.create(path, [Table("t", ROWS, DIM, init=init, zero_id=5), block]) as store:
        assert same_bits(store.read("block", range(50)), rows[40:90, 2:5])
        for name in store.tables:
            store.grow(name, None)
        assert same_bits(store.read("t", EVERY), rows)
        assert same_bits(store.read("block", [ROWS - 41]), rows[-1:, 2:5])
        assert not store.read("t", [-1, ROWS, 2**63 - 1]).any()
        assert not store.read("block", [-1, ROWS - 40, 2**63 - 1]).any()


def test_a_new_table_must_have_its_files_shape(init, store):
    with pytest.raises(InvalidValueError, match=f"needs rows of 6 values.*{ROWS}x7"):
        Table("u", ROWS, 6, init=init)
    with pytest.raises(InvalidValueError, match="needs rows of 8 values"):
        Table("u", ROWS, 6, init=init, shard=Shard("t", 0, 2))
    for count, shard in ((ROWS + 1, None), (ROWS - 1, None), (None, None), (ROWS, Shard("t", 1))):
        with pytest.raises(InvalidValueError, match=f"has rows={count}"):
            store.add_table(Table("u", count, DIM, init=init, shard=shard))
    assert list(store.tables) == ["t"]


def train(module, batches):
    for ids in module.lookahead(batches):
        (module(ids) ** 2).sum().backward()


def test_training_gives_the_bits_of_a_loaded_table_and_stores_only_its_changes(
    rows, init, folder, path, engine
):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    batches = list(torch.from_numpy(np.random.default_rng(1).integers(200, size=(12, 16))))
    options = {"fused": True, "padding_idx": 3, "cache": "16KiB", "engine": engine}

    def opened(**more):
        optimizer = ssdtable.optim.Adam(lr=0.1)
        return ssdtable.Embedding(ROWS, DIM, optimizer=optimizer, **options, **more)

    with opened() as loaded:
        loaded.store.bulk_load("weight", rows)
        train(loaded, batches)
        expected = loaded.read(EVERY), loaded.store.read_state("weight", EVERY)
    with opened(path=path, init=init) as module:
        train(module, batches[:6])
        assert module.stats().rows_computed == 0 < module.stats().rows_read
    with opened(path=path) as module:
        train(module, batches[6:])
        np.testing.assert_equal(module.store.read_state("weight", EVERY), expected[1])
        assert torch.equal(module.read(EVERY), expected[0])
        touched = set(torch.cat(batches).tolist()) - {3}
        assert stored(module.store, "weight")[0].tolist() == sorted(touched)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_tables_of_one_cache_keep_their_own_inits(rows, init, tmp_path):
    other = save_checkpoint(tmp_path / "other", seed=1)
    inits = Constant(2), init, FromFiles(tmp_path / "other", PATTERN)
    tables = [Table(str(n), ROWS, DIM, init=each) for n, each in enumerate(inits)]
    with ssdtable.EmbeddingTables(tables, mode=None, optimizer=None) as module:
        found = module(torch.tensor([9, 9, 9]), torch.arange(4))
    assert same_bits(found, np.stack([np.full(DIM, 2, "f4"), rows[9], other[9]]))


@pytest.mark.filterwarnings("ignore:a step left NaN")
def test_deleted_expired_and_spoiled_rows_return_to_the_files(rows, store):
    optimizer = ssdtable.optim.SGD(lr=1)
    with ssdtable.Embedding(ROWS, DIM, name="t", store=store, optimizer=optimizer, fused=True) as m:
        for ids, scale in (([1], 1), ([2, 3], 1), ([4], 3e38), ([4], 3e38), ([2, 3], 1)):
            (m(torch.tensor(ids)) * scale).sum().backward()
        assert store.reset_non_finite() == 1
        assert store.expire(2) == 1
        store.delete("t", [2])
        assert np.flatnonzero((m.read(EVERY).numpy() != rows).any(axis=1)).tolist() == [3]


def test_a_row_that_is_not_finite_is_an_error_until_it_is_written(tmp_path, path):
    np.save(file := tmp_path / "a.npy", np.array([[1, 2], [np.nan, 0], [70000, 0]], "f4"))
    table = Table("t", 3, 2, "float16", FromFiles(file))
    with ssdtable.EmbeddingTables(
        [table], path=path, optimizer=ssdtable.optim.Adam(), fused=True
    ) as m:
        m(torch.tensor([0]), torch.arange(2)).sum().backward()
        for row in (1, 2):
            for call in (lambda: m.read("t", [0, row]), m.store.bulk_init):  # noqa: B023
                with pytest.raises(
                    InitFileError, match=r'row \d of table "t" in .*a.npy holds NaN'
                ):
                    call()
            m.write("t", [row], [[5, 6]])
        m.store.bulk_init()
        assert m.read("t", [1, 2]).tolist() == [[5, 6], [5, 6]]


def test_bulk_init_keeps_training_and_frees_the_files(rows, init, folder, path, engine):
    def opened(**more):
        options = {"optimizer": ssdtable.optim.Adagrad(), "fused": True, "engine": engine}
        return ssdtable.Embedding(ROWS, DIM, path=path, **options, **more)

    with opened(init=init) as module:
        module.write([7], torch.ones(1, DIM))
        train(module, [torch.tensor([1, 300])])
        module.store.snapshot("in place")
        train(module, [torch.tensor([2])])
        expected = module.read(EVERY).numpy(), module.store.read_state("weight", EVERY)
        assert format_of(path) == 2
        module.store.bulk_init()
    save_checkpoint(folder, seed=1)
    assert format_of(path) == 1
    with pytest.raises(InvalidValueError, match="started from other files"):
        opened(init=FromFiles(folder, PATTERN))
    with opened(init=init) as module:
        store = module.store
        with pytest.raises(InitFileError, match="other contents"):
            store.restore("in place")
        assert same_bits(stored(store, "weight")[1], expected[0])
        np.testing.assert_equal(store.read_state("weight", EVERY), expected[1])
        store.delete("weight", [0])
        assert not store.read("weight", [0]).any()


def test_bulk_init_that_overwrites_discards_the_stored_rows(rows, store):
    store.write("t", [1], np.ones((1, DIM)))
    store.grow("t", None)
    store.bulk_init("t", overwrite=True)
    assert same_bits(stored(store, "t")[1], rows)


def test_a_load_keeps_the_files_rows_unless_it_overwrites(rows, init, store, path):
    store.bulk_load("t", ([1], np.ones((1, DIM))))
    assert same_bits(store.read("t", [0]), rows[:1])
    for _ in range(2):
        store.bulk_load("t", ([2], np.ones((1, DIM))), overwrite=True)
        with ssdtable.Embedding(ROWS, DIM, name="t", store=store, init=init, optimizer=None) as m:
            assert m.read(range(3))[:, 0].tolist() == [0, 0, 1]
    store.commit()
    assert format_of(path) == 1


def test_every_export_has_the_files_rows_and_none_replaces_the_files(rows, store, folder, tmp_path):
    store.write("t", [4], np.ones((1, DIM)))
    rows[4] = 1
    formats.export(store, "t", out := tmp_path / "a.safetensors", tensor="model.embed.weight")
    assert same_bits(load_file(out)["model.embed.weight"], rows)
    store.grow("t", None)
    store.write("t", [-5, ROWS + 5], np.ones((2, DIM)))
    assert formats.export(store, "t", tmp_path / "a.parquet") == ROWS + 2
    found = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert found["id"] == [-5, *EVERY, ROWS + 5]
    assert found["vector"][1:-1] == rows.tolist()
    (link := tmp_path / "link.parquet").symlink_to(folder / "model-1.safetensors")
    with pytest.raises(InvalidValueError, match=r"model-1\.safetensors, which must not change"):
        formats.export(store, "t", link)


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_a_published_table_serves_what_a_loaded_one_would(dtype, rows, init, path, tmp_path):
    tables = [Table("t", ROWS, DIM, "bfloat16", init), Table("loaded", ROWS, DIM, "bfloat16")]
    with Store.create(path, tables) as store:
        store.bulk_load("loaded", rows)
        store.grow("t", ROWS + 1)
        store.publish(served := tmp_path / "served", dtype)
        with Store.open(served) as server:
            assert len(stored(server, "t")[0]) == 0
            for change in (
                lambda name: store.write(name, [3], np.ones((1, DIM))),
                lambda name: name == "t" and store.bulk_init(name),
            ):
                assert same_bits(server.read("t", EVERY), server.read("loaded", EVERY))
                for name in store.tables:
                    change(name)
                store.publish(served)
                assert server.refresh()
            assert same_bits(server.read("t", EVERY), server.read("loaded", EVERY))
            assert format_of(served) == 1


def test_snapshots_copies_and_state_dicts_keep_the_init(rows, store, tmp_path):
    with ssdtable.Embedding(ROWS, DIM, name="t", store=store, optimizer=None) as module:
        module.write([1], torch.ones(1, DIM))
        state, rows[1] = module.state_dict(), 1
        module.write([2], torch.ones(1, DIM))
    (name,) = store.snapshots
    store.copy_snapshot(name, tmp_path / "copy")
    store.restore(name)
    with (
        Store.open(tmp_path / "copy") as copy,
        ssdtable.Embedding(ROWS, DIM, optimizer=None) as other,
    ):
        other.load_state_dict(state)
        for found in (store.read("t", EVERY), copy.read("t", EVERY), other.read(EVERY)):
            assert same_bits(found, rows)
    assert format_of(tmp_path / "copy") == 2

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from ssdtable import Store, Table, formats
from ssdtable.errors import BadFileError
from tests.support import files
from tests.support.files import ROWS, TOKENS, WRITERS
from tests.support.processes import run_python
from tests.support.stores import same_bits, stored


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_rows_in_file_order(name, store, tmp_path):
    rows = np.random.default_rng(1).normal(size=(1200, 250)).astype("f4")  # over one chunk
    WRITERS[name](tmp_path / name, rows)
    loaded = formats.load(store, "t", tmp_path / name, chunk_bytes="100KiB")
    assert (loaded.rows, loaded.table) == (1200, Table("t", 1200, 250))
    assert same_bits(stored(store, "t")[1], rows)
    assert same_bits(np.vstack([r for _, r in formats.read(tmp_path / name)]).astype("f4"), rows)


@pytest.mark.parametrize("names", [("a.npy", "a.fbin", "a.pt"), ("a.npy", "a.csv", "a.parquet")])
def test_several_files_follow_each_other(names, store, tmp_path):
    for name, rows in zip(names, np.split(ROWS, [3, 20]), strict=True):
        WRITERS[name](tmp_path / name, rows)
    formats.load(store, "t", [tmp_path / name for name in names])
    assert same_bits(stored(store, "t")[1], ROWS)


def test_a_folder_of_parts_is_read_in_natural_order(store, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for index, rows in enumerate(np.split(ROWS, [0, *range(2, 24, 2)])):
        files.parquet(folder / f"part-{index}.parquet", rows)
    for litter in ("_SUCCESS", ".part-0.parquet.crc", "._part-1.parquet", "README.md"):
        (folder / litter).write_text("x")
    formats.load(store, "t", folder)
    assert same_bits(stored(store, "t")[1], ROWS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_sharded_model_keeps_its_dtype(dtype, store, tmp_path):
    weight, shards = torch.from_numpy(ROWS).to(dtype), {"a": "1.safetensors", "b": "2.safetensors"}
    (model := tmp_path / "model").mkdir()
    save_file({"a": torch.ones(2, 2)}, model / shards["a"])
    save_file({"b": weight}, model / shards["b"])
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(BadFileError, match=r"several.*tensor= from b \(30, 5\), a \(2, 2\)"):
        formats.load(store, "t", model)
    assert formats.load(store, "t", model, tensor="b").table == Table("t", 30, 5, dtype)
    assert same_bits(stored(store, "t")[1], weight.float())


@pytest.mark.parametrize(
    ("ids", "rows"),
    [
        (np.arange(30)[::-1], 30),
        (np.arange(30, dtype="u1") * 7 % 251, None),
        (np.arange(30) * -(2**50), None),
        (np.uint64(2**64 - 1) - np.arange(30, dtype="u8"), None),
    ],
)
def test_integer_ids(ids, rows, store, tmp_path, contents):
    files.parquet(tmp_path / "a.parquet", id=ids)
    csv = files.lines(labels=[b"%d" % each for each in ids], separator=b",")
    (tmp_path / "a.csv").write_bytes(files.text([b"id,a,b,c,d,e", *csv]))
    for name in ("a.parquet", "a.csv"):
        assert formats.load(store, name, tmp_path / name).table.rows == rows
        assert contents(name) == dict(zip(ids.astype("i8").tolist(), ROWS.tolist(), strict=True))


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_columns_are_chosen_by_name(kind, store, tmp_path, contents):
    words = pa.array([token.decode() for token in TOKENS]).cast(kind)
    half = ROWS.astype("f2")
    table = pa.table({"a": files.lists(ROWS * 2), "word": words, "b": files.lists(half, False)})
    pq.write_table(table, file := tmp_path / "a.parquet")
    with pytest.raises(BadFileError, match=r"vector_column= from a .*, b "):
        formats.load(store, "t", file)
    loaded = formats.load(store, "t", file, id_column="word", vector_column="b")
    assert loaded.table.dtype == "float16"
    assert contents() == dict(zip(TOKENS, half.tolist(), strict=True))


def test_an_id_that_pandas_keeps_as_a_range(store, tmp_path, contents):
    index = {"kind": "range", "name": "id", "start": 5, "stop": 65, "step": 2}
    metadata = {"pandas": json.dumps({"index_columns": [index], "columns": []})}
    pq.write_table(pa.table({"v": files.lists(ROWS)}, metadata=metadata), tmp_path / "a.parquet")
    formats.load(store, "t", tmp_path / "a.parquet")
    assert contents() == dict(zip(range(5, 65, 2), ROWS.tolist(), strict=True))


def test_stored_rows_need_overwrite_or_merge(store, tmp_path, contents):
    np.save(first := tmp_path / "a.npy", ROWS[:4])
    np.save(larger := tmp_path / "larger.npy", ROWS)
    files.parquet(second := tmp_path / "b.parquet", ROWS[10:12], id=[3, 1])
    formats.load(store, "t", first)
    with pytest.raises(ValueError, match=r"has stored rows.*overwrite=True.*merge=True"):
        formats.load(store, "t", second)
    formats.load(store, "t", second, merge=True)
    assert contents() == dict(enumerate(ROWS[[0, 11, 2, 10]].tolist()))
    formats.load(store, "t", second, overwrite=True)
    assert contents() == {1: ROWS[11].tolist(), 3: ROWS[10].tolist()}
    with pytest.raises(BadFileError, match=r"has 30 rows, and table .t. only 4"):
        formats.load(store, "t", larger, merge=True)
    assert formats.load(store, "t", larger, overwrite=True).table.rows == 30


def test_an_existing_table_keeps_its_shape(store, tmp_path):
    files.parquet(file := tmp_path / "a.parquet", id=np.arange(30) * 3)
    for table in (Table("t", 100, 5, "float16"), Table("small", 50, 5), Table("wide", 100, 6)):
        store.add_table(table)
    for table, options, message in (
        ("small", {}, r"a.parquet, row 17: it has id 51, which is out of range"),
        ("wide", {}, 'have 5 values, and table "wide" has dim 6'),
        ("t", {"dtype": "float32"}, "has dtype='float16', not 'float32'"),
    ):
        with pytest.raises(ValueError, match=message):
            formats.load(store, table, file, **options)
    assert formats.load(store, "t", file).table == Table("t", 100, 5, "float16")


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors", "a.parquet", "one-batch.arrow"])
def test_memory_does_not_follow_the_file(name, path, tmp_path):
    rows = np.tile(np.random.default_rng(0).random((1000, 256), "f4"), (250, 1))  # 244 MiB
    if name.endswith("arrow"):
        table = pa.table({"id": np.arange(len(rows))[::-1], "v": files.lists(rows)})
        with pa.ipc.new_file(str(tmp_path / name), table.schema) as file:
            file.write_table(table)
    else:
        WRITERS[name](tmp_path / name, rows)
    code = """
        import sys, ssdtable.formats.arrow
        from tests.support.processes import memory_mib
        with ssdtable.Store.create(sys.argv[1]) as store:
            idle = memory_mib()
            ssdtable.formats.load(store, "t", sys.argv[2], chunk_bytes="16MiB")
            ssdtable.formats.export(store, "t", sys.argv[2], format="npy")
        print(memory_mib("VmHWM") - idle)
    """
    assert run_python(code, path, tmp_path / name) < 16 + 96
    (tmp_path / name).unlink()


REAL = {
    "similarity.txt": (41, 100),
    "similarity.nodims": (41, 100),
    "similarity.bin": (41, 100),
    "utf8-incomplete.bin": (3, 3),
    "poincare_vectors.bin": (1182, 10),
    "test_glove.txt": (76, 50),
    "crime-and-punishment.vec": (291, 5),
    "queries.fvecs": (100, 128),
    "siftsmall_learn_256pts.fbin": (256, 128),
    "bigann_base_first1k.bvecs": (1000, 128),
    "embeddings.community_full_content.parquet": (10, 3072),
}


def test_real_files(real_data, store, contents):
    for name, shape in REAL.items():
        table = formats.load(store, name, real_data / "vectors" / name).table
        assert (table.rows, table.dim) == shape
    assert contents("similarity.txt") == contents("similarity.nodims") == contents("similarity.bin")
    assert b"zee\xbfn" in contents("utf8-incomplete.bin")
    with pytest.raises(BadFileError, match="the header says 3 rows, and the file has 1"):
        formats.load(store, "t", real_data / "vectors/pretrained.vec")


def test_bulk_load_takes_what_read_gives(tmp_path, engine):
    (file := tmp_path / "a.vec").write_bytes(files.word2vec())
    with Store.create(None, [Table("t", None, 5)], engine=engine) as store:
        store.bulk_load("t", formats.read(file))
        assert same_bits(store.read("t", store.ids_of("t", ["w7", b"w2"])), ROWS[[7, 2]])

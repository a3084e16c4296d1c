import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from ssdtable import Table, formats
from ssdtable.store import transfers
from tests.support.files import ROWS
from tests.support.stores import same_bits


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 700)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_dense_format_has_every_row(dtype, store, tmp_path):
    store.add_table(Table("t", 100, 5, dtype))
    store.write("t", [*range(20), *range(31, 100, 7)], ROWS)
    rows = store.read("t", range(100))
    for name in ("a.npy", "a.safetensors"):
        assert formats.export(store, "t", tmp_path / name) == 100
    tensor = load_file(tmp_path / "a.safetensors")["t"]
    assert tensor.dtype == getattr(torch, dtype)
    assert same_bits(tensor.float(), rows)
    assert same_bits(np.load(tmp_path / "a.npy"), rows.astype("f2" if dtype == "float16" else "f4"))


def test_parquet_has_the_stored_rows_with_their_ids(store, tmp_path):
    store.add_table(Table("t", None, 5))
    store.write("t", ids := np.arange(-15, 15) * 2**55, ROWS)
    with pytest.raises(ValueError, match=r"unbounded.*Parquet"):
        formats.export(store, "t", tmp_path / "a.npy")
    formats.export(store, "t", tmp_path / "a.parquet")
    expected = {"id": ids.tolist(), "vector": ROWS.tolist()}
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == expected


@pytest.mark.parametrize("name", ["a.parquet", "a.txt", "a.vec.gz"])
@pytest.mark.parametrize("odd", ["é".encode(), b"\xff", b"new york", b"12", b" ", b""])
def test_tokens_come_back(name, odd, store, tmp_path, contents):
    store.add_table(Table("t", None, 5))
    store.bulk_load("t", ([b"w%d" % index for index in range(29)] + [odd], ROWS))
    formats.export(store, "t", tmp_path / name)
    formats.load(store, "again", tmp_path / name)
    assert list(contents("again").items()) == list(contents().items())


def test_gensim_reads_the_text(store, tmp_path):
    vectors = pytest.importorskip("gensim.models").KeyedVectors
    store.add_table(Table("t", 99, 5))
    store.write("t", range(0, 90, 3), ROWS)
    formats.export(store, "t", tmp_path / "a.txt")
    theirs = vectors.load_word2vec_format(tmp_path / "a.txt")
    assert (theirs.index_to_key[:2], same_bits(theirs.vectors, ROWS)) == (["0", "3"], True)


@pytest.mark.parametrize("token", ["a\nb", "route 66", "a "])
def test_an_export_that_fails_leaves_the_old_file(token, store, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "a.txt").write_text("old")
    store.add_table(Table("t", None, 5))
    store.bulk_load("t", ([*map(str, range(29)), token], ROWS))
    with pytest.raises(ValueError, match=r"would not read back.*Parquet"):
        formats.export(store, "t", folder / "a.txt")
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("a.txt", "old")]


def test_a_bad_target_is_refused(store, tmp_path):
    store.add_table(Table("t", 10**15, 5))
    for target, message in (
        (tmp_path / "a.csv", "names no format to export to"),
        (tmp_path / "a.parquet.gz", "only text"),
        (tmp_path / "none/a.txt", "no folder"),
        (store.path / "a.txt", "inside the store"),
        (tmp_path / "a.npy", "needs .* of disk"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            formats.export(store, "t", target)
    with pytest.raises(ValueError, match=r"ends in \.bz2"):
        formats.export(store, "t", tmp_path / "a.txt.bz2", format="word2vec")
    with pytest.raises(ValueError, match=r"or give format=$"):
        formats.export(store, "t", tmp_path / "a.csv")

import gzip
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ssdtable import formats
from ssdtable.errors import BadFileError
from ssdtable.formats import text
from tests.support import files
from tests.support.files import ROWS, TOKENS, WRITERS, word2vec, word2vec_binary
from tests.support.mutations import mutated


def saved(save, value):
    save(buffer := io.BytesIO(), value)
    return buffer.getvalue()


def parquet(**columns):
    return saved(lambda file, table: pq.write_table(table, file), pa.table(columns))


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header) + bytes(64)


def torch_file(**options):
    return saved(lambda file, value: torch.save(value, file, **options), {"w": torch.ones(2, 2)})


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 99\n" % (b"ab" * 32)
BLANKS = b"\n" * (2**20 + 2)
CSV = b"id,a,b\n1,.1,.2\n2,.3,.4\n3,.5,.6\n"
BAD = [
    ("a.txt", b"a 1 2 3\nb 1 2 3\n\nc 1 2\n", "line 4: it has 2 values, not 3"),
    ("a.txt", b"a 1 2\nb 1 2 3\nc 1 2 3\n", "line 1: it has 2 values, not 3"),
    ("a.txt", b"a 1 2\n7 1\nc 1 2\n", "line 2: it has 1 values, not 2"),
    ("a.vec", b"2 2\na 1 2\nb 1 2 3\n", "line 3: it has more than 2 values"),
    ("a.vec", b"2 3\na 1 2 3\nb 1 x 3\n", 'line 3: "x" is not a number'),
    ("a.vec", b"2 2\na 1 2\nb 1e39 3\n", "line 3: it has inf in column 0"),
    ("a.vec", b"1 2\na 1 2\nb 1 3\n", "the header says 1 rows, and the file has 2"),
    ("a.vec", b"1 2\n%b 1 2\n" % (b"a" * 5000), "line 2: .* 5000 bytes; the limit is 4096"),
    ("a.vec", b"9" * 20 + b" 2\n", "the limit is 1099511627776"),
    ("a.vec", b"1 70000\n", "the limits are 1 and 65536"),
    ("a.vec", b"1000000000 300\na 1\n", "more than the file can hold"),
    ("a.txt", b"a" * 9_000_000, "line 1: it is longer than the limit"),
    ("a.txt", b"0.1, 0.2, 0.3\n0.4, 0.5, 0.6\n", "line 1: .* delimiters .* format='csv'"),
    ("a.txt", "a 1 2\n".encode("utf-16"), "UTF-16"),
    ("a.txt", b"\n \n", "no rows"),
    ("a.txt.gz", gzip.compress(word2vec())[:-30], "cut off"),
    ("a.bin", word2vec_binary()[:-9], "row 29: the file ends within it"),
    ("a.bin", word2vec_binary().replace(b"30 5", b"30 4"), "row 1: .* dim is wrong"),
    ("a.bin", b"\xba\x16\x4f\x2f" + bytes(99), r"fastText model.*\.vec"),
    ("a.csv", CSV + b"4,.7\n", "line 5: it has 2 cells, not 3"),
    ("a.csv", CSV + b"4,.7,.8,.9\n", "line 5: it has 4 cells, not 3"),
    ("a.csv", CSV + b"4,,.8\n", "line 5: value 1 of 2 is empty"),
    ("a.csv", CSV + b"4,.7,oops\n", 'line 5: value 2 of 2 is "oops"'),
    ("a.csv", CSV + b",.7,.8\n", "line 5: the id is empty"),
    ("a.csv", CSV + b"1.2E+18,.7,.8\n", "a spreadsheet has rounded it"),
    ("a.csv", CSV + b"%d,.7,.8\n" % 2**64, "line 5: .* not a 64-bit integer"),
    ("a.csv", b"oops,.2\n.3,.4\n.5,.6\n.7,.8\n", 'line 1: value 1 of 2 is "oops"'),
    ("a.csv", b".1,.2\n,\n.5,.6\n", "line 2: all its values are empty"),
    ("a.csv", b"0,1;0,2\n0,3;1.234\n", "line 2: .* with decimal commas"),
    ("a.csv", b"0,1,2\n7,8,9\n", "header=True or header=False"),
    ("a.csv", b",user_id,0,1\n0,91,.1,.2\n1,77,.4,.5\n", "id_column='user_id'"),
    ("a.csv", b"king,,,\nqueen,.1,.2,.3\nman,.4,.5,.6\n", '"king" has no values'),
    ("a.csv", b'id,v\n1,"[0.1, 0.2]"\n2,"[0.5, 6.25', "line 3: a quote is stray or not closed"),
    (
        "a.tsv",
        b"id\tt\ta\n" + b"1\tx\t.5\n" * 20000 + b'2\t"x\t.5\n3\t1" y\t.5\n',
        "line 20002: a quote",
    ),
    ("a.txt", b"1 2 3\n1 5 6\n0 1 1\n", "id_column='0' or id_column='none'"),
    ("a.bin", word2vec_binary(ROWS[:3], [b"a", b"new york", b"c"], b""), "row 1: .* hold a space"),
    ("a.csv", b"a,b\n", "no rows"),
    ("a.npy", b"", "empty"),
    ("a.npy", b"hello", "of another format"),
    ("a.npy", saved(np.save, ROWS)[:-30], "row 28: the file is cut off"),
    ("a.npy", saved(np.save, ROWS) + bytes(20), "20 more bytes"),
    ("a.npy", saved(np.save, ROWS[0]), r"shape \(5,\); it must be 2-D"),
    ("a.npy", saved(np.save, ROWS.astype(object)), "must be of real numbers"),
    ("a.npy", saved(np.save, np.array([[1, 1e300]])), r"row 0: it has 1e\+300 in column 1"),
    ("a.npy", npy_header((2**62, 8)), "the limit is"),
    ("a.npy.gz", gzip.compress(saved(np.save, ROWS)), "unpack it"),
    ("a.safetensors", (2**60).to_bytes(8, "little") + bytes(9), "(?i:header ?too ?large)"),
    ("a.pt", pickle.dumps(ROWS), "plain pickle"),
    ("a.pt", saved(lambda f, v: torch.save(v, f), torch.eye(3).to_sparse()), "sparse"),
    ("a.fvecs", files.prefixed(ROWS)[:-3], "row 29: the file is cut off"),
    ("a.fvecs", files.prefixed([ROWS[0], ROWS[1, :2], ROWS[2, :2]]), "row 1: it has 2 values"),
    ("a.fbin", b"\xff" * 12, "the limits are"),
    ("a.parquet", parquet(v=[[1.0, 2], [3]]), "row 1: it has 1 values, not 2"),
    ("a.parquet", parquet(v=[[1.0, 2], None]), "row 1: the vector is null"),
    ("a.parquet", parquet(v=[[1.0, 2], [3, None]]), "row 1: a value is null"),
    ("a.parquet", parquet(v=[[1.0], [2]], id=[1, None]), "row 1: the id is null"),
    ("a.parquet", parquet(v=[[1.0]], id=[1.5]), "ids must be integers or strings"),
    ("a.parquet", parquet(a=[1.0]), r"no column is of lists of floats.*a \(double\)"),
    ("a.safetensors", LFS, "Git LFS pointer"),
    ("a.csv", LFS, "Git LFS pointer"),
    ("a.model", b"\x80\x02cgensim.models.word2vec\nWord2Vec\nq\0", "gensim's save"),
    ("pytorch_model.bin", torch_file(_use_new_zipfile_serialization=False), "torch before 1.6"),
    ("a.pt", torch_file(pickle_protocol=4), "pickle protocol 4"),
    ("a.bin", np.array([10, 5, 5, 5, 5, 1, 2, 2, 1000], "<i4").tobytes(), "fastText model"),
    ("a.vec", gzip.compress(word2vec(), mtime=0), r"end its name with \.gz"),
    ("a.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff{", "claims 4294967295 bytes"),
    ("a.csv", CSV + BLANKS + b"4,.7,.8\n", "line 5: more than the limit of 1048576 blank"),
    ("a.txt", b"a 1 2\n" * 20000 + BLANKS, "line 20001: more than the limit of 1048576 blank"),
    ("a.bin", word2vec_binary() + BLANKS, "row 30: more than the limit of 1048576 blank"),
    ("a.xyz", bytes(range(256)), "choose a format= from npy"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=[f"{n}-{m}" for n, _, m in BAD])
def test_a_bad_file_is_named_and_changes_nothing(name, data, message, store, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadFileError, match=f"{name}.*{message}") as caught:
        formats.load(store, "t", tmp_path / name)
    assert str(caught.value).isprintable()
    assert (store.tables, (store.path / "staging").exists()) == ({}, False)


@pytest.mark.parametrize("name", WRITERS)
def test_a_value_that_the_table_cannot_hold_names_its_row(name, store, tmp_path, contents):
    WRITERS[name](tmp_path / name, ROWS)
    formats.load(store, "t", tmp_path / name, dtype="float16")
    before, rows = contents(), ROWS * 2
    for value in (np.nan, 70000):
        rows[21, 3] = value
        WRITERS[name](tmp_path / name, rows)
        place = f"(row 21|line {23 if name == 'a.vec' else 22})"
        with pytest.raises(BadFileError, match=f"{name}, {place}: it has {value}.* in column 3"):
            formats.load(store, "t", tmp_path / name, overwrite=True)
    assert contents() == before


def test_a_run_of_blank_lines_is_limited_past_the_start_of_a_csv(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_BLANK_LINES", 50)
    start = b"7,0.5,0.25000000000000000000000000000000000000000000000000000000000000\n" * 1100
    assert len(read("a.csv", start + b"\n" * 50, id_column="0")[1]) == 1100
    with pytest.raises(BadFileError, match="line 1101: more than the limit of 50 blank lines"):
        read("a.csv", start + b"\n" * 51, id_column="0")


def test_a_pickle_is_never_run(store, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": torch.ones(2, 2), "x": Payload()}, tmp_path / "a.pt")
    with pytest.raises(BadFileError, match="pickles more than tensors"):
        formats.load(store, "t", tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_torch_archive_that_was_zipped_again_gives_no_wrong_rows(store, tmp_path):
    tensors = {name: torch.full((9, 4), float(ord(name))) for name in "uvw"}
    original = saved(lambda file, tensors: torch.save(tensors, file), tensors)
    with (
        zipfile.ZipFile(io.BytesIO(original)) as old,
        zipfile.ZipFile(tmp_path / "a.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    if torch.__version__ < "2.8":  # it looks a tensor's offset up, and later ones work it out
        formats.load(store, "t", tmp_path / "a.pt", tensor="w")
        assert (store.read("t", range(9)) == ord("w")).all()
    else:
        with pytest.raises(BadFileError, match="repacked"):
            formats.load(store, "t", tmp_path / "a.pt", tensor="w")


def test_files_must_agree_and_options_apply(store, tmp_path):
    np.save(wide := tmp_path / "wide.npy", ROWS)
    np.save(narrow := tmp_path / "narrow.npy", ROWS[:, :2])
    (named := tmp_path / "a.vec").write_bytes(word2vec(ROWS, TOKENS))
    os.mkfifo(tmp_path / "pipe.csv")
    for paths, options, message in (
        ([wide, narrow], {}, "narrow.npy: its rows have 2 values"),
        ([wide, named], {}, "a.vec: it has tokens, and .* has no ids"),
        (wide, {"id_column": "id"}, "id_column= means nothing for the npy format"),
        (wide, {"format": "xls"}, "must be one of 'npy'"),
        (tmp_path / "pipe.csv", {}, "pipe"),
        (tmp_path / "gone.npy", {}, "No such file.*gone.npy"),
        (store.path, {}, "a folder with no"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            formats.load(store, "t", paths, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_a_mutated_file_gives_rows_or_one_of_our_errors(name, tmp_path, stress):
    WRITERS[name](file := tmp_path / name, ROWS[:6])
    whole, rng, refused = file.read_bytes(), random.Random(name), []
    for _ in range(5000 if stress else 60):
        file.write_bytes(mutated(whole, rng))
        try:
            shapes = {(len(ids) - len(rows), rows.shape[1]) for ids, rows in formats.read(file)}
        except BadFileError as error:
            refused.append(str(error))
        else:
            assert [extra for extra, _ in shapes] == [0]
    assert refused
    if file.suffix in (".csv", ".vec", ".txt"):  # the parsers are ours, and so would the fault be
        assert not [message for message in refused if "of another format" in message]

"""Every column and file is an id, a value or named as left out, and a likely rival is a warning."""

import bz2
import io
import json
import lzma
import re
import warnings
import zipfile
from contextlib import closing
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save_file

from ssdtable import Table, formats
from ssdtable.errors import BadFileError, InvalidValueError, SsdtableWarning
from ssdtable.formats import reading, repeats
from ssdtable.formats.source import Choices
from tests.support import files

ROWS = np.array(
    [[0.5, -1.25, 2.5], [0.25, 3.5, -0.75], [1.5, 0.125, 4.5], [-2.5, 0.75, 1.25]], "f4"
)
IDS, WORDS, ORDER = [907, 15, 33, 8], [b"king", b"queen", b"man", b"woman"], [0, 1, 2, 3]
LISTS, FLOAT_IDS = files.lists(ROWS), list(map(float, IDS))
WIDE = {f"e{at}": column for at, column in enumerate(ROWS.T)}


def text(header, line):
    """In `line`, the fields are the three values, `i` the id, `w` the word and `n` the number."""
    fields = zip(ROWS, IDS, WORDS, ORDER, strict=True)
    lines = (line.format(*row, i=i, w=w.decode(), n=n) for row, i, w, n in fields)
    return (header + "".join(f"{each}\n" for each in lines)).encode()


def parquet(index=None, **columns):
    metadata = index and {"pandas": json.dumps({"index_columns": [index], "columns": []})}
    pq.write_table(pa.table(columns, metadata=metadata), buffer := io.BytesIO())
    return buffer.getvalue()


def span(name, start, stop):
    return {"kind": "range", "name": name, "start": start, "stop": stop, "step": 1}


def spark(kinds):
    fields = [pa.array(kinds, pa.int8()), pa.nulls(4, pa.int32()), pa.nulls(4), LISTS]
    return pa.StructArray.from_arrays(fields, ["type", "size", "indices", "values"])


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def stream(**columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


@pytest.fixture
def opened(tmp_path):
    """Gives the labels, rows, what is left out and the warnings, for a file or a dict of them."""

    def call(name, data, **options):
        for inner, content in data.items() if isinstance(data, dict) else [("", data)]:
            (tmp_path / name / inner).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / inner).write_bytes(content)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SsdtableWarning)
            given = reading.open_input(tmp_path / name, None, Choices(**options))
            chunks = list(reading.chunks(given.sources))
        labels = [label for _, _, some, _ in chunks for label in some]
        rows = np.vstack([chunk.rows for *_, chunk in chunks]).tolist()
        return labels, rows, ", ".join(given.left_out), [str(each.message) for each in caught]

    return call


GLOVE = text("", "{w} {} {} {}")
STATE = b'{"_data_files": [{"filename": "data-1.arrow"}, {"filename": "data-0.arrow"}]}'
SURE = [
    ("a.tsv", text("", "{i}\t{},{},{}"), IDS, ""),
    ("a.tsv", text("iid:token\temb:float_seq\n", "{i}\t{} {} {}"), IDS, ""),
    ("a.csv", text("", "{i},{}|{}|{}"), IDS, ""),
    ("a.csv", text("", "{i}|{},{},{}"), IDS, ""),
    ("a.csv", text("", "{i}|{n},{},{},{}"), [b"907|0", b"15|1", b"33|2", b"8|3"], ""),
    ("a.csv", text("v,itemId\n", '"({}, {}, {})",{i}.0'), IDS, ""),
    ("a.csv", text("id,count,v\n", "{i},{n},{} {} {}"), IDS, 'column "count"'),
    ("a.csv", text("id,tags,a,b,c\n", "{i},{n} 7 9,{},{},{}"), IDS, 'column "tags"'),
    ("a.csv", text("item_id,a,b,c\n", "{i},{},{},{}"), IDS, ""),
    ("a.csv", text("Report,\n,\nname,v\n", '{w},"[{}, {}, {}]"'), WORDS, 'the line "Report"'),
    ("a.csv", text("sep=;\nname;v\n", "{w};[{} {} {}]"), WORDS, 'the line "sep="'),
    ("a.csv", text("Report,,\n,,\n", "{},{},{}"), ORDER, 'the line "Report"'),
    ("a.csv", text('"V1" "V2" "V3"\n', '"{w}" {} {} {}'), WORDS, ""),
    ("a.csv", text("0,1,2\n", "{i},{},{},{}"), IDS, ""),
    (
        "a.csv",
        text("", "{w}|{n},{},{},{}"),
        [b"%b|%d" % p for p in zip(WORDS, ORDER, strict=True)],
        "",
    ),
    ("a.tsv", text("", "{w},7\t{}\t{}\t{}"), [word + b",7" for word in WORDS], ""),
    ("a.csv", text("id,a,b,c\n", "{i}::7,{},{},{}"), [b"%d::7" % i for i in IDS], ""),
    ("a.csv", text("word,2019,2020,2021\n", "{w},{},{},{}"), WORDS, ""),
    ("a.csv", text("id,tags,a,b,c\n", "{i},[],{},{},{}"), IDS, 'column "tags"'),
    (
        "a.csv",
        text("id,tags,a,b,c\n", "{i},[{n}],{},{},{}").replace(b"[0]", b"[]"),
        IDS,
        'column "tags"',
    ),
    ("a.txt.bz2", bz2.compress(GLOVE), WORDS, ""),
    ("a.vec.xz", lzma.compress(b"4 3\n" + GLOVE), WORDS, ""),
    ("a.zip", zipped({"d/a.csv": text("", "{w},{},{},{}"), "__MACOSX/d/._a": b"x"}), WORDS, ""),
    ("a.parquet", parquet(word=WORDS, v=LISTS), WORDS, ""),
    ("a.parquet", parquet(id=IDS, title=WORDS, **WIDE), IDS, 'column "title"'),
    ("a.parquet", parquet(id=list(map(Decimal, IDS)), features=spark([1] * 4)), IDS, ""),
    ("a.parquet", parquet(id=IDS, v=[" ".join(map(str, row)) for row in ROWS]), IDS, ""),
    ("a.parquet", parquet("movie", v=LISTS, movie=IDS), IDS, ""),
    ("a.parquet", parquet("__index_level_0__", **WIDE, __index_level_0__=IDS), IDS, ""),
    ("a.parquet", parquet(span(None, 0, 4), v=LISTS), ORDER, ""),
    ("a.parquet", parquet(a=ROWS[:, 0], b=ROWS[:, 1], c=ROWS[:, 2]), ORDER, ""),
    ("a.npz", npz(ids=IDS, v=ROWS, scale=[2.0]), IDS, 'tensor "scale"'),
    ("a.npz", npz(v=ROWS, words=[word.decode() for word in WORDS]), WORDS, ""),
    (
        "parts",
        {f"{n}.parquet": parquet(span("id", 5, 9), v=LISTS[2 * n :][:2]) for n in (0, 1)},
        [5, 6, 7, 8],
        "",
    ),
    (
        "partitioned",
        {f"n={n}/id={i}/0.parquet": parquet(v=LISTS[n : n + 1]) for n, i in enumerate(IDS)},
        IDS,
        'column "n"',
    ),
    (
        "saved",
        {
            "state.json": STATE,
            "data-1.arrow": stream(v=LISTS[:3]),
            "data-0.arrow": stream(v=LISTS[3:]),
            "cache-1f.arrow": stream(v=LISTS),
        },
        ORDER,
        'file "cache-1f.arrow", file "state.json"',
    ),
]


@pytest.mark.parametrize(("name", "data", "labels", "left_out"), SURE, ids=range(len(SURE)))
def test_an_ordinary_form_loads_with_no_warning(name, data, labels, left_out, opened):
    assert opened(name, data) == (labels, ROWS.tolist(), left_out, [])


DASK = "__null_dask_index__"
LISTED = '"[{}, {}, {}]"'
DOUBTFUL = [
    ("a.parquet", parquet(item_id=IDS, v=LISTS), "id_column='item_id'", IDS),
    (
        "a.parquet",
        parquet(span(None, 5, 9), v=LISTS),
        "id_column='__index_level_0__'",
        [5, 6, 7, 8],
    ),
    (
        "a.parquet",
        parquet(id=IDS, v=files.lists(ROWS[:, :1]), **WIDE),
        "vector_column='e0:e2'",
        IDS,
    ),
    ("a.csv", text("item_id,v\n", "{i}," + LISTED), "id_column='item_id'", IDS),
    ("a.csv", text(",movie,v\n", "{n},{i}," + LISTED), "id_column='movie'", IDS),
    ("a.csv", text("name,item_id,v\n", "{w},{i}," + LISTED), "id_column='item_id'", IDS),
    ("a.csv", text("a,b,c,name\n", "{},{},{},{w}"), "id_column='name'", WORDS),
    ("a.csv", text("word,count,0,1,2\n", "{w},{n},{},{},{}"), "vector_column='0:2'", WORDS),
    ("a.csv", text("", "{w},{},{},{},{n}"), "vector_column='1:3'", WORDS),
    ("a.csv", text("", "{i}.0,{},{},{}"), "id_column='0'", IDS),
    (
        "a.parquet",
        parquet(id=IDS, count=FLOAT_IDS, **dict(zip("abc", ROWS.T, strict=True))),
        "vector_column='a:c'",
        IDS,
    ),
    ("a.csv", text("id,tags,a,b,c\n", "{i},[{i}],{},{},{}"), "vector_column='a:c'", IDS),
    ("a.txt", text("", "{i}.0 {} {} {}"), "id_column='0'", [b"%d.0" % i for i in IDS]),
    ("a.npz", npz(item=IDS, v=ROWS), "id_column='item'", IDS),
    ("a.npz", npz(tokens=IDS, v=ROWS), "id_column='tokens'", IDS),
    ("a.parquet", parquet(token=IDS, v=LISTS), "id_column='token'", IDS),
    ("a.parquet", parquet(DASK, v=LISTS, **{DASK: IDS}), f"id_column='{DASK}'", IDS),
    ("a.csv", text("word,a,b,c,label\n", "{w},{},{},{},0"), "vector_column='a:c'", WORDS),
    ("a.csv", text("id,n,e0:f,e1:f,e2:f\n", "{i},{n},{},{},{}"), "vector_column='e0:f:e2:f'", IDS),
    ("a.csv", text("id,box,a,b,c\n", "{i},.1|.2|.3|.4,{},{},{}"), "vector_column='a:c'", IDS),
]


@pytest.mark.parametrize(("name", "data", "advice", "labels"), DOUBTFUL, ids=range(len(DOUBTFUL)))
def test_a_warning_names_the_option_that_gives_the_other_reading(
    name, data, advice, labels, opened
):
    *first, _, (warning,) = opened(name, data)
    assert advice in warning
    assert first != [labels, ROWS.tolist()]
    option, value = advice.split("=")
    *second, _, said = opened(name, data, **{option: value.strip("'")})
    assert (second, said) == ([labels, ROWS.tolist()], [])


TOTALS = ",".join(map(str, ROWS.sum(0))).encode()
HALVES = {"a/0.parquet": parquet(v=LISTS[:2]), "b/0.parquet": parquet(v=LISTS[2:])}
SPLITS = {
    f"{split}/{name}": STATE if "json" in name else stream(v=LISTS)
    for split in ("test", "train")
    for name in ("state.json", "data-0.arrow", "data-1.arrow")
}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", text("", "{},{},{}") + TOTALS, "line 5: it is the sum of the rows above it"),
        ("a.txt", GLOVE + b"Total 1 2 3", 'its last token is "Total"'),
        ("a.csv", text("id,a\n", "{i},{}") + b"x7,.5", '"x7" among integers'),
        ("a.csv", text("id,a,b,c\n", "{i},{},{},{}%"), 'column "c" has numbers .* "2.5%"'),
        ("a.csv", text("e0,e10,e2\n", "{},{},{}"), "in the file's order, e0, e10, e2"),
        ("a.csv", b"1,.5,\n" * 2000 + b"1,.5,.7", 'line 2001: ".7" is left out'),
        ("a.txt", b"7 1 2\n9 3 4\n", "taken as tokens but could be values"),
        ("a.npz", npz(v=ROWS, words=np.array(WORDS, object)), '"words" .* not pickled'),
        ("a.parquet", parquet(span("id", 0, 9), v=LISTS), "saved for 9 rows, and the file has 4"),
        ("a.parquet", parquet(item_id=FLOAT_IDS, v=LISTS), '"item_id" could be the ids'),
        ("a.csv", text("", "{n},{w},{},{},{}"), r'"king"\) could be the ids'),
        ("a.csv", b'id,v\n7,"1,2"\n9,"3,4"\n', 'decimal commas, as in "1,2"'),
        ("a.txt", b"Total 1 2 3\n" + GLOVE, 'its first token is "Total"'),
        ("a.txt", b"word 0 1 2\n" + GLOVE, '"0 1 2" is taken as values, but could be a header'),
        ("a.csv", text("name,30,10,20\n", "{w},{},{},{}"), "could be a header; .* header=True"),
        ("a.csv", 2 * text("0,1,2\n", "{},{},{}"), "line 6: its values repeat the header"),
        ("a.txt", text("", "{w} {i} {} {} {}"), 'first value is always an integer, as "907"'),
        ("a.txt", text("", "{n} {w} {} {} {}"), 'has several words, as "3 woman"'),
        ("a.txt", text("", "{} {} {}") + b"NA .5 .5", 'which "NA" turns into tokens'),
        ("a.txt", text("", "lr=0.{i} {} {} {}"), 'its first value, as "lr=0.907"'),
        ("a.csv", text("id,scale,q\n", "{i},{},1|{n}|3"), '"q" could be the vector'),
        ("a.csv", text("id,x,y,embedding\n", "{i},{},{},AAAAPw=="), '"embedding" could be the'),
        ("a.csv", text("id,price,q0,q1\n", "{i},${n},{n},{i}"), '"price" has numbers'),
        (
            "a.parquet",
            parquet(id=IDS, scale=ROWS[:, 0], bias=ROWS[:, 1], q=[[1, 2, 3]] * 4),
            "vector_column='q'",
        ),
        (
            "cached",
            {"d-train.arrow": stream(v=LISTS), f"cache-{'1f' * 8}.arrow": stream(v=LISTS)},
            "seems to be a cache",
        ),
        ("mixed", HALVES | {"more.csv.xz": b"x"}, 'only its parquet files .* "more.csv.xz"'),
        ("mixed", HALVES | {"more.csv": b"1,2"}, 'only its parquet files .* "more.csv"'),
        ("delta", HALVES | {"_delta_log/0.json": b"{}"}, "a Delta table"),
        ("splits", SPLITS, '"test", "train" are read one after another'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_may_be_a_mistake_is_reported(name, data, message, opened):
    assert any(re.search(message, warning) for warning in opened(name, data)[3])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", text(",movie,0,1,2\n", "{n},{i},{},{},{}"), "id_column='movie'"),
        ("a.csv", text("user_id,item_id,a\n", "{i},{n},{}"), "id_column='user_id'"),
        ("a.csv", text("id,a,b,c\n", "{i},{},{},{}") + b"Total," + TOTALS, "a row of totals"),
        (
            "a.csv",
            text("id,n,v\n", '{i},{n},"tensor([{}, {}, {}])"'),
            '"v" has numbers that cannot',
        ),
        ("a.csv", text("", "{i},[{}, {}, {}]"), r'"\[0.5", which is not a number'),
        ("a.txt", text("", "{i}:{} {} {}"), 'its first value, as "907:0.5"'),
        ("a.csv", text("", "{i} {},{},{}"), 'its first value, as "907 0.5"'),
        ("a.csv", text("name,2019,2020,2021\n", "{w},{},{},{}"), "header=True or header=False"),
        ("a.csv", text("id,count,embedding\n", "{i},{n},AAAAPw=="), '"embedding" could be the'),
        ("a.parquet", parquet(word=["a", None, "c", "d"], v=LISTS), "null; .* id_column='none'"),
        ("a.txt", text('"V1" "V2" "V3"\n', '"{w}" {} {} {}'), "format='csv'"),
        ("a.zip", zipped({"a.txt": GLOVE, "b.txt": GLOVE}), r"a zip of 2 files \(a.txt, b.txt\)"),
        ("a.parquet", parquet(item_id=FLOAT_IDS, **WIDE), '"item_id" is of double'),
        ("a.arrow", stream(x1=[0.5], x2=[1.5]).replace(b"x2", b"x1"), 'are named "x1"'),
        ("a.parquet", parquet(**WIDE, label=ORDER), "vector_column='e0:e2'"),
        ("a.parquet", parquet(v=spark([1, 1, 0, 1])), "row 2: .* Spark's sparse vectors"),
        ("a.parquet", parquet(id=[Decimal(2**64)] * 4, v=LISTS), "row 0: .* not a 64-bit"),
        (
            "partitioned",
            {f"k={n}/0.parquet": parquet(span("id", 0, 8), v=LISTS) for n in (0, 1)},
            'index "id" was saved for 8 rows',
        ),
        (
            "reordered",
            {"0.parquet": parquet(a=[0.5], b=[1.5]), "1.parquet": parquet(b=[0.5], a=[1.5])},
            "its columns are in another order",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_likely_reading_is_refused(name, data, message, opened):
    with pytest.raises(BadFileError, match=message):
        opened(name, data)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_other_tensors_are_named(name, store, tmp_path):
    tensors = {"w": ROWS, "ids": np.array(IDS), "bias": ROWS[0]}
    if name == "a.pt":
        torch.save({key: torch.tensor(value) for key, value in tensors.items()}, tmp_path / name)
    else:
        save_file(tensors, tmp_path / name)
    with pytest.warns(SsdtableWarning, match='"ids" could be the ids'):
        loaded = formats.load(store, "t", tmp_path / name, in_place=name != "a.pt")
    assert set(loaded.left_out) == {'tensor "ids"', 'tensor "bias"'}


def test_a_file_that_is_given_twice_is_reported(tmp_path):
    np.save(file := tmp_path / "a.npy", ROWS)
    with pytest.warns(SsdtableWarning, match="given twice"):
        formats.read([file, file])


def test_links_in_a_folder_are_accounted_for(opened, tmp_path):
    opened("parts", HALVES)
    (tmp_path / "parts/c").symlink_to("a")
    (tmp_path / "parts/b/1.parquet").symlink_to("0.parquet")
    _, _, left_out, (link, twice) = opened("parts", {})
    assert (left_out, '"c" are links' in link, "read twice" in twice) == ('folder "c"', True, True)


def test_the_option_that_keeps_glued_tokens_serves_for_glove(read):
    data = b"t=-0.5 1.5\nt=0.5 2.5\n"
    assert read("a.txt", data, format="glove", id_column="0")[0] == [b"t=-0.5", b"t=0.5"]


def test_rows_lost_to_repeated_ids_are_reported(store, tmp_path, contents):
    (file := tmp_path / "a.parquet").write_bytes(parquet(id=[3, 5, 3, 3], v=LISTS))
    with pytest.raises(SsdtableWarning):  # the tests make it an error, which changes nothing
        formats.load(store, "t", file)
    assert store.tables == {}
    with pytest.warns(SsdtableWarning, match="2 of the input's 4 rows are lost"):
        assert formats.load(store, "t", file).repeated_ids == 2
    assert contents() == {3: ROWS[3].tolist(), 5: ROWS[1].tolist()}


def test_a_merge_reports_a_known_token_that_is_repeated(store, tmp_path):
    (file := tmp_path / "a.txt").write_bytes(GLOVE)
    formats.load(store, "t", file)
    file.write_bytes(b"king 1 2 3\nking 4 5 6\nnew 1 2 3\nnew 4 5 6\n")
    loaded = formats.load(store, "t", file, merge=True)
    assert (loaded.repeated_tokens, loaded.repeated_ids, loaded.table.rows) == (2, 1, 6)


@pytest.mark.parametrize("spread", [1, 700, 2**62])
def test_repeats_are_counted_beyond_what_memory_holds(spread, tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "_HELD", 50)
    monkeypatch.setattr(repeats, "_BITS", 2)
    ids = np.r_[np.arange(500), np.random.default_rng(0).integers(-spread, spread, 1000), 7]
    with closing(repeats.Repeats(tmp_path)) as counter:
        for piece in np.array_split(ids, 9):
            counter.add(piece)
        assert counter.count() == len(ids) - len(set(ids.tolist()))


def test_latin_1_tokens_in_a_binary_file(read):
    rows = np.random.default_rng(0).normal(0, 0.1, (2000, 20)).astype("f4")
    tokens = [b"caf\xe9%d" % at for at in range(len(rows))]
    for end in (b"", b"\n"):
        assert read("a.bin", files.word2vec_binary(rows, tokens, end)) == (tokens, rows.tolist())


def test_a_reserved_name_is_not_exported(store, tmp_path):
    store.add_table(Table("__metadata__", 3, 2))
    with pytest.raises(InvalidValueError, match="another with tensor="):
        formats.export(store, "__metadata__", file := tmp_path / "a.safetensors")
    assert not file.exists()
    assert formats.export(store, "__metadata__", file, tensor="w") == 3

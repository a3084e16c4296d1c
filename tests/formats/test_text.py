"""Text as people really save it."""

import codecs
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdtable.errors import BadFileError
from tests.support.files import ROWS, TOKENS, lines, text, word2vec

CLEAN = TOKENS, ROWS.tolist()
NUMBERED = list(range(30)), ROWS.tolist()
IDS = [7 * index - 20 for index in range(30)]


def commas(data):
    return re.sub(rb"(\d)\.(\d)", rb"\1,\2", data)


HABITS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "trailing spaces": lambda data: data.replace(b"\n", b"  \n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n\n"),
    "no last newline": bytes.rstrip,
    "exponents": lambda data: re.sub(rb"-?\d+\.\d+", lambda n: b"%+.9E" % float(n[0]), data),
}
SPACED = {
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "two spaces": lambda data: data.replace(b" ", b"  "),
    "decimal commas": commas,
}
DELIMITED = {
    "semicolons": lambda data: commas(data.replace(b",", b";")),
    "tabs": lambda data: commas(data.replace(b",", b"\t")),
    "quoted commas": lambda data: commas(re.sub(rb"[^,\n]+", rb'"\g<0>"', data)),
    "spaces": lambda data: data.replace(b",", b", "),
    "last delimiter": lambda data: data.replace(b"\n", b",\n"),
    "titles": lambda data: b"sep=,\nMy vectors,,,,,\n\n" + data,
    "empty rows at the end": lambda data: data + b",,,,\n,,,,\n",
}


def csv(header, labels=None):
    return text([*filter(None, [header]), *lines(labels=labels, separator=b",")])


NUMBERS = [b"%d" % each for each in IDS]
LAYOUTS = {
    "bare": (csv(b""), NUMBERED),
    "header": (csv(b"a,b,c,d,e"), NUMBERED),
    "numbered header": (csv(b"0,1,2,3,4"), NUMBERED),
    "ids": (csv(b"ID,0,1,2,3,4", NUMBERS), (IDS, ROWS.tolist())),
    "bare ids": (csv(b"", NUMBERS), (IDS, ROWS.tolist())),
    "index": (csv(b",0,1,2,3,4", NUMBERS), (IDS, ROWS.tolist())),
    "tokens": (csv(b"name,a,b,c,d,e", TOKENS), CLEAN),
    "bare tokens": (csv(b"", TOKENS), CLEAN),
    "digits": (csv(b"word,a,b,c,d,e", NUMBERS), (NUMBERS, ROWS.tolist())),
    "others": (
        csv(b"note,id,a,b,c,d,e", [b"hello," + token for token in TOKENS]),
        CLEAN,
    ),
}


@pytest.mark.parametrize("habit", HABITS | SPACED)
def test_word2vec_and_glove(habit, read):
    for data in (word2vec(), text(lines(labels=TOKENS))):
        assert read("a.txt", (HABITS | SPACED)[habit](data)) == CLEAN


@pytest.mark.parametrize("habit", HABITS | DELIMITED)
def test_csv(habit, read):
    for layout, (data, expected) in LAYOUTS.items():
        if (habit, layout) == ("titles", "bare tokens"):
            continue  # refused, since the title could be a token without values
        assert read("a.csv", (HABITS | DELIMITED)[habit](data)) == expected, layout


ODD = [b"1999", b"3.5", b"nan", b". . .", b"at a@b.c", b'"', b",", b"#", b"\xff\xfe", b" "]
ODD += [b"a\0"] if sys.version_info >= (3, 11) else []  # an older csv module refuses it
ODD += [space.encode() for space in ("\u00a0", "a\u2028b", "\u3000", "\x85", "\x0b", "\x1c")]


@pytest.mark.parametrize("first", range(0, len(ODD), 3))
def test_odd_tokens_are_kept_byte_for_byte(first, read):
    tokens = ODD[first:] + ODD[:first]
    rows = ROWS[: len(tokens)]
    quoted = [b'"%b"' % token.replace(b'"', b'""') for token in tokens]
    for name, data in {
        "a.vec": word2vec(rows, tokens),
        "glove.txt": text(lines(rows, tokens)),
        "a.csv": text([b"id,a,b,c,d,e", *lines(rows, quoted, b",")]),
        "a.tsv": text([b"id\ta\tb\tc\td\te", *lines(rows, tokens, b"\t")]),
    }.items():
        assert read(name, data) == (tokens, rows.tolist()), name


def test_a_vector_in_one_cell(read):
    rows = [
        b'%b,"some, text\nhere","[%b]"' % pair
        for pair in zip(TOKENS, lines(separator=b", "), strict=True)
    ]
    assert read("a.csv", text([b"id,text,embedding", *rows])) == CLEAN


def test_columns_that_could_be_either_are_asked_about(read):
    data = csv(b"item,a,b,c,d,e", NUMBERS)
    with pytest.raises(BadFileError, match="id_column='item' or id_column='none'"):
        read("a.csv", data)
    assert read("a.csv", data, id_column="item") == (IDS, ROWS.tolist())
    assert read("a.csv", data, id_column="none")[1] == np.c_[IDS, ROWS].astype("f4").tolist()
    chosen = read("a.csv", data, id_column="0", vector_column="b:d", string_ids=True)
    assert chosen == (NUMBERS, ROWS[:, 1:4].tolist())


@pytest.mark.parametrize(
    ("name", "data", "options", "labels", "rows"),
    [
        ("a.csv", b"0,1,2\n0.5,0,1\n0.25,0,2\n", {}, [0, 1], [[0.5, 0, 1], [0.25, 0, 2]]),
        ("a.csv", b"0,1,2\n7,8,9\n", {"header": True}, [0], [[7, 8, 9]]),
        ("a.csv", b",Unnamed: 0,a\n5,0,.5\n6,1,.25\n", {}, [5, 6], [[0.5], [0.25]]),
        (
            "a.csv",
            b"a,word,note\n.5,x,\n1,y,\n2,z,hello\n",
            {},
            [b"x", b"y", b"z"],
            [[0.5], [1], [2]],
        ),
        ("a.csv", b"# id,a\n1.200000000000000000e+01,.5\n", {}, [12], [[0.5]]),
        ("a.csv", b"id;v\n1;[0,5 0,25]\n", {}, [1], [[0.5, 0.25]]),
        ("a.csv", b'id,v\n1,"[0.5,2]"  \n', {}, [1], [[0.5, 2]]),
        ("a.txt", b"1 2\n1 3\n", {"id_column": "none"}, [0, 1], [[1, 2], [1, 3]]),
    ],
)
def test_what_pandas_and_numpy_write(name, data, options, labels, rows, read):
    assert read(name, data, **options) == (labels, rows)


@settings(max_examples=60)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2, max_size=9))
def test_every_float_reads_back(read, values):
    rows = np.array([values], "f4")
    assert read("a.vec", word2vec(rows, [b"a"])) == ([b"a"], rows.tolist())


def test_a_number_too_small_is_zero(read):
    assert read("a.txt", b"a 1e-60 -1e-400 .5\n") == ([b"a"], [[0, 0, 0.5]])

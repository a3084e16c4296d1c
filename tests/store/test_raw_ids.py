"""Ids of strings, asking which ids a table has, and searching its rows."""

import hashlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdtable import FromFiles, Store, Table, hash_ids

WORDS = ["", "a", "abc", "naïve ☃", "a"]


def test_the_hash_is_xxh64():
    assert [f"{each:016x}" for each in hash_ids(WORDS[:3]).view(np.uint64)] == [
        "ef46db3751d8e999",
        "d24ec4f1a98c6e5b",
        "44bc2cf5ad770999",
    ]
    # The digest is of what the xxHash library gives for every length up to 255.
    ids = hash_ids([bytes(range(length)) for length in range(256)])
    assert hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()[:16] == "ef70164e5537b521"


@pytest.mark.parametrize(
    "column",
    [
        tuple(WORDS),
        [word.encode() for word in WORDS],
        np.array(WORDS),
        np.array(WORDS, object),
        np.array([word.encode() for word in WORDS]),
        pa.array(["other", *WORDS])[1:],
        pa.array(WORDS, pa.large_string()),
        pa.array(WORDS, pa.string_view()),
        pa.array(WORDS).dictionary_encode(),
        pa.chunked_array([WORDS[:2], [], WORDS[2:]]),
    ],
)
def test_every_kind_of_column_gives_the_same_ids(column):
    assert hash_ids(column).tolist() == [hash_ids([word])[0] for word in WORDS]


@pytest.mark.parametrize("words", [["a\0b", "a\0c", "\0d", "☃"], [b"a\0b", b"a\0c"], ["a", "☃"]])
def test_an_array_of_fixed_width_is_hashed_whole_in_either_byte_order(words):
    array = np.array(words)
    for each in (array, array.astype(array.dtype.newbyteorder())):
        assert hash_ids(each).tolist() == hash_ids(words).tolist()


def test_the_ids_have_the_shape_of_an_array():
    grid = np.array([["a", "b", "c"], ["d", "e", "f"]])
    assert hash_ids(grid.T).tolist() == hash_ids(list("abcdef")).reshape(2, 3).T.tolist()
    assert (hash_ids([]).shape, hash_ids(grid[:0]).shape) == ((0,), (0, 3))


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        ("abc", "one string"),
        (["a", None], "string 1 is missing"),
        ([None], "string 0 is missing"),
        (["a", 7], "only str or bytes"),
        (np.arange(3), "holds int64"),
        ([["a"]], "holds list"),
        (["\ud800"], "only str or bytes"),
        (7, "only str or bytes"),
    ],
)
def test_what_is_not_a_string_is_refused(strings, message):
    with pytest.raises(ValueError, match=message):
        hash_ids(strings)


def test_contains_finds_stored_rows_and_those_in_files(tmp_path, engine):
    np.save(tmp_path / "rows.npy", np.eye(3, 2, dtype="f4"))
    tables = [Table("any", None, 2), Table("file", 3, 2, init=FromFiles(tmp_path / "rows.npy"))]
    with Store.create(None, tables, engine=engine) as store:
        store.write("any", [-5, 7, 9], np.zeros((3, 2)))
        store.delete("any", [9])
        assert store.contains("any", [[7, 8], [9, -5]]).tolist() == [[True, False], [False, True]]
        store.grow("file", 6)
        store.write("file", [4], [[2, 0]])
        assert store.contains("file", range(6)).tolist() == [True, True, True, False, True, False]
        assert store.topk("file", [1, 0], 9)[1].tolist() == [4, 0, 1, 2]
        with pytest.raises(IndexError, match="id 6 is out of range"):
            store.contains("file", [6])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from([0, 3, 700]),
    st.sampled_from([1, 7, 300]),
    st.sampled_from([1, 5, 800]),
    st.sampled_from(["dot", "cosine"]),
    st.sampled_from(["12KiB", "64MiB"]),
    st.booleans(),
)
def test_topk_agrees_with_sorting_every_score(count, asked, k, metric, chunk_bytes, rising):
    random = np.random.default_rng(count)
    # Small integers give exact products, with many ties and some rows of zeros.
    ids, rows = np.arange(count) * 2**50 - 2**58, random.integers(-2, 3, (count, 3)).astype("f4")
    rows[:, 0] += rising * np.arange(count)
    queries = random.integers(-2, 3, (asked, 3))
    with Store.create(None, [Table("t", None, 3)]) as store:
        store.write("t", ids, rows)
        scores, found = store.topk("t", queries, k, metric=metric, chunk_bytes=chunk_bytes)
    every = queries @ rows.T
    if metric == "cosine":
        every /= np.maximum(np.outer(*(np.linalg.norm(x, axis=1) for x in (queries, rows))), 1e-9)
    order = np.argsort(-every, axis=1, kind="stable")[:, :k]
    np.testing.assert_allclose(scores, np.take_along_axis(every, order, 1), atol=1e-6)
    np.testing.assert_allclose(
        scores, np.take_along_axis(every, ids.searchsorted(found), 1), atol=1e-6
    )
    assert metric == "cosine" or np.array_equal(found, ids[order])


def test_topk_names_what_is_wrong():
    with Store.create(None, [Table("t", 9, 2)]) as store:
        store.write("t", [1, 4], [[1, 0], [3e38, 3e38]])
        for message, queries, options in (
            (r"shape \[..., 2\]", [1, 2, 3], {}),
            ("query 1 is not finite", [[0, 0], [np.nan, 0]], {}),
            ("metric", [1, 0], {"metric": "l2"}),
            ("chunk_bytes", [1, 0], {"chunk_bytes": 1}),
            ("row 4 .* not finite", [2, 2], {}),
        ):
            with pytest.raises(ValueError, match=message):
                store.topk("t", queries, 1, **options)
        assert (
            store.topk("t", np.ones((2, 3, 2)), 1, metric="cosine")[1].tolist() == [[[4]] * 3] * 2
        )

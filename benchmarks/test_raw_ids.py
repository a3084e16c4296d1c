"""Hashing strings, and searching a table's rows."""

from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.page import at_least
from benchmarks.rounds import interleave
from ssdtable import Store, Table, hash_ids
from ssdtable.bench.measure import seconds


def test_topk_against_a_bare_scan(benchmark, folder, scale, page):
    rows, queries = scale.rows(4 * 10**6), np.random.default_rng(0).normal(size=(100, 64))
    with Store.create(folder / "store", [Table("items", rows, 64)]) as store:
        store.bulk_init()

        def scan():
            assert sum(len(ids) for ids, _ in store.scan("items")) == rows

        calls = {
            "scan": scan,
            **{m: partial(store.topk, "items", queries, 20, metric=m) for m in ("dot", "cosine")},
        }
        times = interleave(
            benchmark,
            2 * scale.rounds,
            {name: partial(seconds, call) for name, call in calls.items()},
        )
    page.table(
        "topk",
        ("Call", "ns a row", "Rate ÷ the scan's"),
        ("`scan`", times["scan"].show(rows * 1e-9), ""),
        *(
            (
                f'`topk(..., metric="{metric}")`',
                times[metric].show(rows * 1e-9),
                at_least(times["scan"].median / times[metric].median, 0.7),
            )
            for metric in ("dot", "cosine")
        ),
    )


def test_hashing_against_a_dictionary(benchmark, scale, page):
    count = scale.rows(10**6)
    strings = [f"sku-{each:012d}" for each in np.random.default_rng(0).integers(count, size=count)]
    vocabulary = {string: number for number, string in enumerate(strings)}
    calls = {
        "`hash_ids` of an Arrow column": partial(hash_ids, pa.array(strings)),
        "`hash_ids` of a NumPy array of str": partial(hash_ids, np.array(strings)),
        "`hash_ids` of a list": partial(hash_ids, strings),
        "Looking a list up in a dict": lambda: np.fromiter(map(vocabulary.get, strings), "i8"),
    }
    times = interleave(
        benchmark, 2 * scale.rounds, {name: partial(seconds, call) for name, call in calls.items()}
    )
    *_, theirs = times.values()
    page.table(
        "hashing",
        ("Method", "ns a string", "Speed ÷ the dict's"),
        *((k, v.show(count * 1e-9), f"{theirs.median / v.median:.1f}") for k, v in times.items()),
    )

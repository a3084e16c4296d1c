"""Published stores; and admission and expiry on real ratings."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu.split_embedding_configs import SparseType

import ssdtable
from benchmarks import peers
from benchmarks.isolated import bytes_written
from benchmarks.page import at_least, at_most
from benchmarks.rounds import Samples, interleave
from benchmarks.warming import load_popular_rows
from ssdtable.bench.measure import seconds
from ssdtable.store.bulk.publishing import MOST_UPDATES
from ssdtable.store.upkeep import settle


@pytest.fixture(scope="module")
def served(zipf, disk):
    with ssdtable.Store.open(zipf.folder / "store", True) as store:
        store.publish(disk / "served", "int8")
    return disk / "served"


def server(zipf, served, share):
    """With a cache of that share of the rows."""
    tables = zipf.workload.tables
    cache = int(share * sum(table.rows * (table.dim + 8 + 44) for table in tables)) + 2**12
    module = ssdtable.EmbeddingTables(tables, path=served, cache=cache, optimizer=None)
    load_popular_rows(module, zipf.workload)
    return module


def on_one_thread(measure):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return measure()
    finally:
        torch.set_num_threads(threads)


def test_cached_int8_lookups(benchmark, zipf, served, scale, page):
    ours = server(zipf, served, 1.02)
    specs = [
        (t.name, t.rows, t.dim, SparseType.INT8, inference.EmbeddingLocation.HOST)
        for t in zipf.workload.tables
    ]
    theirs = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs,
        device="cpu",
        output_dtype=SparseType.FP32,
        bounds_check_mode=inference.BoundsCheckMode.NONE,
    )
    theirs.initialize_weights()
    for (codes, header), rows in zip(theirs.split_embedding_weights(), zipf.rows(), strict=True):
        packed = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(torch.from_numpy(rows))
        codes.copy_(packed[:, :-8])
        header.copy_(packed[:, -8:].contiguous().view(torch.float32).half().view(torch.uint8))
    batches = zipf.take(scale.steps(20))
    narrow = [(ids.int(), offsets.int()) for ids, offsets in batches]
    torch.testing.assert_close(ours(*batches[0]), theirs(*narrow[0]), atol=5e-4, rtol=0)
    ours.reset_stats()
    contestants = {
        "ssdtable": partial(peers.seconds_per_step, lambda batch: ours(*batch), batches),
        "fbgemm": partial(peers.seconds_per_step, lambda batch: theirs(*batch), narrow),
    }
    contestants |= {
        f"{name} alone": partial(on_one_thread, measure) for name, measure in contestants.items()
    }
    times = interleave(benchmark, 10 * scale.rounds, contestants)
    assert ours.stats().hit_rate == 1
    ours.close()
    ratio = times["ssdtable"].median / times["fbgemm"].median
    alone = times["ssdtable alone"].median / times["fbgemm alone"].median
    page.table(
        "int8",
        ("Contestant", "ms a batch", "Time ÷ FBGEMM's"),
        ("ssdtable", times["ssdtable"].show(1e-3, 1), at_most(ratio, 1.2)),
        ("FBGEMM's CPU inference operator", times["fbgemm"].show(1e-3, 1), ""),
        ("ssdtable, on one thread", times["ssdtable alone"].show(1e-3, 1), f"{alone:.2f}"),
        ("FBGEMM, on one thread", times["fbgemm alone"].show(1e-3, 1), ""),
    )


def test_latency(benchmark, zipf, served, scale, page):
    stream, threads = replace(zipf.workload, batch_size=1).batches(1), (1, 2, 8)

    def line(share):
        times, rates = {count: [] for count in threads}, {count: Samples() for count in threads}
        with server(zipf, served, share) as module:
            for count in threads * 2 * scale.rounds:
                calls = [partial(module, *batch) for batch in islice(stream, scale.rows(2000))]
                shares = [calls[start::count] for start in range(count)]
                with ThreadPoolExecutor(count) as pool:
                    start = time.perf_counter()
                    times[count] += chain(*pool.map(lambda own: list(map(seconds, own)), shares))
                    rates[count].append(len(calls) / (time.perf_counter() - start))
        cells = [
            "{:.2f} / {:.2f}".format(*np.percentile(times[n], [50, 99]) * 1000) for n in threads
        ]
        gain = rates[8].median / rates[1].median
        ratio = at_least(gain, 2.5) if share == 0.1 else f"{gain:.2f}"
        return f"{min(share, 1):.0%}", *cells, f"{rates[8].median:,.0f}", ratio

    rows = benchmark.pedantic(lambda: [line(share) for share in (0.01, 0.1, 1.02)])
    latencies = (f"p50 / p99 ms, {n} calling" for n in threads)
    page.table(
        "latency", ("Rows cached", *latencies, "Requests/s, 8 calling", "÷ 1 calling"), *rows
    )


def test_publishing(benchmark, folder, scale, page):
    table, rng = ssdtable.Table("t", scale.rows(1_000_000), 128), np.random.default_rng(0)
    served = folder / "served"

    def publish():
        before = bytes_written()
        return seconds(partial(store.publish, served, "int8")), bytes_written() - before

    def updates_to_a_compaction():
        for _ in range(scale.steps(MOST_UPDATES)):
            ids = rng.permutation(table.rows)[: table.rows // 100]
            store.write("t", ids, rng.random((len(ids), 128)))
            store.commit()
            settle(store)  # or its own compaction would be counted
            behind.refresh()
            yield publish()
            if latest.refresh() and latest._space.catalog.published.updates == 0:
                return

    def read(reader):
        return seconds(partial(reader.read, "t", rng.integers(table.rows, size=scale.rows(2000))))

    with ssdtable.Store.create(folder / "store", [table]) as store:
        store.bulk_init()
        store.commit()
        first = publish()
        size = sum(file.stat().st_size for file in served.rglob("*.sst"))
        with (
            ssdtable.Store.open(served, True) as behind,
            ssdtable.Store.open(served, True) as latest,
        ):
            times, written = np.array(list(updates_to_a_compaction())).T
            readers = {"before": behind, "after": latest}
            contestants = {name: partial(read, reader) for name, reader in readers.items()}
            reads = interleave(benchmark, scale.steps(100), contestants)
            sizes = {
                name: sum(file.size_bytes for file in reader._space.storage.engine.files())
                for name, reader in readers.items()
            }
    share, percents = size / table.rows / table.row_bytes, 100 * written / max(1, first[1])
    page.table(
        "publish",
        ("Publishing", "Seconds", "Bytes"),
        ("The first time", f"{first[0]:.1f}", f"On disk ÷ raw float32: {at_most(share, 0.33)}"),
        (
            "An update of 1% of the rows: the median time, and the most bytes without compacting",
            f"{np.median(times):.1f}",
            f"Written, as a % of the first time's: {at_most(percents[:-1].max(), 3)}",
        ),
        (
            f"The mean of {len(times)} such updates, the last of which compacts and writes "
            f"{percents[-1]:.0f}%",
            f"{times.mean():.1f}",
            f"Written, as a % of the first time's: {at_most(percents.mean(), 3)}",
        ),
    )
    ratios = {"before": at_most(reads["before"].median / reads["after"].median, 1.3), "after": ""}
    page.table(
        "publish-backlog",
        ("Around the update that compacts", "MB on disk", "ms to read 2,000 random rows", "Ratio"),
        *(
            (f"Just {name}", f"{sizes[name] / 1e6:.0f}", reads[name].show(1e-3, 1), ratios[name])
            for name in sizes
        ),
    )


def test_republishing(benchmark, folder, scale, page):
    sizes, rng = (scale.rows(1_000_000), scale.rows(10_000_000)), np.random.default_rng(0)
    change, first, written = scale.rows(10_000), {}, {rows: [] for rows in sizes}

    def publish(rows):
        """As `ssdtable publish` does it, opening and closing included."""
        before, start = bytes_written(), time.perf_counter()
        with ssdtable.Store.open(folder / f"{rows}", True) as store:
            done = store.publish(folder / f"{rows}-served", "int8")
        return time.perf_counter() - start, bytes_written() - before, done

    def update(rows):
        with ssdtable.Store.open(folder / f"{rows}") as store:
            store.write("t", rng.choice(rows, change, replace=False), rng.random((change, 64)))
        elapsed, size, done = publish(rows)
        assert done.written == change
        written[rows].append(100 * size / max(1, first[rows][1]))
        return elapsed

    for rows in sizes:
        with ssdtable.Store.create(folder / f"{rows}", [ssdtable.Table("t", rows, 64)]) as store:
            store.bulk_init()
        first[rows] = publish(rows)
    contestants = {f"{rows:,}": partial(update, rows) for rows in sizes}
    small, large = interleave(benchmark, scale.steps(MOST_UPDATES), contestants).values()
    page.table(
        "republish",
        ("Rows in the table", *contestants, "Ratio"),
        ("Seconds, the first time", *(f"{first[rows][0]:.1f}" for rows in sizes), ""),
        (
            f"Seconds for an update of {change:,} rows, the median",
            small.show(1, 2),
            large.show(1, 2),
            at_most(large.median / small.median, 2),
        ),
        (
            f"The mean of {len(small)} such updates",
            f"{small.mean:.2f}",
            f"{large.mean:.2f}",
            at_most(large.mean / small.mean, 2),
        ),
        (
            "The most that one of them writes, as a % of the first time's",
            *(f"{max(written[rows]):.1f}" for rows in sizes),
            "",
        ),
    )


def test_admission_and_expiry(benchmark, scale, page):
    if "SSDTABLE_REAL_DATA" not in os.environ or scale.divisor > 1:
        pytest.skip("needs SSDTABLE_REAL_DATA, and has no toy size")
    script = Path(__file__).parents[1] / "examples/train_ratings.py"
    file = Path(os.environ["SSDTABLE_REAL_DATA"], "ratings/ratings.dat")

    def line(flags):
        out = subprocess.check_output([sys.executable, script, file, *flags.split()], text=True)
        found = (re.findall(each, out)[-1] for each in (r"of ([\d,]+) trained", r"test RMSE (\S+)"))
        return f"`{flags}`" if flags else "None", *found

    admit, expire = "--admit-after 3", "--expire-after 250"
    rows = benchmark.pedantic(
        lambda: [line(each) for each in ("", admit, expire, f"{admit} {expire}")]
    )
    page.table("bounded", ("Flags", "Rows stored", "Test RMSE"), *rows)

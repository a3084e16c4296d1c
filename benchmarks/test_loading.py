"""Loading files, beside bulk init and gensim."""

import os
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gensim.models import KeyedVectors
from safetensors.numpy import save_file

from benchmarks.isolated import new_process, peak_memory_mib, seconds_to_load
from benchmarks.page import at_least, at_most
from benchmarks.rounds import Samples, interleave
from ssdtable import Store, Table, _core, formats
from ssdtable.bench.measure import seconds
from ssdtable.store import files

DIM = 128


def random_rows(count, dim=DIM):
    return np.random.default_rng(0).standard_normal((count, dim), np.float32)


def write_parquet(path, ids, rows):
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    pq.write_table(pa.table({"id": ids, "vector": vectors}), path)


def write_word2vec(path, rows):
    """With the six decimals of word2vec's own tool."""
    lines = _core.format_rows(rows.round(6)).splitlines(keepends=True)
    path.write_bytes(
        b"".join([b"%d %d\n" % rows.shape, *(b"w%d%b" % each for each in enumerate(lines))])
    )


def timed(path, work, check=bool):
    os.sync()
    with Store.create(path) as store:
        elapsed = seconds(partial(work, store))
        assert check(store)
    files.remove(path)
    return elapsed


def timed_load(path, file, check):
    with file.open("rb") as cached:  # the system may have dropped it from the page cache
        while cached.read(2**20):
            pass
    return timed(path, lambda store: formats.load(store, "t", file), check)


def test_formats_against_init(benchmark, folder, scale, page):
    rows = random_rows(scale.rows(2_000_000))
    ids, sample = np.arange(len(rows)), np.arange(0, len(rows), 997)
    np.save(folder / "a.npy", rows)
    save_file({"t": rows}, folder / "a.safetensors")
    write_parquet(folder / "a.parquet", ids, rows)
    shuffled = np.random.default_rng(0).permutation(ids)
    write_parquet(folder / "unsorted.parquet", shuffled, rows[shuffled])

    def init(store):
        store.add_table(Table("t", *rows.shape))
        store.bulk_init()
        store.commit()

    def same(store):
        return np.array_equal(store.read("t", sample), rows[sample])

    contestants = {"init": partial(timed, folder / "store", init)} | {
        file.name: partial(timed_load, folder / "store", file, same)
        for file in sorted(folder.iterdir())
    }
    times = interleave(benchmark, scale.rounds + 6 * (scale.divisor == 1), contestants)

    def line(label, name, verdict):
        return (
            label,
            times[name].show(1, 2),
            f"{rows.nbytes / times[name].median / 1e6:,.0f}",
            verdict,
        )

    def share(name, target):
        return (
            f"Share of init's rate: {at_least(times['init'].median / times[name].median, target)}"
        )

    slower = times["unsorted.parquet"].median / times["a.parquet"].median
    page.table(
        "load",
        ("Source", "Seconds", "MB/s of rows", "Ratio"),
        line("`init`", "init", ""),
        line("npy", "a.npy", share("a.npy", 0.8)),
        line("safetensors", "a.safetensors", share("a.safetensors", 0.8)),
        line("Parquet, ids in order", "a.parquet", share("a.parquet", 0.5)),
        line("Parquet, ids shuffled", "unsorted.parquet", f"Time ÷ in order: {at_most(slower, 3)}"),
    )


def test_text_against_gensim(benchmark, folder, scale, page):
    write_word2vec(file := folder / "a.vec", random_rows(scale.rows(100_000), 300))
    theirs = []

    def same(store):
        ids = store.ids_of("t", theirs[-1].index_to_key[::97])
        return np.array_equal(store.read("t", ids), theirs.pop().vectors[::97])

    contestants = {
        "gensim": partial(seconds, lambda: theirs.append(KeyedVectors.load_word2vec_format(file))),
        "ssdtable": partial(timed_load, folder / "store", file, same),
    }
    times = interleave(benchmark, scale.rounds, contestants)
    ratio = times["gensim"].median / times["ssdtable"].median
    page.table(
        "load-text",
        ("Loader", "Seconds", "Its time ÷ ours"),
        ("ssdtable, to a commit", times["ssdtable"].show(1, 2), ""),
        ("gensim, to memory", times["gensim"].show(1, 2), at_least(ratio, 5)),
    )


def test_ten_times_the_file(benchmark, folder, scale, page):
    writers = {
        "a.npy": np.save,
        "shuffled.parquet": lambda path, rows: write_parquet(
            path, np.random.default_rng(0).permutation(len(rows)), rows
        ),
        "a.vec": write_word2vec,
    }
    labels = {"a.npy": "npy", "shuffled.parquet": "Parquet, ids shuffled", "a.vec": "word2vec text"}

    def measure(name):
        """The two sizes take turns. Returns the seconds and peak MiB of each."""
        with new_process() as small, new_process() as large:
            sizes = {small: 300_000, large: 3_000_000}
            paths = {process: folder / f"{count}{name}" for process, count in sizes.items()}
            times = {process: Samples() for process in sizes}
            for process, count in sizes.items():
                writers[name](paths[process], random_rows(scale.rows(count)))
            os.sync()
            for _, (process, file) in product(range(scale.rounds), paths.items()):
                times[process].append(
                    process.submit(seconds_to_load, folder / "store", file).result()
                )
            for process, file in paths.items():
                file.unlink()
                yield times[process].median, process.submit(peak_memory_mib).result()

    lines = []
    for name, (small, large) in benchmark.pedantic(
        lambda: {n: list(measure(n)) for n in writers}
    ).items():
        growth = [f"{a:,.{d}f} to {b:,.{d}f}" for a, b, d in zip(small, large, (2, 0), strict=True)]
        time, memory = at_most(large[0] / small[0], 12), at_most(large[1] / small[1], 1.2)
        lines.append((labels[name], growth[0], time, growth[1], memory))
    page.table("load-growth", ("Source", "Seconds", "Ratio", "Peak MiB", "Ratio"), *lines)

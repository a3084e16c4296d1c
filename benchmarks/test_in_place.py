"""A language model's n-gram table, read in place from a checkpoint that is larger than memory."""

import json
import mmap
import os
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import ssdtable
from benchmarks.isolated import in_new_process, peak_memory_mib
from benchmarks.page import at_least, memory_bytes
from benchmarks.rounds import interleave
from ssdtable.bench.measure import seconds

DIM, ROWS_PER_TOKEN, TOKENS = 160, 16, 8192
FILES, TENSORS_PER_FILE = 32, 16
ROW_BYTES = 2 * DIM
HEADER_BYTES = 2056  # with its length
PATTERN = "ngrams.shard_*.weight"


class Checkpoint:
    """bfloat16 rows, a quarter more than memory holds, split evenly among tensors and files."""

    def __init__(self, folder, scale):
        tensors = FILES * TENSORS_PER_FILE
        self.tensor_rows = scale.rows(memory_bytes() * 5 // 4 // ROW_BYTES // tensors)
        self.file_rows, self.rows = self.tensor_rows * TENSORS_PER_FILE, self.tensor_rows * tensors
        self.folder = folder
        self.paths = [folder / f"model-{n:05d}.safetensors" for n in range(FILES)]
        folder.mkdir()
        rng = np.random.default_rng(0)
        for number, path in enumerate(self.paths):
            with path.open("wb") as file:
                file.write(self._header(number))
                for start in range(0, self.file_rows, 2**16):
                    count = min(2**16, self.file_rows - start) * ROW_BYTES // 8
                    file.write(
                        rng.bit_generator.random_raw(count) & 0xBFFF_BFFF_BFFF_BFFF
                    )  # finite
                file.flush()
                os.fsync(file.fileno())

    def _header(self, number):
        size = self.tensor_rows * ROW_BYTES
        entries = {
            PATTERN.replace("*", str(number * TENSORS_PER_FILE + n)): {
                "dtype": "BF16",
                "shape": [self.tensor_rows, DIM],
                "data_offsets": [n * size, (n + 1) * size],
            }
            for n in range(TENSORS_PER_FILE)
        }
        text = json.dumps(entries).encode().ljust(HEADER_BYTES - 8)
        return len(text).to_bytes(8, "little") + text

    def leave_the_page_cache(self):
        for path in self.paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(scope="module")
def checkpoint(disk, scale):
    yield (made := Checkpoint(disk / "checkpoint", scale))
    for path in made.paths:
        path.unlink()


def look_up_in_maps(checkpoint, maps, announce, ids):
    """Takes each distinct row once, in file order, on all of torch's threads."""
    distinct, places = torch.unique(ids, return_inverse=True)
    counts = torch.bincount(distinct // checkpoint.file_rows, minlength=FILES).tolist()
    by_file = list(zip(maps, (distinct % checkpoint.file_rows).split(counts), strict=True))
    for mapped, rows in by_file if announce else ():
        for start in (HEADER_BYTES + rows * ROW_BYTES).tolist():
            skip = start % mmap.PAGESIZE
            mapped.madvise(mmap.MADV_WILLNEED, start - skip, skip + ROW_BYTES)
    parts = [
        torch.frombuffer(mapped, dtype=torch.bfloat16, offset=HEADER_BYTES)
        .view(-1, DIM)
        .index_select(0, rows)
        for mapped, rows in by_file
    ]
    return torch.cat(parts)[places]


def mapped(checkpoint, advice, announce, opened):
    maps = []
    for path in checkpoint.paths:
        with path.open("r+b") as file:  # torch warns of a buffer that is read-only
            maps.append(opened.enter_context(mmap.mmap(file.fileno(), 0)))
        maps[-1].madvise(advice)
    return partial(look_up_in_maps, checkpoint, maps, announce)


def in_place(folder, path):
    init = ssdtable.FromFiles(folder, PATTERN)
    options = {"dtype": init.dtype, "output_dtype": torch.bfloat16, "optimizer": None}
    return ssdtable.Embedding(*init.shape, init=init, path=path, **options)


def test_cold_rows(benchmark, checkpoint, folder, scale, page):
    openers = {
        "ssdtable": lambda opened: opened.enter_context(in_place(checkpoint.folder, folder)),
        "Mapped": partial(mapped, checkpoint, mmap.MADV_NORMAL, False),
        "Mapped, with `MADV_RANDOM`": partial(mapped, checkpoint, mmap.MADV_RANDOM, False),
        "Mapped, with `MADV_WILLNEED` for every row first": partial(
            mapped, checkpoint, mmap.MADV_RANDOM, True
        ),
    }
    generator = torch.Generator().manual_seed(0)

    def prompt(tokens):
        """An n-gram's id is a hash, so ids are uniform."""
        return torch.randint(checkpoint.rows, (tokens, ROWS_PER_TOKEN), generator=generator)

    def cold_seconds(opener):
        with ExitStack() as opened:
            look_up = opener(opened)
            checkpoint.leave_the_page_cache()
            return seconds(partial(look_up, prompt(scale.rows(TOKENS))))

    with ExitStack() as opened:
        ids = prompt(16)
        ours, *others = (opener(opened)(ids) for opener in openers.values())
        assert all(torch.equal(ours, theirs) for theirs in others)
    contestants = {name: partial(cold_seconds, opener) for name, opener in openers.items()}
    times = interleave(benchmark, scale.rounds, contestants)
    ratios = {name: each.median / times["ssdtable"].median for name, each in times.items()}
    plain = min(list(openers)[1:3], key=ratios.get)  # the faster map that only indexes
    shown = {name: f"{ratio:.2f}" for name, ratio in ratios.items()}
    shown |= {"ssdtable": "", plain: at_least(ratios[plain], 3)}
    rows = scale.rows(TOKENS) * ROWS_PER_TOKEN
    page.table(
        "in-place",
        ("Contestant", f"ms for {rows:,} cold rows", "Rows/s", "Time ÷ ssdtable's"),
        *(
            (name, each.show(1e-3), f"{rows / each.median:,.0f}", shown[name])
            for name, each in times.items()
        ),
    )


def openings(checkpoint, path):
    """Returns the time from the files' names to a first row, and the peak memory added so far."""
    with ssdtable.Embedding(1, DIM, optimizer=None) as module:  # which imports all that it needs
        module(torch.tensor([0]))
    before, rows = peak_memory_mib(), []
    for label in ("A new store", "The same store again"):
        checkpoint.leave_the_page_cache()
        start = time.perf_counter()
        with in_place(checkpoint.folder, path) as module:
            module(torch.tensor([0]))
            elapsed = time.perf_counter() - start
        rows.append((label, f"{elapsed * 1000:.0f}", f"{peak_memory_mib() - before:.0f}"))
    return rows


def test_opening(benchmark, checkpoint, folder, page):
    rows = benchmark.pedantic(in_new_process, (openings, checkpoint, folder))
    size = f"{checkpoint.rows * ROW_BYTES / 2**30:.0f} GiB in {FILES * TENSORS_PER_FILE} tensors"
    page.table("in-place-opening", (size, "ms to the first row", "MiB of memory added"), *rows)

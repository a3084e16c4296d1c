"""What happens as tables grow and runs go on."""

import shutil
import threading
from contextlib import suppress
from functools import partial
from itertools import islice

import pytest

import ssdtable
from benchmarks.isolated import bytes_written, in_new_process, new_process, peak_memory_mib
from benchmarks.page import at_most, memory_bytes
from benchmarks.rounds import interleave
from ssdtable.bench.measure import seconds, train
from ssdtable.optim import RowwiseAdagrad


class Run:
    """Training on tables that are wholly on disk."""

    current = None  # in a process that keeps one between calls

    def __init__(self, workload, path, cache):
        self.module = ssdtable.EmbeddingTables(
            workload.tables, path=path, cache=cache, optimizer=RowwiseAdagrad(), fused=True
        )
        self.init_seconds = seconds(self.module.store.bulk_init) + seconds(self.module.commit)
        self.stream, self.gradient = workload.batches(), workload.gradient()

    def step_seconds(self, steps):
        batches = list(islice(self.stream, steps))
        self.module.reset_stats()
        return seconds(partial(train, self.module, batches, self.gradient, 8)) / steps


def start(*arguments):
    Run.current = Run(*arguments)


def go_on(steps):
    return Run.current.step_seconds(steps)


def finish(steps):
    reads = Run.current.module.stats().rows_read / steps
    Run.current.module.close(commit=False)
    return reads, peak_memory_mib()


def test_ten_times_the_rows(benchmark, folder, scale, page):
    steps = scale.steps(30)
    with new_process() as small, new_process() as large:
        processes = {500_000: small, 5_000_000: large}
        for rows, process in processes.items():
            workload = scale.workload(8, rows, 64, 1, 0)
            process.submit(start, workload, folder / str(rows), scale.rows(64 << 20)).result()
            process.submit(go_on, steps).result()
        contestants = {
            str(rows): lambda process=process: process.submit(go_on, steps).result()
            for rows, process in processes.items()
        }
        few, many = interleave(benchmark, scale.rounds, contestants).values()
        (few_reads, few_mib), (many_reads, many_mib) = (
            process.submit(finish, steps).result() for process in processes.values()
        )
    page.table(
        "growth",
        ("", "4M rows", "40M rows", "Ratio"),
        ("Rows read a step", f"{few_reads:,.0f}", f"{many_reads:,.0f}", ""),
        ("ms a step", few.show(1e-3), many.show(1e-3), at_most(many.median / few.median, 1.2)),
        ("Peak memory, MiB", f"{few_mib:,.0f}", f"{many_mib:,.0f}", f"{many_mib / few_mib:.2f}"),
    )


def disk_bytes(path):
    sizes = {}
    for file in path.rglob("*.sst"):
        with suppress(FileNotFoundError):
            status = file.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def test_wear_and_space(benchmark, folder, scale, page):
    workload = scale.workload(8, 500_000, 64, 2, 0.6)
    run = Run(workload, folder / "store", workload.table_bytes // 10)
    live = workload.table_bytes // 64 * 65  # with one float of state a row
    steps, after_commits, peak, rows_written = scale.steps(100), [], 0, 0
    stop = threading.Event()

    def watch():
        nonlocal peak
        while not stop.wait(0.1):
            peak = max(peak, disk_bytes(folder))

    def between_commits():
        nonlocal rows_written
        run.step_seconds(steps)
        run.module.commit()
        rows_written += run.module.stats().rows_written
        after_commits.append(disk_bytes(folder))

    between_commits()
    before, rows_written = bytes_written(), 0
    watcher = threading.Thread(target=watch)
    watcher.start()
    benchmark.pedantic(between_commits, rounds=scale.rounds)
    stop.set()
    watcher.join()
    wear = (bytes_written() - before) / (rows_written * 65 * 4)
    run.module.close()
    page.table(
        "wear",
        (f"After writing back {rows_written * 65 * 4 / live:.1f} times the tables", "Ratio"),
        ("Bytes written to the SSD ÷ bytes of rows written back", f"{wear:.1f}"),
        ("Disk ÷ live bytes, the most just after a commit", at_most(max(after_commits) / live, 2)),
        ("Disk ÷ live bytes, the peak between commits", f"{max(peak, *after_commits) / live:.2f}"),
    )


def beyond_memory(workload, path, cache, steps):
    run = Run(workload, path, cache)
    run.step_seconds(steps)
    step, stats = run.step_seconds(steps), run.module.stats()
    run.module.close()
    return run.init_seconds, step, stats.rows_read / steps, peak_memory_mib()


def test_tables_larger_than_memory(benchmark, folder, scale, page):
    workload = scale.workload(8, int(memory_bytes() * 1.25) // (8 * 512), 128, 8, 1.05)
    if shutil.disk_usage(folder).free < 1.3 * workload.table_bytes:
        pytest.skip("the disk has no room for tables larger than memory")
    arguments = workload, folder / "store", scale.rows(1 << 30), scale.steps(40)
    init, step, reads, mib = benchmark.pedantic(in_new_process, (beyond_memory, *arguments))
    page.table(
        "beyond-memory",
        ("Tables, all stored", "Bulk init", "A step", "Rows read a step", "Peak memory"),
        (
            f"{workload.table_bytes / 2**30:.1f} GiB",
            f"{init:.0f} s",
            f"{step * 1000:,.0f} ms",
            f"{reads:,.0f}",
            f"{mib / 1024:.2f} GiB",
        ),
    )

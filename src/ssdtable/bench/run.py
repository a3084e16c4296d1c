"""The measurements behind `ssdtable bench`."""

import resource
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ssdtable import optim
from ssdtable._sizes import MIB, Size
from ssdtable.bench.measure import random_reads_per_second, seconds, train
from ssdtable.bench.workload import Batch, Workload
from ssdtable.nn import EmbeddingTables

_ROUNDS = 3
_DEPTH = 8
_READ_BYTES = 32 * MIB


@dataclass(frozen=True)
class Settings:
    cache: Size
    host_cache: Size | None
    io_memory: Size
    optimizer: str
    device: str
    engine: str | None
    steps: int
    warmup_steps: int


def run(
    workload: Workload, settings: Settings, path: Path, announce: Callable[[str], object]
) -> dict[str, Any]:
    """Makes a store at `path` with every row on disk, and measures it."""
    module = EmbeddingTables(
        workload.tables,
        path=path,
        cache=settings.cache,
        host_cache=settings.host_cache,
        io_memory=settings.io_memory,
        optimizer=getattr(optim, settings.optimizer)(),
        device=settings.device,
        engine=settings.engine,
        fused=True,
        seed=0,
    )
    try:
        announce("Writing the tables")
        init = seconds(module.store.bulk_init) + seconds(module.commit)
        announce("Reading rows at random")
        count = _READ_BYTES // max(256, *(table.row_bytes for table in workload.tables))
        reads = random_reads_per_second(module.store, count)
        training = _training(module, workload, settings, announce)
        stats = module.stats()
    finally:
        module.close(commit=False)
    return {
        "tables": [asdict(table) for table in workload.tables],
        "table_bytes": workload.table_bytes,
        "lookups_per_step": workload.lookups,
        **asdict(settings),
        "cache": stats.cache_budget_bytes,
        "host_cache": stats.host_cache_budget_bytes,
        "device": stats.device,
        "io_memory": stats.io_budget_bytes,
        "engine": stats.engine,
        "kernels": stats.kernels,
        "threads": torch.get_num_threads(),
        "init_bytes_per_second": workload.table_bytes / init,
        "random_reads_per_second": reads,
        "training": training,
        "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def _training(
    module: EmbeddingTables,
    workload: Workload,
    settings: Settings,
    announce: Callable[[str], object],
) -> dict[str, dict[str, float]]:
    stream, gradient, steps = (
        workload.batches(),
        workload.gradient().to(module.device),
        settings.steps,
    )
    announce("Filling the cache")
    for start in range(0, settings.warmup_steps, 50):
        train(module, _take(stream, min(50, settings.warmup_steps - start)), gradient, _DEPTH)

    rounds: dict[str, list[tuple[float, int, int, int]]] = {}
    for turn in range(_ROUNDS):
        announce(f"Training, round {turn + 1} of {_ROUNDS}")
        for name, depth in (("lookahead", _DEPTH), ("no_lookahead", 0), ("cached", 0)):
            batches = _take(stream, steps) if name != "cached" else _take(stream, 1) * steps
            if name == "cached":
                train(module, batches[:1], gradient, 0)
            module.reset_stats()
            elapsed = seconds(lambda: train(module, batches, gradient, depth))  # noqa: B023
            stats = module.stats()
            fetched = stats.rows_read + stats.rows_computed
            measured = elapsed, stats.lookup_misses, fetched, stats.rows_written
            rounds.setdefault(name, []).append(measured)

    results = {}
    for name, all_rounds in rounds.items():
        times, misses, reads, writes = zip(*all_rounds, strict=True)
        results[name] = {
            "step_seconds": statistics.median(times) / steps,
            "fastest_step_seconds": min(times) / steps,
            "slowest_step_seconds": max(times) / steps,
            "samples_per_second": workload.batch_size * steps / statistics.median(times),
            "hit_rate": 1 - statistics.mean(misses) / (steps * workload.lookups),
            "rows_read_per_step": statistics.mean(reads) / steps,
            "rows_written_per_step": statistics.mean(writes) / steps,
        }
    return results


def _take(stream: Iterator[Batch], count: int) -> list[Batch]:
    """Made beforehand, so that drawing ids is not timed."""
    return list(islice(stream, count))

"""What a module's cache has done."""

from dataclasses import dataclass
from typing import Any

from ssdtable.cache.directory import HOST
from ssdtable.runtime.groups import Groups


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Says what a module's cache has done, and how much memory it uses now.

    The counts start when the module is made, and again at each `reset_stats()`. A row that had to
    be fetched is a miss, even if prefetching fetched it in time. The manual's Training page
    describes each field, under Statistics.
    """

    hit_rate: float  #: the share of lookups whose row was cached
    distinct_hit_rate: float  #: the same, counting each id once a batch
    lookups: int  #: ids given to `forward`
    lookup_misses: int
    distinct: int  #: the distinct ids of each batch, summed
    distinct_misses: int
    rows_read: int  #: from the store, or from the files that a table starts from
    rows_computed: int  #: never written, so made from the seed
    rows_from_host: int  #: found in `host_cache`
    rows_written: int  #: to the store, on eviction or commit
    read_wait_seconds: float  #: that callers spent waiting for rows
    write_wait_seconds: float  #: that callers spent waiting for room in the write queue
    cached_rows: int
    capacity_rows: int
    cache_bytes: int
    cache_budget_bytes: int
    host_cache_bytes: int
    host_cache_budget_bytes: int
    io_bytes: int  #: of the whole store
    io_budget_bytes: int
    engine: str
    kernels: str
    device: str
    non_finite_updates: int = 0  #: that left NaN or infinity in a row or its optimizer state
    disk_reads: int | None = None  #: of the whole store, to find rows; rocksdict cannot tell
    disk_reads_per_miss: float | None = None  #: the same, for each row sought, stored or not
    bytes_written: int | None = None  #: to the whole store's files of rows, by compaction too
    directory: str = HOST  #: where batches are planned and their rows found: "host" or "device"

    def scalars(self, prefix: str = "ssdtable/") -> dict[str, float]:
        """Returns the numbers by name, for TensorBoard or any logger."""
        return {prefix + k: float(v) for k, v in vars(self).items() if isinstance(v, int | float)}


class Meter:
    """Reads a module's counts since the meter was made. It is used in a transaction."""

    def __init__(self, groups: Groups) -> None:
        self._at_reset = _counts(groups)

    def read(self, groups: Groups) -> Stats:
        counts: dict[str, Any] = {
            k: v - self._at_reset.get(k, 0) for k, v in _counts(groups).items()
        }
        caches, sought = [group.cache for group in groups.all], counts.pop("keys_looked_up")
        if "disk_reads" in counts:
            counts["disk_reads_per_miss"] = counts["disk_reads"] / max(1, sought)
        return Stats(
            hit_rate=_hit_rate(counts["lookups"], counts["lookup_misses"]),
            distinct_hit_rate=_hit_rate(counts["distinct"], counts["distinct_misses"]),
            **counts,
            cached_rows=sum(cache.top.directory.size for cache in caches),
            capacity_rows=sum(cache.top.directory.capacity for cache in caches),
            cache_bytes=sum(cache.top.used_bytes() for cache in caches),
            cache_budget_bytes=groups.budgets.cache_bytes,
            host_cache_bytes=sum(cache.host.used_bytes() for cache in caches if cache.host),
            host_cache_budget_bytes=groups.budgets.host_cache_bytes,
            **groups.handle.io_stats(),
            kernels=groups.place.kernels.name,
            device=str(groups.place.device),
            directory=groups.place.directory,
        )


def _counts(groups: Groups) -> dict[str, float]:
    counts = [group.cache.counts() for group in groups.all]
    totals = {name: sum(each[name] for each in counts) for name in (counts[0] if counts else ())}
    spoiled = sum(found.updates for found in groups.non_finite.exact().values())
    return {**totals, **groups.handle.disk_counts(), "non_finite_updates": spoiled}


def _hit_rate(count: int, misses: int) -> float:
    return 1 - misses / count if count else 0.0

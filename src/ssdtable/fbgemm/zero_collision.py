"""FBGEMM's `kv_zch_params`: tables with a huge space of ids, of which few are ever stored."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ssdtable._arguments import integer
from ssdtable.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from ssdtable.fbgemm.settings import refuse
from ssdtable.store import Shard, Store, Table
from ssdtable.store.inspection import step_of

REFUSED = {
    "backend_return_whole_row": "rows with FBGEMM's header and state inside them",
    "embedding_cache_mode": "rows that start as zeros and are only ever written",
    "load_ckpt_without_opt": "checkpoints without optimizer state",
    "optimizer_type_for_st": "another optimizer when publishing",
    "optimizer_state_dtypes_for_st": "other dtypes of state when publishing",
    "enrichment_policy": "rows from another service",
    "feature_score_collection_enabled": "a score for each row",
}
_REFUSED_OF_POLICY = {"enable_ssd_writeback": "a tier that evicted rows move to"}
_DISABLED, _BY_ITERATION, _BY_TIMESTAMP = 0, 1, 0  # FBGEMM has no enum for these


class ZeroCollision:
    """Holds a module's buckets and its policy of eviction. `tables` are the tables to create."""

    def __init__(self, params: Any, tables: Sequence[Table]) -> None:
        if not hasattr(params, "bucket_offsets"):
            raise InvalidTypeError(f"kv_zch_params must be FBGEMM's KVZCHParams, not {params!r}")
        refuse(params._asdict(), REFUSED, " in kv_zch_params")
        self._buckets = _buckets(params, tables)
        self.tables = [
            replace(table, shard=Shard(table.name, buckets.start))
            if (buckets := self._buckets.get(table.name))
            else replace(table, rows=None)
            for table in tables
        ]
        policy = params.eviction_policy
        self._minutes = _lifetimes(policy, tables)
        if self._minutes:
            self._steps = integer("eviction_step_intervals", policy.eviction_step_intervals, 1)
            self._pause_seconds = policy.interval_for_sufficient_eviction_s
        self._last_step, self._not_before = 0, -float("inf")

    def first_id(self, name: str) -> int:
        """Returns the global id of what `forward` takes as id 0 of a table."""
        return self._buckets[name].start if self._buckets else 0

    def ids_per_bucket(self, name: str, ids: Tensor) -> Tensor:
        """Counts global ids, as `[buckets, 1]`."""
        if not (buckets := self._buckets.get(name)):
            return torch.tensor([[len(ids)]], device="cpu")
        places = (ids.view(-1) - buckets.start) // buckets.step
        return places.bincount(minlength=len(buckets)).view(-1, 1)

    def expire_if_due(self, store: Store) -> None:
        """Expires old rows, and commits, since only a commit gives the new ones their time."""
        step = step_of(store, self.tables[0].name)
        if not self._minutes or step % self._steps or step in (0, self._last_step):
            return
        self._last_step = step
        if time.monotonic() >= self._not_before:
            for name, minutes in self._minutes.items():
                store.expire(table=name, older_than=timedelta(minutes=minutes))
            store.commit()
            self._not_before = time.monotonic() + self._pause_seconds


def _for_each(name: str, values: Any, tables: Sequence[Table]) -> dict[str, Any]:
    if not isinstance(values, Sequence) or len(values) != len(tables):
        raise InvalidValueError(
            f"{name} is {values!r:.80}; give a list with an entry for each of {len(tables)} tables"
        )
    return {table.name: value for table, value in zip(tables, values, strict=True)}


def _buckets(params: Any, tables: Sequence[Table]) -> dict[str, range]:
    """Returns the first global id of each bucket, by table."""
    if not params.bucket_offsets and not params.bucket_sizes:
        return {}
    spans = _for_each("bucket_offsets", params.bucket_offsets, tables)
    sizes, buckets = _for_each("bucket_sizes", params.bucket_sizes, tables), {}
    for table in tables:
        size, (start, stop) = integer("bucket_sizes", sizes[table.name], 1), spans[table.name]
        start, stop = integer("bucket_offsets", start, 0), integer("bucket_offsets", stop, 0)
        if not (table.rows or 0) <= (stop - start) * size <= 2**63 - start * size:
            raise InvalidValueError(
                f'table "{table.name}" has {table.rows} rows, and buckets {start} to {stop} of '
                f"{size} ids; the buckets must cover its rows, and end within int64"
            )
        buckets[table.name] = range(start * size, stop * size, size)
    return buckets


def _lifetimes(policy: Any, tables: Sequence[Table]) -> dict[str, int]:
    """Returns the minutes for which a row is kept, for each table whose rows expire."""
    if policy is None or policy.eviction_trigger_mode == _DISABLED:
        return {}
    refuse(policy._asdict(), _REFUSED_OF_POLICY, " in kv_zch_params")
    if policy.eviction_strategy != _BY_TIMESTAMP:
        raise UnsupportedError(
            f"eviction_strategy={policy.eviction_strategy} in kv_zch_params is not supported, "
            f"since rows keep no count or score; use {_BY_TIMESTAMP}, with ttls_in_mins"
        )
    if policy.eviction_trigger_mode != _BY_ITERATION:
        raise UnsupportedError(
            f"eviction_trigger_mode={policy.eviction_trigger_mode} in kv_zch_params is not "
            f"supported; use {_BY_ITERATION}, with eviction_step_intervals, or use {_DISABLED} and "
            "call store.expire"
        )
    given = _for_each("ttls_in_mins", policy.ttls_in_mins, tables)
    return {name: int(each) for name, each in given.items() if integer("ttls_in_mins", each, 0)}

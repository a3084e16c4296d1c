"""Finds the rows with the highest scores for some queries, in one pass over a table.

The caller's thread reads a chunk while another scores the one before. A score is kept only if it
beats its query's `k`th best so far, which few do after the first rows.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdtable._sizes import MIB
from ssdtable.errors import InvalidValueError
from ssdtable.store.arrays import Floats, Ids, pieces
from ssdtable.store.table import Table

METRICS = ("dot", "cosine")
_MOST_QUERIES = 256  # that are scored together
_SCORE_BYTES = 6  # a score, and the flags that are made from it


def checked_queries(table: Table, given: NDArray[Any]) -> Floats:
    """Returns them as `[n, dim]`."""
    if given.shape[-1:] != (table.dim,) or given.dtype.kind not in "fiu":
        raise InvalidValueError(
            f'queries are {given.dtype} of shape {given.shape}; table "{table.name}" needs '
            f"numbers of shape [..., {table.dim}]"
        )
    with np.errstate(over="ignore"):
        queries = given.reshape(-1, table.dim).astype(np.float32)
    if not np.isfinite(queries).all():
        raise InvalidValueError(f"query {np.argwhere(~np.isfinite(queries))[0, 0]} is not finite")
    return queries


def _unit(vectors: Floats) -> Floats:
    """A vector of zeros stays as it is."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
    return np.asarray(vectors / np.where(norms == 0, 1, norms), np.float32)


class _Best:
    """The best rows so far for each of a few queries. Rows must come in the order of their ids."""

    def __init__(self, name: str, queries: Floats, k: int) -> None:
        self._name, self._queries, self._k = name, np.ascontiguousarray(queries.T), k
        self._count = len(queries)
        self._scores = np.empty((self._count, 0), np.float32)
        self._ids = np.empty((self._count, 0), np.int64)
        self._to_beat = np.full(self._count, -np.inf, np.float32)
        self._found: list[tuple[Ids, Floats, Ids]] = []  # queries, scores and ids, not yet merged
        self._waiting = self._seen = 0

    def add(self, ids: Ids, rows: Floats) -> None:
        scores, k = rows @ self._queries, self._k
        beaten = scores <= self._to_beat  # a NaN is never beaten
        places = np.flatnonzero(~beaten)
        if len(places) > 4 * k * self._count:
            beaten |= scores < np.partition(scores, -k, axis=0)[-k]
            places = np.flatnonzero(~beaten)
        values, (at, queries) = scores.ravel()[places], np.divmod(places, self._count)
        if not np.isfinite(values).all() or (self._seen < k and not np.isfinite(scores).all()):
            raise InvalidValueError(
                f'row {ids[np.argwhere(~np.isfinite(scores))[0, 0]]} of table "{self._name}" has '
                "a score that is not finite; if the row is not, call store.reset_non_finite()"
            )
        self._found.append((queries, values, ids[at]))
        self._waiting, self._seen = self._waiting + len(places), self._seen + len(ids)
        if self._waiting >= k * self._count or len(self._found) >= 256:
            self.merged()

    def merged(self) -> tuple[Floats, Ids]:
        count, kept = self._count, min(self._k, self._seen)
        old = (
            np.repeat(np.arange(count), self._ids.shape[1]),
            self._scores.ravel(),
            self._ids.ravel(),
        )
        queries, scores, ids = map(np.concatenate, zip(old, *self._found, strict=True))
        # The sort is stable, so of equal scores the lowest id comes first.
        order = np.lexsort((-scores, queries))
        chosen = order[np.searchsorted(queries[order], np.arange(count))[:, None] + np.arange(kept)]
        self._scores, self._ids, self._found, self._waiting = scores[chosen], ids[chosen], [], 0
        if kept == self._k:
            self._to_beat = self._scores[:, -1].copy()
        return self._scores, self._ids


def top_rows(
    name: str,
    chunks: Iterable[tuple[Ids, Floats]],
    queries: Floats,
    k: int,
    metric: str,
    score_bytes: int,
) -> tuple[Floats, Ids]:
    """Takes `[n, dim]` queries. The scores of the rows in hand take at most `score_bytes`."""
    if len(queries) == 0:
        return np.empty((0, k), np.float32), np.empty((0, k), np.int64)
    prepared = _unit if metric == "cosine" else np.asarray
    groups = pieces(len(queries), 1, _MOST_QUERIES)
    bests = [_Best(name, prepared(queries[group]), k) for group in groups]
    row_bytes = 3 * _SCORE_BYTES * min(len(queries), _MOST_QUERIES) + 12 * queries.shape[1]

    def score(ids: Ids, rows: Floats) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for piece in pieces(len(ids), row_bytes, min(score_bytes, 4 * MIB)):
                block = prepared(rows[piece])
                for best in bests:
                    best.add(ids[piece], block)

    with ThreadPoolExecutor(1, "ssdtable-topk") as scorer:
        running: Future[None] = scorer.submit(lambda: None)
        for chunk in chunks:
            running.result()
            running = scorer.submit(score, *chunk)
        running.result()
    scores, ids = zip(*(best.merged() for best in bests), strict=True)
    return np.concatenate(scores), np.concatenate(ids)

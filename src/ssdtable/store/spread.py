"""Spreads the ids of an unbounded table over shards, each of which takes a range of their hashes.

Checkpoints depend on this hash (docs/format.md), so it never changes. The functions use operators
alone, so they take torch's int64 tensors on any device as well as NumPy's arrays.
"""

from typing import Any

HASHES = range(2**32)

_MULTIPLIER = 0xD1342543DE82EF95 - 2**64  # as an int64


def hash_of(ids: Any) -> Any:
    """Returns the high 32 bits of each id's product with the multiplier, modulo 2**64."""
    return (ids * _MULTIPLIER >> 32) & (HASHES.stop - 1)


def shard_of(ids: Any, count: int) -> Any:
    """Returns, for each id, which of `count` shards has it."""
    return hash_of(ids) * count >> 32


def hashes_of_shard(index: int, count: int) -> range:
    """Returns the hashes of the ids that `shard_of` gives to one shard."""
    return range(*(-(-each * HASHES.stop // count) for each in (index, index + 1)))

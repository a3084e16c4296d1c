"""Tables on disk, with NumPy in and out. Nothing here imports torch."""

from ssdtable.store.bulk.publishing import Published
from ssdtable.store.hashing import hash_ids
from ssdtable.store.init import Constant, Normal, Uniform
from ssdtable.store.store import Store
from ssdtable.store.table import Shard, Table
from ssdtable.store.tensors.from_files import FromFiles

__all__ = [
    "Constant",
    "FromFiles",
    "Normal",
    "Published",
    "Shard",
    "Store",
    "Table",
    "Uniform",
    "hash_ids",
]

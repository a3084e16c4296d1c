"""Embedding tables larger than memory: rows on SSD, hot rows in a cache."""

from importlib import import_module
from typing import TYPE_CHECKING

from ssdtable.errors import Error

if TYPE_CHECKING:
    from ssdtable import formats, optim
    from ssdtable.nn import (
        Embedding,
        EmbeddingBag,
        EmbeddingTables,
        SharedCache,
        Stats,
        dense_parameters,
        lookahead,
        offload,
        publish,
        refresh,
        store_of,
    )
    from ssdtable.store import (
        Constant,
        FromFiles,
        Normal,
        Published,
        Shard,
        Store,
        Table,
        Uniform,
        hash_ids,
    )

__all__ = [
    "Constant",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "Error",
    "FromFiles",
    "Normal",
    "Published",
    "Shard",
    "SharedCache",
    "Stats",
    "Store",
    "Table",
    "Uniform",
    "dense_parameters",
    "formats",
    "hash_ids",
    "lookahead",
    "offload",
    "optim",
    "publish",
    "refresh",
    "store_of",
]

_STORAGE = {
    "Constant",
    "FromFiles",
    "Normal",
    "Published",
    "Shard",
    "Store",
    "Table",
    "Uniform",
    "hash_ids",
}


# Names load on first use, so that storage alone never imports torch and the CLI starts quickly.
def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("ssdtable")
    if name in ("formats", "optim"):
        return import_module(f"ssdtable.{name}")
    if name in __all__:
        return getattr(import_module("ssdtable.store" if name in _STORAGE else "ssdtable.nn"), name)
    raise AttributeError(f"module 'ssdtable' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "errors"]

"""Modules whose rows live in a store."""

from ssdtable.nn.embedding import Embedding
from ssdtable.nn.embedding_bag import EmbeddingBag
from ssdtable.nn.embedding_tables import EmbeddingTables
from ssdtable.nn.models import lookahead, store_of
from ssdtable.nn.module import dense_parameters
from ssdtable.nn.offloading import offload
from ssdtable.nn.serving import publish, refresh
from ssdtable.runtime.shared_cache import SharedCache
from ssdtable.runtime.stats import Stats

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "SharedCache",
    "Stats",
    "dense_parameters",
    "lookahead",
    "offload",
    "publish",
    "refresh",
    "store_of",
]

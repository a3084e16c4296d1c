"""FBGEMM's SSD-backed table class, on ssdtable. docs/fbgemm.md lists what differs."""

from importlib.util import find_spec

from ssdtable.errors import MissingExtraError

if not find_spec("fbgemm_gpu"):
    raise MissingExtraError(
        "ssdtable.fbgemm needs FBGEMM's enums: pip install 'ssdtable[fbgemm]', or "
        "'ssdtable[fbgemm-cpu]' without a GPU"
    )

from ssdtable.fbgemm.bags import SSDTableBatchedEmbeddingBags

__all__ = ["SSDTableBatchedEmbeddingBags"]

"""TorchRec tables on SSD, with a store and a cache on each rank, for TorchRec 1.8 and 1.9."""

from importlib.util import find_spec

from ssdtable.errors import MissingExtraError

if not (find_spec("torchrec") and find_spec("fbgemm_gpu")):
    raise MissingExtraError(
        "ssdtable.torchrec needs TorchRec: pip install 'ssdtable[torchrec]', or without a GPU "
        "follow docs/torchrec.md"
    )

from ssdtable.torchrec.checkpoints import close, restore, save
from ssdtable.torchrec.expiry import expire
from ssdtable.torchrec.merging import merge
from ssdtable.torchrec.pipeline import TrainPipeline
from ssdtable.torchrec.planning import plan, shard
from ssdtable.torchrec.sharding import sharders, stats

__all__ = [
    "TrainPipeline",
    "close",
    "expire",
    "merge",
    "plan",
    "restore",
    "save",
    "shard",
    "sharders",
    "stats",
]

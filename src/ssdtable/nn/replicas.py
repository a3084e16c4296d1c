"""Modules in a job of several ranks, where each rank has its own copy of the model."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ssdtable.errors import UnsupportedError


def in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def several_ranks() -> bool:
    return in_a_group() and dist.get_world_size() > 1


def check_not_replicated() -> None:
    """Also outside DistributedDataParallel, which may wrap only the layers after the table."""
    if several_ranks() or DistributedDataParallel._active_ddp_module is not None:
        raise UnsupportedError(
            "DistributedDataParallel cannot average a table's gradient, so each rank's table "
            "would drift apart; shard it with the TorchRec plugin (ssdtable.torchrec.shard), "
            'freeze it with optimizer=None, or pass distributed="local" to let ranks differ'
        )

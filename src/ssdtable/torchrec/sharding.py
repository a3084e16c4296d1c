"""A job's sharders, and the way back from a sharded model to its rank's state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import nn
from torchrec.distributed.model_parallel import get_default_sharders

from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.nn import Stats
from ssdtable.store.files import PathLike
from ssdtable.torchrec.collection import BagSharder, SequenceSharder, Sharder
from ssdtable.torchrec.rank import Rank, Settings
from ssdtable.torchrec.wrappers import ManagedBagSharder, ManagedSequenceSharder, ProcessedSharder


def sharders(
    path: PathLike, *, fused_params: Mapping[str, Any] | None = None, **options: Any
) -> list[Any]:
    """Returns TorchRec's default sharders, changed so that they can put tables on SSD.

    A table goes on SSD if its compute kernel in the plan is "customized_kernel". It must be in an
    `EmbeddingBagCollection` or `EmbeddingCollection`, which may be inside a feature-processed or
    managed-collision collection. Rank N keeps its store in the folder `rank-N` in `path`. If the
    newest checkpoint there has a table, the table starts from that checkpoint.

    Keyword arguments:
        fused_params: Has the same meaning as for TorchRec's sharders.
        cache, host_cache: Set the bytes of each rank's caches, for all its tables together.
        seed: Decides the initial rows, together with a table's name. The default is 0.
        source: Names a store. A table starts from the table of the same name in it.
        bulk_init: Stores every initial row of the tables that are not virtual.
        admit_after: Maps the names of virtual tables to a number `k`. An id is first trained and
            stored in the `k`th step that uses it.
        sketch_bytes: Sets each shard's memory for counting those steps. The default is "16MiB".
        reopen, overwrite: Decide for a table that has both a checkpoint and weights in the model.
            `reopen` goes on from the checkpoint, and `overwrite` starts again from the weights.
            Neither deletes a checkpoint.
        checkpoints: Names a folder that all ranks see. The default is `checkpoints` in `path`.
        reset_state, io_memory, io_threads, engine, directory: Are those of ssdtable's own modules.
    """
    for name in options.keys() - {field.name for field in fields(Settings)}:
        raise InvalidTypeError(f"{name}= is not an argument of the TorchRec plugin")
    rank, params = Rank(path, Settings(**options)), fused_params and dict(fused_params)
    bags, sequences = BagSharder(rank, params), SequenceSharder(rank, params)
    ours: list[Any] = [bags, sequences, ProcessedSharder(bags)]
    ours += [ManagedBagSharder(bags), ManagedSequenceSharder(sequences)]
    taken = [sharder.module_type for sharder in ours]
    return [*ours, *(each for each in get_default_sharders() if each.module_type not in taken)]


def rank_of(model: nn.Module) -> Rank:
    ranks = {each.rank for each in getattr(model, "sharders", ()) if isinstance(each, Sharder)}
    if len(ranks) != 1:
        raise InvalidValueError(
            "the model is not a DistributedModelParallel with ssdtable's sharders"
        )
    return ranks.pop()


def stats(model: nn.Module) -> list[Stats]:
    """Returns this rank's statistics for each group of tables that TorchRec looks up together."""
    return [module.stats() for module in rank_of(model).modules]

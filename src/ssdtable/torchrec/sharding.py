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
    """TorchRec's sharders, with ours for `EmbeddingBagCollection` and `EmbeddingCollection`.

    They put on SSD the tables whose compute kernel in the plan is "customized_kernel", also inside
    feature-processed and managed-collision collections. Those that the last checkpoint at `path`
    has start from it.

    Keyword arguments:
        fused_params: As for TorchRec's sharders.
        cache, host_cache: For each rank, and all its tables together.
        seed: With a table's name, it decides the initial rows; 0.
        source: A store whose tables those of the same names start from.
        bulk_init: Stores every initial row, except of virtual tables.
        admit_after: For virtual tables, by name: the step of an id that first trains and stores it.
        sketch_bytes: The memory for counting those steps, for each shard; "16MiB".
        reopen, overwrite: For a table that has both weights in the model and a checkpoint: whether
            to go on from the checkpoint, or start again. Checkpoints stay either way.
        checkpoints: A folder that all ranks see; by default `checkpoints` in `path`.
        reset_state, io_memory, io_threads, engine, directory: As for a module.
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
    """This rank's, for each group of tables that TorchRec looks up together."""
    return [module.stats() for module in rank_of(model).modules]

"""Names an id that is out of range as the user gave it, and not as its shard received it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssdtable.errors import IdOutOfRangeError
from ssdtable.fbgemm.batches import per_id
from ssdtable.torchrec.rank import Declared
from ssdtable.torchrec.records import Placed


def check_range(
    ids: Tensor, offsets: Tensor, shards: Sequence[tuple[Declared, Placed]], row_wise: bool
) -> None:
    """Raises for the batch's first such id. `shards` has each feature's shard."""
    ids = ids.cpu()
    features = per_id(torch.arange(len(shards), device="cpu"), ids, offsets.cpu())
    for index, (table, shard) in enumerate(shards):
        own = ids[features == index].long()
        if table.whole.rows is None or not len(bad := own[(own < 0) | (own >= shard.rows)]):
            continue
        given = int(bad[0])
        if row_wise:
            given = _before_distribution(given, 8 * ids.element_size(), table, shard)
        raise IdOutOfRangeError(
            f'id {given} is out of range for table "{table.name}" ({table.whole.rows} rows); '
            "set use_virtual_table=True in its config to accept any int64"
        ) from None


def _before_distribution(local: int, bits: int, table: Declared, shard: Placed) -> int:
    """An id in a rank's block arrives as its offset there. Any other is read as unsigned, and
    divided by the number of ranks: the quotient goes to the rank that the remainder names.
    """
    ranks, block = len(table.whole.shards), max(each.rows for each in table.whole.shards)
    if 0 <= local < block:
        return shard.rank * block + local
    half = 1 << bits - 1
    return (local * ranks + shard.rank + half) % (2 * half) - half

import numpy as np
import pytest

from ssdtable._core import Directory, Purpose, RowSet


@pytest.mark.parametrize("slots", [1, 3, 6, 40, 700, 9000])
def test_a_full_directory_finds_each_row_that_it_holds_and_no_other(slots):
    directory, held, rng = Directory(slots), {}, np.random.default_rng(slots)
    every = np.arange(-slots, 2 * slots)
    tables, found = np.zeros(len(every), np.uint16), np.empty_like(every)
    for _ in range(max(20, 2000 // slots)):
        ids = rng.permutation(every)[: rng.integers(1, slots + 1)]
        rows, missing = RowSet.of(tables[: len(ids)], ids), []
        if transfer := directory.find(rows, Purpose.lookup, 2):
            directory.place(rows, Purpose.lookup, slots, transfer)
            directory.complete(transfer)
            missing = transfer.missing.ids.tolist()
        known = set(held.values())
        assert missing == [each for each in ids.tolist() if each not in known]
        held.update(zip(rows.slots.tolist(), ids.tolist(), strict=True))

        dropped = slice(len(ids) // 8)
        directory.evict(tables[dropped], ids[dropped])
        for slot in rows.slots[dropped]:
            del held[slot]
        directory.peek(tables, every, found)
        assert sorted(zip(found[found >= 0], every[found >= 0], strict=True)) == sorted(
            held.items()
        )

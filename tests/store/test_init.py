import hashlib

import numpy as np
import pytest
import torch

from ssdtable import Constant, Normal, Shard, Store, Table, Uniform, _core
from tests.support.stores import same_bits

IDS = [0, 1, -1, 10**12, 2**63 - 1, -(2**63)]


def rows(table, ids, seed=0):
    with Store.create(None, [table], seed) as store:
        return store.read(table.name, ids)


def draw(key, counter):
    x = key ^ (counter + 1) * 0x9E3779B97F4A7C15 % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_rows_follow_the_documented_formulas():
    key = int(hashlib.sha256(b"7:items").hexdigest()[:16], 16)
    bits = np.array([[draw(draw(key, i), c) for c in range(300)] for i in IDS], np.uint64)
    unit = (bits >> 40).astype(np.float32) / np.float32(2**24)
    assert same_bits(rows(Table("items", None, 300, init=Uniform(-1, 3)), IDS, 7), 4 * unit - 1)
    radius = np.sqrt(-2 * np.log((bits >> 33 | 1).astype(np.float32).astype(float) / 2**31))
    angle = (bits | 1).astype(np.uint32).view(np.int32) / 2**31 * np.pi / 2
    actual = rows(Table("items", None, 300, init=Normal(1, 2)), IDS, 7)
    np.testing.assert_allclose(actual, 1 + 2 * radius * np.sin(angle), atol=3e-6)


@pytest.mark.parametrize(
    ("init", "dtype", "digest"),
    [
        (Uniform(-0.01, 0.01), "float32", "37a5bc813a7cd2a9"),
        (Normal(0, 1), "float32", "b8a3ed6a3e57c29d"),
        (Normal(0.5, 0.001), "float16", "20b44eadc1c383a0"),
        (Normal(0, 1), "bfloat16", "5328b4b4f8f4b6fc"),
    ],
)
def test_golden_rows_never_change(init, dtype, digest):
    found = rows(Table("golden", None, 37, dtype, init), [*IDS, *range(2, 3000)], seed=2026)
    assert hashlib.sha256(found.tobytes()).hexdigest()[:16] == digest


def test_normal_rows_are_normal_and_independent():
    found = rows(Table("t", None, 50, init=Normal()), np.arange(20_000)).astype(float)
    quantiles = np.quantile(found, [0.00135, 0.158655, 0.5, 0.841345, 0.99865])
    np.testing.assert_allclose(quantiles, [-3, -1, 0, 1, 3], atol=0.03)
    assert np.abs(np.corrcoef(found.T) - np.eye(50)).max() < 0.035
    assert abs(np.mean(found[1:] * found[:-1])) < 0.004


def test_constant_rows():
    assert rows(Table("t", 5, 3, init=Constant(2.5)), [4]).tolist() == [[2.5] * 3]


def test_a_row_depends_on_seed_name_and_id_alone():
    table = Table("a", 100, 8)
    expected = rows(table, [5])
    with Store.create(None, [Table("first", 1, 1), Table("a", None, 8)]) as store:
        assert same_bits(store.read("a", [9, 5])[1:], expected)
    for other in (rows(table, [5], seed=1), rows(Table("b", 100, 8), [5]), rows(table, [6])):
        assert not (other == expected).any()


@pytest.mark.parametrize("init", [Uniform(0, 1), Normal()])
def test_a_shard_agrees_with_the_whole_table(init):
    shard = Table("part", 10, 9, init=init, shard=Shard("whole", row_offset=70, column_offset=5))
    whole = rows(Table("whole", 100, 20, init=init), range(70, 80))
    assert same_bits(rows(shard, range(10)), whole[:, 5:14])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_conversions_match_torch_for_every_value_and_tie(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, dtype))
    wide = np.empty((1, 2**16), np.float32)
    _core.widen(_core.Dtype[dtype], every.view(torch.uint8).numpy()[None], wide)
    np.testing.assert_array_equal(wide[0], every.float())

    finite = every[every.isfinite()].double().sort().values
    ties = torch.cat([(finite[1:] + finite[:-1]) / 2, torch.tensor([65520, -1e38, 3.4e38])]).float()
    inputs = torch.cat([finite.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    narrow = np.empty((1, 2 * len(inputs)), np.uint8)
    _core.narrow(_core.Dtype[dtype], inputs.numpy()[None], narrow)
    assert same_bits(narrow[0], inputs.to(every.dtype).view(torch.uint8))

import json

import numpy as np
import pytest

from ssdtable import Table
from ssdtable.bench.workload import scatter, zipf_ranks

SMALL = ["--table", "a:4000x8", "b:3000x4:float16", "--batch-size", 16, "--bag-size", 2]
SMALL += ["--steps", 3, "--warmup-steps", 2]


def test_bench_prints_a_table_and_leaves_nothing(cli, tmp_path):
    out = cli("bench", tmp_path, *SMALL, "--optimizer", "Adam")
    assert all(text in out for text in ("Tables 148.4 KiB", "Bulk init", "no lookahead", "Adam"))
    assert not list(tmp_path.iterdir())


def test_bench_replays_recorded_ids(cli, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(6000, dtype=np.int32).reshape(2, -1).T % 3000)
    results = json.loads(cli("bench", tmp_path, *SMALL, "--ids", tmp_path / "ids.npy", "--json"))
    found = {k: (v["hit_rate"], v["rows_read_per_step"]) for k, v in results["training"].items()}
    assert found == {"lookahead": (0, 64), "no_lookahead": (0, 64), "cached": (1, 0)}


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.array([3000]), 'id 3000 is out of range for table "b"'),
        (np.ones((4, 3), int), "[n] or [n, 2]"),
        (np.ones(0, int), "not empty"),
        (np.ones(4), "integers"),
        (np.array([{}]), "not a .npy file of ids"),
    ],
)
def test_bad_recorded_ids(cli, tmp_path, ids, message):
    np.save(tmp_path / "ids.npy", ids)
    assert message in cli("bench", tmp_path, *SMALL, "--ids", tmp_path / "ids.npy", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--table", "a:1e15x64"], "of disk"),
        (["--table", "a:anyx64"], "needs a row count"),
        (["--skew", "-1"], "--skew"),
        ([*SMALL, "--cache", "9"], "minimum"),
        ([*SMALL, "--device", "tpu9"], "device"),
    ],
)
def test_bad_bench_arguments(cli, tmp_path, arguments, message):
    assert message in cli("bench", tmp_path, *arguments, status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("skew", [0, 1, 1.05])
def test_ranks_follow_zipfs_law_into_the_far_tail(skew):
    rows = 4_000_000
    expected = np.cumsum(np.arange(1.0, rows + 1) ** -skew)
    ranks = zipf_ranks(np.random.default_rng(0), rows, skew, 200_000)
    for rank in (0, 100, 10**6, 2 * 10**6, rows - 1):
        assert (ranks <= rank).mean() == pytest.approx(expected[rank] / expected[-1], abs=0.004)


@pytest.mark.parametrize("rows", [1, 2, 1000, 1025])
def test_scattering_is_a_permutation(rows):
    ids = scatter(np.arange(rows), Table("t", rows, 1))
    assert sorted(ids) == list(range(rows))
    assert rows < 1000 or np.ptp(ids[:20]) > rows / 2

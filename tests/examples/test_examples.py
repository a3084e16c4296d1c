import gzip
import os
import re
import runpy
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.processes import ROOT, run

DLRM, RATINGS = ROOT / "examples/train_dlrm.py", ROOT / "examples/train_ratings.py"


def numbers(pattern, text):
    return [float(found.replace(",", "")) for found in re.findall(pattern, text)]


def test_the_dlrm_learns_a_generated_log_and_reopens(tmp_path):
    options = ["--samples", "60000", "--small-rows", "5000", "--folder", tmp_path]
    out = run([sys.executable, DLRM, *options]).stdout
    assert "generated, not real data" in out
    assert numbers(r"([\d.]+) TB", out)[0] > 1
    trained, reopened = numbers(r"AUC ([\d.]+)", out)
    assert trained == reopened > 0.7
    assert all(word in out for word in ("samples/s", "Hit rate", "Peak memory"))
    assert not list(tmp_path.iterdir())


def test_real_ratings_train_through_a_cache_of_a_tenth_of_the_rows(real_data):
    out = run([sys.executable, RATINGS, real_data / "ratings/ratings.dat"]).stdout
    assert "90,000 ratings to train, 10,000 to test" in out
    assert numbers(r"test RMSE ([\d.]+)", out)[-1] <= 1.68
    assert numbers(r"held ([\d,]+)", out)[0] <= numbers(r"([\d,]+) trained rows", out)[0] / 10
    assert re.search(r"native engine, (avx512|avx2|baseline) kernels", out)


def test_the_ngram_table_remembers_what_the_dense_part_cannot(tmp_path):
    # Which letter follows "--" depends on the byte before it, which only the table sees.
    words = np.random.default_rng(0).choice([f"{c}--{c.upper()}" for c in "abcdefgh"], 8000)
    (file := tmp_path / "a.txt").write_text("".join(words))
    out = run(
        [sys.executable, ROOT / "examples/train_ngrams.py", file, "--folder", tmp_path]
    ).stdout
    assert "256 GB" in out
    assert 0.7 < numbers(r"([\d.]+) bits a byte", out)[0] < 1  # 0.75 at best, and 1.5 without


def test_torchrecs_dlrm_trains_under_torchrun_and_goes_on_at_another_size(path):
    pytest.importorskip("torchrec")
    script = ROOT / "examples/train_torchrec.py", path, "--steps", "40"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    options = "--local-addr=127.0.0.1", "--nproc-per-node"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    first, second = (run([*torchrun, *options, n, *script], env=environment).stdout for n in "21")
    assert "from step 40" in second
    assert numbers(r"Loss ([\d.]+)", first)[0] > 0.6 > numbers(r"Loss ([\d.]+)", second)[0]


def test_a_click_log_as_it_is_saved(tmp_path):
    read_log = runpy.run_path(DLRM)["read_log"]
    line = "\t".join(["1", "", "-2", *["7"] * 11, "FFFFFFFF", *["0a"] * 24, ""])
    file = tmp_path / "day.TSV.GZ"
    file.write_bytes(gzip.compress(("\ufeff" + f"{line}\r\n\r\n" * 30).encode()))
    log = read_log(file, 25)
    assert log.labels.tolist() == [1] * 25
    assert log.integers[24].tolist() == [0, -2, *[7] * 11]
    assert log.ids[24].tolist() == [2**32 - 1, *[10] * 24, -1]
    for bad, message in ((line.replace("\t", ","), "1 tab"), (line.replace("0a", "zz"), "'zz'")):
        (tmp_path / "bad").write_text(f"{line}\n{bad}\n")
        with pytest.raises(ValueError, match=f"line 2: .*{message}"):
            read_log(tmp_path / "bad", 25)


@pytest.mark.parametrize(
    ("header", "separator"), [("", "::"), ("", "\t"), ("\ufeffuserId,movieId,rating,time\r\n", ",")]
)
def test_ratings_as_they_are_saved(tmp_path, header, separator):
    read_ratings = runpy.run_path(RATINGS)["read_ratings"]
    lines = [separator.join([str(n), "0104257", "3.5", str(99 - n)]) for n in range(12)]
    file = tmp_path / "ratings"
    file.write_text(header + " \r\n".join(lines) + "\n\n")
    expected = [(n, 104257, 3.5, 99 - n) for n in reversed(range(12))]
    np.testing.assert_equal(read_ratings(file).tolist(), expected)
    for bad in ("1;2;3,5;4", "1;51;3,5", "1,2,1e39,4", "userId,movieId,timestamp,rating"):
        file.write_text(bad)
        with pytest.raises(ValueError, match=f"line 1 is '{bad}'"):
            read_ratings(file)


def test_the_daily_job_recommends_as_well_as_torch(tmp_path, monkeypatch, capsys):
    # Each of 8 kinds of household buys its own 10 products, and a few that nobody buys again.
    random, count = np.random.default_rng(0), 6000
    households = random.integers(80, size=count)
    products = households % 8 * 10 + random.integers(10, size=count)
    products[::20] = 1000 + np.arange(count // 20)
    times = np.repeat(np.arange(4), count // 4).astype("datetime64[D]").astype("datetime64[s]")
    columns = {"household_id": households, "product_id": products, "transaction_timestamp": times}
    pq.write_table(pa.table(columns), file := tmp_path / "purchases.parquet")
    options = [str(file), "--compare", "--max-rows", "160", "--folder", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["daily_job.py", *options])
    runpy.run_path(str(ROOT / "examples/daily_job.py"), run_name="__main__")
    ours, theirs = numbers(r"recall@20 ([\d.]+)", out := capsys.readouterr().out)
    assert ours == pytest.approx(theirs, abs=0.03)
    assert ours > 0.85
    assert numbers(r"(\d+) rows expired", out) == [80 + 300 - 160]

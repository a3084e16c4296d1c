import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import ssdtable
from ssdtable.cli import main
from ssdtable.optim import RowwiseAdagrad

IDS = np.random.default_rng(0).zipf(1.2, (6000, 2)) % 10**6


@pytest.fixture
def plan(cli):
    return lambda *given: json.loads(cli("plan", *given, "--dim", 8, "--batch-size", 100, "--json"))


@pytest.mark.parametrize("depth", [0, 8])
def test_it_predicts_real_training(depth, plan, tmp_path):
    np.save(file := tmp_path / "ids.npy", IDS)
    sizes = plan(file, "--lookahead", depth, "--steps-per-second", 2, "--write-ratio", 3)["sizes"]
    assert sizes[-1]["reads_per_step"] == sizes[-1]["writes_per_step"] == 0
    tables = [ssdtable.Table(name, None, 8) for name in "ab"]
    batches = [
        (torch.from_numpy(part.T.flatten()), torch.arange(201)) for part in np.split(IDS, 60)
    ]
    for size in sizes[::3]:
        with ssdtable.EmbeddingTables(
            tables, cache=size["cache_bytes"], optimizer=RowwiseAdagrad(), fused=True
        ) as module:
            for batch in module.lookahead(batches) if depth else batches:
                module(*batch).sum().backward()
            stats = module.stats()
        assert stats.capacity_rows == size["rows"]
        assert stats.hit_rate == pytest.approx(size["hit_rate"], abs=0.02)
        assert stats.rows_read / 60 == pytest.approx(size["reads_per_step"], rel=0.1, abs=1)
        assert stats.rows_written / 60 == pytest.approx(size["writes_per_step"], rel=0.1, abs=1)
        row_bytes = 8 * 4 + 4 + 4  # the write ratio already counts keys and padding
        daily = size["writes_per_step"] * row_bytes * 6 * 86400
        assert size["ssd_bytes_per_day"] == pytest.approx(daily)


def test_every_kind_of_file_gives_the_same_plan(plan, tmp_path):
    np.save(tmp_path / "ids.npy", ids := IDS[:900])
    columns = {"user": ids[:, 0], "price": ids[:, 0] / 2, "item": [[f"i{n}"] for n in ids[:, 1]]}
    columns |= {"__index_level_0__": np.arange(900), "place": [{"x": 1}] * 900}
    pq.write_table(pa.table(columns), tmp_path / "ids.parquet")
    lines = {
        "ids.csv": ["\ufeffuser;price;item", *(f"{a};0,5;i{b}" for a, b in ids)],
        "bare.tsv": [f"{a}\t{b}" for a, b in ids],
        "day_0": [
            "\t".join(["1", *["7"] * 13, f"{a:08x}", f"{b:08x}", *[""] * 24]) for a, b in ids
        ],
        "text.tsv": ["user\titem", *(f"u{a}\ti{b}" for a, b in ids)],
        "spaced.txt": [f"{a} {b}" for a, b in ids],
        "ratings.dat": [f"{a}::{b}::4.5" for a, b in ids],
        "pandas.csv": [",user,items", *(f'{n},{a},"[{b}]"' for n, (a, b) in enumerate(ids))],
        "frame.csv": [",0,1", *(f"{n},{a},{b}" for n, (a, b) in enumerate(ids))],
        "test.csv": [
            ",".join([*(f"I{n}" for n in range(13)), *(f"C{n}" for n in range(26))]),
            *(",".join([*["7"] * 13, f"{a:08x}", f"{b:08x}", *[""] * 24]) for a, b in ids),
        ],
    }
    for name, text in lines.items():
        (tmp_path / name).write_text("\r\n".join(text) + "\r\n\r\n")
    options = "--cache", "30KiB", "60KiB"
    expected = [size["hit_rate"] for size in plan(tmp_path / "ids.npy", *options)["sizes"]]
    for name in ("ids.parquet", *lines):
        found = [size["hit_rate"] for size in plan(tmp_path / name, *options)["sizes"]]
        assert found == pytest.approx(expected, abs=0.005), name
    assert plan(tmp_path / "ids.csv")["left_out"] == ["price"]
    chosen = plan(tmp_path / "ids.csv", "--columns", "item", "--samples", 500)
    assert (chosen["columns"], chosen["distinct"]) == (["item"], len(set(ids[:500, 1])))


@pytest.mark.parametrize("text", ["[1, 2]\n[2, 3]\n[1, 3]\n", "1 2 3\n1\n2 3\n"])
def test_a_line_may_be_a_bag(text, plan, tmp_path):
    (file := tmp_path / "ids.txt").write_text(text)
    found = plan(file)
    assert (found["columns"], found["samples"], found["distinct"]) == (["0"], 3, 3)


@pytest.mark.parametrize("title", ["sep=,\n", "Clicks,\n,\n", "Clicks\nMarch\n\n"])
def test_titles_are_neither_names_nor_ids(title, plan, tmp_path):
    (file := tmp_path / "ids.csv").write_text(title + "user,item\n1,7\n2,7\n1,8\n3,8\n")
    found = plan(file)
    assert (found["columns"], found["samples"], found["distinct"]) == (["user", "item"], 4, 5)


def test_it_recommends_io_memory(plan, cli, tmp_path):
    np.save(file := tmp_path / "ids.npy", IDS[:200])
    assert plan(file)["io_memory"] == 256 << 20
    assert plan(file, "--stored-rows", 10**9)["io_memory"] == 4 << 30
    assert 'io_memory="4096MiB"' in cli("plan", file, "--dim", 8, "--stored-rows", 10**9)
    assert "at least 1" in cli("plan", file, "--dim", 8, "--stored-rows", 0, status=1)


def test_it_prints_and_plots(cli, tmp_path):
    np.save(file := tmp_path / "ids.npy", IDS[:, 0])
    assert "SSD writes/day" in cli("plan", file, "--dim", 8, "--plot", tmp_path / "out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "the minimum is" in cli("plan", file, "--dim", 8, "--cache", "1KiB", status=1)
    np.save(file, IDS / 2)
    assert "integers" in cli("plan", file, "--dim", 8, status=1)
    for text, message in (
        ("", "empty|no rows"),
        ('{"a": 1, "b": 2}', "not a table"),
        ("1,2\n3,4\n5", "line 3"),
    ):
        (file := tmp_path / "ids.csv").write_text(text)
        assert re.search(message, cli("plan", file, "--dim", 8, status=1))


def test_stats_as_scalars_and_stages_in_a_profile():
    with ssdtable.EmbeddingBag(9, 2, optimizer=RowwiseAdagrad()) as bag:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for ids in bag.lookahead([torch.tensor([[1, 1]])]):
                bag(ids).sum().backward()
                bag.optimizer.step()
        scalars = bag.stats().scalars("bag/")
    assert (scalars["bag/lookups"], {type(value) for value in scalars.values()}) == (2, {float})
    stages = {event.name[10:] for event in profile.events() if event.name.startswith("ssdtable::")}
    assert stages == {"plan", "prefetch", "stage", "read", "pool", "backward", "update"}


@pytest.mark.parametrize("name", ["log.tsv", "log.parquet"])
@pytest.mark.parametrize(("between", "prefix"), [(" ", "N"), ("|", ""), (",", ""), ("|", "a b")])
def test_a_cell_may_join_a_bag(name, between, prefix, plan, tmp_path):
    bags = [between.join(f"{prefix}{n + k}" for k in range(n % 4 + 1)) for n in range(12)]
    if name == "log.tsv":
        (tmp_path / name).write_text("user\tseen\n" + "".join(f"7\t{bag}\n" for bag in bags))
    else:
        pq.write_table(pa.table({"user": [7] * 12, "seen": bags}), tmp_path / name)
    found = plan(tmp_path / name)
    assert (found["bags"], found["samples"], found["distinct"]) == (["seen"], 12, 1 + 15)
    whole = plan(tmp_path / name, "--bag-columns", "none", "--columns", "seen")
    assert (whole["bags"], whole["distinct"]) == ([], 12)


def test_words_are_one_id_unless_they_are_said_to_be_a_bag(plan, capsys, tmp_path):
    (file := tmp_path / "log.csv").write_text("u1,red green\nu2,red blue\nu1,red\n")
    assert main(["plan", str(file), "--dim", "8", "--no-header"]) == 0
    out, err = capsys.readouterr()
    assert "3 samples in 1 steps, with 5 distinct rows" in out
    assert "pass --bag-columns 1" in err
    assert plan(file, "--no-header", "--bag-columns", 1, "--columns", 1)["distinct"] == 3

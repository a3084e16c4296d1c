import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from ssdtable import Store, Table
from ssdtable.cli.table_spec import parse_table
from tests.support.stores import same_bits, stored


def test_init_writes_the_rows_of_its_seed(cli, path):
    out = cli(
        "init", path, "--table", "a:100x8", "b:9x2:float16", "--table", "c:anyx4", "--seed", 7
    )
    assert "Wrote 109 rows (3.2 KiB)" in out
    tables = [Table("a", 100, 8), Table("b", 9, 2, "float16"), Table("c", None, 4)]
    with Store.open(path) as store, Store.create(None, tables, seed=7) as lazy:
        assert list(store.tables.values()) == tables
        for table in tables[:2]:
            assert same_bits(stored(store, table.name)[1], lazy.read(table.name, range(table.rows)))


def test_lazy_writes_no_rows_and_info_describes_the_store(cli, path):
    cli("init", path, "--table", "vast:1e12x128", "--lazy")
    cli("init", path, "--table", "[bold]:smile::5x2")
    info = json.loads(cli("info", path, "--json", "--count"))
    assert (info["format"], info["seed"], info["snapshots"]) == (1, 0, [])
    assert [(t["name"], t["rows"], t["dim"], t["stored_rows"]) for t in info["tables"]] == [
        ("vast", 10**12, 128, 0),
        ("[bold]:smile:", 5, 2, 5),
    ]
    with Store.open(path):  # beside a writer
        lines = [" ".join(line.split()) for line in cli("info", path).splitlines()]
    assert "vast 1,000,000,000,000 128 float32 465.7 TiB 0 - 0" in lines
    assert "[bold]:smile: 5 2 float32 40 B yes - 0" in lines


def test_running_init_again_keeps_trained_rows(cli, path):
    cli("init", path, "--table", "a:5x2")
    with Store.open(path) as store:
        store.write("a", [1], [[7, 7]])
    assert "--overwrite" in cli("init", path, "--table", "new:1x1", "a:5x2", status=1)
    assert "dim=2, not 3" in cli("init", path, "--table", "a:5x3", status=1)
    assert "another seed" in cli("init", path, "--table", "a:5x2", "--lazy", "--seed", 1, status=1)
    with Store.open(path) as store:
        assert (list(store.tables), store.read("a", 1).tolist()) == (["a"], [7, 7])
    cli("init", path, "--table", "a:5x2", "--overwrite")
    with Store.open(path) as store:
        assert abs(store.read("a", 1)).max() <= 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a"], "NAME:ROWSxDIM"),
        (["a:1,5x4"], "NAME:ROWSxDIM"),
        (["a:1.25e1x4"], "whole number"),
        (["a:0x4"], "at least 1"),
        (["a:5x4:int16"], "dtype is 'int16'"),
        (["a:5x4:int8"], "cannot be int8; make it of floats, and publish it"),
        (["a:5x4", "a:5x4"], "two tables"),
        (["a:1e15x128"], "--lazy"),
        (["a:5x4", "--chunk-bytes", "big"], "not a size"),
        (["a:5x4", "--chunk-bytes", "1"], "minimum"),
        (["a:5x4", "--seed", 2**64], "seed"),
    ],
)
def test_a_bad_init_is_one_line_and_makes_no_store(cli, path, arguments, message):
    assert message in cli("init", path, "--table", *arguments, status=1)
    assert not path.exists()


def test_info_on_no_store(cli, path):
    assert "no store" in cli("info", path, status=1)


@pytest.mark.parametrize(
    "spec", ["a:1_000x8", "a:1,000X8", "a:1e3 x 8:FLOAT32 ", "a:1000\N{MULTIPLICATION SIGN}8"]
)
def test_a_table_as_people_type_it(spec):
    assert parse_table(spec) == Table("a", 1000, 8)


def test_a_terminal_gets_a_bar_with_bytes_rate_and_time_left(path):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "ssdtable", "init", path, "--table", "a:131072x128"]
    shown = b""
    with subprocess.Popen(arguments, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with suppress(OSError):  # the terminal closes with the process
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    for part in (b"64.0/64.0 MiB", b"B/s", b"0:00:00"):
        assert part in shown

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from ssdtable import Store, Table
from ssdtable.cli import main


@pytest.fixture(autouse=True)
def _store(path):
    with Store.create(path, [Table("t", 5000, 8)]) as store:
        store.bulk_load("t", np.ones((5000, 8)))
        store.snapshot("[old]", {"loss": float("nan")})
        store.write("t", range(5000), np.full((5000, 8), 2))


def first(path):
    with Store.open(path, read_only=True) as store:
        return store.read("t", 0)[0]


def test_snapshot_commands(cli, path, tmp_path):
    cli("snapshot", path, "create", "new")
    cli("snapshot", path, "restore", "[old]")
    cli("snapshot", path, "copy", "new", tmp_path / "copy")
    assert (first(path), first(tmp_path / "copy")) == (1, 2)
    assert "[old]" in cli("snapshot", path, "list")
    cli("snapshot", path, "delete", "new")
    (listed,) = json.loads(cli("snapshot", path, "list", "--json"))
    assert (listed["name"], listed["meta"]) == ("[old]", {"loss": None})
    assert "no snapshot" in cli("snapshot", path, "restore", "new", status=1)
    assert "already" in cli("snapshot", path, "create", "[old]", status=1)
    assert "no store" in cli("snapshot", tmp_path, "delete", "x", status=1)


def test_compact_drops_outdated_rows_and_info_shows_what_a_snapshot_holds(cli, path):
    before = json.loads(cli("info", path, "--json"))
    assert "Snapshots keep" in cli("compact", path)
    after = json.loads(cli("info", path, "--json"))
    assert after["disk_bytes"] < 0.6 * before["disk_bytes"]
    assert before["snapshots"][0]["unshared_bytes"] < 20_000
    assert after["snapshots"][0]["unshared_bytes"] > 5000 * 32
    assert first(path) == 2


def test_compact_expires_rows_and_export_lists_them(cli, path, tmp_path):
    cli("snapshot", path, "create", "new")
    assert "Expired 0 rows" in cli("compact", path, "--older-than", "1d", "--table", "t")
    assert 'never trained needs --table: "t"' in cli("compact", path, "--max-rows", 1)
    assert "--older-than is '30'" in cli("compact", path, "--older-than", 30, status=1)
    assert "--max-rows is 0" in cli("compact", path, "--max-rows", 0, status=1)
    assert "add --expire-after" in cli("compact", path, "--table", "t", status=1)
    assert 'no table "u"' in cli("compact", path, "--table", "u", "--max-rows", 1, status=1)
    assert "Expired 2 rows" in cli("compact", path, "--max-rows", 4998, "--table", "t")
    export = "export", path, tmp_path / "changes.parquet", "--table", "t", "--since"
    assert "Exported 5,000 rows" in cli(*export, "[old]", "--snapshot", "new")
    cli(*export, "new")
    expected = {"id": [4998, 4999], "vector": [None, None], "deleted": [True, True]}
    assert pq.read_table(tmp_path / "changes.parquet").to_pydict() == expected
    assert "Expired 4,998 rows" in cli("compact", path, "--older-than", "0.001s", "--table", "t")


def test_verify_names_the_damage_and_the_whole_snapshots(cli, capsys, path):
    cli("snapshot", path, "create", "new")
    assert cli("verify", path).count("is whole") == 3
    file = max(path.glob("commits/*/rocksdb/*.sst"))
    with file.open("r+b") as opened:
        opened.seek(9000)
        opened.write(b"!")
    assert main(["verify", str(path)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "The last commit is damaged:"
    assert lines[1].startswith(f"  {file} fails its checksums")
    assert lines[2:4] == ['Snapshot "[old]" is whole.', 'Snapshot "new" is damaged:']
    cli("snapshot", path, "restore", "[old]")
    cli("snapshot", path, "delete", "new")
    assert cli("verify", path).count("is whole") == 2

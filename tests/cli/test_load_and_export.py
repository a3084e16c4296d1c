import json
import re
import shutil

import numpy as np

from ssdtable import Store, Table
from ssdtable.cli import main
from tests.support.files import ROWS, word2vec
from tests.support.processes import run_python
from tests.support.stores import same_bits


def test_load_get_and_export(cli, path, tmp_path):
    (file := tmp_path / "a.vec").write_bytes(b"3 2\nking 0.5 1\n2 -3 1e-7\nnew york 0 4\n")
    last = cli("load", path, file, "--table", "t").splitlines()[-1]
    assert re.fullmatch(r"Loaded 3 rows \(24 B\) in [\d.]+ s, .*/s\.", last)
    get = "get", path, "--table", "t"
    assert cli(*get, "new york", 2, 0) == "new york 0 4\n2 -3 1e-07\nking 0.5 1\n"
    assert json.loads(cli(*get, 2, "--ids", "--json")) == [
        {"id": 2, "token": "new york", "row": [0, 4]}
    ]
    assert "no token 'queen'" in cli(*get, "queen", status=1)
    assert "for ids, pass --ids" in cli(*get, 1, status=1)
    assert "out of range" in cli(*get, -1, status=1)

    cli("snapshot", path, "create", "first")
    np.save(other := tmp_path / "b.npy", ROWS[:3, :2])
    assert "--overwrite" in cli("load", path, other, "--table", "t", status=1)
    cli("load", path, other, "--table", "t", "--overwrite")
    assert "has no tokens" in cli(*get, "king", status=1)
    cli("export", path, out := tmp_path / "out", "--table", "t", "--format", "npy")
    assert same_bits(np.load(out), ROWS[:3, :2])
    cli("export", path, out, "--table", "t", "--format", "word2vec", "--snapshot", "first")
    assert out.read_bytes() == file.read_bytes().replace(b"e-7", b"e-07")


def test_a_failed_load_leaves_no_new_store(cli, path, tmp_path):
    (file := tmp_path / "a\nb.vec").write_bytes(word2vec()[:-40])
    assert "line 31" in cli("load", path, file, "--table", "t", status=1)
    assert not path.exists()


def test_free_disk_is_checked_first(cli, path, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", ROWS)
    (tmp_path / "a.vec").write_bytes(word2vec())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**6, 0, 500))
    for name in ("a.npy", "a.vec"):
        assert "has 500 B free" in cli("load", path, tmp_path / name, "--table", "t", status=1)


def test_loading_does_not_import_torch(path, tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    code = """
        import sys
        from ssdtable.cli import main
        print([main(["load", *sys.argv[1:], "--table", "t"]), int("torch" in sys.modules)])
    """
    assert run_python(code, path, tmp_path / "a.npy") == [0, 0]


def test_a_dry_run_prints_the_layout_and_writes_nothing(cli, path, tmp_path):
    lines = [f'{n + 7},"a, b",{" ".join([f"{n}.5"] * 9)}\n' for n in range(6)]
    (file := tmp_path / "a.csv").write_text("".join(["id,title,v\n", *lines]))
    assert cli("load", path, file, "--table", "t", "--dry-run").splitlines() == [
        'Read column "v", with ids from "id".',
        'Left out: column "title".',
        "The rows have ids, at dim 9. A new table would hold them in float32:",
        *(f"{n + 7}{f' {n}.5' * 8} ..." for n in range(5)),
        "Nothing was written.",
    ]
    file.write_text("".join(f"note {n}," for n in range(20)) + "v\n" + "a," * 20 + "[0.5]\n")
    assert '"note 19".' in cli("load", path, file, "--table", "t", "--dry-run", "--id-column", 0)
    np.save(file := tmp_path / "a.npy", np.array([[1, 2], [3, 4]], "f2"))
    dry = "load", path, file, "--table", "t", "--dry-run", "--in-place"
    assert "in float16:\n0 1 2\n1 3 4\nNothing" in cli(*dry)
    assert "--merge means nothing" in cli(*dry, "--merge", status=1)
    assert not path.exists()


def test_warnings_name_flags_that_a_shell_can_take(capsys, path, tmp_path):
    (file := tmp_path / "a.csv").write_text("my $key,v\n7,[0.5]\n7,[1.5]\n8,[2.5]\n")
    load = ["load", str(path), str(file), "--table", "t", "--overwrite"]
    assert main(load) == 0
    out, err = capsys.readouterr()
    assert 'Left out: column "my $key".' in out
    assert re.fullmatch(r"ssdtable: warning: .* --id-column 'my \$key' or --id-column none\n", err)
    assert main([*load, "--table", "u", "--id-column", "my $key"]) == 0
    assert "Repeated ids: 1." in capsys.readouterr().out


def test_control_characters_do_not_reach_the_terminal(cli, path):
    tokens = ["\x1b[31mred", "a\nb", "\x9b2J", b"\x9b2J", "caf\u00e9\u00a0"]
    with Store.create(path, [Table("t", None, 1)]) as store:
        store.bulk_load("t", (tokens, np.ones((5, 1))))
    shown = "\\x1b[31mred 1\na\\nb 1\n\\x9b2J 1\n\\x9b2J 1\ncaf\u00e9\u00a0 1\n"
    assert cli("get", path, "--table", "t", *range(5)) == shown

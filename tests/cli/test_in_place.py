import json

from safetensors.torch import load_file

from ssdtable import Store
from tests.support.checkpoints import DIM, PATTERN, ROWS, save_checkpoint
from tests.support.stores import same_bits, stored


def test_a_table_is_made_in_place_moved_exported_and_copied_in(cli, path, tmp_path):
    rows, table = save_checkpoint(folder := tmp_path / "model", "bfloat16"), ("--table", "t")
    load = "load", path, folder, *table, "--tensor", PATTERN
    assert "--merge means nothing" in cli(*load, "--in-place", "--merge", status=1)
    assert f"has {ROWS} rows, at dim {DIM} in bfloat16" in cli(*load, "--in-place")
    for flags in ((), ("--in-place",)):
        assert "has rows in files" in cli(*load, *flags, status=1)
    assert json.loads(cli("info", path, "--json"))["tables"][0]["stored_rows"] == 0
    assert "no checksums" in cli("verify", path)

    moved, out = folder.rename(tmp_path / "moved"), tmp_path / "out.safetensors"
    export = "export", path, out, *table, "--tensor", "embed.weight"
    assert "model-0.safetensors, which is missing" in cli(*export, status=1)
    cli(*export, "--init-files", moved)
    assert same_bits(load_file(out)["embed.weight"].float(), rows)
    assert "--tensor means nothing for the npy" in cli(*export, "--format", "npy", status=1)
    assert "is missing" in cli("relocate", path, tmp_path, status=1)
    assert str(moved) in cli("relocate", path, moved)
    assert f"{moved}/model-0.safetensors and 2 more" in cli("info", path)

    rows = save_checkpoint(folder, "bfloat16", seed=1)
    with Store.open(path) as store:
        store.write("t", [0], rows[:1] + 1)
    cli(*load, "--in-place", "--overwrite")
    cli("init", path, "--table", f"t:{ROWS}x{DIM}:bfloat16")
    assert "starts from files" in cli("relocate", path, moved, status=1)
    with Store.open(path) as store:
        assert same_bits(stored(store, "t")[1], rows)

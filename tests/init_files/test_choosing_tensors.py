"""Which tensors `FromFiles` and `load` take, and in which order."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from ssdtable import FromFiles, Store, Table, formats
from ssdtable.errors import BadFileError, Error
from tests.support.checkpoints import PATTERN, ROWS
from tests.support.stores import same_bits, stored

ONES = np.ones((4, 3), "f4")


def rows_of(init):
    with Store.create(None, [Table("t", *init.shape, init=init)]) as store:
        return store.read("t", range(init.shape[0]))


def test_every_way_to_name_the_same_tensors(rows, init, folder, tmp_path):
    (cache := tmp_path / "snapshot").mkdir()
    for n, file in enumerate(list(folder.iterdir())):
        (cache / file.name).symlink_to(file.rename(tmp_path / f"blob{n}"))
    files = sorted(cache.glob("*.safetensors"), reverse=True)
    names = [PATTERN.replace("*", str(n)) for n in range(12)]
    for paths in (cache, cache / "model.safetensors.index.json", files):
        assert FromFiles(paths, PATTERN) == FromFiles(paths, names) == init
    assert {path.parent for path in FromFiles(cache, PATTERN).paths} == {cache}
    assert same_bits(rows_of(FromFiles(cache, names[1::-1])), rows[[3, 0, 1, 2]])
    with pytest.raises(BadFileError, match=r'between "table.shard_1.weight" and "table.shard_3'):
        FromFiles(files[1:], PATTERN)
    files[0].unlink()  # the index says that this tensor is in another file
    assert same_bits(rows_of(FromFiles(cache, names[0])), rows[:3])


def test_files_with_one_array_each_are_joined_in_order(tmp_path):
    for n in (10, 9):
        np.save(tmp_path / f"part{n}.npy", ONES * n)
    assert rows_of(FromFiles(tmp_path))[::4, 0].tolist() == [9, 10]
    for n in (1, 2):
        save_file({"w": ONES * n, "bias": ONES[0]}, tmp_path / f"{n}.safetensors")
    for tensor in (None, "w"):
        init = FromFiles([tmp_path / "2.safetensors", tmp_path / "1.safetensors"], tensor)
        assert rows_of(init)[::4, 0].tolist() == [2, 1]


def test_a_load_takes_a_pattern_too(rows, folder, path):
    with Store.create(path) as store:
        loaded = formats.load(store, "t", sorted(folder.glob("*.safetensors")), tensor=PATTERN)
        assert same_bits(stored(store, "t")[1], rows)
    assert loaded.rows == ROWS
    assert loaded.note == '12 tensors, from "table.shard_0.weight" to "table.shard_11.weight"'


def test_what_cannot_be_read_in_place_is_refused_by_name(tmp_path):
    arrays = {
        "must be 2-D": ONES[0],
        "no rows": ONES[:0],
        "is of float64": ONES.astype("f8"),
        "is of >f4": ONES.astype(">f4"),
        "stored by column": np.asfortranarray(ONES),
    }
    file = tmp_path / "a.npy"
    for message, array in arrays.items():
        np.save(file, array)
        with pytest.raises(BadFileError, match=f"a.npy: .*{message}"):
            FromFiles(file)
    np.save(file, ONES)
    for message, data in {
        "has 176 bytes, and it has 175": file.read_bytes()[:-1],
        "has 176 bytes, and it has 177": file.read_bytes() + b"0",
        "claims 4294967295 bytes": b"\x93NUMPY\2\0\xff\xff\xff\xff",
        "of another format": b"PK\3\4" + bytes(60),
    }.items():
        file.write_bytes(data)
        with pytest.raises(BadFileError, match=f"a.npy: .*{message}"):
            FromFiles(file)


def test_a_wrong_choice_says_what_there_is(tmp_path):
    tensors = {"a1": ONES, "a2": ONES[:, :2].copy(), "b1": ONES.astype("f2"), "bias": ONES[0]}
    save_file(tensors, file := tmp_path / "a.safetensors")
    for paths, tensor, message in (
        (file, None, r"several 2-D tensors.* a1 \(4, 3\)"),
        (file, "c*", r'no tensor "c\*"'),
        (file, ["a1", "c"], 'no tensor "c"'),
        (file, "a*", '"a2" has rows of 2 values of float32, and tensor "a1" of 3'),
        (file, "*1", '"b1" has rows of 3 values of float16'),
        (file, "b*", '"bias" has shape'),
        ([file, file], "a1*", "is in both"),
        (file, ["a1", "a1"], "twice"),
        (file, [], "must be a name, a pattern or a list"),
        ([], None, "no file was given"),
        (7, None, "paths must be a path"),
        (tmp_path / "gone", None, "No such file.*gone"),
    ):
        with pytest.raises(Error, match=message):
            FromFiles(paths, tensor)

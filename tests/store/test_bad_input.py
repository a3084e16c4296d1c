"""Each mistake gets an error that names its cause, and changes nothing."""

import numpy as np
import pytest

import ssdtable
from ssdtable import Normal, Store, Table, Uniform
from ssdtable._sizes import parse_size
from tests.support.stores import compaction_is_on, stored

ROW = np.ones((1, 4))


def expect(builtin, message, call):
    with pytest.raises(builtin, match=message) as caught:
        call()
    assert isinstance(caught.value, ssdtable.Error)


@pytest.mark.parametrize(
    ("builtin", "message", "call"),
    [
        (IndexError, r'id 10 .* table "t" \(10 rows\)', lambda s: s.read("t", [10])),
        (RuntimeError, "id -1 ", lambda s: s.write("t", [0, -1], np.ones((2, 4)))),
        (IndexError, "id 10 ", lambda s: s.delete("t", [3, 10])),
        (IndexError, "does not fit int64", lambda s: s.read("any", np.array([2**63], "u8"))),
        (TypeError, "fit int64", lambda s: s.read("any", [2**70])),
        (TypeError, "integers.*float64", lambda s: s.read("t", [1.0])),
        (TypeError, "integers.*bool", lambda s: s.read("t", [True])),
        (ValueError, "cannot be read as an array", lambda s: s.read("t", [[1], [1, 2]])),
        (KeyError, 'no table "x".*"t", "any"', lambda s: s.read("x", [1])),
        (KeyError, "no table", lambda s: s.scan(["t"])),
        (ValueError, r"shape \(1, 4\).*\(2, 4\)", lambda s: s.write("t", [1, 2], ROW)),
        (TypeError, "real numbers", lambda s: s.write("t", [1], ROW * 1j)),
        (ValueError, "row 1 .* nan in column 0", lambda s: s.write("t", [1], ROW * np.nan)),
        (ValueError, "finite float16", lambda s: s.write("t", [1], ROW * 70_000)),
        (TypeError, "JSON", lambda s: s.commit(meta={"when": object()})),
        (TypeError, "must be a dict", lambda s: s.commit(meta=[1])),
        (ValueError, "cannot shrink", lambda s: s.grow("t", 9)),
        (ValueError, "cannot shrink", lambda s: s.grow("any", 9)),
        (ValueError, "already has", lambda s: s.add_table(Table("t", 1, 1))),
        (ValueError, "unbounded", lambda s: s.bulk_init("any")),
        (ValueError, "has stored rows.*overwrite=True", lambda s: s.bulk_init("t")),
        (OSError, "needs .* of disk", lambda s: s.bulk_init("vast")),
        (ValueError, r"minimum is \d+ bytes", lambda s: s.bulk_init("t", chunk_bytes=9)),
        (ValueError, r"minimum is \d+ bytes", lambda s: s.bulk_load("t", ROW, chunk_bytes=9)),
        (TypeError, "progress", lambda s: s.bulk_load("t", ROW, progress=True)),
        (ValueError, "11 rows.*only 10", lambda s: s.bulk_load("t", np.ones((11, 4)))),
        (ValueError, "dim 4", lambda s: s.bulk_load("t", np.ones((2, 5)))),
        (ValueError, "dim 4", lambda s: s.bulk_load("t", np.ones(4))),
        (TypeError, "not str", lambda s: s.bulk_load("t", "rows.npy")),
        (TypeError, "pair", lambda s: s.bulk_load("t", [ROW])),
        (IndexError, "id 10 ", lambda s: s.bulk_load("t", [([1], ROW), ([10], ROW)])),
    ],
)
def test_a_bad_call(builtin, message, call):
    tables = [Table("t", 10, 4, "float16"), Table("any", None, 4), Table("vast", 10**17, 4)]
    with Store.create(None, tables) as store:
        store.write("t", [3], ROW * 3)
        expect(builtin, message, lambda: call(store))
        ids, rows = stored(store, "t")
        assert (ids.tolist(), rows.tolist()) == ([3], [[3] * 4])
        assert (list(store.tables.values()), store.meta) == (tables, {})
        assert compaction_is_on(store)
        store.commit()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ('rows of table "t" is 0', lambda: Table("t", 0, 4)),
        ("rows .* integer, not 1000.0", lambda: Table("t", 1e3, 4)),
        ("rows .* at most", lambda: Table("t", 2**63, 4)),
        ("dim .* is -1", lambda: Table("t", 1, -1)),
        ("dim .* at most 65536", lambda: Table("t", 1, 10**9)),
        ("dtype is 'int16'", lambda: Table("t", 1, 1, "int16")),
        ("cannot be int8.*publish", lambda: Store.create(None, [Table("t", 1, 1, "int8")])),
        ("cannot name a table", lambda: Table("", 1, 1)),
        ("cannot name a table", lambda: Table("a\nb", 1, 1)),
        ("must be Uniform, Normal, Constant or FromFiles", lambda: Table("t", 1, 1, init=0.1)),
        ("overflows float16", lambda: Table("t", 1, 1, "float16", Normal(0, 20_000))),
        ("high is 0", lambda: Uniform(1, 0)),
        ("std is -1", lambda: Normal(0, -1)),
        ("mean is nan", lambda: Normal(float("nan"))),
    ],
)
def test_a_bad_table(message, call):
    expect(ValueError, message, call)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("two tables are named", {"tables": [Table("t", 1, 1)] * 2}),
        ("list of Table", {"tables": [("t", 1, 1)]}),
        ("seed must be an integer", {"seed": "one"}),
        ("engine is 'lmdb'", {"engine": "lmdb"}),
        (r"io_memory .* minimum is 8388608 bytes", {"io_memory": "1MiB"}),
        ("io_threads is 0", {"io_threads": 0}),
    ],
)
def test_a_bad_creation_makes_no_folder(path, message, options):
    expect(ValueError, message, lambda: Store.create(path, **options))
    assert not path.exists()


def test_bad_paths(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    file = tmp_path / "thesis.tex"
    expect(FileExistsError, "other files, such as thesis.tex", lambda: Store.create(tmp_path))
    expect(FileExistsError, "is a file", lambda: Store.create(file))
    expect(OSError, "thesis.tex", lambda: Store.create(file / "below"))
    expect(OSError, "too long", lambda: Store.create(tmp_path / ("x" * 300)))
    for read_only in (False, True):
        expect(FileNotFoundError, "is not a store", lambda r=read_only: Store.open(tmp_path, r))
        expect(FileNotFoundError, "is not a store", lambda r=read_only: Store.open(file, r))
    expect(FileNotFoundError, "does not exist", lambda: Store.open(tmp_path / "absent"))
    expect(ValueError, "cannot name a folder", lambda: Store.create(""))
    expect(ValueError, "cannot name a folder", lambda: Store.create("a\0b"))
    expect(TypeError, "path must be", lambda: Store.open(7))
    assert [(entry, entry.read_text()) for entry in tmp_path.iterdir()] == [(file, "mine")]


def test_creating_twice_keeps_the_first(path):
    Store.create(path, [Table("first", 1, 1)]).close()
    expect(FileExistsError, "Store.open", lambda: Store.create(path, [Table("second", 1, 1)]))
    with Store.open(path) as store:
        assert list(store.tables) == ["first"]


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (5, 5),
        ("5", 5),
        ("512MiB", 2**29),
        ("2GB", 2 * 10**9),
        (" 1.5 gib ", 3 * 2**29),
        ("1k", 1000),
    ],
)
def test_sizes(size, count):
    assert parse_size("cache", size) == count


@pytest.mark.parametrize(
    "size", ["", "lots", "12 monkeys", "-1MB", "1,5GB", -1, 0, 1e9, True, None]
)
def test_bad_sizes(size):
    expect(ValueError, "cache", lambda: parse_size("cache", size))

"""Damage to any file gives an error that names it, or right rows."""

import json
import random
import shutil
from unittest import mock

import numpy as np
import pytest

import ssdtable
from ssdtable import Store, Table
from ssdtable.errors import CorruptionError, NewerFormatError
from ssdtable.store.inspection import verify
from tests.support import ssts
from tests.support.stores import same_bits, stored

ROWS = 400


@pytest.fixture
def expected(path, engine):
    """A store whose three files hide each other's rows, with every kind of block in them."""
    with Store.create(path, [Table("t", ROWS, 4), Table("gone", 9, 1)], engine=engine) as store:
        store.bulk_load("t", np.arange(1200).reshape(300, 4))
        store.write("t", range(0, ROWS, 3), np.ones((134, 4)))
        store.delete("t", [1, 2])
        store.commit()
        store.write("t", [3, 399], np.zeros((2, 4)))
        store._space.storage.discard(store._space.catalog["gone"].numbers)
        return store.read("t", range(ROWS)), stored(store, "t")[0]


def harms(file, stress):
    whole = file.read_bytes()
    unread = ssts.padding(file) if file.suffix == ".sst" else ()
    places = [place for place in range(len(whole)) if place not in unread]
    if len(whole) > 8:
        some = random.Random(0).sample(places, min(len(places), 600 if stress else 10))
        places = [0, len(whole) - 1, max(0, len(whole) - 12), *some]
    for place in places:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        yield flipped
    yield from (whole[:size] for size in {0, len(whole) // 2, len(whole) - 1} if whole)
    yield None


def test_every_file_flipped_truncated_or_removed(path, engine, expected, stress):
    files = [file for file in path.rglob("*") if file.is_file()]
    kinds = {file.suffix or file.name.split("-")[0] for file in files}
    assert kinds >= {".json", ".sha256", ".lock", ".sst", "CURRENT", "MANIFEST", "OPTIONS"}
    for file in files:
        whole = file.read_bytes()
        for turn, damaged in enumerate(harms(file, stress)):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            try:
                with Store.open(path, read_only=turn % 4 > 0, engine=engine) as store:
                    assert same_bits(store.read("t", range(ROWS)), expected[0])
                    assert same_bits(stored(store, "t")[0], expected[1])
                problem = None
            except (CorruptionError, NewerFormatError) as error:
                problem = error
            assert problem is None or file.name in str(problem)
            # rocksdict cannot read filters, whose damage costs only time.
            must_notice = problem or (engine == "native" and file.suffix == ".sst")
            if must_notice and not isinstance(problem, NewerFormatError):
                assert file.name in " ".join(verify(path, engine).commit)
            file.write_bytes(whole)
    assert verify(path, engine).whole


def test_damage_to_the_padding_of_blocks_changes_no_row(path, engine, expected):
    for file in path.glob("commits/*/*/*.sst"):
        data = np.fromfile(file, np.uint8)
        # A commit also hashes the last 2 KiB of each file.
        data[[place for place in ssts.padding(file) if place < len(data) - 2048]] = 255
        data.tofile(file)
    with Store.open(path, read_only=True, engine=engine) as store:
        assert same_bits(store.read("t", range(ROWS)), expected[0])
        assert same_bits(stored(store, "t")[0], expected[1])


def test_damage_that_rocksdb_blames_on_its_manifest_names_the_sst(path, engine, expected):
    file = max(path.glob("commits/*/*/*.sst"))
    # This puts the names of its properties out of order.
    file.write_bytes(file.read_bytes().replace(b"reating.db", b"aeating.db"))
    with pytest.raises(CorruptionError, match=file.name):
        Store.open(path, engine=engine).read("t", range(ROWS))


@pytest.mark.parametrize("pattern", ["MANIFEST-*", "CURRENT", "*.sst"])
def test_verify_gives_rocksdb_no_commit_that_is_known_to_be_damaged(
    path, engine, expected, pattern
):
    file = max(path.glob(f"commits/*/rocksdb/{pattern}"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with mock.patch("ssdtable.store.engines.rocksdict.Engine", side_effect=AssertionError):
        assert verify(path, engine).commit == [f"{file} does not match its checksum"]


@pytest.mark.parametrize("lost", ["ssdtable.json", "commits"])
def test_a_damaged_store_is_never_taken_for_a_new_one(path, expected, lost):
    (path / lost).unlink() if lost.endswith("json") else shutil.rmtree(path / lost)
    before = sorted(path.rglob("*"))
    with pytest.raises(CorruptionError, match=lost):
        ssdtable.Embedding(ROWS, 4, name="t", path=path, optimizer=None)
    assert sorted(path.rglob("*")) == before


@pytest.mark.parametrize("lost", ["ssdtable.json", "commits/*/manifest.json", "commits/*/*/*.sst"])
def test_a_whole_snapshot_brings_a_damaged_store_back(path, engine, expected, lost):
    with Store.open(path, engine=engine) as store:
        store.snapshot("good")
        store.write("t", [0], np.full((1, 4), 9))
    max(path.glob(lost)).unlink()
    verdict = verify(path, engine)
    assert (bool(verdict.commit), verdict.snapshots) == (True, {"good": []})
    Store.open(path, snapshot="good", engine=engine).close()
    with Store.open(path, engine=engine) as store:
        assert same_bits(store.read("t", range(ROWS)), expected[0])
    assert verify(path, engine).whole


def test_a_newer_format_is_refused_by_name_and_left_alone(path, expected):
    head = json.loads((path / "ssdtable.json").read_text())
    (path / "ssdtable.json").write_text(json.dumps(head | {"format": 3, "commit": {"new": 1}}))
    before = sorted(path.rglob("*"))
    for call in (Store.open, Store.create, lambda path: verify(path, None)):
        with pytest.raises(NewerFormatError, match=r"format 3.*up to format 2"):
            call(path)
    assert sorted(path.rglob("*")) == before

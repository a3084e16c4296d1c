"""Random tables, as other libraries write them: each loads right, or says which option to give."""

import random
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from gensim.models import KeyedVectors

from ssdtable import formats
from ssdtable.errors import BadFileError, SsdtableWarning

WORDS = ["the", "café", "a,b", "it's", "x;y", "Ω", '"q"', "N7", "a|b", "1st", "#tag", "3.5"]
ID_NAMES = ["id", "item_id", "movie", "key"]
TOKEN_NAMES = ["id", "word", "name", "token"]


@dataclass
class Sample:
    rng: random.Random
    ids: list  # integers or strings
    name: str  # of their column
    rows: np.ndarray
    extra: dict  # a column that is neither

    @classmethod
    def random(cls, rng):
        count, dim = rng.choice([1, 2, 3, 12, 40]), rng.choice([1, 2, 3, 8, 17])
        rows = np.random.default_rng(rng.getrandbits(32)).normal(size=(count, dim))
        rows = (rows * rng.choice([1, 1e-5, 300])).astype(rng.choice(["f4", "f8"]))
        start = rng.choice([0, 1, 500])
        words = [word + "s" * (at // 12) for at, word in enumerate(rng.sample(WORDS, 12) * 4)]
        ids, names = rng.choice(
            [
                (rng.sample(range(10**4), count), ID_NAMES),
                (rng.sample(range(-(2**61), 2**61), count), ID_NAMES),
                (list(range(start, start + count)), ID_NAMES),
                (["w", *words][:count], TOKEN_NAMES),
            ]
        )
        counts, titles = [rng.randrange(9) for _ in ids], [f"Part {n}, a" for n in range(count)]
        extra = rng.choice([{}, {}, {}, {"count": counts}, {"title": titles}])
        return cls(rng, ids, rng.choice(names), rows, extra)

    def wide(self):
        stem = self.rng.choice(["", "e", "dim_"])
        columns = {f"{stem}{at}": column for at, column in enumerate(self.rows.T)}
        return self._with(columns, f"{stem}0:{stem}{len(columns) - 1}")

    def lists(self):
        return self._with({"v": self.rng.choice([list(self.rows), self.rows.tolist()])}, "v")

    def listed(self):
        return self._with({"v": [str(row) for row in self.rows.tolist()]}, "v")

    def joined(self):
        between = self.rng.choice([" ", ",", "|", ", "])
        return self._with({"v": [between.join(map(str, row)) for row in self.rows]}, "v")

    def _with(self, columns, wanted):
        """Returns all the columns, and the options that leave no doubt about them."""
        others = self.rng.choice([{**self.extra, **columns}, {**columns, **self.extra}])
        return {self.name: self.ids, **others}, {"id_column": self.name, "vector_column": wanted}


def pandas_frame(sample, columns, options, unnamed):
    """The ids may be a column, an index with a name, or one that the file calls `unnamed`."""
    frame, way = pd.DataFrame(columns), sample.rng.randrange(3)
    frame = frame.set_index(sample.name) if way else frame
    if way == 2 and sample.ids != list(range(len(frame))):
        frame.index.name, options["id_column"] = None, unnamed
    return frame, bool(way)


def pandas_csv(sample, folder):
    rng = sample.rng
    columns, options = rng.choice([sample.wide, sample.listed, sample.joined])()
    frame, indexed = pandas_frame(sample, columns, options, "")
    style = rng.choice([{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}, {"quoting": 1}])
    file = folder / ("a.csv" + rng.choice(["", "", ".gz", ".bz2", ".xz", ".zip"]))
    frame.to_csv(file, index=indexed or rng.random() < 0.5, **style)
    return file, options | {"header": True}


def pandas_csv_without_header(sample, folder):
    frame = pd.DataFrame(sample.rows, index=sample.ids)
    frame.to_csv(file := folder / "a.csv", header=False, sep=sample.rng.choice(",\t;|"))
    return file, {"id_column": "0", "header": False}


def pandas_text(sample, folder):
    columns, options = sample.wide()
    between = sample.rng.choice(" \t")
    pd.DataFrame(columns).to_csv(file := folder / "a.txt", sep=between, index=False)
    return file, options | {"format": "csv", "header": True}


def pandas_parquet(sample, folder):
    columns, options = sample.rng.choice([sample.wide, sample.lists, sample.listed])()
    frame, _ = pandas_frame(sample, columns, options, "__index_level_0__")
    if sample.rng.random() < 0.5:
        frame.to_parquet(file := folder / "a.parquet")
        return file, options
    for number, start in enumerate(range(0, len(frame), 7)):
        frame.iloc[start : start + 7].to_parquet(folder / f"part-{number}.parquet")
    return folder, options


def pandas_feather(sample, folder):
    columns, options = sample.rng.choice([sample.wide, sample.lists])()
    pandas_frame(sample, columns, options, "__index_level_0__")[0].to_feather(folder / "a.feather")
    return folder / "a.feather", options


def polars_csv(sample, folder):
    columns, options = sample.rng.choice([sample.wide, sample.joined])()
    pl.DataFrame(columns).write_csv(file := folder / "a.csv", separator=sample.rng.choice(",\t;"))
    return file, options | {"header": True}


def polars_binary(sample, folder):
    rng = sample.rng
    columns, options = rng.choice([sample.wide, sample.lists])()
    if "v" in columns:
        columns["v"] = rng.choice([sample.rows, sample.rows.tolist()])  # an Array, or a List
    frame = pl.DataFrame(columns)
    if isinstance(sample.ids[0], str) and rng.random() < 0.5:
        frame = frame.with_columns(pl.col(sample.name).cast(pl.Categorical))
    name, write = rng.choice(
        [
            ("a.parquet", frame.write_parquet),
            ("a.arrow", frame.write_ipc),
            ("a.arrows", frame.write_ipc_stream),
        ]
    )
    write(folder / name)
    return folder / name, options


def arrow_csv(sample, folder):
    columns, options = sample.wide()
    pyarrow.csv.write_csv(pa.table(columns), folder / "a.csv")
    return folder / "a.csv", options | {"header": True}


def arrow_binary(sample, folder):
    rng, item = sample.rng, pa.from_numpy_dtype(sample.rows.dtype)
    columns, options = sample.lists()
    kinds = [pa.list_(item), pa.large_list(item), pa.list_(item, sample.rows.shape[1])]
    ids = pa.array(sample.ids)
    other = ids.cast(pa.large_string() if ids.type == pa.string() else pa.decimal128(38, 0))
    columns[sample.name] = rng.choice([ids, ids.dictionary_encode(), other])
    if rng.random() < 0.5:
        columns["v"] = pa.array(sample.rows.tolist(), rng.choice(kinds))
        pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=5)
        return folder / "a.parquet", options
    kind = rng.choice([*kinds, pa.list_view(item), pa.large_list_view(item)])
    table = pa.table(columns | {"v": pa.array(sample.rows.tolist(), kind)})
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return folder / "a.arrow", options


def numpy_npz(sample, folder):
    save, name = sample.rng.choice([np.savez, np.savez_compressed]), sample.rng.choice(["ids", "k"])
    rows = sample.rng.choice([np.asarray, np.asfortranarray])(sample.rows)
    save(folder / "a.npz", **{name: sample.ids, "vectors": rows, **sample.extra})
    return folder / "a.npz", {"id_column": name}


def numpy_npy(sample, folder):
    sample.ids, rng = list(range(len(sample.rows))), sample.rng
    rows = sample.rows.astype(sample.rows.dtype.newbyteorder(rng.choice("<>")))
    np.save(folder / "a.npy", rng.choice([np.asarray, np.asfortranarray])(rows))
    return folder / "a.npy", {}


def numpy_rows_alone(sample, folder):
    sample.ids = list(range(len(sample.rows)))
    name, delimiter = sample.rng.choice([("a.txt", " "), ("a.csv", ","), ("a.tsv.gz", "\t")])
    np.savetxt(folder / name, sample.rows, delimiter=delimiter)
    return folder / name, {"id_column": "none"}


def numpy_ids_as_floats(sample, folder):
    sample.ids = sample.rng.sample(range(10**4), len(sample.rows))
    np.savetxt(folder / "a.csv", np.c_[sample.ids, sample.rows.astype("f8")], delimiter=",")
    return folder / "a.csv", {"id_column": "0"}


def gensim(sample, folder):
    sample.ids, rng = list(map(str, sample.ids)), sample.rng
    vectors = KeyedVectors(sample.rows.shape[1])
    vectors.add_vectors(sample.ids, sample.rows)
    name, header = rng.choice([("a.bin", True), ("a.vec", True), ("a.txt", False)])
    file = folder / (name + rng.choice(["", ".gz", ".bz2"]))
    vectors.save_word2vec_format(str(file), binary=name == "a.bin", write_header=header)
    return file, {} if header else {"format": "glove"}


def attempt(file, options):
    """Returns the ids and rows, or None if the file is refused, and all that was said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SsdtableWarning)
        try:
            chunks = list(formats.read(file, **options))
        except BadFileError as error:
            return None, str(error)
    ids = [each.decode() if isinstance(each, bytes) else each for c in chunks for each in c[0]]
    rows = np.vstack([rows for _, rows in chunks]).astype("f4").tolist()
    return (ids, rows), "".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    "write",
    [
        *(pandas_csv, pandas_csv_without_header, pandas_text, pandas_parquet, pandas_feather),
        *(polars_csv, polars_binary, arrow_csv, arrow_binary),
        *(numpy_npy, numpy_npz, numpy_rows_alone, numpy_ids_as_floats, gensim),
    ],
)
def test_a_table_loads_as_it_was_or_the_option_is_named(write, tmp_path, stress):
    unaided = 0
    for seed in range(500 if stress else 16):
        sample = Sample.random(random.Random(f"{write.__name__}{seed}"))
        (folder := tmp_path / str(seed)).mkdir()
        file, options = write(sample, folder)
        expected = sample.ids, sample.rows.astype("f4").tolist()
        assert attempt(file, options) == (expected, ""), (seed, options)
        found, said = attempt(file, {})
        assert found == expected or any(f"{name}=" in said for name in options), (seed, said)
        unaided += found == expected
    assert 4 * unaided > seed or write in (numpy_ids_as_floats, pandas_text)  # those need options

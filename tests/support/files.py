"""Files of vectors, written as their own libraries write them."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.numpy import save_file

ROWS = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32)
TOKENS = [b"w%d" % index for index in range(len(ROWS))]


def lines(rows=ROWS, labels=None, separator=b" "):
    numbers = [separator.join(str(value).encode() for value in row) for row in rows]
    if labels is None:
        return numbers
    return [label + separator + line for label, line in zip(labels, numbers, strict=True)]


def text(lines, end=b"\n"):
    return b"".join(line + end for line in lines)


def word2vec(rows=ROWS, tokens=TOKENS):
    return text([b"%d %d" % rows.shape, *lines(rows, tokens)])


def word2vec_binary(rows=ROWS, tokens=TOKENS, end=b"\n"):
    records = [token + b" " + row.tobytes() for token, row in zip(tokens, rows, strict=True)]
    return b"%d %d\n" % rows.shape + text(records, end)


def prefixed(rows):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows)


def lists(rows, fixed=True):
    column = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    return column if fixed else column.cast(pa.list_(column.type.value_type))


def parquet(path, rows=ROWS, **columns):
    pq.write_table(pa.table({"vector": lists(rows), **columns}), path, write_page_checksum=True)


def arrow(path, rows, writer=pa.ipc.new_file):
    table = pa.table({"other": np.ones(len(rows)), "vector": lists(rows, fixed=False)})
    with writer(str(path), table.schema) as file:
        file.write_table(table, max_chunksize=7)


def _opened(save):
    def write(path, rows):
        with path.open("wb") as file:
            save(file, rows)

    return write


def _bytes(make):
    return lambda path, rows: path.write_bytes(make(rows))


def _tokens(rows):
    return [b"w%d" % index for index in range(len(rows))]


# By file name: each writes float32 rows with no integer ids.
WRITERS = {
    "a.npy": _opened(np.save),
    "UPPER.NPY": _opened(np.save),
    "big-endian.npy": _opened(lambda file, rows: np.save(file, rows.astype(">f8"))),
    "by-column.npy": _opened(lambda file, rows: np.save(file, np.asfortranarray(rows))),
    "a.npz": lambda path, rows: np.savez(path, counts=np.arange(3), rows=rows),
    "by-column.npz": lambda path, rows: np.savez_compressed(path, np.asfortranarray(rows)),
    "a.safetensors": lambda path, rows: save_file({"bias": np.ones(3), "w": rows}, path),
    "a.pt": lambda path, rows: torch.save(torch.from_numpy(rows), path),
    "view.pth": lambda path, rows: torch.save(
        {"epoch": 3, "model": {"w": torch.from_numpy(np.pad(rows.T, 2).copy()).T[2:-2, 2:-2]}}, path
    ),
    "pytorch_model.bin": lambda path, rows: torch.save(
        {"w": torch.nn.Parameter(torch.from_numpy(rows))}, path
    ),
    "a.parquet": parquet,
    "double.parquet": lambda path, rows: parquet(path, rows.astype("f8"), seen=[True] * len(rows)),
    "a.arrow": arrow,
    "stream.arrow": lambda path, rows: arrow(path, rows, pa.ipc.new_stream),
    "a.vec": _bytes(lambda rows: word2vec(rows, _tokens(rows))),
    "glove.txt.gz": _bytes(lambda rows: gzip.compress(text(lines(rows, _tokens(rows))))),
    "savetxt.txt": np.savetxt,
    "a.bin": _bytes(lambda rows: word2vec_binary(rows, _tokens(rows))),
    "packed.bin.gz": _bytes(lambda rows: gzip.compress(word2vec_binary(rows, _tokens(rows), b""))),
    "a.csv": _bytes(lambda rows: text(lines(rows, separator=b","))),
    "vectors.tsv.gz": _bytes(lambda rows: gzip.compress(text(lines(rows, separator=b"\t")))),
    "a.fvecs": _bytes(prefixed),
    "a.fbin": _bytes(lambda rows: np.array(rows.shape, "u4").tobytes() + rows.tobytes()),
}

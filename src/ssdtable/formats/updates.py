"""A table's changes as Parquet: an `id`, a `vector` that is null if deleted, and `deleted`."""

from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ssdtable.store.arrays import Ids
from ssdtable.store.changes import Chunk
from ssdtable.store.table import Table, float_dtype

Tokens = Callable[[Ids], list[bytes]]


def write(
    file: IO[bytes], table: Table, chunks: Iterator[Chunk], tokens: Tokens | None, text: bool
) -> None:
    """`text` says whether all the tokens are UTF-8."""
    dtype = "f2" if float_dtype(table) == "float16" else "f4"
    id_type = pa.int64() if not tokens else pa.string() if text else pa.binary()
    # Parquet cannot hold a null in a list of fixed size.
    vector_type = pa.list_(pa.from_numpy_dtype(dtype))
    schema = pa.schema({"id": id_type, "vector": vector_type, "deleted": pa.bool_()})
    with pq.ParquetWriter(
        file, schema, compression="none", use_dictionary=False, write_page_checksum=True
    ) as writer:
        for ids, deleted, rows in chunks:
            offsets = np.concatenate([[0], (~deleted).cumsum() * table.dim]).astype(np.int32)
            values, mask = rows.astype(dtype).ravel(), pa.array(deleted)
            vectors = pa.ListArray.from_arrays(offsets, values, mask=mask)
            labels = pa.array(tokens(ids) if tokens else ids, id_type)
            writer.write_batch(pa.record_batch([labels, vectors, mask], schema=schema))

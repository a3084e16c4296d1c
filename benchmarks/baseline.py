"""A workload's initial rows, written once, for every contestant to start from."""

import os
import tempfile
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import ssdtable
from ssdtable.bench.workload import Batch, Workload
from ssdtable.optim import RowwiseAdagrad

LR, EPS = 0.05, 1e-8


class Baseline:
    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.folder = folder
        self.gradient = workload.gradient()
        self._stream = workload.batches()
        with ssdtable.Store.create(folder / "store", workload.tables) as store:
            store.bulk_init()
            store.snapshot("initial")

    def take(self, count: int) -> list[Batch]:
        """Batches that nobody has had yet."""
        return list(islice(self._stream, count))

    def copy(self, folder: Path) -> Path:
        path = Path(tempfile.mkdtemp(dir=folder))
        with ssdtable.Store.open(self.folder / "store", read_only=True) as store:
            store.copy_snapshot("initial", path)
        return path

    def module(self, folder: Path, share: float, **options: Any) -> ssdtable.EmbeddingTables:
        """With a cache of that share of the tables' bytes."""
        return ssdtable.EmbeddingTables(
            self.workload.tables,
            path=self.copy(folder),
            cache=int(self.workload.table_bytes * share),
            **{"fused": True, "optimizer": RowwiseAdagrad(LR, eps=EPS)} | options,
        )

    @cached_property
    def rows_file(self) -> Path:
        """Every table's rows, one after another, as raw float32."""
        path = self.folder / "rows"
        with path.open("wb") as file, ssdtable.Store.open(self.folder / "store", True) as store:
            for table in self.workload.tables:
                for _, rows in store.scan(table.name):
                    file.write(rows.data)
            file.flush()
            os.fsync(file.fileno())
        return path

    def rows(self) -> np.ndarray:
        """`[tables, rows, dim]`, in memory of its own."""
        tables = self.workload.tables
        return np.fromfile(self.rows_file, np.float32).reshape(len(tables), -1, tables[0].dim)

"""Fills a cache quickly with what a long run would leave there."""

import numpy as np
import torch

from ssdtable import EmbeddingTables
from ssdtable.bench.workload import Workload, scatter


def load_popular_rows(module: EmbeddingTables, workload: Workload, count: int = 0) -> None:
    """Looks up each table's most popular rows, by default as many as fit: twice, in id order."""
    tables = workload.tables
    fitting = module.stats().capacity_rows // len(tables)
    count = count or min(fitting, tables[0].rows)
    ids = np.stack([np.sort(scatter(np.arange(count), table)) for table in tables])
    with torch.no_grad():
        for part in np.array_split(ids, count // min(16384, fitting) + 1, axis=1):
            offsets = torch.arange(len(tables) + 1) * part.shape[1]
            for _ in range(2):
                module(torch.from_numpy(part.flatten()), offsets)

"""Trains a DLRM whose tables are far larger than memory, on a Criteo-format click log.

    python examples/train_dlrm.py [FILE]

Each line of FILE, which may be gzipped, has 40 tab-separated fields: a label, 13 integers and 26
hexadecimal ids. Any but the label may be empty. With no FILE, a log is generated.
"""

import argparse
import gzip
import resource
import sys
import tempfile
import time
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn

import ssdtable
from ssdtable.optim import RowwiseAdagrad

INTEGERS, FEATURES, DIM, BATCH_SIZE = 13, 26, 64, 1024
CACHE = "256MiB"
EMPTY = -1
# Columns with many values get a row for every 32-bit id. The rest are hashed into small tables.
LARGE = (2, 3, 9, 11, 15, 20, 23, 25)


class Log(NamedTuple):
    labels: np.ndarray  # [n]
    integers: np.ndarray  # [n, INTEGERS]
    ids: np.ndarray  # [n, FEATURES], or EMPTY


class Batch(NamedTuple):
    labels: Tensor
    dense: Tensor
    indices: Tensor
    offsets: Tensor


def generate_log(path: Path, samples: int) -> None:
    """Ids are skewed, and each has a hidden effect on the label."""
    rng = np.random.default_rng(0)
    sizes = [10**8 if feature in LARGE else 10 * 3 ** (feature % 8) for feature in range(FEATURES)]
    with path.open("w") as file:
        for start in track(range(0, samples, 20_000), "Generating"):
            count = min(20_000, samples - start)
            ranks = np.power(sizes, rng.random((count, FEATURES))).astype(np.int64)
            ids = (ranks + np.arange(FEATURES) * 10**8) * 2654435761 % 2**32
            present = rng.random(ids.shape) > 0.05
            integers = rng.geometric(0.1, (count, INTEGERS)) - 2
            logits = (np.sin(ids % 1009) * present).sum(1) / 2 + integers[:, 0] / 20 - 1.5
            labels = rng.random(count) < 1 / (1 + np.exp(-logits))
            for label, numbers, row in zip(
                labels, integers.tolist(), np.where(present, ids, EMPTY).tolist(), strict=True
            ):
                fields = ["" if number == 0 else str(number) for number in numbers]
                fields += ["" if value == EMPTY else f"{value:08x}" for value in row]
                file.write("\t".join([str(int(label)), *fields]) + "\n")


def read_log(path: Path, limit: int) -> Log:
    labels, integers, ids = array("b"), array("q"), array("q")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            fields = list(map(str.strip, line.split("\t")))
            try:
                if len(fields) < 1 + INTEGERS + FEATURES or any(fields[1 + INTEGERS + FEATURES :]):
                    raise ValueError(f"it has {len(fields)} tab-separated fields, not 40")
                if fields[0] not in ("0", "1"):
                    raise ValueError(f"the label is {fields[0]!r}, not 0 or 1")
                labels.append(int(fields[0]))
                integers.extend([int(field or 0) for field in fields[1:14]])
                ids.extend([int(field, 16) % 2**32 if field else EMPTY for field in fields[14:40]])
            except (ValueError, OverflowError) as error:
                raise ValueError(f"line {number}: {error}") from None
            if len(labels) == limit:
                break
    if len(labels) < 20:
        raise ValueError(f"it has {len(labels)} samples; at least 20 are needed")
    shaped = np.asarray(integers).reshape(-1, INTEGERS), np.asarray(ids).reshape(-1, FEATURES)
    return Log(np.asarray(labels), *shaped)


def batches(log: Log, samples: range, tables: list[ssdtable.Table]) -> Iterator[Batch]:
    """An empty field is an empty bag."""
    rows = np.array([table.rows for table in tables])[:, None]
    for start in samples[::BATCH_SIZE]:
        part = slice(start, min(start + BATCH_SIZE, samples.stop))
        ids = log.ids[part].T
        present = ids != EMPTY
        yield Batch(
            torch.tensor(log.labels[part], dtype=torch.float32),
            torch.tensor(log.integers[part], dtype=torch.float32).clamp(min=0).log1p(),
            torch.from_numpy((ids % rows)[present]),
            torch.from_numpy(np.append(0, present.cumsum())),
        )


class Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = torch.triu_indices(FEATURES + 1, FEATURES + 1, 1)
        self.register_buffer("pairs", pairs[0] * (FEATURES + 1) + pairs[1])
        self.bottom = nn.Sequential(nn.Linear(INTEGERS, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.top = nn.Sequential(
            nn.Linear(DIM + len(self.pairs), 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        bottom = self.bottom(dense.to(pooled.device, non_blocking=True))
        vectors = torch.cat([bottom, pooled], 1).view(len(dense), -1, DIM)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


@torch.no_grad()
def auc(model: Dlrm, embeddings: ssdtable.EmbeddingTables, log: Log, samples: range) -> float:
    loader = embeddings.lookahead(batches(log, samples, embeddings.tables), lambda b: b[2:])
    scores = torch.cat([model(b.dense, embeddings(*b[2:])) for b in loader]).cpu().numpy()
    clicked = log.labels[samples.start : samples.stop] == 1
    others = np.sort(scores[~clicked])
    beaten = others.searchsorted(scores[clicked]) + others.searchsorted(scores[clicked], "right")
    return float(beaten.mean() / 2 / len(others)) if clicked.any() and len(others) else np.nan


def train(log: Log, path: Path, small_rows: int, device: str) -> None:
    tables = [
        ssdtable.Table(f"C{f + 1}", 2**32 if f in LARGE else small_rows, DIM)
        for f in range(FEATURES)
    ]
    small = [table for f, table in enumerate(tables) if f not in LARGE]
    total = sum(table.rows * table.row_bytes for table in tables)
    print(f"{len(tables)} tables, {total / 1e12:.1f} TB in all, behind a {CACHE} cache")
    with ssdtable.Store.create(path, tables) as store:
        # Optional: a row that is not stored is computed, with the same value.
        for table in track(small, f"Initialising {len(small)} small tables"):
            store.bulk_init(table.name)

    torch.manual_seed(0)
    model = Dlrm().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    split = len(log.labels) * 9 // 10
    training, testing = range(split), range(split, len(log.labels))
    with ssdtable.EmbeddingTables(
        tables, path=path, cache=CACHE, device=device, optimizer=RowwiseAdagrad(lr=0.01), fused=True
    ) as embeddings:
        loader = embeddings.lookahead(batches(log, training, tables), lambda b: b[2:])
        start = time.perf_counter()
        for batch in track(loader, "Training", total=len(training[::BATCH_SIZE])):
            logits = model(batch.dense, embeddings(batch.indices, batch.offsets))
            labels = batch.labels.to(device, non_blocking=True)
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        seconds, stats = time.perf_counter() - start, embeddings.stats()
        trained = auc(model, embeddings, log, testing)

    print(f"AUC {trained:.4f} on the last {len(testing):,} samples")
    print(f"{split / seconds:,.0f} samples/s ({stats.engine} engine, {stats.kernels} kernels)")
    print(
        f"Hit rate {stats.hit_rate:.1%}; rows read {stats.rows_read:,}, "
        f"computed {stats.rows_computed:,}, written {stats.rows_written:,}"
    )
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")

    with ssdtable.EmbeddingTables(
        tables, path=path, cache=CACHE, device=device, optimizer=None
    ) as reopened:
        again = auc(model, reopened, log, testing)
    if not np.array_equal(again, trained, equal_nan=True):
        sys.exit(f"The reopened store gives AUC {again}, not {trained}")
    print(f"AUC {again:.4f} after reopening the store: the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE")
    parser.add_argument("--samples", type=int, default=300_000, help="how many to use, at most")
    parser.add_argument("--small-rows", type=int, default=100_000, help="rows of a small table")
    parser.add_argument("--folder", default=".", help="where to put the temporary store: an SSD")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    arguments = parser.parse_args()
    if arguments.samples < 20:
        parser.error("--samples must be at least 20")
    with tempfile.TemporaryDirectory(prefix="dlrm-", dir=arguments.folder) as folder:
        file = arguments.file or Path(folder, "generated.tsv")
        if not arguments.file:
            print("No FILE was given, so this click log is generated, not real data.")
            generate_log(file, arguments.samples)
        print(f"Reading up to {arguments.samples:,} samples")
        try:
            log = read_log(file, arguments.samples)
        except (OSError, ValueError, EOFError, zlib.error) as error:
            sys.exit(f"Cannot read {file}: {error}")
        train(log, Path(folder, "store"), arguments.small_rows, arguments.device)


if __name__ == "__main__":
    try:
        main()
    except (ssdtable.Error, OSError) as error:
        sys.exit(str(error))

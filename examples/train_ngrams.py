"""A small language model of bytes, beside a hashed n-gram table of a billion rows.

    python examples/train_ngrams.py FILE

It predicts each byte of any text file from those before it. The last few go through a dense
network. The n-grams that end there are hashed into the table, which remembers what followed them.
"""

import argparse
import math
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from rich.progress import track
from torch import Tensor, nn

import ssdtable
from ssdtable.optim import RowwiseAdagrad, combine

ROWS, DIM, CACHE = 10**9, 64, "256MiB"
CONTEXT, DENSE_CONTEXT = 6, 2
BATCH_SIZE = 512


class Batch(NamedTuple):
    recent: Tensor  # [batch, DENSE_CONTEXT] bytes
    ngrams: Tensor  # [batch, CONTEXT - 1] ids, of the 2-gram up to the longest
    targets: Tensor


def batches(text: np.ndarray, places: np.ndarray) -> Iterator[Batch]:
    windows = sliding_window_view(text, CONTEXT + 1)
    for start in range(0, len(places), BATCH_SIZE):
        rows = windows[places[start : start + BATCH_SIZE]].astype(np.uint64)
        hashes, ngrams = np.ones(len(rows), np.uint64), []
        for back in reversed(range(CONTEXT)):
            hashes = (hashes ^ hashes >> np.uint64(29) ^ rows[:, back]) * np.uint64(
                0x9E3779B97F4A7C15
            )
            ngrams.append(hashes % np.uint64(ROWS))
        parts = rows[:, -1 - DENSE_CONTEXT : -1], np.stack(ngrams[1:], 1), rows[:, -1]
        yield Batch(*(torch.from_numpy(part.astype(np.int64)) for part in parts))


class Model(nn.Module):
    def __init__(self, ngrams: ssdtable.EmbeddingBag) -> None:
        super().__init__()
        self.ngrams = ngrams
        self.recent = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * DENSE_CONTEXT, DIM)
        )
        self.head = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 256), nn.GELU(), nn.Linear(256, 256)
        )

    def forward(self, batch: Batch) -> Tensor:
        """The loss, in bits a byte."""
        logits = self.head(self.recent(batch.recent) + self.ngrams(batch.ngrams))
        return nn.functional.cross_entropy(logits, batch.targets) / math.log(2)


@torch.no_grad()
def bits_per_byte(model: Model, text: np.ndarray, places: np.ndarray) -> float:
    loader = model.ngrams.lookahead(batches(text, places), lambda batch: batch.ngrams)
    return sum(model(batch).item() * len(batch.targets) for batch in loader) / len(places)


def train(text: np.ndarray, path: Path) -> None:
    torch.manual_seed(0)
    split = (len(text) - CONTEXT) * 9 // 10
    training = np.random.default_rng(0).permutation(split)
    testing = np.arange(split, len(text) - CONTEXT)
    with ssdtable.EmbeddingBag(
        ROWS, DIM, mode="sum", init=ssdtable.Constant(0), path=path, cache=CACHE,
        optimizer=RowwiseAdagrad(lr=0.1),
    ) as ngrams:  # fmt: skip
        print(f"A table of {ROWS * DIM * 4 / 1e9:.0f} GB, behind a {CACHE} cache")
        model = Model(ngrams)
        dense = torch.optim.Adam(ssdtable.dense_parameters(model), lr=3e-3)
        optimizer = combine(dense, ngrams.optimizer)
        loader = ngrams.lookahead(batches(text, training), lambda batch: batch.ngrams)
        start = time.perf_counter()
        for batch in track(loader, "Training", total=math.ceil(split / BATCH_SIZE)):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        seconds, stats = time.perf_counter() - start, ngrams.stats()
        bits = bits_per_byte(model, text, testing)
    print(f"{bits:.3f} bits a byte on the last {len(testing):,} bytes")
    print(f"{split / seconds:,.0f} bytes/s; hit rate {stats.hit_rate:.1%}")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--bytes", type=int, default=2_000_000, help="how many to use, at most")
    parser.add_argument("--folder", default=".", help="where to put the temporary store: an SSD")
    arguments = parser.parse_args()
    with arguments.file.open("rb") as file:
        text = np.frombuffer(file.read(max(0, arguments.bytes)), np.uint8)
    if len(text) < 100:
        sys.exit(f"Only {len(text)} bytes were read from {arguments.file}; it takes at least 100")
    with tempfile.TemporaryDirectory(prefix="ngrams-", dir=arguments.folder) as folder:
        train(text, Path(folder, "store"))


if __name__ == "__main__":
    try:
        main()
    except (ssdtable.Error, OSError) as error:
        sys.exit(str(error))

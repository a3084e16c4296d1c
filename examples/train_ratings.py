"""Biased matrix factorisation on raw user and item ids, with no vocabulary pass.

    python examples/train_ratings.py FILE

Each line of FILE has a user, an item, a rating and a time, as in MovieTweetings' and MovieLens'
ratings.dat, u.data and ratings.csv. The earliest 90% are for training, and the rest for testing.
"""

import argparse
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import ssdtable
from ssdtable.optim import Adagrad

FACTORS, BATCH_SIZE = 16, 128
HEADER = re.compile(r"user[^,]*,[^,]*,rating,time[^,]*", re.IGNORECASE)
RATING = np.dtype([("user", "i8"), ("item", "i8"), ("rating", "f4"), ("time", "i8")])


def read_ratings(path: Path) -> np.ndarray:
    """In time order."""
    ratings = []
    with path.open(encoding="utf-8-sig") as file:
        separator = ""
        for number, line in enumerate(map(str.strip, file), 1):
            if not line.strip(",;"):
                continue
            separator = separator or next((s for s in ("::", "\t", ";", ",") if s in line), " ")
            fields = [field.strip('" ') for field in line.rstrip(separator).split(separator)]
            if not ratings and HEADER.fullmatch(",".join(fields)):
                continue
            try:
                user, item, rating, when = fields
                ratings.append((int(user), int(item), float(rating), int(when)))
                if not abs(float(rating)) <= 1000:
                    raise ValueError
            except ValueError:
                raise ValueError(
                    f"line {number} is {line[:60]!r}, not a user, an item, a rating (such as 3.5, "
                    "up to 1000) and a time in seconds, in that order"
                ) from None
    if len(ratings) < 10:
        raise ValueError(f"it has {len(ratings)} ratings; at least 10 are needed")
    table = np.array(ratings, RATING)
    return table[np.argsort(table["time"], kind="stable")]


def inputs(batch: np.ndarray) -> tuple[Tensor, Tensor]:
    """Two features, the user and the item, with one id a bag."""
    ids = torch.from_numpy(np.concatenate([batch["user"], batch["item"]]))
    return ids, torch.arange(len(ids) + 1)


def errors(model: ssdtable.EmbeddingTables, mean: float, batch: np.ndarray) -> Tensor:
    # Column 0 of a row is its bias.
    user, item = model(*inputs(batch)).chunk(2, dim=1)
    predicted = mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
    return predicted - torch.from_numpy(batch["rating"].copy())


def batches(ratings: np.ndarray) -> list[np.ndarray]:
    return np.split(ratings, range(BATCH_SIZE, len(ratings), BATCH_SIZE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--cache", default="400KiB", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--admit-after", type=int, metavar="K", help="steps before an id is stored")
    parser.add_argument(
        "--expire-after", type=int, metavar="N", help="steps; done after each epoch"
    )
    arguments = parser.parse_args()
    try:
        ratings = read_ratings(arguments.file)
    except (OSError, ValueError, OverflowError) as error:
        sys.exit(f"Cannot read {arguments.file}: {error}")
    training, testing = np.split(ratings, [len(ratings) * 9 // 10])
    mean = float(training["rating"].mean())
    baseline = np.sqrt(np.mean((testing["rating"] - mean) ** 2))
    print(f"{len(training):,} ratings to train, {len(testing):,} to test")
    print(f"Predicting the mean gives RMSE {baseline:.4f}")

    tables = [
        ssdtable.Table(name, rows=None, dim=1 + FACTORS, admit_after=arguments.admit_after)
        for name in ("user", "item")
    ]
    optimizer = Adagrad(lr=0.3, initial_accumulator_value=10.0, weight_decay=0.2)
    with ssdtable.EmbeddingTables(
        tables, cache=arguments.cache, optimizer=optimizer, seed=0
    ) as model:
        start = time.perf_counter()
        for epoch in range(1, arguments.epochs + 1):
            for batch in model.lookahead(batches(training), inputs):
                errors(model, mean, batch).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            if arguments.expire_after is not None:
                model.store.expire(arguments.expire_after)
            with torch.no_grad():
                missed = torch.cat([errors(model, mean, batch) for batch in batches(testing)])
            print(f"Epoch {epoch}: test RMSE {missed.square().mean().sqrt():.4f}")
        rate = arguments.epochs * len(training) / (time.perf_counter() - start)
        stats = model.stats()
        trained = sum(len(ids) for table in tables for ids, _ in model.store.scan(table.name))

    print(f"The cache held {stats.capacity_rows:,} of {trained:,} trained rows")
    print(f"Hit rate {stats.hit_rate:.1%}")
    print(f"{rate:,.0f} ratings/s ({stats.engine} engine, {stats.kernels} kernels)")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")


if __name__ == "__main__":
    try:
        main()
    except ssdtable.Error as error:
        sys.exit(str(error))

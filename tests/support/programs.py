"""Random sequences of training operations, and what can play them."""

import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from hypothesis import strategies as st

import ssdtable
from ssdtable import optim
from ssdtable.errors import SsdtableWarning
from tests.support.directories import cache_bytes

ROWS = 120
SEED = 5
# A large eps: where a sum of gradients nearly cancels, a tiny one magnifies rounding without limit.
OPTIMIZERS = {
    "SGD": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "eps": 0.01, "lr_decay": 0.05},
    "RowwiseAdagrad": {"lr": 0.1, "eps": 0.01},
    "Adam": {"lr": 0.05, "eps": 0.01},
    "PartialRowwiseAdam": {"lr": 0.05, "eps": 0.01},
}
MOVES = ["train"] * 5 + ["forward", "backward", "step", "zero_grad", "zero_in_place"]
MOVES += ["evaluate", "prefetch", "prefetch", "write", "commit", "reopen"]


@dataclass
class Program:
    tables: list
    feature_tables: list
    mode: str | None
    weighted: bool
    optimizer: str
    settings: dict
    fused: bool
    moves: list
    bags: int = 6  # at most, for each feature
    rows: int = ROWS

    def __post_init__(self):
        self.tables = [replace(table, rows=self.rows) for table in self.tables]

    def batch(self, seed):
        rng = np.random.default_rng(seed)
        bags = len(self.feature_tables) * int(rng.integers(1 + self.bags // 2, self.bags + 1))
        offsets = np.append(0, rng.integers(0, 5, bags).cumsum())
        ids = (self.rows * rng.random(offsets[-1]) ** 2).astype(np.int64)
        weights = torch.tensor(rng.uniform(0.5, 1.5, len(ids)), dtype=torch.float32)
        return torch.tensor(ids), torch.tensor(offsets), weights if self.weighted else None


@st.composite
def programs(draw, optimizers, dims, dtypes=("float32",), fused=(False, True), extras=({},)):
    mode = draw(st.sampled_from(["sum", "mean", None]))
    widths = draw(st.lists(st.sampled_from(dims), min_size=1, max_size=3))
    tables = [
        ssdtable.Table(
            f"t{index}",
            ROWS,
            width if mode else widths[0],
            draw(st.sampled_from(dtypes)),
            ssdtable.Normal(0, 0.5),
        )
        for index, width in enumerate(widths)
    ]
    shared = draw(st.lists(st.integers(0, len(tables) - 1), max_size=1))
    optimizer = draw(st.sampled_from(optimizers))
    # Hypothesis favours short, plain lists, and those would seldom fill a cache.
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    moves = [(str(rng.choice(MOVES)), int(rng.integers(40))) for _ in range(40)]
    return Program(
        tables,
        sorted([*range(len(tables)), *shared]),
        mode,
        mode == "sum" and draw(st.booleans()),
        optimizer,
        OPTIMIZERS[optimizer] | draw(st.sampled_from(extras)),
        draw(st.sampled_from(fused)),
        moves,
    )


def play(program, player):
    """Every output, then every table's rows."""
    seen, waiting = [], []

    def forward(seed):
        out = player.forward(*program.batch(seed))
        seen.append(out.detach().clone())
        target = torch.randn(out.shape, generator=torch.Generator().manual_seed(seed))
        return (out * target).sum()

    for index, (move, seed) in enumerate(program.moves):
        player.look_ahead([s for m, s in program.moves[index:] if m in ("train", "forward")])
        if move == "train":
            player.backward(forward(seed))
            player.step()
            player.zero_grad(True)
        elif move == "forward":
            waiting.append(forward(seed))
        elif move == "backward" and waiting:
            player.backward(waiting.pop(seed % len(waiting)))
        elif move == "step":
            player.step()
        elif move in ("zero_grad", "zero_in_place"):
            player.zero_grad(move == "zero_grad")
        elif move == "evaluate":
            with torch.no_grad():
                forward(seed)
        elif move == "write":
            table = seed % len(program.tables)
            ids = program.batch(seed)[0].unique()
            rows = torch.sin(ids[:, None] + torch.arange(program.tables[table].dim) + seed)
            player.write(table, ids, rows)
        elif move == "reopen":
            waiting.clear()
            player.zero_grad(True)
        player.keep_house(move, seed)
    return [*seen, *player.finish()]


def initial_rows(program):
    with ssdtable.Store.create(None, program.tables, SEED) as store:
        return [torch.tensor(store.read(t.name, np.arange(ROWS))) for t in program.tables]


class Player:
    def __init__(self, program):
        self.program = program

    def backward(self, loss):
        loss.backward()

    def look_ahead(self, seeds):
        pass

    def keep_house(self, move, seed):
        """For the moves that must change no result."""


class Ours(Player):
    def __init__(self, program, slots=None, depth=0, **options):
        super().__init__(program)
        self.folder = tempfile.TemporaryDirectory()
        self.depth = depth
        if slots:  # about that many for each feature
            directory = options.setdefault("directory", "host")
            records = [12 * program.tables[t].dim + 4 for t in program.feature_tables]  # Adam's
            options["cache"] = sum(cache_bytes(directory, slots, each) for each in records)
        self.options = options
        self._open()

    def _open(self):
        program = self.program
        self.module = ssdtable.EmbeddingTables(
            program.tables,
            path=Path(self.folder.name),
            mode=program.mode,
            feature_table_map=program.feature_tables,
            optimizer=getattr(optim, program.optimizer)(**program.settings),
            fused=program.fused,
            seed=SEED,
            **self.options,
        )

    def forward(self, *batch):
        return self.module(*batch)

    def step(self):
        self.module.optimizer.step()

    def zero_grad(self, set_to_none):
        self.module.zero_grad(set_to_none)

    def write(self, table, ids, rows):
        self.module.write(f"t{table}", ids, rows)

    def look_ahead(self, seeds):
        if self.depth and len(seeds) > self.depth:
            self.module.prefetch(*self.program.batch(seeds[self.depth]))

    def keep_house(self, move, seed):
        if move == "prefetch":
            self.module.prefetch(*self.program.batch(seed))
        elif move == "commit":
            self.module.commit()
        elif move == "reopen":
            self.module.close()
            self._open()

    def finish(self):
        with self.folder, self.module as module:
            return [module.read(table.name, torch.arange(table.rows)) for table in module.tables]


def play_ours(program, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SsdtableWarning)  # of batches larger than the cache
        return play(program, Ours(program, **options))


class Torch(Player):
    def __init__(self, program):
        super().__init__(program)
        self.weights = [torch.nn.Parameter(rows) for rows in initial_rows(program)]
        name = "SparseAdam" if program.optimizer == "Adam" else program.optimizer
        self.optimizer = getattr(torch.optim, name)(self.weights, **program.settings)

    def forward(self, ids, offsets, weights):
        program, outputs = self.program, []
        size = (len(offsets) - 1) // len(program.feature_tables)
        for feature, table in enumerate(program.feature_tables):
            starts = offsets[feature * size : (feature + 1) * size + 1]
            part = slice(starts[0], starts[-1])
            if program.mode is None:
                out = torch.nn.functional.embedding(ids[part], self.weights[table], sparse=True)
            else:
                out = torch.nn.functional.embedding_bag(
                    ids[part],
                    self.weights[table],
                    starts[:-1] - starts[0],
                    mode=program.mode,
                    sparse=True,
                    per_sample_weights=None if weights is None else weights[part],
                )
            outputs.append(out)
        return torch.cat(outputs, 1 if program.mode else 0)

    def backward(self, loss):
        loss.backward()
        if self.program.fused:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def step(self):
        self.optimizer.step()

    def zero_grad(self, set_to_none):
        self.optimizer.zero_grad(set_to_none)

    def write(self, table, ids, rows):
        self.weights[table].data[ids] = rows

    def finish(self):
        return [weight.detach() for weight in self.weights]


class Fbgemm(Player):
    """Its CPU operator, which always updates inside backward."""

    def __init__(self, program):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__(program)
        kinds = {"SGD": "SGD", "Adagrad": "ADAGRAD", "RowwiseAdagrad": "ROWWISE_ADAGRAD"}
        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(ROWS, table.dim, *place) for table in program.tables],
            program.feature_tables,
            optimizer=ops.OptimType[f"EXACT_{kinds[program.optimizer]}"],
            learning_rate=program.settings["lr"],
            eps=program.settings.get("eps", 0.0),
            pooling_mode=ops.PoolingMode[str(program.mode).upper()],
        )
        self.weights = self.module.split_embedding_weights()
        for weight, rows in zip(self.weights, initial_rows(program), strict=True):
            weight.copy_(rows)

    def forward(self, *batch):
        return self.module(*batch)

    def step(self):
        pass

    def zero_grad(self, set_to_none):
        pass

    def write(self, table, ids, rows):
        self.weights[table].data[ids] = rows

    def finish(self):
        return self.weights

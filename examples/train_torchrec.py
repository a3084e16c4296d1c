"""TorchRec's DLRM, with terabytes of tables on SSD, sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_torchrec.py FOLDER

It trains on generated samples and takes a checkpoint. Run again, on any number of ranks, it goes on
from there.
"""

import argparse
import os
import resource
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from ssdtable.torchrec import TrainPipeline, close, restore, save, shard, stats

ROWS = {"user": 2**34, "item": 2**32, "country": 200, "hour": 24}
DIM, DENSE, BATCH_SIZE = 64, 13, 512


def batches(steps: range) -> Iterator[Batch]:
    """Ids are skewed, and a sample is mostly clicked if its item's rank is odd."""
    rows = torch.tensor(list(ROWS.values()))[:, None]
    for step in steps:
        generator = torch.Generator().manual_seed(step * 1000 + dist.get_rank())
        draws = torch.rand(len(ROWS) + DENSE + 1, BATCH_SIZE, generator=generator)
        ranks = ((1 - draws[: len(ROWS)]) ** -2).clamp(max=2**30).long()
        ids, lengths = ranks * 2654435761 % rows, torch.ones(ranks.numel(), dtype=torch.int32)
        features = KeyedJaggedTensor(list(ROWS), ids.flatten(), lengths=lengths)
        yield Batch(draws[-DENSE:].T, features, ranks[1] % 2 ^ (draws[len(ROWS)] < 0.1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", metavar="FOLDER", help="for the stores and checkpoints: an SSD")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    say = print if dist.get_rank() == 0 else lambda _: None

    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.1})
    dlrm = DLRMTrain(DLRM(bags, DENSE, [64, DIM], [128, 1], dense_device=device))
    model = shard(dlrm, arguments.folder, cache="256MiB", device=device)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense.values(), lr=3e-3)

    first = 0
    if extra := restore(model):
        optimizer.load_state_dict(extra["optimizer"])
        first = extra["step"]
    steps = range(first, first + max(1, arguments.steps))
    say(
        f"{sum(ROWS.values()) * DIM * 4 / 1e12:.1f} TB of tables; generated data, from step {first}"
    )
    pipeline, loader, start = TrainPipeline(model, optimizer, device), batches(steps), time.time()
    losses = [pipeline.progress(loader)[0] for _ in steps]
    rate = len(steps) * BATCH_SIZE * dist.get_world_size() / (time.time() - start)
    say(f"Loss {losses[0]:.3f} at first, {losses[-1]:.3f} at last; {rate:,.0f} samples/s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    say(f"Rank 0: hit rate {stats(model)[0].hit_rate:.1%}, peak memory {peak:,.0f} MiB")

    save(model, extra={"step": steps.stop, "optimizer": optimizer.state_dict()}, keep=2)
    close(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

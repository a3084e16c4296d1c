"""A TorchRec model with every kind of table, and its training, sharded or not."""

import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed.planner import ParameterConstraints
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from ssdtable.errors import SsdtableWarning
from ssdtable.torchrec import shard

ROWS, DIM, BATCH = 301, 8, 6
CACHE = 16 * 1024
ON_SSD = ["shared", "mean", "weighted", "sequence"]
OUTPUTS = ["a", "b", "c@mean", "c@stock", "d", "e"]
FEATURES = ["a", "b", "c", "d", "e", "s"]


def device():
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


@dataclass
class Batch(Pipelineable):
    plain: KeyedJaggedTensor
    weighted: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.plain.to(device), self.weighted.to(device))

    def record_stream(self, stream):
        self.plain.record_stream(stream)
        self.weighted.record_stream(stream)


class Model(torch.nn.Module):
    def __init__(self, rule=torch.optim.Adagrad, where="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.head, where = torch.nn.Linear(8 * DIM, 1), torch.device(where)

        def bag(name, features, **options):
            return EmbeddingBagConfig(ROWS, DIM, name, feature_names=features, **options)

        bags = [bag("shared", ["a", "b"]), bag("mean", ["c"], pooling=PoolingType.MEAN)]
        bags += [bag("stock", ["d", "c"]), bag("replicated", ["e"])]
        self.bags = torchrec.EmbeddingBagCollection(bags, device=where)
        self.weighted = torchrec.EmbeddingBagCollection([bag("weighted", ["w"])], True, where)
        sequence = EmbeddingConfig(ROWS, DIM, "sequence", feature_names=["s"])
        self.sequences = torchrec.EmbeddingCollection([sequence], device=where)
        fused = [p for n, p in self.named_parameters() if "head" not in n and "replic" not in n]
        _apply_optimizer_in_backward(
            rule, fused, {"lr": 0.1, **({} if rule is torch.optim.SGD else {"eps": 0.01})}
        )

    def forward(self, batch):
        bags, weighted = self.bags(batch.plain), self.weighted(batch.weighted)
        sequences = self.sequences(batch.plain)["s"].to_padded_dense(3)
        parts = [*(bags[key] for key in OUTPUTS), weighted["w"], sequences.tanh().sum(1)]
        loss = (self.head(torch.cat(parts, 1)) - 1).square().mean()
        return loss, loss.detach()


def batch(step, rank=0, size=1):
    """This rank's share of the step's samples."""
    generator, own = torch.Generator().manual_seed(step), slice(rank, None, size)

    def jagged(keys, weighted):
        lengths = torch.randint(4, (len(keys), BATCH), generator=generator)[:, own]
        draws = torch.rand(len(keys), BATCH, 3, generator=generator)[:, own]
        ids = (draws[torch.arange(3) < lengths[..., None]] ** 2 * ROWS).long() * 11 % ROWS
        return KeyedJaggedTensor(
            keys, ids, ids.float().cos() if weighted else None, lengths.flatten().clone()
        )

    return Batch(jagged(FEATURES, False), jagged(["w"], True))


def own_batch(step):
    return batch(step, dist.get_rank(), dist.get_world_size()).to(device())


def sharded(model, path, sharding=None, on_ssd=ON_SSD, **options):
    constraints = {
        name: ParameterConstraints([sharding], min_partition=4) for name in ON_SSD if sharding
    } | {
        "stock": ParameterConstraints(["table_wise"]),
        "replicated": ParameterConstraints(["data_parallel"]),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", SsdtableWarning)
        return shard(
            model, path, **{"cache": CACHE, "tables": on_ssd, "constraints": constraints} | options
        )


def dense_optimizer(model):
    return torch.optim.SGD(
        dict(in_backward_optimizer_filter(model.named_parameters())).values(), 0.1
    )


def train(model, steps, optimizer=None):
    """The mean of the ranks' losses at each step."""
    optimizer, losses = optimizer or dense_optimizer(model), []
    for step in steps:
        loss, shown = model(own_batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(shown := shown.clone())
        losses.append(shown.item() / dist.get_world_size())
    return losses


def train_unsharded(model, steps):
    optimizer, losses = dense_optimizer(model), []
    for step in steps:
        loss, _ = model(batch(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def whole_tables(model):
    """Those on SSD, gathered from all ranks."""
    tables = {}
    for value in model.state_dict().values():
        if hasattr(value, "table"):
            whole = torch.zeros(value.shape)
            for (row, column), part in value.shards():
                whole[row : row + len(part), column : column + part.shape[1]] = part.full_tensor()
            dist.all_reduce(whole := whole.to(device()))
            tables[value.table] = whole.cpu()
    return tables


def unsharded_tables(model):
    weights = {name.split(".")[-2]: weight.detach() for name, weight in model.named_parameters()}
    return {name: weights[name] for name in ON_SSD}

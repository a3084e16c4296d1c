"""Each form of input, against torch."""

import pytest
import torch
from torch import tensor

import ssdtable
from ssdtable import Table
from ssdtable.optim import SGD

WEIGHT = torch.randn(10, 6, generator=torch.Generator().manual_seed(0)).half().float()
NO_IDS = tensor([], dtype=torch.int64)


def compare(kind, inputs, kernels, weights=None, dtype=None, **arguments):
    theirs = getattr(torch.nn, kind).from_pretrained(WEIGHT.clone(), False, **arguments)
    if inputs[0].dim() == 2:
        theirs.include_last_offset = False  # as torch documents, but an older one loses a bag
    with getattr(ssdtable, kind).from_pretrained(
        WEIGHT, False, optimizer=SGD(lr=0.5), kernels=kernels, dtype=dtype, **arguments
    ) as ours:
        results = []
        for module in (ours, theirs):
            own = None if weights is None else weights.clone().requires_grad_()
            out = module(*inputs) if own is None else module(*inputs, per_sample_weights=own)
            out.mul_(2).backward(torch.arange(out.numel()).view(out.shape).cos())
            results.append([out, own if own is None else own.grad])
        torch.testing.assert_close(*results)
        ours.optimizer.step()
        expected = WEIGHT - 0.5 * theirs.weight.grad
        atol = 1e-6 if dtype is None else 1e-2
        torch.testing.assert_close(ours.read(range(10)), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        pytest.param((tensor([1, 2]), tensor([0, 0, 2])), {}, id="empty bags first and last"),
        pytest.param((NO_IDS, tensor([0, 0])), {}, id="no ids"),
        pytest.param((NO_IDS, NO_IDS), {}, id="no bags"),
        pytest.param((tensor([1, 1, 9, 1]).int(), tensor([0, 3]).int()), {}, id="int32"),
        pytest.param((tensor([[1, 2, 3], [4, 2, 2]]).T,), {}, id="2-D, strided"),
        pytest.param((tensor([1, 2, 3]), tensor([0, 1, 3])), {"include_last_offset": True}),
        pytest.param((tensor([[1, 2], [3, 4]]),), {"include_last_offset": True}),
        pytest.param((tensor([9, 9, 1, 9, 2]), tensor([0, 2])), {"padding_idx": -1}),
    ],
)
def test_bags(inputs, arguments, mode, kernels):
    compare("EmbeddingBag", inputs, kernels, mode=mode, **arguments)


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_weighted_bags_and_the_gradient_of_the_weights(padding_idx, dtype, kernels):
    inputs, weights = (tensor([1, 2, 1, 5]), tensor([0, 3, 3])), tensor([0.5, -1, 2, 0])
    compare("EmbeddingBag", inputs, kernels, weights, dtype, mode="sum", padding_idx=padding_idx)


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("ids", [tensor(3), NO_IDS, tensor([[[1, 3], [1, 0]]])])
def test_unpooled_rows(ids, padding_idx, kernels):
    compare("Embedding", (ids,), kernels, padding_idx=padding_idx)


def test_a_new_padding_row_is_zero_and_never_decays_or_trains(path):
    optimizer = SGD(lr=1, weight_decay=0.5)
    with ssdtable.Embedding(5, 2, padding_idx=1, path=path, optimizer=optimizer) as module:
        assert module(tensor([1])).tolist() == [[0, 0]]
        module.write([1], [[4, 4]])
    with ssdtable.Embedding(5, 2, padding_idx=1, path=path, optimizer=optimizer) as module:
        module(tensor([0, 1])).sum().backward()
        optimizer.step()
        assert module(tensor([1])).tolist() == [[4, 4]]


@pytest.mark.parametrize("fused", [False, True])
def test_weighted_features_with_their_own_modes_dims_and_tables(fused, kernels):
    tables = [Table("a", 10, 6), Table("b", 10, 2), Table("c", 10, 6)]
    feature_tables, modes = [2, 0, 1, 0], ["mean", "sum", "sum"]
    ids, offsets = tensor([1, 2, 2, 3, 3, 4, 2, 9, 0]), tensor([0, 1, 2, 5, 5, 6, 7, 8, 9])
    weights = torch.linspace(-1, 2, 9)
    with ssdtable.EmbeddingTables(
        tables,
        mode=modes,
        feature_table_map=feature_tables,
        optimizer=SGD(lr=1),
        fused=fused,
        kernels=kernels,
    ) as module:
        rows = [module.read(table.name, range(10)).requires_grad_() for table in tables]
        theirs, ours = weights.clone().requires_grad_(), weights.clone().requires_grad_()

        def bag(table, index):
            part = slice(*offsets[index : index + 2])
            length = max(1, len(ids[part])) if modes[table] == "mean" else 1
            return (rows[table][ids[part]] * theirs[part, None]).sum(0) / length

        samples = [[bag(t, 2 * f + b) for f, t in enumerate(feature_tables)] for b in range(2)]
        expected, out = torch.stack(list(map(torch.cat, samples))), module(ids, offsets, ours)
        upstream = torch.arange(40.0).view(2, 20).sin()
        torch.autograd.backward([expected, out], [upstream, upstream])
        module.optimizer.step()
        torch.testing.assert_close([out, ours.grad], [expected, theirs.grad])
        for table, before in zip(tables, rows, strict=True):
            torch.testing.assert_close(module.read(table.name, range(10)), before - before.grad)

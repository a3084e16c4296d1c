"""Each mistake gets an error that names its cause, and changes nothing."""

import copy

import pytest
import torch
from torch import tensor

import ssdtable
from ssdtable import EmbeddingBag, EmbeddingTables, Table
from ssdtable.optim import SGD, Adagrad, Adam

IDS = tensor([1, 2])


def expect(builtin, message, call):
    with pytest.raises(builtin, match=message) as caught:
        call()
    assert isinstance(caught.value, ssdtable.Error)


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(
    ("builtin", "message", "inputs"),
    [
        (IndexError, r'id 10 .* table "weight" \(10 rows\)', (tensor([1, 10]), tensor([0]))),
        (RuntimeError, "id -1 ", (tensor([[0, -1]]),)),
        (RuntimeError, r"offsets\[2\] is 0, less than", (IDS, tensor([0, 2, 0]))),
        (RuntimeError, r"offsets\[0\] is 1", (IDS, tensor([1]))),
        (RuntimeError, r"offsets\[1\] is 3, past the end", (IDS, tensor([0, 3]))),
        (RuntimeError, "offsets is empty", (IDS, IDS[:0])),
        (RuntimeError, "input must be int64 or int32, not torch.float32", (IDS.float(), IDS)),
        (RuntimeError, "offsets must be int64", (IDS, tensor([0.0]))),
        (TypeError, "input must be a tensor", ("12", IDS)),
        (TypeError, "not sparse", (IDS.to_sparse(), IDS)),
        (ValueError, "without offsets", (IDS,)),
        (ValueError, "with offsets", (IDS[None], tensor([0]))),
        (ValueError, r"shape \(1, 1, 2\)", (IDS[None, None],)),
        (ValueError, "offsets has shape", (IDS, tensor([[0]]))),
        (ValueError, "per_sample_weights has shape", (IDS, tensor([0]), torch.ones(3))),
        (RuntimeError, "floating-point", (IDS, tensor([0]), IDS)),
    ],
)
def test_a_bad_batch(builtin, message, inputs, padding_idx):
    before = copy.deepcopy(inputs)
    with EmbeddingBag(10, 4, mode="sum", padding_idx=padding_idx, optimizer=SGD()) as bag:
        expect(builtin, message, lambda: bag(*inputs))
        assert (bag.stats().lookups, bag.stats().cached_rows) == (0, 0)
        assert str(inputs) == str(before)
        assert bag(IDS[None]).shape == (1, 4)


def test_the_last_offset_must_be_the_number_of_ids():
    with EmbeddingBag(10, 4, include_last_offset=True, optimizer=None) as bag:
        expect(RuntimeError, r"offsets\[1\] is 1; .* is 2", lambda: bag(IDS, tensor([0, 1])))
        expect(NotImplementedError, 'mode="sum"', lambda: bag(IDS[None], None, torch.ones(1, 2)))


def test_a_bad_batch_for_a_later_table_touches_no_earlier_one():
    with EmbeddingTables([Table("a", 9, 2), Table("b", 2, 3)], optimizer=None) as tables:
        expect(IndexError, 'id 2 .* "b"', lambda: tables(IDS, tensor([0, 1, 2])))
        expect(IndexError, 'id 2 .* "b"', lambda: tables.prefetch(IDS, tensor([0, 1, 2])))
        expect(ValueError, "2 features need", lambda: tables(IDS, tensor([0, 2])))
        assert tables.stats().cached_rows == 0


def bag(path, **options):
    return EmbeddingBag(10, 4, **{"path": path, "optimizer": None} | options)


def tables(path, **options):
    return EmbeddingTables(
        [Table("a", 1, 2), Table("b", 1, 3)], path=path, optimizer=None, **options
    )


@pytest.mark.parametrize(
    ("builtin", "message", "call"),
    [
        (TypeError, "optimizer= is required", lambda p: EmbeddingBag(10, 4, path=p)),
        (TypeError, "instance from ssdtable.optim", lambda p: bag(p, optimizer=SGD)),
        (TypeError, "did you mean cache=", lambda p: bag(p, cach="1MiB")),
        (ValueError, r"cache .* minimum is \d+ bytes", lambda p: bag(p, cache=100)),
        (ValueError, "not a size", lambda p: bag(p, cache="10%")),
        (
            ValueError,
            "of memory that this machine or container has",
            lambda p: EmbeddingBag(None, 4096, path=p, cache="9TB", device="cpu", optimizer=None),
        ),
        (ValueError, "mode is 'avg'", lambda p: bag(p, mode="avg")),
        (ValueError, "dtype is 'float64'", lambda p: bag(p, dtype=torch.float64)),
        (ValueError, "padding_idx is 10", lambda p: bag(p, padding_idx=10)),
        (ValueError, "kernels is 'neon2'", lambda p: bag(p, kernels="neon2")),
        (ValueError, "device is 'gpu'", lambda p: bag(p, device="gpu")),
        (ValueError, "seed must be", lambda p: bag(p, seed=0.5)),
        (TypeError, "give a folder as path=", lambda p: bag(None, store=p)),
        (RuntimeError, "cannot be trained", lambda p: bag(p, read_only=True, optimizer=SGD())),
        (FileNotFoundError, "no store", lambda p: bag(p, read_only=True)),
        (ValueError, "one dim", lambda p: tables(p, mode=None)),
        (ValueError, "1 entries, for 2", lambda p: tables(p, mode=["sum"])),
        (ValueError, r"map\[1\] is 2", lambda p: tables(p, feature_table_map=[0, 2])),
        (ValueError, '"b" no feature', lambda p: tables(p, feature_table_map=[0])),
        (ValueError, "tables is empty", lambda p: EmbeddingTables([], path=p, optimizer=None)),
        (ValueError, "2-D", lambda p: EmbeddingBag.from_pretrained(torch.ones(3), path=p)),
        (
            ValueError,
            "freeze=False to train",
            lambda p: EmbeddingBag.from_pretrained(torch.ones(3, 2), path=p, optimizer=SGD()),
        ),
        (
            ValueError,
            "needs optimizer=",
            lambda p: EmbeddingBag.from_pretrained(torch.ones(3, 2), False, path=p),
        ),
        (ValueError, "nan", lambda p: EmbeddingBag.from_pretrained(tensor([[torch.nan]]), path=p)),
        (ValueError, "lr is -1", lambda p: SGD(lr=-1)),
        (ValueError, "eps is nan", lambda p: Adagrad(eps=float("nan"))),
        (ValueError, r"betas\[1\] is 1", lambda p: Adam(betas=(0.9, 1))),
    ],
)
def test_a_bad_argument_makes_no_store(path, builtin, message, call):
    expect(builtin, message, lambda: call(path))
    assert not path.exists()


def test_what_cannot_work_says_what_to_do():
    with bag(None) as module:
        expect(AttributeError, r"sum needs every row.*weight\[ids\]", module.weight.sum)
        expect(RuntimeError, "state_dict", lambda: copy.deepcopy(module))
        expect(RuntimeError, "leave the module there", lambda: module.to("meta"))
    for call in (lambda: module(IDS[None]), module.stats, module.commit, lambda: module.read([1])):
        expect(RuntimeError, "closed", call)


@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_a_setting_that_becomes_nan_spoils_no_row(name):
    with bag(None, optimizer=SGD()) as module:
        before = module.read(IDS)
        module(IDS[None]).sum().backward()
        module.optimizer.param_groups[0][name] = float("nan")
        expect(ValueError, f"{name} is nan", module.optimizer.step)
        assert torch.equal(module.read(IDS), before)
        module.commit()

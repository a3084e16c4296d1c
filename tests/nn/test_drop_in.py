"""Every argument and input form of torch's two modules, beside those modules."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ssdtable
from ssdtable.optim import SGD

ROWS, DIM = 9, 3

shared_arguments = st.fixed_dictionaries(
    {
        "padding_idx": st.sampled_from([None, 0, 4, -1]),
        "max_norm": st.sampled_from([None, None, 1.0]),
        "norm_type": st.sampled_from([1.0, 2.0, math.inf]),
        "scale_grad_by_freq": st.booleans(),
        "sparse": st.booleans(),
    }
)
integer_dtypes = st.sampled_from([torch.int64, torch.int32])
bags = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=4), min_size=1, max_size=4)


def compare(kind, arguments, calls, dtype=torch.float32):
    """Outputs, the gradients of any weights, and the rows after a step for each call."""
    torch.manual_seed(0)
    weight = torch.randn(ROWS, DIM).to(dtype)
    # torch's EmbeddingBag miscounts on the CPU, so its gradient is scaled here.
    by_hand = kind == "EmbeddingBag" and arguments["scale_grad_by_freq"]
    dense = {**arguments, "sparse": False} | ({"scale_grad_by_freq": False} if by_hand else {})
    theirs = getattr(torch.nn, kind).from_pretrained(weight.float().clone(), False, **dense)
    if calls[0][0].dim() == 2:
        theirs.include_last_offset = False  # as torch documents, but an older one crashes
    reference = torch.optim.SGD(theirs.parameters(), 0.5)
    made = getattr(ssdtable, kind).from_pretrained(weight, False, optimizer=SGD(0.5), **arguments)
    with made as ours:
        for inputs in calls:
            results = []
            for module, optimizer in ((ours, ours.optimizer), (theirs, reference)):
                own = [each if each is None else each.clone() for each in inputs]
                leaves = [
                    t.requires_grad_() for t in own if t is not None and t.is_floating_point()
                ]
                out = module(*own)
                out.sin().sum().backward()
                if by_hand and module is theirs:
                    counts = own[0].flatten().bincount(minlength=ROWS)
                    theirs.weight.grad /= counts.clamp(min=1)[:, None]
                optimizer.step()
                optimizer.zero_grad()
                results.append([out, *(leaf.grad for leaf in leaves)])
            torch.testing.assert_close(*results)
            torch.testing.assert_close(ours.read(torch.arange(ROWS)), theirs.weight)


@settings(max_examples=60)
@given(
    shared_arguments,
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.sampled_from(["offsets", "closed", "2-D", "2-D closed"]),
    st.lists(bags, min_size=2, max_size=2),
    integer_dtypes,
)
def test_embedding_bag(arguments, mode, form, batches, dtype):
    arguments |= {"mode": mode.replace("weighted", "sum"), "include_last_offset": "closed" in form}
    arguments["scale_grad_by_freq"] &= mode != "max"
    calls = []
    for batch in batches:
        if form.startswith("2-D"):
            ids, offsets = torch.tensor([[*bag, 0, 4][:2] for bag in batch], dtype=dtype), None
        else:
            ids = torch.tensor([each for bag in batch for each in bag], dtype=dtype)
            offsets = torch.tensor([0, *map(len, batch)]).cumsum(0).to(dtype)
            offsets = offsets if form == "closed" else offsets[:-1]
        calls.append((ids, offsets, ids.float().cos() if mode == "weighted" else None))
    compare("EmbeddingBag", arguments, calls)


@settings(max_examples=40)
@given(
    shared_arguments, st.sampled_from([(), (0,), (7,), (2, 5), (2, 0), (2, 3, 2)]), integer_dtypes
)
def test_embedding(arguments, shape, dtype):
    generator = torch.Generator().manual_seed(len(shape))
    calls = [[torch.randint(ROWS, shape, dtype=dtype, generator=generator)] for _ in range(2)]
    compare("Embedding", arguments, calls)


def test_jagged_input(device):
    if device != "cpu":
        pytest.skip("the redirection of devices does not know nested tensors")
    weight, offsets = torch.randn(ROWS, DIM), torch.tensor([0, 2, 2, 5])
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([1, 8, 3, 3, 0]), offsets)
    factors = torch.nested.nested_tensor_from_jagged(torch.rand(5), offsets)
    arguments = {"mode": "sum", "include_last_offset": True}
    with ssdtable.EmbeddingBag.from_pretrained(weight, **arguments) as ours:
        theirs = torch.nn.EmbeddingBag.from_pretrained(weight, **arguments)
        torch.testing.assert_close(ours(ids, None, factors), theirs(ids, None, factors))
    with ssdtable.Embedding.from_pretrained(weight) as ours:
        torch.testing.assert_close(ours(ids).unbind(), tuple(weight[each] for each in ids.unbind()))


def test_a_bad_batch_limits_no_norm():
    weight = torch.full((ROWS, DIM), 5.0)
    with ssdtable.EmbeddingBag.from_pretrained(weight, max_norm=1) as bag:
        for ids, offsets in (([1, 2], [0, 3]), ([1, ROWS], [0, 1])):
            with pytest.raises(RuntimeError, match=r"out of range|past"):
                bag(torch.tensor(ids), torch.tensor(offsets))
        assert torch.equal(bag.read(torch.arange(ROWS)), weight)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_read_only_module_limits_norms_and_can_be_copied(kind, path):
    weight, ids = torch.randn(ROWS, DIM) * 3, torch.tensor([[1, 2], [2, 8]])
    getattr(ssdtable, kind).from_pretrained(weight, path=path).close()
    expected = getattr(torch.nn, kind).from_pretrained(weight.clone(), max_norm=1.0)(ids)
    ours = getattr(ssdtable, kind)(
        ROWS, DIM, max_norm=1.0, path=path, read_only=True, optimizer=None
    )
    for each in (copy.copy(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours):
        with each:
            torch.testing.assert_close(each(ids), expected)
            assert torch.equal(each.read(ids), weight[ids])


def test_output_dtype_follows_the_model():
    with ssdtable.Embedding(ROWS, DIM, optimizer=SGD(), output_dtype=torch.float32) as table:
        model = torch.nn.Sequential(table, torch.nn.Linear(DIM, 1)).bfloat16()
        model(torch.tensor([1])).backward()
        assert (table.output_dtype, table.anchor_0.grad.dtype) == (torch.bfloat16, torch.float32)


def test_repr_and_weight(path):
    options = {"max_norm": 2.0, "mode": "max", "padding_idx": -1, "path": path, "optimizer": None}
    with ssdtable.EmbeddingBag(ROWS, DIM, **options) as bag:
        assert (
            repr(bag)
            == f"EmbeddingBag(9, 3, padding_idx=8, max_norm=2.0, path='{path}', mode='max')"
        )
        with pytest.raises(AttributeError, match=r"write\(ids, rows\)"):
            bag.weight = torch.nn.Parameter(torch.ones(ROWS, DIM))


def test_a_jagged_input_keeps_its_longest_length():
    ids = torch.nested.nested_tensor([torch.arange(2), torch.arange(5)], layout=torch.jagged)
    with ssdtable.Embedding(ROWS, DIM, optimizer=None) as ours:
        assert ours(ids).to_padded_tensor(0).shape == (2, 5, DIM)

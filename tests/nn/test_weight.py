"""`module.weight`: each use gives what it gives on torch's module, or names itself in an error."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ssdtable
from ssdtable.errors import NoWeightError
from ssdtable.optim import SGD, Adagrad
from tests.support.stores import stored

ROWS, DIM = 12, 4
IDS = torch.tensor([[1, 7, 7], [0, 11, 1]])
FLAT, OFFSETS = IDS.view(-1), torch.tensor([0, 2, 2])
X = torch.arange(24.0).view(2, 3, DIM).cos()
MASK = torch.arange(ROWS) % 3 == 0


@pytest.fixture(params=["Embedding", "EmbeddingBag"])
def pair(request, device):
    """Our module and torch's, with the same rows."""
    torch.manual_seed(0)
    theirs = getattr(nn, request.param)(ROWS, DIM)
    kind, rows = getattr(ssdtable, request.param), theirs.weight.detach()
    with kind.from_pretrained(rows, False, optimizer=SGD(0.5), device=device) as ours:
        yield ours, theirs


def assert_same_rows(ours, theirs):
    torch.testing.assert_close(ours.read(torch.arange(ROWS)).cpu(), theirs.weight.detach())


READS = {
    "ids": lambda w: w[IDS],
    "from the end": lambda w: w[-1 - IDS],
    "a list": lambda w: w[[3, 3, -1]],
    "an array": lambda w: w[np.array([[2], [5]])],
    "no ids": lambda w: w[[]],
    "a mask": lambda w: w[MASK],
    "one row": lambda w: w[3] * 2,
    "one row by a tensor": lambda w: w[torch.tensor(-2)].clone(),
    "one value": lambda w: w[3, -1] + w[2][1],
    "a slice": lambda w: w[2:9:3].exp(),
    "a slice of a slice": lambda w: w[1:][2:5, 1:3].clone(),
    "ids of a slice": lambda w: w[2::2][[0, -1]],
    "all by name": lambda w: w[:].sum(0),
    "ids and columns": lambda w: w[IDS, 1:3],
    "pairs": lambda w: w[FLAT, FLAT % DIM],
    "columns and then ids": lambda w: w[..., 2:][IDS],
    "a new dimension": lambda w: w[None, :3] if isinstance(w, nn.Parameter) else w[:3][None],
    "narrow": lambda w: w.narrow(0, 2, 3).T @ w[:3],
    "joined": lambda w: torch.cat([w[:2], w[IDS[0]]]),
    "index_select": lambda w: w.index_select(0, FLAT) + torch.index_select(w, 0, FLAT),
    "embedding": lambda w: F.embedding(IDS, w),
    "padding": lambda w: F.embedding(IDS, w, padding_idx=-5),
    "by frequency": lambda w: F.embedding(IDS, w, scale_grad_by_freq=True),
    "max_norm": lambda w: F.embedding(IDS, w, max_norm=1.0),
    "sum": lambda w: F.embedding_bag(FLAT, w, OFFSETS, mode="sum", per_sample_weights=FLAT / 2),
    "mean": lambda w: F.embedding_bag(IDS, w, padding_idx=7),
    "max": lambda w: F.embedding_bag(IDS, w, mode="max"),
    "three ways at once": lambda w: (
        F.embedding_bag(IDS, w) * F.embedding_bag(IDS, w, mode="sum") * w[IDS[:, 0]]
    ),
    "a product with a few rows": lambda w: F.linear(w[IDS], w[:5]),
    "partly detached": lambda w: w[IDS] * w.detach()[IDS] * F.embedding(IDS, w.data),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_lookup_gives_torchs_rows_and_torchs_step(pair, read):
    ours, theirs = pair
    found, expected = read(ours.weight).cpu(), read(theirs.weight)
    torch.testing.assert_close(found, expected)
    for out, optimizer in (
        (found, ours.optimizer),
        (expected, torch.optim.SGD(theirs.parameters(), 0.5)),
    ):
        out.sin().sum().backward()
        optimizer.step()
    assert_same_rows(ours, theirs)


def assign(index, value):
    return lambda w: w.__setitem__(index, value)


def add_to_a_row(w):
    w[3] += 1
    w[IDS[1]] *= 2


WRITES = {
    "ids": assign(IDS[1], X[0]),
    "a number": assign([2, -1], 5),
    "a mask": assign(MASK, X[0, 0]),
    "a row": assign(-2, X[0, 1]),
    "a value": assign((4, 2), 9.0),
    "a slice": assign(slice(1, 7, 2), X[1]),
    "a column": assign((slice(None), 1), torch.arange(12.0)),
    "pairs": assign((IDS[1], IDS[1] % DIM), X[0, 0, :3]),
    "all": assign(..., X.view(6, DIM).repeat(2, 1)),
    "in place": add_to_a_row,
    "a view of a view": lambda w: w[2:6][1][1:].zero_(),
    "a function in place": lambda w: w[4:6].clamp_(min=0).mul_(3),
    "out=": lambda w: F.normalize(w[:3], out=w[:3]),
    "a filled row": lambda w: w[0].fill_(2.0),
    "copy_": lambda w: w.copy_(torch.arange(48.0).view(ROWS, DIM)),
    "copy_ of one row to all": lambda w: w.copy_(X[0, 0].double()),
    "copy_, transposed": lambda w: w.T.copy_(torch.arange(48.0).view(DIM, ROWS)),
    "from its other rows": lambda w: w[:3].copy_(w[5:8]),
    "index_add_": lambda w: w.index_add_(0, FLAT, X.view(6, DIM), alpha=2),
    "index_copy_": lambda w: w.index_copy_(0, IDS[1], X[0]),
    "index_fill_": lambda w: w.index_fill_(0, FLAT, 3),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_store_and_the_cache(pair, write):
    ours, theirs = pair
    ours.weight[IDS].sum().backward()
    ours.optimizer.step()
    theirs.weight.data.index_add_(0, FLAT, torch.ones(6, DIM), alpha=-0.5)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            write(ours.weight), write(theirs.weight)
    write(ours.weight.data), write(theirs.weight.data)
    assert_same_rows(ours, theirs)
    torch.testing.assert_close(ours.weight[IDS].cpu(), theirs.weight[IDS])
    with pytest.raises(RuntimeError, match=r"in.place|out="):
        write(ours.weight)
    assert_same_rows(ours, theirs)


def test_it_describes_itself_and_is_not_a_parameter(pair, device):
    ours, theirs = pair
    weight = ours.weight
    assert (weight.shape, weight.dtype, weight.device) == ((ROWS, DIM), torch.float32, ours.device)
    assert (len(weight), weight.size(1), weight.T.shape, weight[0].shape) == (12, 4, (4, 12), (4,))
    assert (ours.weight is weight, weight.contiguous() is weight) == (True, True)
    assert (weight.new_zeros(2).device, X.double().to(weight).dtype) == (ours.device, torch.float32)
    assert ([name for name, _ in ours.named_parameters()], weight.grad) == (["anchor_0"], None)
    assert (repr(weight), f"{weight[1, 1]:.2f}") == (
        '<table "weight" on SSD: (12, 4), torch.float32>',
        f"{theirs.weight[1, 1]:.2f}",
    )
    assert weight[2].tolist() == weight.data[2].numpy().tolist() == theirs.weight[2].tolist()
    ours.weight.requires_grad = False
    assert (weight[IDS].requires_grad, ours.anchor_0.requires_grad) == (False, False)
    assert ours.weight.requires_grad_()[IDS].requires_grad
    ours.weight.data = torch.ones(ROWS, DIM)
    assert torch.equal(weight.full_tensor().cpu(), torch.ones(ROWS, DIM))


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, values: values * 2)


REFUSED = {
    "sum": lambda w: w.sum(),
    "norm": lambda w: torch.norm(w.data, dim=1),
    "mul_": lambda w: w.data.mul_(2),
    "normalize": lambda w: F.normalize(w.data, out=w.data),
    "clone": lambda w: w.detach().clone(),
    "half": lambda w: w.half(),
    "numpy": lambda w: np.asarray(w.detach()),
    "tolist": lambda w: w.tolist(),
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
    "cat": lambda w: torch.cat([w, w[:1]]),
    "mean": lambda w: w[:, :2].mean(),
    "indexing": lambda w: w[None],
    "copy_": lambda w: torch.empty(ROWS, DIM).copy_(w),
    "matmul with gradients": lambda w: w[IDS] @ w.T,
    "linear with gradients": lambda w: F.linear(w[IDS], w.detach()),
    "matmul": lambda w: w.data.T @ w.data,
    "Parameter": lambda w: nn.Parameter(w, requires_grad=False),
    "gradient hook": lambda w: w.register_hook(print),
    ".grad": lambda w: w[IDS].sum().backward() or w.grad,
    "trunc_normal_": lambda w: nn.init.trunc_normal_(w, std=0.02),
    "t_": lambda w: w.data[:DIM].t_(),
    "setting .data": lambda w: setattr(w[3], "data", torch.ones(DIM)),
    "autograd.grad": lambda w: torch.autograd.grad(w[IDS].sum(), w, allow_unused=True),
    "autograd.backward": lambda w: w[IDS].sum().backward(inputs=[w]),
    "custom autograd function": lambda w: Doubled.apply(w[:2]).sum().backward(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_every_row_is_named(pair, name, device):
    if device == "standin" and name == "custom autograd function":
        pytest.skip("torch's engine aborts on the stand-in when this leaf is given a gradient")
    asks = "handle_torch_function" in torch.autograd.backward.__code__.co_names
    if name == "autograd.backward" and not asks:
        pytest.skip("this version of torch does not show backward's inputs to a subclass")
    ours, theirs = pair
    with pytest.raises(NoWeightError, match=f"{name} .*; .+"):
        REFUSED[name](ours.weight)
    assert_same_rows(ours, theirs)


def test_a_change_that_cannot_reach_the_table_is_an_error(pair, device):
    if device == "standin":
        pytest.skip("the stand-in's tensors have a class of their own")
    ours, theirs = pair
    rows = ours.weight.data[:4]
    for view in (rows.view(-1), rows.view(-1)[2:].data, rows[None], *rows, *rows.chunk(2, 1)):
        with pytest.raises(NoWeightError, match="zero_ changed a copy"):
            view.zero_()
        assert type(view + 1) is type(pickle.loads(pickle.dumps(view))) is torch.Tensor
        view.clone().zero_()
    assert_same_rows(ours, theirs)


def test_contiguous_copies_what_torchs_copies(pair):
    for module in pair:
        weight = module.weight.data
        for view in (weight[:3].T, weight[4::2], weight[2:4, 1:], weight[5:7], weight[0, :2]):
            view.contiguous().add_(1)
    assert_same_rows(*pair)


def test_bad_indices_and_values_change_nothing(pair):
    ours, theirs = pair
    weight = ours.weight.data
    for index in (12, -13, [0, 12], [-13], (0, 4), MASK[1:]):
        with pytest.raises(IndexError):
            weight[index].clone()
        with pytest.raises(IndexError):
            weight[index] = 1
    with pytest.raises(IndexError):
        weight[2:4][[2]]
    with pytest.raises(ValueError, match="do not fit"):
        weight.copy_(torch.ones(ROWS, 3))
    with pytest.raises(ValueError, match=r"store\.grow"):
        ours.weight.data = torch.ones(20, DIM)
    assert_same_rows(ours, theirs)


@pytest.mark.parametrize("trained", [False, True])
def test_a_late_nan_stops_a_whole_copy_which_otherwise_keeps_the_state(trained):
    rows = torch.rand(20_000, 128)
    with ssdtable.Embedding(*rows.shape, optimizer=Adagrad()) as module:
        if trained:
            module(FLAT).sum().backward()
            module.optimizer.step()
        before, state = module.read(FLAT), module.store.read_state("weight", FLAT)
        with pytest.raises(ValueError, match=r"row 19999 .* nan"):
            module.weight.data.copy_(rows.index_fill(0, torch.tensor(19_999), torch.nan))
        assert torch.equal(module.read(FLAT), before)
        module.weight.data.copy_(rows)
        assert torch.equal(module.weight.full_tensor(), rows)
        np.testing.assert_equal(module.store.read_state("weight", FLAT), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_run_in_chunks_and_see_rows_that_are_only_cached(dtype, device):
    options = {"dtype": dtype, "optimizer": SGD(1.0), "device": device}
    with ssdtable.Embedding(20_000, 64, **options) as module, torch.no_grad():
        with torch.enable_grad():
            module(torch.tensor([5, 19_999])).sum().backward()
        module.optimizer.step()
        weight, dense = module.weight, module.read(torch.arange(20_000)).to(dtype)
        x, bias = torch.randn(2, 3, 64).to(weight), torch.randn(20_000).to(weight)
        assert max(len(rows) for _, rows in weight.blocks()) < 10_000
        for product in (
            lambda w: x @ w.T,
            lambda w: torch.matmul(x[0], w.transpose(0, 1)),
            lambda w: x[0].mm(w[1:].t()),
            lambda w: F.linear(x, w, bias),
            lambda w: w @ x[0, 0],
            lambda w: w[::2, :3] @ x[..., :3].mT,
        ):
            torch.testing.assert_close(product(weight).cpu(), product(dense).cpu())


INITS = {
    "uniform_": (lambda w: nn.init.uniform_(w, 2, 3), ssdtable.Uniform(2, 3)),
    "normal_": (lambda w: nn.init.normal_(w.data, std=0.1), ssdtable.Normal(0, 0.1)),
    "constant_": (lambda w: nn.init.constant_(w, 3), ssdtable.Constant(3)),
    "zeros_": (nn.init.zeros_, ssdtable.Constant(0)),
    "a slice of all": (assign(slice(None), 2), ssdtable.Constant(2)),
    "xavier_uniform_": (nn.init.xavier_uniform_, ssdtable.Uniform(-2e-6, 2e-6)),
    "xavier_normal_": (nn.init.xavier_normal_, ssdtable.Normal(0, 2e-6 / 3**0.5)),
    "kaiming_uniform_": (nn.init.kaiming_uniform_, ssdtable.Uniform(-0.5, 0.5)),
    "kaiming_normal_": (nn.init.kaiming_normal_, ssdtable.Normal(0, 0.5 / 3**0.5)),
}


@pytest.mark.parametrize(("call", "expected"), INITS.values(), ids=INITS)
def test_init_stores_no_row(call, expected):
    with ssdtable.Embedding(15 * 10**11 - 24, 24, padding_idx=1, optimizer=SGD()) as module:
        before = module(FLAT)
        module.write([7], torch.ones(1, 24))
        with torch.no_grad():
            call(module.weight)
        init = module.store.tables["weight"].init
        assert (type(init), vars(init)) == (type(expected), pytest.approx(vars(expected)))
        assert len(stored(module.store, "weight")[0]) == 0
        assert torch.equal(module(FLAT), module.read(FLAT))
        assert (module(FLAT) != before).any(1)[[1, 3]].all()
        assert (
            module.read([1]).any() == module.read([2]).any()
        )  # as in torch, padding is not spared


def test_new_rows_follow_torchs_generator_unless_the_table_has_a_seed(path):
    def drawn(module, seed, **named):
        torch.manual_seed(seed)
        return nn.init.normal_(module.weight, **named)[FLAT].tolist()

    with ssdtable.Embedding(10**9, 2, padding_idx=0, path=path, optimizer=SGD()) as module:
        assert drawn(module, 1) == drawn(module, 1) != drawn(module, 2)
        own = [drawn(module, seed, generator=torch.Generator().manual_seed(3)) for seed in (1, 2)]
        assert own[0] == own[1]
        module.reset_parameters()
        rows = module.read(FLAT)
        assert rows.any(1).tolist() == (FLAT != 0).tolist()
    with ssdtable.Embedding(10**9, 2, path=path, optimizer=None) as again:
        assert torch.equal(again.read(FLAT), rows)
    with ssdtable.Embedding(10**9, 2, seed=5, optimizer=None) as module:
        assert drawn(module, 1) == drawn(module, 2)


def test_a_constructor_that_runs_again_cannot_wipe_a_table(path):
    def built(**options):
        return ssdtable.Embedding(ROWS, DIM, path=path, optimizer=Adagrad(), **options)

    with built() as module:
        module(FLAT).sum().backward()
        module.optimizer.step()
        trained = module.read(FLAT)
        with pytest.raises(NoWeightError, match=r"reset_parameters .* has been trained"):
            module.reset_parameters()
    with built() as module:
        for wipe in (nn.init.xavier_uniform_, lambda w: w.data.copy_(torch.ones(ROWS, DIM))):
            with pytest.raises(NoWeightError, match=r"stored rows.*reopen=True.*overwrite=True"):
                wipe(module.weight)
        assert torch.equal(module.read(FLAT), trained)
    with built(overwrite=True) as module:
        nn.init.ones_(module.weight)
        assert module(FLAT).eq(1).all()
        assert module.store.read_state("weight", FLAT) == {}


def test_a_large_slice_is_never_copied_or_written():
    with ssdtable.Embedding(10**9, 8, optimizer=None) as module:
        weight = module.weight
        for call in (weight[1:].sum, weight[1:].normal_, weight[:, 0].zero_):
            with pytest.raises(NoWeightError, match=r"needs (999999999 rows|every row)"):
                call()
        with pytest.raises(NoWeightError, match="copy_"):
            weight.copy_(torch.ones(8))
        assert torch.equal(weight[-2:], module.read([10**9 - 2, 10**9 - 1]))


def test_a_table_with_no_bound_takes_any_id():
    ids = torch.tensor([-5, 2**63 - 1])
    with ssdtable.Embedding(None, DIM, optimizer=None) as module:
        weight = nn.init.constant_(module.weight, 2)
        weight[-5] = 1
        assert weight[ids].tolist() == F.embedding(ids, weight).tolist() == [[1] * 4, [2] * 4]
        assert weight[-6:-4, 0].tolist() == [2, 1]
        for call in (weight.full_tensor, lambda: X @ weight.T):
            with pytest.raises(NoWeightError, match="every row"):
                call()


def test_a_quantised_table_shows_floats(path, tmp_path):
    with ssdtable.Embedding.from_pretrained(X[0], path=path) as module:
        module.store.publish(tmp_path / "served", "int8")
    with ssdtable.Embedding(3, DIM, path=tmp_path / "served", optimizer=None) as served:
        rows = served.read([0, 1, 2])
        torch.testing.assert_close(X @ served.weight.T, X @ rows.T)


def test_a_compiled_model_can_use_it():
    with ssdtable.Embedding(ROWS, DIM, optimizer=SGD(1.0)) as module:

        def loss(ids):
            weight = module.weight
            return (weight[ids] + F.embedding(ids, weight) + weight[:3] * weight.shape[1]).sum()

        before, expected = module.read([2, 11]), loss(IDS).item()
        (found := torch.compile(loss, backend="aot_eager")(IDS)).backward()
        module.optimizer.step()
        assert found.item() == pytest.approx(expected)
        torch.testing.assert_close(
            before - module.read([2, 11]), torch.tensor([[8.0], [2]]).expand(2, 4)
        )


def test_a_detached_lookup_follows_the_modules_mode():
    with ssdtable.Embedding(ROWS, DIM, optimizer=SGD(), missing="zeros") as module:
        for training in (False, True):
            assert F.embedding(IDS, module.train(training).weight.detach()).any() == training

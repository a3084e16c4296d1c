import copy
import pickle

import pytest
import torch
from torch import nn

import ssdtable
from ssdtable.errors import NoWeightError, SsdtableWarning
from ssdtable.optim import Adagrad
from ssdtable.store.inspection import has_stored

IDS = torch.tensor([[1, 2, 0], [2, 7, 7]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(5000, 8, padding_idx=0)
        self.inner = nn.ModuleDict(
            {"bag": nn.EmbeddingBag(9000, 8, mode="max"), "again": self.words}
        )
        self.frozen = nn.Embedding.from_pretrained(torch.randn(3000, 8).half())
        self.small = nn.Embedding(8, 8)

    def forward(self, ids):
        rows = self.words(ids) * self.inner["again"](ids + 1) + self.frozen(ids) + self.small(ids)
        return (rows.sum(1) * self.inner["bag"](ids)).sum()


def offloaded(path, model=None, **options):
    options = {"cache": "200KiB", "optimizer": Adagrad(0.1), "min_bytes": "1KiB", **options}
    return ssdtable.offload(model or Model(), path, **options)


def step(model, *optimizers):
    (loss := model(IDS)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def test_the_model_trains_as_before_within_one_budget(path):
    theirs, ours = Model(), offloaded(path)
    tables = ours.words, ours.inner["bag"], ours.frozen
    assert list(ssdtable.store_of(ours).tables) == ["words", "inner.bag", "frozen"]
    assert (ours.inner["again"], type(ours.small)) == (ours.words, nn.Embedding)
    assert (ours.frozen(IDS).requires_grad, ours.frozen(IDS).dtype) == (False, torch.float16)
    assert 190 * 1024 < sum(table.stats().cache_budget_bytes for table in tables) <= 200 * 1024
    reference = torch.optim.Adagrad(theirs.parameters(), 0.1)
    dense = torch.optim.Adagrad(ssdtable.dense_parameters(ours), 0.1)
    expected = [step(theirs, reference) for _ in range(4)]
    assert [step(ours, dense, ours.words.optimizer) for _ in range(4)] == pytest.approx(
        expected, 1e-5
    )
    ssdtable.store_of(ours).close()


def test_running_again_never_destroys_training(path):
    model = offloaded(path)
    first, trained = step(model, model.words.optimizer), model(IDS).item()
    ssdtable.store_of(model).close()
    with pytest.raises(ValueError, match=r"has stored rows.*reopen=True.*overwrite=True"):
        offloaded(path, untouched := Model())
    assert type(untouched.words) is nn.Embedding
    for option, expected in (("reopen", trained), ("overwrite", first)):
        model = offloaded(path, **{option: True})
        assert model(IDS).item() == expected
        ssdtable.store_of(model).close()


def test_what_cannot_move_stays_with_a_notice(path):
    class Named(nn.Embedding):
        name = "mine"

    model = nn.Sequential(
        *(kind(9, 4) for kind in (nn.Embedding, Named, nn.Embedding)), nn.Linear(4, 9)
    )
    model[3].weight = model[0].weight
    with pytest.warns(SsdtableWarning) as notices:
        ssdtable.offload(model, path, optimizer=None)
    assert sorted(str(notice.message) for notice in notices) == [
        'offload leaves "0" in memory, because its weight is tied to another layer\'s',
        'offload leaves "1" in memory, because it has a `name` of its own, which is a name that '
        "ssdtable's modules need",
    ]
    assert list(ssdtable.store_of(model).tables) == ["2"]


def test_a_weight_on_the_meta_device_is_never_made(path):
    with ssdtable.offload(nn.Embedding(10**12, 64, device="meta"), path, optimizer=None) as table:
        table.write([1], torch.ones(1, 64))
    with pytest.raises(ValueError, match="has stored rows"):
        ssdtable.offload(nn.Embedding(10**12, 64, device="meta"), path, optimizer=None)
    fresh = nn.Embedding(10**12, 64, device="meta")
    with ssdtable.offload(fresh, path, optimizer=None, overwrite=True) as table:
        assert table(IDS).max() > 1 > table.read([1]).min()


def test_exclusion_weight_hooks_a_flat_buffer_and_unfreezing(path):
    model = nn.Sequential(*(nn.Embedding(9, 4) for _ in range(3)))
    nn.utils.vector_to_parameters(torch.randn(108), model.parameters())
    model[0].requires_grad_(False)
    model[1].weight.register_hook(torch.neg)
    with pytest.warns(SsdtableWarning, match='"1" in memory, because it has hooks'):
        ssdtable.offload(model, path, optimizer=Adagrad(), exclude=["2"])
    assert list(ssdtable.store_of(model).tables) == ["0"]
    assert model.requires_grad_(True)[0](IDS).requires_grad


def test_a_failure_leaves_the_model_and_no_store(path):
    model = Model()
    model.frozen.weight[5] = torch.nan
    before = copy.copy(model._modules)
    with pytest.raises(ValueError, match='row 5 of table "frozen" has nan'):
        offloaded(path, model)
    assert (model._modules, path.exists()) == (before, False)


class Scaled(nn.Embedding):
    """It has all that a subclass can add: a buffer, a parameter, a child and an attribute."""

    def __init__(self, rows, dim):
        super().__init__(rows, dim, padding_idx=0)
        self.register_buffer("scale", torch.tensor(3.0))
        self.shift = nn.Parameter(torch.ones(dim))
        self.norm = nn.LayerNorm(dim)
        self.offset = 1

    def forward(self, ids):
        rows = super().forward(ids) + nn.functional.embedding(ids + self.offset, self.weight)
        return self.norm(rows * self.scale.to(self.weight.dtype)) * self.shift


class Elaborate(nn.Module):
    def __init__(self, rows=9):
        super().__init__()
        torch.manual_seed(0)
        self.scaled = Scaled(rows, 8)
        self.items = nn.Embedding(rows, 8, padding_idx=2)
        self.items.register_forward_pre_hook(lambda _, given: given[0] + 1)
        self.doubling = self.items.register_forward_hook(lambda module, given, out: out * 2)
        self.history = nn.EmbeddingBag(rows, 8, mode="sum", _weight=self.items.weight.detach())
        self.history.weight = self.items.weight

    def forward(self, ids):
        return ((self.scaled(ids) * self.items(ids)).sum(1) * self.history(ids)).sin().sum()


def small(model, path=None, **options):
    return ssdtable.offload(model, path, **{"optimizer": ssdtable.optim.SGD(0.01), **options})


def test_subclasses_hooks_and_tied_modules_train_as_before(path):
    theirs, ours = Elaborate(), small(Elaborate(), path)
    assert list(ssdtable.store_of(ours).tables) == ["scaled", "items"]
    assert isinstance(ours.scaled, Scaled) is isinstance(ours.history, nn.EmbeddingBag) is True
    assert (ours.history.weight is ours.items.weight, ours.history.padding_idx) == (True, None)
    reference = torch.optim.SGD(theirs.parameters(), 0.01)
    dense = torch.optim.SGD(ssdtable.dense_parameters(ours), 0.01)
    assert len(dense.param_groups[0]["params"]) == 3
    for _ in range(2):
        found = [step(ours, dense, ours.items.optimizer) for _ in range(2)]
        assert found == pytest.approx([step(theirs, reference) for _ in range(2)], 1e-3)
        ours.doubling.remove(), theirs.doubling.remove()
    ssdtable.store_of(ours).close()


def test_what_a_subclass_adds_is_saved_loaded_cast_and_pickled(path):
    theirs, ours = Elaborate(), small(Elaborate(), path)
    saved, first = copy.deepcopy(ours.state_dict()), ours(IDS).item()
    assert {key.replace("snapshot", "weight") for key in saved} == set(theirs.state_dict())
    for state in (saved, theirs.state_dict()):
        step(ours, torch.optim.SGD(ssdtable.dense_parameters(ours), 0.1), ours.items.optimizer)
        ours.scaled.scale += 1
        ours.load_state_dict(state)
        assert ours(IDS).item() == first
    assert ours.load_state_dict({"scaled.other": IDS}, strict=False).unexpected_keys == [
        "scaled.other"
    ]
    assert ours.bfloat16().scaled(IDS).dtype == ours.scaled.shift.dtype == torch.bfloat16
    assert ours.scaled.anchor_0.dtype == torch.float32
    ssdtable.store_of(ours).close()
    served = small(Elaborate(), path, optimizer=None, reopen=True, read_only=True).scaled
    for again in (pickle.loads(pickle.dumps(served)), copy.deepcopy(served)):
        assert isinstance(again, Scaled)
        assert torch.equal(again(IDS), theirs.scaled(IDS))


def test_init_code_that_asks_for_torchs_class_finds_the_table():
    model = small(nn.Sequential(nn.Embedding(9, 4)))
    model.apply(lambda each: isinstance(each, nn.Embedding) and nn.init.ones_(each.weight))
    assert model(IDS).eq(1).all()
    assert not has_stored(ssdtable.store_of(model), "0")
    with pytest.warns(SsdtableWarning, match="found no embedding module"):
        small(model)


def test_a_computed_weight_stays():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Embedding(9, 4)), nn.Embedding(9, 4)
    )
    with pytest.warns(SsdtableWarning, match='"0" in memory, because its weight is computed'):
        assert list(ssdtable.store_of(small(model)).tables) == ["1"]


@pytest.mark.parametrize(
    "hold",
    [
        lambda m: [m.words.weight],
        lambda m: torch.optim.SGD(m.words.parameters()),
        lambda m: m.words,
        lambda m: m.words.weight.data[1:],
    ],
)
def test_a_weight_that_is_still_held_is_named(hold):
    model = Model()
    held = hold(model)
    with pytest.warns(SsdtableWarning, match='still holds the old weight of "words", such as'):
        offloaded(None, model)
    assert held is not None


class Huge(nn.Module):
    def __init__(self, rows=10**12):
        super().__init__()
        self.users = nn.Embedding(rows, 8, padding_idx=0)
        self.items = nn.EmbeddingBag(rows, 8)
        self.kinds = nn.Embedding(10, 8)
        nn.init.uniform_(self.items.weight, 5, 6)
        self.items.weight.data[7] = 1
        self.first = self.users.weight.data[1].clone()
        nn.functional.normalize(self.kinds.weight.data, out=self.kinds.weight.data)
        self.users.weight.requires_grad = False
        self.to("cpu")

    def forward(self, ids):
        return (self.users(ids).sum(1) * self.items(ids) + self.kinds(ids).sum(1)).sum()


def test_a_function_builds_a_model_that_would_fit_no_memory(path):
    model = small(Huge, path)
    store, ids = ssdtable.store_of(model), torch.tensor([0, 1, 7, 10**12 - 1])
    assert [has_stored(store, name) for name in ("items", "kinds")] == [True, True]
    assert model.items.read(ids).floor().mean(1).tolist() == [5, 5, 1, 5]
    assert model.users.read(ids).any(1).tolist() == [False, True, True, True]
    assert torch.equal(model.users.read(1), model.first)
    torch.testing.assert_close(model.kinds.read(range(10)).norm(dim=1), torch.ones(10))
    assert [model.users.weight.requires_grad, model.items.weight.requires_grad] == [False, True]
    first, trained = step(model, model.items.optimizer), model(IDS).item()
    store.close()
    assert first != trained
    with pytest.raises(ValueError, match="reopen=True"):
        small(Huge, path)
    for options in ({}, {"optimizer": None, "read_only": True}):
        model = small(Huge, path, reopen=True, **options)
        assert model(IDS).item() == trained
        ssdtable.store_of(model).close()


def test_a_built_model_follows_torchs_seed_and_its_own_casts():
    def rows(seed):
        torch.manual_seed(seed)
        return small(lambda: Huge().half()).users(IDS)

    assert rows(0).dtype == torch.float16
    assert rows(0).tolist() == rows(0).tolist() != rows(1).tolist()
    torch.manual_seed(0)
    theirs = Huge(50)
    torch.manual_seed(0)
    assert small(lambda: Huge(50))(IDS).item() == pytest.approx(theirs(IDS).item())


def test_a_built_table_that_must_stay_is_made_in_memory():
    def build():
        model = nn.Sequential(*(nn.Embedding(2**17, 8) for _ in range(3)), nn.Linear(8, 2**17))
        model[3].weight = nn.init.constant_(model[0].weight, 2)
        return model

    with pytest.warns(SsdtableWarning, match='"0" in memory, because its weight is tied'):
        model = small(build, exclude=["1"])
    assert list(ssdtable.store_of(model).tables) == ["2"]
    assert (model[3].weight is model[0].weight, model[0].weight.mean().item()) == (True, 2)
    assert (type(model[1].weight), round(model[1].weight.std().item(), 1)) == (nn.Parameter, 1)


def test_a_function_that_fails_leaves_no_store(path):
    with pytest.raises(NoWeightError, match="norm needs every row"):
        small(lambda: nn.Embedding(10**9, 8).weight.norm(), path)
    with pytest.raises(TypeError, match=r"must return a torch\.nn\.Module, not int"):
        small(lambda: 3, path)
    with pytest.raises(ValueError, match='init names "x"'):
        small(Huge, path, init={"x": ssdtable.Constant()})
    assert not path.exists()


def test_init_takes_the_place_of_a_weight():
    model = small(Elaborate(), init={"history": ssdtable.Constant(4)})
    assert model.items.read([1, 2]).mean(1).tolist() == [4, 0]


def test_a_hook_on_loading_is_given_the_module_that_is_in_the_model(path):
    model, seen = nn.Sequential(nn.Embedding(9, 2)), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    with ssdtable.store_of(small(model, path)):
        model.load_state_dict(model.state_dict())
    assert seen == [model[0]]


def test_a_weight_with_a_second_name_stays_in_memory():
    def build():
        module = nn.Embedding(2**18, 4)
        module.table = module.weight
        return nn.ModuleList([module, nn.Embedding(9, 2)])

    with pytest.warns(SsdtableWarning, match="under another name"):
        model = small(build)
    with ssdtable.store_of(model):
        assert model[0].table is model[0].weight


def test_freezing_a_weight_leaves_the_rest_of_its_module_alone():
    module = small(nn.Sequential(Scaled(9, 4)))[0]
    module.norm.bias.requires_grad = False
    for trains in (False, True):
        module.weight.requires_grad = trains
        found = module.anchor_0, module.shift, module.norm.bias
        assert [each.requires_grad for each in found] == [trains, True, False]


@pytest.mark.parametrize("size", ["num_embeddings", "embedding_dim"])
def test_a_subclass_whose_sizes_are_not_its_weights_stays(size):
    model = nn.Sequential(Scaled(9, 4), Scaled(9, 4))
    setattr(model[0], size, 2)
    with pytest.warns(SsdtableWarning, match=f'"0" in memory, because it has a `{size}`'):
        assert list(ssdtable.store_of(small(model)).tables) == ["1"]


def test_what_was_set_on_a_module_after_its_constructor_still_holds():
    model = nn.Sequential(nn.Embedding(8, 4))
    model[0].padding_idx = -1
    model[0].compile(backend="eager")
    before = model[0].weight.detach().clone()
    small(model)(IDS).sum().backward()
    model[0].optimizer.step()
    assert (model[0].read(range(8)).cpu() != before).any(1).nonzero().view(-1).tolist() == [0, 1, 2]


def test_parameters_that_are_views_of_a_built_table_keep_their_shapes_and_ties():
    def build():
        model = nn.Sequential(nn.Embedding(300_000, 4), nn.Linear(1, 1))
        model.row = nn.Parameter(model[0].weight.data[7])
        model[1].weight = nn.Parameter(model[0].weight.T)
        return model

    with pytest.warns(SsdtableWarning, match="tied|no embedding"):
        model = ssdtable.offload(build, optimizer=Adagrad())
    assert model[0].weight.shape == model[1].weight.T.shape == (300_000, 4)
    model.row.data.fill_(3)
    assert model[0].weight[7].tolist() == model[1].weight[:, 7].tolist() == [3] * 4


@pytest.mark.parametrize("exclude", [[], ["0"]])
def test_a_view_of_a_built_table_that_is_still_held_is_named(exclude):
    def build():
        model = nn.Sequential(nn.Embedding(300_000, 4), nn.Embedding(3, 4))
        model.register_buffer("first", model[0].weight.data[0])
        return model

    with pytest.warns(SsdtableWarning, match='old weight of "0"'):
        ssdtable.store_of(ssdtable.offload(build, optimizer=Adagrad(), exclude=exclude)).close()


def test_no_attribute_of_a_module_is_overwritten():
    with ssdtable.Embedding(3, 2, optimizer=Adagrad()) as ours:
        names = vars(ours).keys() - vars(nn.Embedding(3, 2)).keys()
    for name in names:
        setattr(module := nn.Embedding(3, 2), name, 7)
        with pytest.warns(SsdtableWarning, match=f"`{name}`|no embedding"):
            assert ssdtable.offload(module, optimizer=Adagrad()) is module

"""Wrapped collections, frozen tables, evaluation, defaults and errors."""

import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.modules import mc_embedding_modules as managed
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from ssdtable import torchrec as plugin
from ssdtable.errors import Error, IdOutOfRangeError, SsdtableWarning
from ssdtable.torchrec.sharding import rank_of
from tests.support import recommender as r

ROWS, DIM = 41, 8


def tables(names, kind=torchrec.EmbeddingBagConfig, rows=ROWS):
    return [kind(rows, DIM, name, feature_names=[name]) for name in names]


def bags(names, where="cpu", **options):
    torch.manual_seed(0)
    return torchrec.EmbeddingBagCollection(tables(names), device=torch.device(where), **options)


def shard(module, path, placed=(), **options):
    constraints = {name: r.ParameterConstraints([kind]) for name, kind in dict(placed).items()}
    model = torch.nn.Sequential(module)
    return plugin.shard(model, path, cache="1MiB", constraints=constraints, **options)


def batch(names, ids=(3, 30, 40), dtype=torch.int64):
    """Every rank has this one bag for each feature, so their mean gradient is one rank's."""
    values, lengths = torch.tensor(ids, dtype=dtype), torch.full((len(names),), len(ids))
    return torchrec.KeyedJaggedTensor(list(names), values.repeat(len(names)), None, lengths)


def out(model, names, **options):
    return model(batch(names, **options).to(r.device())).values()


def on_ssd(model):
    return sorted(rank_of(model).tables)


class Processed(torch.nn.Module):
    """Table "c" is frozen. DDP averages the positions' gradients only if it sees a tensor."""

    def __init__(self):
        super().__init__()
        inner = bags("abc", is_weighted=True)
        inner.embedding_bags["c"].requires_grad_(False)
        trained = [each for each in inner.parameters() if each.requires_grad]
        _apply_optimizer_in_backward(torch.optim.SGD, trained, {"lr": 0.1})
        positions = PositionWeightedModuleCollection(dict.fromkeys("abc", 3), torch.device("cpu"))
        self.bags = FeatureProcessedEmbeddingBagCollection(inner, positions)

    def forward(self, features):
        pooled = self.bags(features)
        return torch.cat([pooled[name] for name in "abc"])


def feature_processed(folder):
    def trained(model, where):
        dense = [each for name, each in model.named_parameters() if "position" in name]
        optimizer = torch.optim.SGD(dense, 0.1)
        for _ in range(3):
            model(batch("abc").to(where)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model(batch("abc").to(where)).cpu()

    wanted = trained(Processed(), torch.device("cpu"))
    for kind in ("row_wise", "table_wise"):
        model = shard(Processed(), folder / kind, dict.fromkeys("abc", kind), tables=["a"])
        assert on_ssd(model) == ["a"]
        torch.testing.assert_close(trained(model, r.device()), wanted)
        plugin.close(model, commit=False)


def collisions(pooled, where="cpu"):
    configs = tables("m", torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig, 8)
    configs[0].init_fn = torch.nn.init.normal_
    torch.manual_seed(0)
    kind = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    inner = kind(configs, device=torch.device(where))
    _apply_optimizer_in_backward(torch.optim.Adagrad, inner.parameters(), {"lr": 0.5, "eps": 0.01})
    mapping = mc_modules.MCHManagedCollisionModule(
        8, torch.device(where), mc_modules.LFU_EvictionPolicy(), 1
    )
    wrapper = (
        managed.ManagedCollisionEmbeddingBagCollection
        if pooled
        else managed.ManagedCollisionEmbeddingCollection
    )
    return wrapper(inner, mc_modules.ManagedCollisionCollection({"m": mapping}, configs), True)


def raw_rows(model, ids):
    """Returns the rows of raw ids."""
    lengths = torch.ones(len(ids), dtype=torch.int64)
    features = torchrec.KeyedJaggedTensor(["m"], torch.tensor(ids), None, lengths)
    rows, _ = model(features.to(r.device()) if hasattr(model, "plan") else features)
    rows = (rows.wait() if hasattr(rows, "wait") else rows)["m"]
    return rows if isinstance(rows, torch.Tensor) else rows.values()


def managed_collision(folder):
    ids = [10**12, 2**62 + 10**12]  # one for each of two ranks
    for pooled in (True, False):
        module, path = collisions(pooled), folder / f"managed-{pooled}"
        weight = next(module.parameters()).detach().clone()
        model = shard(module, path, tables=["m"])
        assert on_ssd(model) == ["m"]
        assert torch.equal(r.whole_tables(model)["m"], weight)
        plugin.close(model, commit=False)

        model = shard(collisions(pooled, "meta"), path, tables=["m"])
        initial = r.whole_tables(model)["m"].to(r.device())
        # These fill every slot, and are trained. More frequent ids then take some of the slots.
        first = raw_rows(model, [base + n for base in ids for n in range(7)])
        first.sum().backward()
        assert not (r.whole_tables(model)["m"] == initial.cpu()).any()
        rows = raw_rows(model, [base + 100 for base in ids] * 3)
        rows.sum().backward()
        plugin.save(model)
        wanted = raw_rows(model.eval(), [base + 100 for base in ids] * 3)
        # A first step of Adagrad moves a row by about the learning rate, unless its state stayed.
        assert ((rows[:, None] == initial).all(2).any(1)).all()
        torch.testing.assert_close(wanted, rows - 0.5 * 3 / 3.01)
        plugin.close(model, commit=False)

        model = shard(collisions(pooled, "meta"), path)
        plugin.restore(model)
        assert torch.equal(raw_rows(model.eval(), [base + 100 for base in ids] * 3), wanted)
        plugin.close(model, commit=False)

    raw_rows(module := collisions(True), ids)
    wanted = raw_rows(module.eval(), ids)
    if dist.get_world_size() > 1:
        with pytest.warns(SsdtableWarning, match='module of table "m" has ids already'):
            model = shard(module, folder / "mapped", tables=["m"])
    else:
        model = shard(module, folder / "mapped", tables=["m"])
        assert torch.equal(raw_rows(model.eval(), ids).cpu(), wanted)
    plugin.close(model, commit=False)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.processed, self.managed = Processed(), collisions(True, "meta")
        (config,) = tables("v", rows=2**50)
        config.use_virtual_table = True
        self.virtual = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))

    def forward(self, batch):
        parts = [self.processed(batch.weighted), self.managed(batch.plain)[0].values()]
        loss = (torch.cat([*parts, self.virtual(batch.plain).values()]) - 1).square().mean()
        return loss, loss.detach()


def in_a_pipeline(folder):
    def batches():
        for step in range(4):
            yield r.Batch(batch("mv", (step, 2**62 + step, 9)), batch("abc")).to(r.device())

    plain, model = (
        plugin.shard(Everything(), folder / name, cache="1MiB", tables=list("abcm"))
        for name in "12"
    )
    optimizer, wanted = r.dense_optimizer(plain), []
    for each in batches():
        optimizer.zero_grad()
        loss, shown = plain(each)
        loss.backward()
        optimizer.step()
        wanted.append(shown)
    pipeline, coming = plugin.TrainPipeline(model, r.dense_optimizer(model), r.device()), batches()
    torch.testing.assert_close([pipeline.progress(coming) for _ in wanted], wanted, rtol=0, atol=0)
    for each in (plain, model):
        plugin.close(each, commit=False)


def frozen(folder):
    """Of each kind of table, the first is frozen: on SSD, stock and fused, and data-parallel."""
    module, names = bags("abcdef"), "abcdef"
    for name in "ace":
        module.embedding_bags[name].requires_grad_(False)
    placed = dict.fromkeys("abcd", "table_wise") | dict.fromkeys("ef", "data_parallel")
    model = shard(module, folder / "frozen", placed, tables=["a", "b"])
    optimizer = r.dense_optimizer(model)

    def moved():
        before = {key: each.detach() for key, each in model(features).to_dict().items()}
        for _ in range(2):
            for group in model.fused_optimizer.param_groups:
                group["lr"] = 0.5
            loss = model(features).values().sum()
            model.fused_optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            after = model(features).to_dict()
        return "".join(name for name in names if not torch.equal(before[name], after[name]))

    features = batch(names).to(r.device())
    assert moved() == "bdf"
    weights = model.module[0].embedding_bags
    weights["a"].requires_grad_(True)
    weights["b"].requires_grad_(False)
    assert moved() == "adf"
    plugin.close(model, commit=False)


def evaluated(folder):
    module, path = bags("ab", "meta"), folder / "evaluated"
    rule, settings = torchrec.optim.RowWiseAdagrad, {"lr": 0.1, "eps": 0.1}
    _apply_optimizer_in_backward(rule, module.parameters(), settings)
    model = shard(module, path, tables=["a"])
    out(model, "ab").sum().backward()
    wanted = out(model, "ab")
    plugin.close(model)

    model = shard(bags("ab", "meta"), path)
    plugin.restore(model)
    found = out(model, "ab")
    assert torch.equal(found, wanted)
    with pytest.raises(Error, match=r'"a" was opened for evaluation.*reset_state=True'):
        found.sum().backward()
    plugin.close(model, commit=False)

    module = bags("ab", "meta")
    module.embedding_bags["a"].requires_grad_(False)
    model = shard(module, path)
    plugin.restore(model)
    out(model, "ab").sum().backward()
    assert (out(model, "ab") == wanted)[0].tolist() == [True] * DIM + [False] * DIM
    plugin.close(model, commit=False)

    _apply_optimizer_in_backward(torch.optim.SGD, (module := bags("ab", "meta")).parameters(), {})
    with pytest.raises(Error, match="was trained with"):
        shard(module, path, tables=["a", "b"])


def defaults(folder):
    adagrad = torchrec.optim.RowWiseAdagrad
    for rule, settings, chosen, message in (
        (torch.optim.SGD, {}, "a", r'lr .* 0\.001 for table "a" .* 0\.01 for the stock table "b"'),
        (adagrad, {}, "a", r'eps .* 1e-10 for table "a" .* 1e-08 for the stock table "b"'),
        (adagrad, {"eps": 0.1}, "a", None),
        (torch.optim.SGD, {}, "ab", None),
        ((torch.optim.SGD, adagrad), {}, "a", None),  # each table has its own class's lr
    ):
        module, rules = bags("ab"), rule if isinstance(rule, tuple) else (rule, rule)
        for each, weight in zip(rules, module.parameters(), strict=True):
            _apply_optimizer_in_backward(each, [weight], dict(settings))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            plugin.close(shard(module, folder / "defaults", tables=list(chosen)), commit=False)
        said = [str(each.message) for each in caught if each.category is SsdtableWarning]
        assert [bool(re.match(message, each)) for each in said] == [True] * bool(message), said


def two_classes_of_one_rule(folder):
    module, rules = bags("ab"), (torch.optim.SGD, torchrec.optim.SGD)
    for rule, weight in zip(rules, module.parameters(), strict=True):
        _apply_optimizer_in_backward(rule, [weight], {})
    model = shard(module, folder, tables=["a", "b"])
    before = out(model, "ab", ids=(3,))
    before.sum().backward()
    moved = (before - out(model, "ab", ids=(3,))).detach().cpu()
    expected = torch.tensor([[0.001, 0.01]]).repeat_interleave(DIM, 1)
    torch.testing.assert_close(moved, expected)
    plugin.close(model, commit=False)


def out_of_range(folder):
    """The owner raises before the exchange of outputs, so the test stops short of that."""
    cases = [(ROWS, torch.int64), (1001, torch.int32), (2**62 + 1, torch.int64)]
    cases += [(-3, torch.int64), (-4, torch.int32)]
    # With one row, the second rank's shard is empty.
    for kind, rows in (("row_wise", ROWS), ("table_wise", ROWS), ("row_wise", 1)):
        module = torchrec.EmbeddingBagCollection(
            tables("ab", rows=rows), False, torch.device("meta")
        )
        model = shard(module, folder / f"{kind}{rows}", {"b": kind}, tables=["a", "b"])
        collection = model.module[0]
        for bad, dtype in cases if rows > 1 else [(1, torch.int64)]:
            ids = torch.tensor([0, bad], dtype=dtype)
            features = torchrec.KeyedJaggedTensor(["a", "b"], ids, None, torch.tensor([1, 1]))
            context, said = collection.create_context(), [None] * dist.get_world_size()
            received = collection.input_dist(context, features.to(r.device())).wait().wait()
            try:
                collection.compute(context, received)
                dist.all_gather_object(said, None)
            except IdOutOfRangeError as error:
                dist.all_gather_object(said, str(error))
            (message,) = filter(None, said)
            assert message.startswith(f'id {bad} is out of range for table "b" ({rows} rows)')
        plugin.close(model, commit=False)


def other_modules(folder):
    module = FusedEmbeddingBagCollection(tables("a"), torch.optim.SGD, {"lr": 0.1})
    with pytest.raises(Error, match='"a" is in a FusedEmbeddingBagCollection'):
        shard(module, folder / "fused", tables=["a"])


def each_case(folder, cases):
    warnings.simplefilter("error", SsdtableWarning)
    for case in cases:
        case(folder / case.__name__)


def test_at_two_ranks(ranks, tmp_path):
    cases = [feature_processed, managed_collision, in_a_pipeline, frozen, out_of_range]
    ranks(2, each_case, tmp_path, cases)


def test_at_one_rank(ranks, tmp_path):
    cases = [managed_collision, evaluated, defaults, two_classes_of_one_rule, other_modules]
    ranks(1, each_case, tmp_path, cases)

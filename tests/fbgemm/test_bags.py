import gc
import inspect
import io

import pytest
import torch

pytest.importorskip("fbgemm_gpu")

from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.tbe import ssd

from ssdtable import Store
from ssdtable.errors import SsdtableWarning
from ssdtable.fbgemm import SSDTableBatchedEmbeddingBags as Bags
from tests.support.processes import ROOT
from tests.support.stores import stored

SPECS, FEATURES = [(500, 8), (300, 4)], [0, 1, 1]
CALLS = (
    "__init__", "forward", "prefetch", "flush", "split_embedding_weights", "set_learning_rate",
    "get_learning_rate", "split_optimizer_states", "create_rocksdb_hard_link_snapshot",
)  # fmt: skip


@pytest.fixture
def make(tmp_path, device):
    made = []

    def call(specs=SPECS, features=FEATURES, **options):
        made.append(Bags(specs, features, 2, str(tmp_path), **options).to(device))
        return made[-1]

    yield call
    for module in made:
        module.close()


def batch(seed, bags=12):
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randint(4, (bags + 1,), generator=generator).cumsum(0)
    offsets -= offsets[0].item()
    return (torch.rand(offsets[-1], generator=generator) ** 3 * 300).long(), offsets


def oracle(ours, **options):
    """FBGEMM's operator for the CPU, with the same rows."""
    specs = [
        (*spec, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for spec in ours.embedding_specs
    ]
    options |= {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "device": "cpu"}
    theirs = ops.SplitTableBatchedEmbeddingBagsCodegen(specs, ours.feature_table_map, **options)
    for target, source in zip(theirs.split_embedding_weights(), weights(ours), strict=True):
        target.copy_(source)
    return theirs


def weights(module):
    return [table.full_tensor() for table in module.split_embedding_weights()[0]]


@pytest.mark.parametrize("name", CALLS)
def test_signatures_are_fbgemms(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(c, name)).parameters.values()
        ]
        for c in (Bags, ssd.SSDTableBatchedEmbeddingBags)
    )
    assert ours == theirs


def test_the_docs_account_for_every_argument():
    page = (ROOT / "docs/fbgemm.md").read_text()
    assert not [name for name in inspect.signature(Bags).parameters if f"`{name}`" not in page]


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, {}),
        ({"pooling_mode": ops.PoolingMode.MEAN}, {}),
        ({"pooling_mode": ops.PoolingMode.NONE}, {}),
        ({"gradient_clipping": True, "max_gradient": 0.3, "eps": 0.1}, {}),
        ({}, {"feature_requires_grad": torch.tensor([1, 0, 1], dtype=torch.int32)}),
        ({}, {"batch_size_per_feature_per_rank": [[1, 2], [4, 3], [2, 0]]}),
    ],
)
def test_training_matches_fbgemms_cpu_operator(options, call, make):
    unpooled = ops.PoolingMode.NONE in options.values()
    ours = make([(500, 4), (300, 4)] if unpooled else SPECS, l2_cache_size=1, **options)
    theirs = oracle(ours, **options)
    for step in range(20):
        ids, offsets = batch(step)
        ours.prefetch(ids, offsets, None, None, call.get("batch_size_per_feature_per_rank"))
        results = []
        for module in (ours, theirs):
            module.set_learning_rate(0.5 / (1 + step))
            factors = (
                ids.float().cos().requires_grad_() if "feature_requires_grad" in call else None
            )
            out = module(ids.int(), offsets.int(), per_sample_weights=factors, **call).cpu()
            out.backward(torch.arange(out.numel()).sin().view_as(out))
            results.append([out, None if factors is None else factors.grad])
        torch.testing.assert_close(*results)
    assert ours.get_learning_rate() == pytest.approx(theirs.get_learning_rate())
    torch.testing.assert_close(weights(ours), theirs.split_embedding_weights())
    torch.testing.assert_close(ours.split_optimizer_states(), theirs.split_optimizer_states())


@pytest.mark.parametrize("rule", ["ADAM", "PARTIAL_ROWWISE_ADAM", "NONE", "L2", "DECOUPLE"])
def test_decay_and_adam_follow_fbgemms_formulas(rule, make):
    """Its CPU operator has neither."""
    adam = "ADAM" in rule
    chosen = (
        {"optimizer": EmbOptimType[rule]}
        if adam
        else {"weight_decay_mode": ops.WeightDecayMode[rule]}
    )
    module = make(
        [(1, 4)], None, learning_rate=0.1, eps=0.05, weight_decay=0.3, beta2=0.8, **chosen
    )
    (w,), mean, square = weights(module), 0, 0
    for step in (1, 2, 3):
        g = torch.arange(step, step + 4).sin()[None]
        module(torch.tensor([0]), torch.tensor([0, 1])).cpu().backward(g)
        g = g + 0.3 * w * (rule == "L2")
        squares = g * g if rule == "ADAM" else (g * g).mean(1)
        if adam:
            mean, square = 0.9 * mean + 0.1 * g, 0.8 * square + 0.2 * squares
            change = mean / (1 - 0.9**step) / ((square / (1 - 0.8**step)).sqrt() + 0.05)
        else:
            change = g / ((square := square + squares).sqrt() + 0.05)
        w = w - 0.1 * (change + 0.3 * w * (adam or rule == "DECOUPLE"))
    state = {"momentum1": mean, "momentum2": square} if adam else {"momentum1": square}
    torch.testing.assert_close([weights(module), module.get_optimizer_state(None)], [[w], [state]])


def test_ids_out_of_bounds(make):
    ids, offsets = torch.tensor([400, 400, -5]), torch.arange(4)
    with pytest.raises(IndexError, match='id 400 is out of range for table "b"'):
        make(bounds_check_mode=ops.BoundsCheckMode.FATAL, table_names=["a", "b"])(ids, offsets)
    quiet, loud = make(bounds_check_mode=ops.BoundsCheckMode.IGNORE), make()
    assert torch.equal(quiet(ids, offsets).cpu(), oracle(quiet)(ids.clone(), offsets))
    with pytest.warns(SsdtableWarning, match="taken as 0"):
        loud(ids, offsets)
    assert ids.tolist() == [400, 400, -5]


def test_weights_are_lazy_and_can_be_set_or_held_still(make):
    module = make(
        [(10**12, 4)], None, weights_precision=SparseType.FP16, output_dtype=SparseType.BF16
    )
    (live,), *nothing = module.split_embedding_weights()
    (still,) = module.split_embedding_weights(no_snapshot=False)[0]
    before = live.narrow(0, 10**11, 3)
    assert (live.shape, before.dtype, nothing) == ((10**12, 4), torch.float16, [None] * 3)
    assert 0 < before.abs().max() <= 0.01
    live.wrapped.set_range(0, 10**11 + 1, 2, torch.ones(2, 4))
    out = module(torch.tensor([10**11 + 2]), torch.tensor([0, 1]))
    assert (out.dtype, out.tolist()) == (torch.bfloat16, [[1] * 4])
    assert torch.equal(still.narrow(0, 10**11, 3), before)
    still[torch.tensor([5, -1])] = 7
    torch.add(torch.ones(1, 4), 1, out=live[6:7])
    assert live[torch.tensor([5, 6, 10**11 + 2, 10**12 - 1])][:, 0].tolist() == [7, 2, 1, 7]
    with pytest.raises(IndexError, match="not all in table"):
        live.narrow(0, 10**12 - 1, 2)


@pytest.mark.parametrize("way", ["state_dict", "copies"])
def test_a_new_module_resumes(way, make):
    first, second = make(), make()
    first(*batch(0)).square().sum().backward()
    if way == "state_dict":
        torch.save(first.state_dict(), file := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    else:
        ours, theirs = (
            [*m.split_embedding_weights()[0], *(s for (s,) in m.split_optimizer_states())]
            for m in (first, second)
        )
        for source, target in zip(ours, theirs, strict=True):
            target[:7], target[7:] = source[:7], source[7:]
    for module in (first, second):
        module(*batch(1)).square().sum().backward()
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
def test_bulk_init_and_snapshots(lazy, make):
    module = make(bulk_init_chunk_size=64, lazy_bulk_init_enabled=lazy, table_names=["a", "b"])
    for _ in range(2):
        module.create_rocksdb_hard_link_snapshot()
    assert module.store.snapshots == ["step-0", "step-0-2"]
    with Store.open(module.store.path, True, snapshot="step-0") as store:
        assert len(stored(store, "a")[0]) == (0 if lazy else 500)


def test_folders_are_taken_in_turn_and_kept_once_flushed(tmp_path):
    modules = [Bags(SPECS, None, 1, f"{tmp_path}/a,{tmp_path}/b") for _ in range(3)]
    paths = [module.store.path for module in modules]
    assert [path.parent.name for path in paths] == ["a", "b", "a"]
    for module in modules:
        module(*batch(0, bags=2)).sum().backward()
    modules[1].flush()
    del modules, module
    gc.collect()
    assert [path.exists() for path in paths] == [False, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 1.0},
        {"optimizer": EmbOptimType.LAMB},
        {"weights_precision": SparseType.INT8},
        {"weight_decay_mode": ops.WeightDecayMode.COUNTER},
        {"stochastic_rounding": False, "weights_precision": SparseType.FP16},
        {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
        {"use_rowwise_bias_correction": True},
    ],
    ids=str,
)
def test_what_would_change_results_is_refused(options, make, tmp_path):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        make(**options)
    assert not list(tmp_path.iterdir())

"""Each of torch's ways to transform or inspect a module gives its result, or is refused by name."""

import io

import pytest
import torch
from torch.ao import quantization
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import ssdtable
from ssdtable.errors import SsdtableWarning
from ssdtable.optim import SGD

IDS = torch.tensor([[1, 2], [2, 7]])
WEIGHT = torch.arange(36.0).view(9, 4)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, pytestconfig):
    if pytestconfig.getoption("--device") != "cpu":
        pytest.skip("no answer depends on the device")
    options = {"mode": "sum", "optimizer": SGD(), "path": tmp_path_factory.mktemp("tools")}
    with ssdtable.EmbeddingBag.from_pretrained(WEIGHT, False, **options) as bag:
        yield bag


@pytest.fixture
def model(shared):
    yield torch.nn.Sequential(shared, torch.nn.Linear(4, 1))
    assert shared(IDS).equal(WEIGHT[IDS].sum(1)), "the tool has left the module unusable"


def with_a_tangent(model):
    with forward_ad.dual_level():
        model[0](IDS, None, forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2)))


def gradient_of_the_head(model):
    call = lambda weight: functional_call(model, {"1.weight": weight}, IDS).sum()  # noqa: E731
    torch.func.grad(call)(model[1].weight.detach())


def detached(model):
    return {name: each.detach() for name, each in model.named_parameters()}


REFUSED = [
    ("torch.jit.trace", lambda model: torch.jit.trace(model, IDS)),
    ("torch.jit.script", torch.jit.script),
    ("torch.fx", torch.fx.symbolic_trace),
    ("make_fx", lambda model: make_fx(model)(IDS)),
    ("torch.export", lambda model: torch.export.export(model, (IDS,), strict=False)),
    ("torch.onnx", lambda model: torch.onnx.export(model, (IDS,), io.BytesIO(), dynamo=False)),
    ("vmap", lambda model: torch.vmap(model)(IDS[None])),
    ("torch.func", gradient_of_the_head),
    ("forward-mode", with_a_tangent),
    ("functional_call", lambda model: functional_call(model, detached(model), IDS)),
    ("functional_call", lambda model: functional_call(model, model.state_dict(), IDS)),
    ("cannot be copied", torch.optim.swa_utils.AveragedModel),
    ("cannot be copied", quantization.quantize_dynamic),
    ("prune", lambda model: prune.l1_unstructured(model[0], "weight", 0.5)),
    ("weight_norm", lambda model: parametrizations.weight_norm(model[0])),
    (
        "parametrization",
        lambda model: parametrize.register_parametrization(model[0], "weight", torch.nn.Tanh()),
    ),
    ("DataParallel", lambda model: model[0]._replicate_for_data_parallel()),
    ("meta", lambda model: model.to("meta")),
]


@pytest.mark.parametrize(("name", "tool"), REFUSED, ids=[name for name, _ in REFUSED])
def test_a_tool_that_cannot_work_is_refused_by_name(model, name, tool):
    with pytest.raises(ssdtable.Error, match=name):
        tool(model)


def counting_operations(model):
    with FlopCounterMode(display=False):
        return model(IDS)


def assigning(model):
    model.load_state_dict(model.state_dict(), assign=True)
    return model(IDS)


def emptying(model):
    model[0].to_empty(device="cpu")
    return model(IDS)


def tracing_around_the_table(model):
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, ssdtable.EmbeddingBag)

    return torch.fx.GraphModule(model, Tracer().trace(model))(IDS)


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: functional_call(model, dict(model.named_parameters()), IDS),
        lambda model: torch.no_grad()(functional_call)(model, detached(model), IDS),
        lambda model: model.share_memory()(IDS),
        lambda model: model.float().cpu()(IDS),
        counting_operations,
        assigning,
        emptying,
        tracing_around_the_table,
    ],
)
def test_another_gives_torchs_result(model, tool):
    torch.testing.assert_close(tool(model), model[1](WEIGHT[IDS].sum(1)))


def test_quantization_warns_only_if_it_was_meant_for_the_table(model):
    quantization.propagate_qconfig_(model, {torch.nn.Linear: quantization.default_dynamic_qconfig})
    del model[0].qconfig  # torch has set it to None, which would now take precedence
    with pytest.warns(SsdtableWarning, match="quantization.*publish"):
        quantization.propagate_qconfig_(
            model, {"0": quantization.float_qparams_weight_only_qconfig}
        )

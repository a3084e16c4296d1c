"""What torch's tools do to a table's anchor and to its gradient, against a table in memory."""

import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector

import ssdtable
from ssdtable import Table
from ssdtable.errors import SsdtableWarning, UnsupportedError
from ssdtable.optim import SGD, combine

IDS = torch.tensor([[1, 2], [2, 2], [7, 0]])
WEIGHT = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def watched(device):
    if device == "standin":
        pytest.skip("the stand-in's tensors have a class of their own, so its anchors cannot")


def model_of(bag):
    torch.manual_seed(0)
    return torch.nn.Sequential(bag, torch.nn.Linear(4, 1))


@pytest.fixture
def model():
    with ssdtable.EmbeddingBag.from_pretrained(WEIGHT, False, optimizer=SGD(0.1)) as bag:
        yield model_of(bag)


def clamp_each(parameters):
    for each in parameters:
        each.grad.data.clamp_(-0.2, 0.1)


def clip_after_scaling(parameters):
    for each in parameters:
        each.grad /= 3
    clip_grad_value_(parameters, 0.05)
    return clip_grad_norm_(parameters, 0.1)


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize(
    "clip",
    [
        lambda each: clip_grad_value_(each, 0.1),
        lambda each: clip_grad_value_(each, 0.1, foreach=False),
        lambda each: clip_grad_norm_(each, 0.5, 1),
        lambda each: clip_grad_norm_(each, 0.5, 3, foreach=False),
        lambda each: clip_grad_norm_(each, 0.1, math.inf, foreach=True),
        lambda each: each[0].grad.detach().norm(p=1),
        clamp_each,
        clip_after_scaling,
    ],
)
def test_every_way_of_clipping_matches_torch(model, clip):
    def run(model, optimizer):
        for step in range(2):
            for part in range(2):
                model(IDS + step * part).square().sum().backward()
                yield clip(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
        yield model[0](torch.arange(9)[:, None])

    ours = combine(model[0].optimizer, torch.optim.SGD(ssdtable.dense_parameters(model), 0.1))
    theirs = model_of(torch.nn.EmbeddingBag.from_pretrained(WEIGHT.clone(), False))
    expected = list(run(theirs, torch.optim.SGD(theirs.parameters(), 0.1)))
    torch.testing.assert_close(list(run(model, ours)), expected)


@pytest.mark.usefixtures("watched")
def test_clamping_one_anchor_leaves_the_other_tables_of_its_group_alone():
    tables = [Table(name, 3, 2, init=ssdtable.Constant(0)) for name in "abc"]
    with ssdtable.EmbeddingTables(tables, optimizer=SGD(1)) as module:
        module(torch.tensor([1, 1, 1]), torch.arange(4)).sum().backward()
        earlier = module.anchor_0.grad
        module(torch.tensor([1, 1, 1]), torch.arange(4)).sum().backward()
        earlier.clamp_(max=0.1)  # it is no longer the anchor's
        clip_grad_value_([module.anchor_1], 0.5)
        module.optimizer.step()
        assert [module.read(name, 1)[0].item() for name in "abc"] == [-2, -0.5, -2]


def test_clipping_an_infinite_gradient_spoils_only_the_infinite_elements(kernels):
    options = {"optimizer": SGD(0.1), "kernels": kernels}
    with ssdtable.Embedding.from_pretrained(WEIGHT, False, **options) as table:
        gradient = torch.ones(9, 4)
        gradient[3, 1] = math.inf
        table(torch.arange(9)).backward(gradient)
        clip_grad_norm_(table.parameters(), 1.0)
        with pytest.warns(SsdtableWarning, match="row 3"):
            table.optimizer.step(), table.commit()
        rows = table.read(range(9))
    assert rows.isfinite().equal(finite := gradient.isfinite())
    assert rows[finite].equal(WEIGHT[finite])


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize("change", [lambda g: g.add_(1), lambda g: g.clamp(max=1)])
def test_another_change_of_the_gradient_is_warned_of(model, change):
    model(IDS).sum().backward()
    with pytest.warns(SsdtableWarning, match="only the norm"):
        change(model[0].anchor_0.grad)


@pytest.mark.usefixtures("watched")
def test_a_penalty_over_the_parameters_is_warned_of_and_spoils_no_gradient(model):
    with pytest.warns(SsdtableWarning, match="square was given.*weight_decay="):
        penalty = sum(each.square().sum().sqrt() for each in model.parameters())
    (model[0](IDS[:1, :1]).sum() + penalty).backward()
    model[0].optimizer.step()
    torch.testing.assert_close(model[0].read(1), WEIGHT[1] - 0.1)


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize(
    "tool",
    [
        parameters_to_vector,
        lambda each: torch.nn.utils.vector_to_parameters(torch.ones(6), each),
        lambda each: [torch.nn.init.normal_(parameter) for parameter in each],
        lambda each: [parameter.data.uniform_() for parameter in each],
        lambda each: [torch.nn.init.normal_(parameter.detach().data) for parameter in each],
        lambda each: [torch.zeros_like(parameter).lerp_(parameter.data, 1) for parameter in each],
        lambda each: torch.optim.swa_utils.get_ema_multi_avg_fn()(
            [torch.zeros_like(parameter) for parameter in each], each, 1
        ),
    ],
)
def test_a_tool_that_uses_the_parameters_values_is_warned_of(model, tool):
    with pytest.warns(SsdtableWarning, match="anchor.*dense_parameters"):
        tool(list(model.parameters()))


@pytest.mark.usefixtures("watched")
def test_hooks_see_the_norm_once_a_pass_and_cannot_change_it(model):
    anchor, seen = model[0].anchor_0, []
    handles = [
        anchor.register_hook(lambda gradient: seen.append(gradient.item())),
        anchor.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.item())),
    ]
    (model[0](IDS[:1, :1]) + 2 * model[0](IDS[:1, :1])).sum().backward()
    assert seen == [6, 6]
    for handle in handles:
        handle.remove()
    anchor.register_hook(lambda gradient: gradient.clamp(max=0.1))
    with pytest.raises(UnsupportedError, match="hook on a table's anchor"):
        model(IDS).sum().backward()
    assert seen == [6, 6]


@pytest.mark.usefixtures("watched")
def test_a_hook_may_take_the_step(model):
    model[0].anchor_0.register_post_accumulate_grad_hook(lambda _: model[0].optimizer.step())
    model[0](IDS[:1, :1]).sum().backward()
    torch.testing.assert_close(model[0].read(1), WEIGHT[1] - 0.1)


@pytest.mark.usefixtures("watched")
def test_a_hook_on_a_fused_table_is_warned_of():
    with ssdtable.Embedding(9, 4, optimizer=SGD(), fused=True) as table:
        table.anchor_0.register_hook(lambda _: pytest.fail("there is no gradient"))
        with pytest.warns(SsdtableWarning, match="hooks are not called"):
            table(IDS).sum().backward()


@pytest.mark.usefixtures("watched")
def test_autograd_grad_of_an_anchor_is_refused_and_backward_to_it_works(model):
    with pytest.raises(UnsupportedError, match=r"torch\.autograd\.grad"):
        torch.autograd.grad(model(IDS).sum(), list(model.parameters()), allow_unused=True)
    torch.autograd.grad(model(IDS).sum(), ssdtable.dense_parameters(model))
    assert model[0].anchor_0.grad is None
    model[0](IDS[:1, :1]).sum().backward(inputs=list(model.parameters()))
    assert model[0].anchor_0.grad == 2


def test_a_fused_table_refuses_a_scaled_loss_before_a_row_changes():
    with ssdtable.Embedding.from_pretrained(WEIGHT, False, optimizer=SGD(1), fused=True) as table:
        scaler = torch.amp.GradScaler("cpu")
        for divisor in (None, 4):
            scaled = scaler.scale(table(IDS).sum())
            with pytest.raises(UnsupportedError, match="GradScaler"):
                (scaled / divisor if divisor else scaled).backward()
        assert table.read(range(9)).equal(WEIGHT)
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        (scaler.scale(table(IDS[0, 0]).sum()) * 2).backward()
        assert table.read(1).equal(WEIGHT[1] - 2)


def test_fused_tables_apply_a_scaled_gradient_as_fbgemms_do_and_warn_once():
    with ssdtable.EmbeddingTables([Table("t", 9, 4)], optimizer=SGD(1), fused=True) as tables:
        before, scaler = tables.read("t", [1]), torch.amp.GradScaler("cpu", init_scale=4)
        batch = torch.tensor([1]), torch.tensor([0, 1])
        with pytest.warns(SsdtableWarning, match="GradScaler"):
            scaler.scale(tables(*batch).sum().cpu()).backward()
        scaler.scale(tables(*batch).sum().cpu()).backward()  # a second warning would be an error
        torch.testing.assert_close(tables.read("t", [1]), before - 8)

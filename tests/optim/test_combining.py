"""A combined optimizer, against torch's protocol for optimizers."""

import copy
import pickle
from functools import partial

import pytest
import torch

import ssdtable
from ssdtable.errors import InvalidValueError
from ssdtable.optim import SGD, Adagrad, combine
from ssdtable.optim.rules import RULES

IDS = torch.tensor([[1, 2], [2, 7]])


@pytest.fixture(params=["table first", "table last"])
def trained(request):
    """A model after one step, its combined optimizer, and the dense one within that."""
    with ssdtable.EmbeddingBag(9, 4, optimizer=Adagrad(0.1)) as bag:
        model = torch.nn.Sequential(bag, torch.nn.Linear(4, 1))
        dense = torch.optim.AdamW(ssdtable.dense_parameters(model))
        both = combine(*[bag.optimizer, dense][:: 1 if request.param == "table first" else -1])
        model(IDS).sum().backward()
        both.step()
        yield model, both, dense


def test_its_state_is_that_of_the_optimizer_that_has_the_parameter(trained):
    model, both, dense = trained
    weight, bias = model[1].parameters()
    assert [*both.state] == [*dense.state]
    assert both.state[weight] is dense.state[weight]
    both.state[bias] = replaced = dict(dense.state[bias])
    assert dense.state[bias] is replaced
    assert both.state.get(model[0].anchor_0) is None
    assert not model[0].optimizer.state
    with pytest.raises(KeyError):
        both.state[torch.zeros(1)]
    both.state, both.param_groups = dict(both.state), both.param_groups
    assert (len(dense.state), len(dense.param_groups), len(both.param_groups)) == (2, 1, 2)


@pytest.mark.parametrize("form", ["torch's", "that of version 0.1.0"])
def test_its_state_dict_loads(trained, form):
    model, both, dense = trained
    saved = both.state_dict()
    assert sorted(key for group in saved["param_groups"] for key in group["params"]) == [0, 1, 2]
    if form != "torch's":
        saved = {"optimizers": [torch.optim.Optimizer.state_dict(each) for each in both.optimizers]}
    saved, before = copy.deepcopy(saved), dense.state[model[1].bias]["exp_avg"].clone()
    both.step()
    for group in both.param_groups:
        group["lr"] = 7
    both.load_state_dict(saved)
    assert both.state[model[1].bias]["exp_avg"].equal(before)
    assert (dense.param_groups[0]["lr"], model[0].optimizer.param_groups[0]["lr"]) == (1e-3, 0.1)
    with pytest.raises(InvalidValueError, match="combined optimizers"):
        combine(dense).load_state_dict(saved)


def test_an_optimizer_with_a_state_dict_of_its_own_form_gets_it_back():
    class Counting(torch.optim.SGD):
        def state_dict(self):
            return {**super().state_dict(), "count": 3}

        def load_state_dict(self, state):
            self.count = state["count"]

    both = combine(SGD(), dense := Counting([torch.nn.Parameter(torch.ones(1))]))
    both.load_state_dict(both.state_dict())
    assert dense.count == 3


def test_a_scheduler_reaches_an_optimizer_that_has_loaded_by_itself(trained):
    model, both, dense = trained
    scheduler = torch.optim.lr_scheduler.StepLR(both, 1, 0.5)
    for each in (model[0].optimizer, dense):
        each.load_state_dict(each.state_dict())
    both.step()
    scheduler.step()
    assert (model[0].optimizer.param_groups[0]["lr"], dense.param_groups[0]["lr"]) == (0.05, 5e-4)


def test_its_hooks_run(trained):
    _, both, _ = trained
    seen = []
    both.register_step_pre_hook(lambda *_: seen.append("before step"))
    both.register_step_post_hook(lambda *_: seen.append("after step"))
    both.register_state_dict_pre_hook(lambda _: seen.append("before save"))
    both.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    both.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    both.register_load_state_dict_post_hook(lambda _: seen.append("after load"))
    both.step()
    both.load_state_dict({"wrapped": both.state_dict()["wrapped"]})
    assert seen == ["before step", "after step", "before save", "after load"]


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_its_state_and_trains_no_table(trained, copier, device):
    if device == "standin":
        pytest.skip("the stand-in's tensors have no storage for torch to copy")
    model, both, _ = trained
    twin, rows = copier(both), model[0].read(IDS)
    torch.testing.assert_close(twin.state_dict()["state"], both.state_dict()["state"])
    twin.step()
    twin.zero_grad()
    assert model[0].read(IDS).equal(rows)
    assert model[1].bias.grad is not None


def test_no_registry_of_torchs_optimizers_takes_ours_for_public():
    """class-resolver, which PyKEEN uses, leaves out a class only if its module is private."""
    for rule in RULES:
        assert any(part.startswith("_") for part in rule.__module__.split("."))
    assert pickle.loads(b"cssdtable.optim.rules\nSGD\n.") is SGD


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, partial(torch.optim.LBFGS, max_iter=2)])
def test_a_dense_optimizer_keeps_no_trace_of_an_anchor(kind, nested):
    with ssdtable.EmbeddingBag(9, 4, optimizer=SGD()) as bag:
        model = torch.nn.Sequential(bag, torch.nn.Linear(4, 1))
        dense = kind(model.named_parameters())
        both = combine(dense, combine(bag.optimizer) if nested else bag.optimizer)

        def closure():
            both.zero_grad()
            (loss := model(IDS).square().sum()).backward()
            return loss

        both.step(closure)
        both.load_state_dict(both.state_dict())
        assert dense.param_groups[0]["param_names"] == ["1.weight", "1.bias"]
        with pytest.raises(InvalidValueError, match="step twice"):
            combine(both, bag.optimizer)
        assert [len(group["params"]) for group in both.param_groups] == [2, 1]

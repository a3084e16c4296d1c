"""The loop around a table, against the same loop on torch with dense gradients."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ssdtable
from ssdtable import Table
from ssdtable.errors import SsdtableWarning
from ssdtable.optim import SGD, Adagrad, combine

IDS = torch.tensor([[1, 2], [2, 2], [7, 0]])


def run(loop, ours):
    torch.manual_seed(0)
    weight, head = torch.randn(12, 4), torch.nn.Linear(4, 1)
    if ours:
        bag = ssdtable.EmbeddingBag.from_pretrained(weight, False, optimizer=Adagrad(lr=0.1))
        model = torch.nn.Sequential(bag, head)
        dense = torch.optim.Adagrad(ssdtable.dense_parameters(model), lr=0.1)
        assert len(dense.param_groups[0]["params"]) == 2
        optimizer = combine(bag.optimizer, dense, bag.optimizer)
    else:
        bag = torch.nn.EmbeddingBag.from_pretrained(weight, False)
        model = torch.nn.Sequential(bag, head)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    seen = list(loop(model, optimizer))
    return [*seen, bag(torch.arange(12)[:, None]).detach(), head.weight]


def loss(model, shift):
    return model(IDS + shift).square().sum()


def clipping(model, optimizer):
    for step in range(4):
        loss(model, step).backward()
        yield torch.nn.utils.clip_grad_norm_(model.parameters(), 1 + step).item()
        optimizer.step()
        model.zero_grad()


def accumulation(model, optimizer):
    for step in range(3):
        for part in range(3):
            loss(model, step + part).backward()
            yield torch.nn.utils.clip_grad_norm_(model.parameters(), 2).item()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def scaling_with_a_skipped_step(model, optimizer):
    # The scaler must be where the gradients are.
    device = next(model.parameters()).device
    scaler = torch.amp.GradScaler("cuda" if device.type == "cuda" else "cpu")
    for step in range(6):
        total = loss(model, step % 4) * {1: torch.inf, 3: torch.nan}.get(step, 1)
        scaler.scale(total.to(device) if device.type == "cuda" else total).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=step < 2)
        yield scaler.get_scale()


def scheduling_across_a_reload(model, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(4):
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.step()
        yield scheduler.get_last_lr()[0]


def a_table_used_twice_and_a_retained_graph(model, optimizer):
    def closure():
        total = loss(model, 0) + loss(model, 1)
        total.backward(retain_graph=True)
        total.backward()
        return total

    yield optimizer.step(closure)


def freezing_for_a_while(model, optimizer):
    for step in range(3):
        model[0].requires_grad_(step != 1)
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.inference_mode():
            yield loss(model, 0).item()


def autocast_and_evaluation(model, optimizer):
    for step in range(3):
        with torch.autocast("cpu"):
            total = loss(model.train(), step)
            yield total.dtype == torch.bfloat16, loss(model.eval(), 0).item()
        total.backward()
        optimizer.step()
        optimizer.zero_grad()


def activation_checkpointing(model, optimizer):
    for reentrant in (False, True):
        scale = torch.ones((), requires_grad=True)
        twice = lambda scale: loss(model, 0) * scale + loss(model, 1)  # noqa: E731
        checkpoint(twice, scale, use_reentrant=reentrant).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield scale.grad


def compiling(model, optimizer):
    compiled = torch.compile(model, backend="aot_eager")

    @torch.compile(backend="eager")
    def whole_step():
        loss(model, 3).backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in range(3):
        (total := loss(compiled, step)).backward()
        whole_step()
        yield total.item()
    torch.compiler.reset()


@pytest.mark.parametrize(
    "loop",
    [
        clipping,
        accumulation,
        scaling_with_a_skipped_step,
        scheduling_across_a_reload,
        a_table_used_twice_and_a_retained_graph,
        freezing_for_a_while,
        autocast_and_evaluation,
        activation_checkpointing,
        compiling,
    ],
)
def test_the_loop_matches_torch(loop):
    torch.testing.assert_close(run(loop, ours=True), run(loop, ours=False))


@pytest.mark.parametrize("fused", [False, True])
def test_one_table_of_several_can_be_frozen_or_have_its_gradient_dropped(fused):
    tables = [Table(name, 3, 2, init=ssdtable.Constant(1)) for name in "abc"]
    optimizer = SGD(lr=1, weight_decay=0.5)
    with ssdtable.EmbeddingTables(tables, optimizer=optimizer, fused=fused) as module:
        a, b, _ = module.parameters()
        a.requires_grad_(False)
        module(torch.tensor([1, 1, 1]), torch.arange(4)).sum().backward()
        b.grad = None
        optimizer.step()
        found = [module.read(name, 1)[0].item() for name in "abc"]
    assert found == [1, -0.5 if fused else 1, -0.5]


@pytest.mark.parametrize("detached", [False, True])
def test_a_fused_step_waits_until_checkpointing_has_looked_rows_up_again(detached):
    weight = torch.arange(48.0).view(12, 4)
    with ssdtable.Embedding.from_pretrained(weight, False, optimizer=SGD(1), fused=True) as table:

        def scaled(scale):
            with torch.set_grad_enabled(detached):
                rows = table(IDS).detach()
            return (rows * scale).sum()

        scale = torch.ones((), requires_grad=True)
        (checkpoint(scaled, scale, use_reentrant=False) + table(IDS).sum()).backward()
        assert scale.grad == weight[IDS].sum()
        assert table.read([1]).cpu().equal(weight[[1]] - 1)


def test_the_gradient_of_the_weights_alone_leaves_the_table_be():
    with ssdtable.EmbeddingBag(12, 4, mode="sum", optimizer=SGD(lr=1), fused=True) as bag:
        before, weights = bag.read(IDS), torch.ones(3, 2, requires_grad=True)
        (gradient,) = torch.autograd.grad(bag(IDS, None, weights).sum(), weights)
        torch.testing.assert_close(gradient, before.sum(2))
        assert torch.equal(bag.read(IDS), before)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_norm_of_an_extreme_gradient_is_right(size, kernels):
    with ssdtable.Embedding(3, 16, optimizer=SGD(), kernels=kernels) as module:
        module(torch.tensor([1])).backward(torch.full((1, 16), size))
        assert next(module.parameters()).grad.item() == pytest.approx(4 * size, 1e-6, 0)


def test_half_leaves_the_anchor_and_the_output_float32():
    with ssdtable.Embedding(3, 2, optimizer=SGD()) as module:
        torch.nn.Sequential(module).half()
        assert next(module.parameters()).dtype == module(torch.tensor([1])).dtype == torch.float32


@pytest.mark.parametrize("discarding", [False, True])
def test_backward_passes_with_never_a_step_get_a_warning(discarding):
    with ssdtable.EmbeddingBag(12, 4, optimizer=SGD()) as bag:

        def passes(count):
            for _ in range(count):
                bag(IDS).sum().backward()
                if discarding:
                    bag.zero_grad()

        passes(3 if discarding else 32)
        with pytest.warns(SsdtableWarning, match=r"optimizer\.step\(\)"):
            passes(2)
        passes(40)


def test_an_anchor_in_a_dense_optimizer_is_taken_out_or_warned_of(device):
    if device == "standin":
        pytest.skip("the stand-in's tensors have a class of their own, so its anchors cannot")
    with ssdtable.EmbeddingBag(12, 4, optimizer=SGD()) as bag:
        model = torch.nn.Sequential(bag, torch.nn.Linear(4, 1))
        combined = combine(torch.optim.SGD(model.parameters()), bag.optimizer)
        assert [len(group["params"]) for group in combined.param_groups] == [2, 1]
        loss(model, 0).backward()
        with pytest.warns(SsdtableWarning, match=r"another optimizer holds.*dense_parameters"):
            torch.optim.SGD(model.parameters()).step()
    with ssdtable.Embedding(1, 1, optimizer=None) as frozen, pytest.warns(match="stays frozen"):
        frozen.requires_grad_(True)


def test_ranks_portions_of_a_gradient_add_up_on_the_modules_device():
    """The ranks of the other tests are on the CPU, and this one follows `--device`."""
    tables = [Table(name, 3, 2, init=ssdtable.Constant(0)) for name in "abc"]
    with ssdtable.EmbeddingTables(tables, optimizer=SGD(1)) as module:
        (gradients,), portions = module._trainer.gradients, []
        for row in (1, 2, 2):
            module(torch.tensor([row] * 3), torch.arange(4)).sum().backward()
            module.anchor_0.grad.mul_(0.5)
            module.anchor_1.grad = None
            portions.append(gradients.portion())
            module.zero_grad()
        gradients.replace([*portions, gradients.portion()])
        assert module.anchor_1.grad is None
        module.optimizer.step()
        found = [module.read(name, range(3))[:, 0].tolist() for name in "abc"]
    assert found == [[0, -0.5, -1], [0, 0, 0], [0, -1, -2]]

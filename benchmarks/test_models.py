"""Tables inside a model: a whole DLRM step, one small lookup, and a first step."""

import timeit
from functools import partial

import torch
from torch import nn

import ssdtable
from benchmarks import peers
from benchmarks.baseline import Baseline
from benchmarks.building import first_step
from benchmarks.dlrm import Dlrm
from benchmarks.isolated import in_new_process
from benchmarks.page import at_least, at_most
from benchmarks.rounds import interleave
from benchmarks.warming import load_popular_rows
from ssdtable.bench.measure import seconds, take_steps
from ssdtable.store.upkeep import settle


def test_a_whole_dlrm_step(benchmark, folder, scale, page):
    workload = scale.workload(26, 200_000, 128, 1, 1.24)
    baseline = Baseline(workload, folder / "baseline")
    module = baseline.module(folder, 0.05)
    ours, theirs = (Dlrm(m, workload.batch_size) for m in (module, peers.fbgemm(baseline)))
    peers.check_same_numbers(*baseline.take(1), [ours.step, theirs.step])
    load_popular_rows(module, workload)
    take_steps(module, baseline.take(scale.steps(500)), baseline.gradient, 8)

    def train(model, batches):
        for batch in module.lookahead(batches) if model is ours else batches:
            model.step(batch)
        settle(module.store)

    def step_seconds(model, steps):
        return seconds(partial(train, model, baseline.take(steps))) / steps

    step_seconds(ours, 2)
    module.reset_stats()
    contestants = {
        "ssdtable": partial(step_seconds, ours, scale.steps(80)),
        "fbgemm": partial(step_seconds, theirs, scale.steps(20)),
    }
    times, stats = interleave(benchmark, 4 * scale.rounds, contestants), module.stats()
    page.table(
        "dlrm",
        ("Tables", "ms a step", "Speed ÷ FBGEMM's"),
        (
            f"ssdtable, with a hit rate of {stats.hit_rate:.1%}",
            times["ssdtable"].show(1e-3, mean=True),
            at_least(times["fbgemm"].mean / times["ssdtable"].mean, 0.9),
        ),
        ("FBGEMM in RAM", times["fbgemm"].show(1e-3, mean=True), ""),
    )
    module.close(commit=False)


@torch.no_grad()
def test_one_small_bag(benchmark, scale, page):
    theirs = nn.EmbeddingBag(1000, 64, mode="sum")
    inputs, calls = (torch.arange(8) * 97, torch.tensor([0])), scale.steps(5000)
    with ssdtable.EmbeddingBag.from_pretrained(theirs.weight, mode="sum") as ours:
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))
        contestants = {
            name: lambda module=module: (
                timeit.timeit(partial(module, *inputs), number=calls) / calls
            )
            for name, module in (("ssdtable", ours), ("torch", theirs))
        }
        times = interleave(benchmark, 3 * scale.rounds, contestants)
    ratio = times["ssdtable"].median / times["torch"].median
    page.table(
        "small",
        ("Module", "µs a call", "Time ÷ torch's"),
        ("`ssdtable.EmbeddingBag`", times["ssdtable"].show(1e-6, 1), at_most(ratio, 3)),
        ("`torch.nn.EmbeddingBag`", times["torch"].show(1e-6, 1), ""),
    )


def test_building_a_model_with_two_billion_rows(benchmark, folder, scale, page):
    def measure():
        few = scale.steps(10**6)
        return in_new_process(first_step, 10**9, folder / "model"), in_new_process(
            first_step, few, None
        )

    (elapsed, peak), theirs = benchmark.pedantic(measure, rounds=1)
    page.table(
        "building",
        ("Tables", "Rows in each", "Seconds", "Peak memory, GiB"),
        ("`ssdtable.offload`", "1,000,000,000", at_most(elapsed, 2), at_most(peak / 1024, 1)),
        ("torch, in RAM", f"{scale.steps(10**6):,}", f"{theirs[0]:.2f}", f"{theirs[1] / 1024:.2f}"),
    )

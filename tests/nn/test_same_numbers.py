"""Random sequences of operations give torch's numbers, and the same bits however they are run."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from ssdtable import _core
from ssdtable.kernels import available
from tests.support.programs import OPTIMIZERS, Fbgemm, Torch, play, play_ours, programs
from tests.support.stores import Unruly, engines_wrapped, same_bits

EXTRAS = (
    {},
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "decoupled_weight_decay": True},
    {"max_gradient": 0.5},
)
DIMS = (1, 4, 19, 72)
DTYPES = ("float32", "float16", "bfloat16")
any_program = programs(list(OPTIMIZERS), DIMS, DTYPES, extras=EXTRAS)


def examples(count):
    """Under --stress, the default of 100 is ten times as large."""
    return settings(max_examples=count * settings.default.max_examples // 100)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_identical(actual, expected):
    assert all(same_bits(a, b) for a, b in zip(actual, expected, strict=True))


@examples(20)
@given(program=programs(["SGD", "Adagrad", "Adam"], DIMS))
def test_training_matches_torch(program, kernels):
    assert_close(play_ours(program, slots=10, kernels=kernels), play(program, Torch(program)))


@examples(15)
@given(programs(["SGD", "Adagrad", "RowwiseAdagrad"], (4, 20, 72), fused=[True]))
def test_training_matches_fbgemm(program):
    pytest.importorskip("fbgemm_gpu")
    program.settings.pop("lr_decay", None)
    assert_close(play_ours(program, slots=10), play(program, Fbgemm(program)))


@examples(15)
@given(programs(list(OPTIMIZERS), DIMS, extras=EXTRAS))
def test_compiled_kernels_match_the_reference(program):
    assert_close(play_ours(program), play_ours(program, kernels="reference"))


@examples(8)
@given(program=any_program)
def test_bits_do_not_depend_on_cache_lookahead_or_engine(program, kernels):
    expected = play_ours(program, kernels=kernels)
    for options in (
        {"slots": 8, "depth": 3, "io_threads": 1},
        {"slots": 20, "depth": 1, "engine": "rocksdict"},
    ):
        assert_identical(play_ours(program, kernels=kernels, **options), expected)


@examples(8)
@given(program=any_program)
def test_bits_do_not_depend_on_the_directory(program, kernels):
    expected = play_ours(program, kernels=kernels, directory="host")
    for options in ({}, {"slots": 10, "depth": 3}, {"slots": 25, "depth": 1, "host_cache": "20kB"}):
        found = play_ours(program, kernels=kernels, directory="device", **options)
        assert_identical(found, expected)


@examples(8)
@given(program=any_program)
def test_bits_do_not_depend_on_the_order_that_io_finishes_in(program, directory):
    expected = play_ours(program)
    with engines_wrapped(Unruly):
        assert_identical(play_ours(program, slots=10, depth=2, directory=directory), expected)


@examples(6)
@given(any_program)
def test_bits_do_not_depend_on_threads(program):
    # Batches must be large before they are shared among threads.
    large = replace(program, bags=1500, rows=20_000, moves=program.moves[:8])
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = play_ours(large, slots=4000)
        torch.set_num_threads(5)
        assert_identical(play_ours(large, slots=4000, depth=1), expected)
    finally:
        torch.set_num_threads(before)


def test_threads_that_share_one_tables_ids_plan_as_one_does():
    tables = [_core.TableFeatures("t", None, [_core.Feature(f, 0, False) for f in range(2)])]
    layout = _core.BatchLayout(tables, 2, 1, False)
    ids = np.random.default_rng(0).zipf(1.1, 100_001) * -3
    one, many = (layout.plan(ids, np.array([0, 70]), False, False, threads) for threads in (1, 8))
    assert one.rows.ids.tolist() == many.rows.ids.tolist() == list(dict.fromkeys(ids.tolist()))
    assert np.array_equal(many.rows.ids[many.entries], ids)
    assert np.array_equal(one.entries, many.entries)


@examples(8)
@given(any_program)
def test_bits_do_not_depend_on_the_instruction_set(program):
    first, *others = (play_ours(program, kernels=name, device="cpu") for name in available()[:-1])
    for other in others:
        assert_identical(other, first)


@examples(6)
@given(any_program)
def test_fused_and_step_give_the_same_bits(program):
    moves = [move for move in program.moves if move[0] != "backward"]
    fused, stepped = (play_ours(replace(program, moves=moves, fused=f)) for f in (True, False))
    assert_identical(fused, stepped)

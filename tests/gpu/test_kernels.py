"""The CUDA kernels against the others."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

import ssdtable
from ssdtable import cli
from ssdtable.kernels.cuda import CudaKernels
from ssdtable.optim import SGD
from tests.support.programs import OPTIMIZERS, play_ours, programs
from tests.support.stores import same_bits


@settings(max_examples=8)
@given(program=programs(list(OPTIMIZERS), (1, 6, 12, 132, 257)))
def test_hot_rows_and_every_team_size_match_the_cpu(program, gpu):
    hot = replace(program, bags=300, rows=12, moves=program.moves[:8])
    hot.settings = hot.settings | {"lr": 0.001}
    found, expected = play_ours(hot), play_ours(hot, device="cpu")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dim", [1, 4, 130, 256])
def test_every_term_of_a_split_row_is_added_once(gpu, dim):
    counts = torch.tensor([1, 63, 64, 65, 127, 128, 129, 2, 64, 64, 1000])
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    gradient = (torch.arange(len(ids))[:, None] + torch.arange(dim)).float()  # sums are exact
    options = {"init": ssdtable.Constant(0), "optimizer": SGD(lr=1), "fused": True}
    with ssdtable.Embedding(11, dim, **options) as module:
        module(ids).backward(-gradient)
        assert same_bits(module.read(range(11)), torch.zeros(11, dim).index_add(0, ids, gradient))


def test_doctor_passes_the_kernels_and_catches_a_wrong_one(gpu, tmp_path, capsys, monkeypatch):
    arguments = ["doctor", str(tmp_path), "--device", gpu.type]
    assert cli.main(arguments) == 0
    assert f"The cuda kernels on {gpu}" in capsys.readouterr().out
    real = CudaKernels.weight_gradients
    monkeypatch.setattr(CudaKernels, "weight_gradients", lambda *given: real(*given) * 1.01)
    assert cli.main(arguments) == 1
    wrong = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert wrong == ["  weights' gradient: WRONG"]

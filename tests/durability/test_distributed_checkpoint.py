"""torch.distributed.checkpoint on the plain modules, in one process."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import ssdtable
from ssdtable.optim import Adam, combine

IDS = torch.tensor([1, 2, 2])

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def not_on_the_stand_in(device):
    if device == "standin":
        pytest.skip("torch's writer takes the stand-in for a real GPU, and uses its streams")


@contextmanager
def opened(path, **options):
    torch.manual_seed(0)
    with ssdtable.Embedding(9, 2, path=path, optimizer=Adam(0.1), **options) as table:
        yield torch.nn.Sequential(table, torch.nn.Linear(2, 1))


def train(model, *optimizers):
    model(IDS).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return model(IDS).tolist()


@pytest.mark.parametrize(
    ("combined", "compiled", "options"),
    [(True, False, None), (False, True, None), (True, True, StateDictOptions(cpu_offload=True))],
)
def test_its_helpers_resume_bit_for_bit_at_a_longer_path(tmp_path, combined, compiled, options):
    def run(name, loads):
        with opened(tmp_path / name) as model:
            both = [model[0].optimizer, torch.optim.Adam(ssdtable.dense_parameters(model), 0.1)]
            optimizers = [combine(*both)] if combined else both
            wrapper = torch.compile(model, backend="eager") if compiled else model
            for _ in range(0 if loads else 2):
                train(model, *optimizers)
            state = dict(
                zip("mo", get_state_dict(wrapper, optimizers, options=options), strict=True)
            )
            (dcp.load if loads else dcp.save)(state, checkpoint_id=tmp_path / "checkpoint")
            if loads:
                saved = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
                set_state_dict(wrapper, optimizers, **saved, options=options)
            return [train(model, *optimizers) for _ in range(2)]

    with opened(tmp_path / "never saved") as model:
        both = model[0].optimizer, torch.optim.Adam(ssdtable.dense_parameters(model), 0.1)
        expected = [train(model, *both) for _ in range(4)][2:]
    assert run("a", False) == run("a much longer path", True) == expected


def test_the_oldest_snapshot_that_is_kept_survives_its_own_load(path, tmp_path):
    with opened(path, keep_snapshots=2) as model:
        rows = []
        for number in range(3):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / str(number))
            rows.append(model[0].read(IDS))
            train(model, model[0].optimizer)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / "1")
        model.load_state_dict(state)
        del state
        assert model[0].read(IDS).equal(rows[1])
        assert len(model[0].store.snapshots) == 3


def test_a_snapshot_that_is_pushed_out_goes_with_the_last_state_dict_that_could_load_it(path):
    with opened(path, keep_snapshots=1) as model:
        store, held = model[0].store, []
        for _ in range(3):
            train(model, model[0].optimizer)
            held.append(model.state_dict())
        torch.save(held[-1], path / "saved.pt")
        last = model.state_dict()["0.snapshot"].detach()
        held.clear()
        assert len(store.snapshots) == 2
        del last
        assert len(store.snapshots) == 1
        train(model, model[0].optimizer)
        held.append(model.state_dict())
    held.clear()
    assert len(list((path / "snapshots").iterdir())) == 2


def test_a_references_copies_are_plain_tensors(path, tmp_path):
    with opened(path, keep_snapshots=1) as model:
        torch.save(state := model.state_dict(), tmp_path / "saved.pt")
        dcp.async_save(state, checkpoint_id=tmp_path / "folder").result()
        dcp_to_torch_save(tmp_path / "folder", tmp_path / "converted.pt")
        loaded = [torch.load(tmp_path / name) for name in ("saved.pt", "converted.pt")]
        for each in (*loaded, copy.deepcopy(state)):
            assert type(each["0.snapshot"]) is torch.Tensor
            assert each["0.snapshot"].equal(state["0.snapshot"])


@pytest.mark.parametrize("combined", [False, True])
def test_a_folder_of_version_0_1_0_loads(path, tmp_path, combined):
    with opened(path) as model:
        both = [model[0].optimizer, torch.optim.Adam(ssdtable.dense_parameters(model), 0.1)]
        train(model, *both)
        state = {"model": model.state_dict(), "optimizers": [each.state_dict() for each in both]}
        fields = json.loads(bytes(state["model"]["0.snapshot"]))
        old = json.dumps({key: fields[key] for key in ("path", "snapshot", "revisions", "format")})
        state["model"]["0.snapshot"] = torch.tensor([*old.encode()], dtype=torch.uint8)
        state["optimizers"][0]["state"] = {}
        dcp.save(state, checkpoint_id=tmp_path / "old")
        expected = train(model, *both)

        state = {"model": model.state_dict(), "optimizers": [each.state_dict() for each in both]}
        dcp.load(state, checkpoint_id=tmp_path / "old")
        model.load_state_dict(state.pop("model"))
        if combined:
            combine(*both).load_state_dict(state)
        else:
            for optimizer, saved in zip(both, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
        assert train(model, *both) == expected

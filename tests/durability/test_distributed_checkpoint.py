"""torch.distributed.checkpoint on the plain modules, in one process."""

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
        assert model[0].read(IDS).equal(rows[1])
        assert len(model[0].store.snapshots) == 3


def test_a_folder_of_version_0_1_0_loads_once_it_is_converted(path, tmp_path):
    with opened(path) as model:
        fields, rows = json.loads(bytes(model[0].state_dict()["snapshot"])), model[0].read(IDS)
        old = json.dumps({key: fields[key] for key in ("path", "snapshot", "revisions", "format")})
        train(model, model[0].optimizer)
        state = {"snapshot": torch.tensor([*old.encode()], dtype=torch.uint8)}
        dcp.save(state, checkpoint_id=tmp_path / "old")
        dcp_to_torch_save(tmp_path / "old", tmp_path / "converted.pt")
        model[0].load_state_dict(torch.load(tmp_path / "converted.pt"))
        assert model[0].read(IDS).equal(rows)

"""Under DistributedDataParallel, with real processes. Each group of ranks runs many cases."""

import shutil
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import ssdtable
from ssdtable import Table
from ssdtable.errors import (
    InvalidValueError,
    SsdtableWarning,
    StateError,
    StoreLockedError,
    UnsupportedError,
)
from ssdtable.optim import SGD, Adam
from ssdtable.runtime import replication
from ssdtable.store import mirroring
from ssdtable.store.history import references
from tests.support.ranks import on_ranks
from tests.support.twins import REPLICATED, assert_the_same_on_every_rank, batch, build, values

WEIGHT = torch.arange(24.0).view(8, 3)


def wrapped(table):
    torch.manual_seed(0)
    return DistributedDataParallel(torch.nn.Sequential(table, torch.nn.Linear(3, 1)))


def clipping(model, optimizer, steps=range(4)):
    for step in steps:
        model(batch(step)).backward()
        clip_grad_value_(model.parameters(), 3.0)
        yield clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)


def accumulation(model, optimizer):
    for step in range(2):
        with model.no_sync():
            for part in range(1 + dist.get_rank()):  # an exchange here would hang
                model(batch(step + part)).backward()
        for part in range(2):
            model(batch(7 + step + part)).backward()
            yield clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()


def scaling_with_an_overflow_on_one_rank(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        overflows = step == 1 and dist.get_rank() == 1
        spoil = lambda _, __, out: out.register_hook(lambda g: g * torch.inf) and None  # noqa: E731
        with model.module.items.register_forward_hook(spoil) if overflows else nullcontext():
            scaler.scale(model(batch(step))).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 2.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield torch.tensor(scaler.get_scale())


def ranks_that_skip_tables(model, optimizer):
    for step in range(4):
        tables = [(), ("users",), ("items",), ("users", "items")][(step + dist.get_rank()) % 4]
        model(batch(step + 1), tables).backward()
        yield clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()


def reentrant_checkpointing(model, optimizer):
    items, anything = model.module.items, torch.ones((), requires_grad=True)
    plain = items.forward
    items.forward = lambda ids: checkpoint(lambda _: plain(ids), anything, use_reentrant=True)
    yield from accumulation(model, optimizer)
    del items.forward


def training_matches_torch_and_the_copies_have_the_same_bits(folder, directories=("host",)):
    loops = clipping, accumulation, scaling_with_an_overflow_on_one_rank, ranks_that_skip_tables
    for directory in directories:
        # The ranks start apart, as they do unless each is given the same seed.
        twins = [
            build(folder / directory, ours, dist.get_rank(), directory=directory)
            for ours in (True, False)
        ]
        for loop in (*loops, reentrant_checkpointing):
            unused, results = loop is ranks_that_skip_tables, []
            for model, optimizer in twins:
                wrapper = DistributedDataParallel(model, find_unused_parameters=unused)
                results.append([*loop(wrapper, optimizer), *values(model)])
                del wrapper
            torch.testing.assert_close(*results, msg=lambda text: f"{loop.__name__}: {text}")  # noqa: B023
            assert_the_same_on_every_rank(results[0])
        ssdtable.store_of(twins[0][0]).close()


def tables_alone_keep_the_same_bits_with_every_option(folder):
    torch.manual_seed(dist.get_rank())
    tables = [
        Table("a", None, 3, "bfloat16"),
        Table("b", 20, 3, "bfloat16"),
        Table("c", 20, 5, admit_after=2, sketch_bytes="64KiB"),
    ]
    options = REPLICATED | {"cache": f"{64 + 64 * dist.get_rank()}kB", "optimizer": Adam(0.1)}
    with ssdtable.EmbeddingTables(tables, path=folder, **options) as module:
        first = [module.read(name, range(20)) for name in "abc"]
        assert_the_same_on_every_rank(first)
        model = DistributedDataParallel(module)
        for step in range(4):
            ids = batch(step)[:, 0]
            model(ids.repeat(3), torch.arange(3 * len(ids) + 1)).square().sum().backward()
            module.optimizer.step()
            model.zero_grad()
        last = [module.read(name, range(20)) for name in "abc"]
        assert not any(map(torch.equal, first, last))
        assert_the_same_on_every_rank(last)


def a_table_needs_no_wrapper_and_every_rank_may_load_it(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    options = {"freeze": False, "optimizer": SGD(size), **REPLICATED}
    with ssdtable.Embedding.from_pretrained(WEIGHT + rank, path=folder / "a", **options) as table:
        table.weight.data[:2] = WEIGHT[:2] + rank  # as a constructor may, with another seed
        if rank:  # rank 0 meets the others only at the step
            table(torch.tensor([rank, 7])).sum().backward()
        table.optimizer.step()
        change = torch.tensor([0, *[1] * (size - 1), *[0] * (7 - size), size - 1])
        torch.testing.assert_close(table.read(range(8)), WEIGHT - change[:, None])

    with ssdtable.Embedding.from_pretrained(
        WEIGHT + rank, path=folder / "b", **REPLICATED
    ) as table:
        assert table(torch.arange(8)).equal(WEIGHT)
        beside = {"store": table.store, "name": "second"}
        with pytest.raises(UnsupportedError, match="has replicated tables"):
            ssdtable.Embedding(8, 3, optimizer=None, distributed="local", **beside)
        second = ssdtable.Embedding.from_pretrained(
            rank - WEIGHT, distributed="replicated", **beside
        )
        assert second(torch.arange(8)).equal(-WEIGHT)
        wrapped(table)(torch.tensor([rank])).backward()
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(WEIGHT + rank))
    with ssdtable.store_of(ssdtable.offload(model, folder / "c", optimizer=None, **REPLICATED)):
        assert model(torch.arange(8)).equal(WEIGHT)


def steps_that_would_differ_are_refused_on_every_rank(folder):
    options = {"freeze": False, "optimizer": SGD(1.0), **REPLICATED}
    with ssdtable.Embedding.from_pretrained(WEIGHT, **options) as table:
        model = wrapped(table)
        for spoil in (lambda _: table.anchor_0.grad.mul_(0.5), lambda group: group.update(lr=0.25)):
            model(torch.tensor([1])).backward()
            if dist.get_rank() == 1:
                spoil(table.optimizer.param_groups[0])
            with pytest.raises(StateError, match=r"would differ.*rank 1 has.*': 0\.2?5"):
                table.optimizer.step()
            model.zero_grad()
        assert table.read(range(8)).equal(WEIGHT)
        with pytest.raises(UnsupportedError, match=r"join\(\)"), model.join():
            model(torch.tensor([1]))
        alone = dist.new_subgroups(1)[0]
        with pytest.raises(UnsupportedError, match="process_group of 1"):
            DistributedDataParallel(model.module, process_group=alone)
    with pytest.raises(StateError, match="all ranks must make, wrap and train the same"):
        replication.meet(f"at {dist.get_rank()}", lambda: None)


def fsdp_shards_the_other_layers(folder):
    model, _ = build(folder, True)
    with ssdtable.store_of(model):
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        twin, optimizer = build(None, False)
        for each in (model, DistributedDataParallel(twin)):
            each(batch(1)).backward()
        model.users.optimizer.step(), optimizer.step()
        torch.testing.assert_close(model.users.read(range(20)), twin.users.weight)


def saved_by_rank_0(folder):
    """Returns the values at the checkpoint, and two steps later."""
    model, optimizer = build(folder / "run", True, dist.get_rank(), keep_snapshots=2)
    with ssdtable.store_of(model):
        wrapper = DistributedDataParallel(model)
        list(clipping(wrapper, optimizer, range(2)))
        if dist.get_rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint.pt")
        saved = values(model)
        list(clipping(wrapper, optimizer, range(2, 4)))
        return saved, values(model)


def resumed(folder, path="run"):
    model, optimizer = build(folder / path, True, 5, reopen=True)
    with ssdtable.store_of(model):
        dist.barrier()
        weights, state = torch.load(folder / "checkpoint.pt")
        model.load_state_dict(weights), optimizer.load_state_dict(state)
        wrapper, loaded = DistributedDataParallel(model), values(model)
        list(clipping(wrapper, optimizer, range(2, 4)))
        assert_the_same_on_every_rank(values(model))
        return loaded, values(model)


def resumed_on_other_machines(folder):
    """Only rank 0 can read its store. The others get its commit in pieces."""
    if dist.get_rank() == 0:
        mirroring._PIECE_BYTES = 1000
        return resumed(folder)
    gone = references.NotFoundError("the snapshot is on another machine")
    with (
        mock.patch.object(mirroring.Original, "is_within_reach", return_value=False),
        mock.patch.object(references, "_find", side_effect=gone),
    ):
        return resumed(folder, f"machine-{dist.get_rank()}")


def torchs_distributed_checkpoint_resumes(folder):
    def run(path, load):
        model, optimizer = build(folder / path, True)
        with ssdtable.store_of(model):
            wrapper = DistributedDataParallel(model)
            list(clipping(wrapper, optimizer, range(0 if load else 2)))
            state = dict(zip("mo", get_state_dict(wrapper, optimizer), strict=True))
            (dcp.load if load else dcp.save)(state, checkpoint_id=folder / "checkpoint")
            if load:
                set_state_dict(
                    wrapper, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
                )
            return [*clipping(wrapper, optimizer, range(2, 4)), *values(model)]

    torch.testing.assert_close(run("a", False), run("a longer path", True), rtol=0, atol=0)


def training_is_refused_unless_local_and_frozen_tables_share_a_store(folder):
    rank = dist.get_rank()
    ids = torch.tensor([[rank] * (1 + rank)])
    options = {"freeze": False, "mode": "sum", "optimizer": SGD(1.0)}
    with ssdtable.EmbeddingBag.from_pretrained(WEIGHT, **options) as table:
        model = wrapped(table)
        with torch.no_grad():
            model(ids)
        for call in (model, table):
            with pytest.raises(RuntimeError, match=r'"replicated".*TorchRec plugin.*"local"'):
                call(ids)

    options |= {"distributed": "local", "path": folder / str(rank)}
    with ssdtable.EmbeddingBag.from_pretrained(WEIGHT, **options) as table:
        model = wrapped(table)
        for _ in range(3):
            (model(ids) * (1 + rank)).backward()
            table.optimizer.step()
            model.zero_grad()
        change = 3 * (1 + rank) ** 2 * model.module[1].weight[0]
        torch.testing.assert_close(table.read(ids[0, 0]), WEIGHT[ids[0, 0]] - change)

        own = table.read(range(8))
        for key, is_own in ("table", False), (f"table of {rank}", True):
            dcp.save({key: table.state_dict()}, checkpoint_id=folder / str(is_own))
            table.write([0], torch.zeros(1, 3))
            dcp.load(state := {key: table.state_dict()}, checkpoint_id=folder / str(is_own))
            try:
                table.load_state_dict(state[key])
            except InvalidValueError as error:
                assert not is_own and f"this is rank {rank}" in str(error)  # noqa: PT017, PT018
                table.write(range(8), own)
            assert table.read(range(8)).equal(own)

    make = partial(ssdtable.EmbeddingBag.from_pretrained, WEIGHT, path=folder / "frozen")
    with make() if rank == 0 else nullcontext():
        dist.barrier()
        with pytest.raises(StoreLockedError, match='pass distributed="replicated"'):
            make()
        dist.barrier()
    dist.barrier()
    with ssdtable.EmbeddingBag(8, 3, path=folder / "frozen", optimizer=None) as table:
        (model := wrapped(table))(ids).backward()
        torch.testing.assert_close(model.module[1].weight.grad[0], WEIGHT[:2].mean(0))


def run_all(folder, *cases):
    warnings.simplefilter("error", SsdtableWarning)
    for case in cases:
        case(folder / case.__name__)


def on_two_ranks(folder):
    training_matches_torch_and_the_copies_have_the_same_bits(folder, ("host", "device"))
    run_all(
        folder,
        steps_that_would_differ_are_refused_on_every_rank,
        fsdp_shards_the_other_layers,
        torchs_distributed_checkpoint_resumes,
        training_is_refused_unless_local_and_frozen_tables_share_a_store,
    )
    return saved_by_rank_0(folder), resumed(folder), resumed_on_other_machines(folder)


def on_three_ranks(folder):
    run_all(
        folder,
        training_matches_torch_and_the_copies_have_the_same_bits,
        tables_alone_keep_the_same_bits_with_every_option,
        a_table_needs_no_wrapper_and_every_rank_may_load_it,
    )
    return resumed(folder, "moved")


def test_jobs_of_two_and_three_ranks_train_and_resume_from_one_checkpoint(tmp_path):
    for whole, *resumes in on_ranks(2, on_two_ranks, tmp_path):
        torch.testing.assert_close(resumes, [whole, whole], rtol=0, atol=0)
    (tmp_path / "run").rename(tmp_path / "moved")
    for loaded, _ in on_ranks(3, on_three_ranks, tmp_path):
        torch.testing.assert_close(loaded, whole[0], rtol=0, atol=0)
    shutil.rmtree(tmp_path / "moved" / "replicas")
    model, _ = build(tmp_path / "moved", True, reopen=True, distributed=None)
    with ssdtable.store_of(model):
        model.load_state_dict(torch.load(tmp_path / "checkpoint.pt")[0])
        torch.testing.assert_close(values(model), whole[0], rtol=0, atol=0)


def test_a_replicated_table_trains_in_one_process_too(path):
    options = {"freeze": False, "optimizer": SGD(1.0), "path": path, **REPLICATED}
    with ssdtable.Embedding.from_pretrained(WEIGHT, **options) as table:
        table(torch.arange(8)).sum().backward()
        table.optimizer.step()
        assert table.read(range(8)).equal(WEIGHT - 1)
        assert table.store.path == path
        with pytest.raises(UnsupportedError, match="max_norm"):
            torch.nn.functional.embedding(torch.arange(8), table.weight, max_norm=1.0)


@pytest.mark.parametrize(
    ("variables", "name"), [({"RANK": "2"}, "2"), ({"LOCAL_RANK": "0", "NODE_RANK": "1"}, "1-0")]
)
def test_a_copy_that_rank_0_has_not_filled_gives_no_rows(path, monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with ssdtable.Embedding(8, 3, path=path, optimizer=SGD(), **REPLICATED) as table:
        assert table.store.path == path / "replicas" / name
        for look_up in (table, partial(torch.nn.functional.embedding, weight=table.weight.data)):
            with pytest.raises(StateError, match="init_process_group"):
                look_up(torch.arange(8))


@pytest.mark.parametrize("option", [{"fused": True}, {"max_norm": 1.0}])
def test_what_changes_rows_on_one_rank_alone_is_refused(path, option):
    with pytest.raises(UnsupportedError, match=f"{next(iter(option))}=.*replicated"):
        ssdtable.Embedding(8, 3, path=path, optimizer=SGD(), **REPLICATED, **option)
    assert not path.exists()

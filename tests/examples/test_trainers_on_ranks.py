"""Replicated tables under accelerate and Lightning, against the same model in memory."""

import os

import pytest
import torch
import torch.distributed as dist

import ssdtable
from ssdtable.errors import InvalidValueError
from tests.support.ranks import on_ranks, without_a_group
from tests.support.twins import assert_the_same_on_every_rank, batch, build, values

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")


def with_accelerate(folder, ours, load=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    model, optimizer = build(folder / f"store-{load}", ours, dist.get_rank())
    wrapper, optimizer = accelerator.prepare(model, optimizer)
    with ssdtable.store_of(model) if ours else torch.enable_grad():
        for step in range(4 if load else 0, 8):
            if ours and step == 4:
                (accelerator.load_state if load else accelerator.save_state)(folder / "checkpoint")
            with accelerator.accumulate(wrapper):
                accelerator.backward(wrapper(batch(step)))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapper.parameters(), 2.0)
                optimizer.step()
                optimizer.zero_grad()
        return values(model)


class Lit(lightning.LightningModule):
    def __init__(self, path, ours, by_hand):
        super().__init__()
        self.model, self.optimizer = build(path, ours, int(os.environ["LOCAL_RANK"]), reopen=True)
        self.automatic_optimization = not by_hand

    def training_step(self, ids):
        if self.automatic_optimization:
            return self.model(ids)
        self.manual_backward(self.model(ids))
        self.clip_gradients(self.optimizers(), 0.5, "value")
        self.optimizers().step()
        return self.optimizers().zero_grad()

    def configure_optimizers(self):
        return self.optimizer


class Batches:
    """Lightning would take a list for a list of loaders, and give a DataLoader a sampler."""

    def __len__(self):
        return 4

    def __iter__(self):
        return map(batch, range(len(self)))


def with_lightning(folder, ours, checkpoint=None, by_hand=False):
    with without_a_group():  # Lightning makes the group after the model
        module = Lit(folder / "store", ours, by_hand)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / str(ours), "{epoch}", save_top_k=-1
    )
    automatic = {} if by_hand else {"gradient_clip_val": 2.0, "accumulate_grad_batches": 2}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=saver, logger=False,
        enable_progress_bar=False, enable_model_summary=False, **automatic,
    )  # fmt: skip
    with ssdtable.store_of(module) if ours else torch.enable_grad():
        trainer.fit(module, Batches(), ckpt_path=checkpoint)
        return values(module.model)


def under_both(folder):
    rank = str(dist.get_rank())
    os.environ.update(LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")

    ours = with_lightning(folder, True)
    torch.testing.assert_close(ours, with_lightning(folder, False))
    assert_the_same_on_every_rank(ours)
    resumed = with_lightning(folder, True, folder / "True" / "epoch=0.ckpt")
    torch.testing.assert_close(resumed, ours, rtol=0, atol=0)
    by_hand = [with_lightning(folder / "by hand", each, by_hand=True) for each in (True, False)]
    torch.testing.assert_close(*by_hand)

    os.environ["RANK"] = rank
    ours = with_accelerate(folder, True)
    torch.testing.assert_close(ours, with_accelerate(folder, False))
    assert_the_same_on_every_rank(ours)
    dist.barrier()
    torch.testing.assert_close(with_accelerate(folder, True, load=True), ours, rtol=0, atol=0)

    accelerator = accelerate.Accelerator(cpu=True)
    model, _ = build(folder / rank, True, distributed="local")
    with ssdtable.store_of(model):
        accelerator.prepare(model)
        accelerator.save_state(folder / "local")
        dist.barrier()
        try:
            accelerator.load_state(folder / "local")
        except InvalidValueError as error:
            return str(error)
    return "loaded"


def test_accelerate_and_lightning_train_and_resume_as_with_tables_in_memory(tmp_path):
    first, second = on_ranks(2, under_both, tmp_path)
    assert first == "loaded"
    assert "the table of rank 0, and this is rank 1" in second

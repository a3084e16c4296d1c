import pytest
import torch

import ssdtable
from ssdtable.optim import Adam, combine

lightning = pytest.importorskip("lightning")


class Model(lightning.LightningModule):
    def __init__(self, path):
        super().__init__()
        torch.manual_seed(0)
        self.bag = ssdtable.EmbeddingBag(10**9, 4, path=path, optimizer=Adam(0.1), seed=1)
        self.head = torch.nn.Linear(4, 1)
        self.losses = []

    def training_step(self, ids):
        loss = (self.head(self.bag(ids)) - 1).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = combine(torch.optim.Adam(ssdtable.dense_parameters(self)), self.bag.optimizer)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_run_resumes_from_its_checkpoint_bit_for_bit(path, tmp_path):
    batches = list(torch.randint(20, (4, 8, 2), generator=torch.Generator().manual_seed(0)))

    def fit(checkpoint):
        model = Model(path)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, gradient_clip_val=0.5, accumulate_grad_batches=2,
            callbacks=saver, logger=False, enable_progress_bar=False,
        )  # fmt: skip
        with model.bag:
            trainer.fit(model, model.bag.lookahead(batches), ckpt_path=checkpoint)
        return model.losses

    whole = fit(None)
    assert whole[-1] < whole[3]
    assert fit(tmp_path / "epoch=0.ckpt") == whole[4:]

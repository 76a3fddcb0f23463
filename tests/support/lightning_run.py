"""A tiny model that records its rows. Run as a script, it trains and may kill itself on the way."""

import json
import os
import signal
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F

import tokenstream as ts
from tokenstream.lightning import StreamDataModule

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Recorder(L.LightningModule):
    def __init__(self, one_cycle=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(64, 64)
        self.one_cycle = one_cycle
        self.steps = []  # (epoch, rows), with None for a row of filler
        self.validations = []  # (epoch, keys)

    def training_step(self, batch):
        rows = zip(batch["input_ids"].tolist(), batch.sources, strict=True)
        self.steps.append((self.current_epoch, [row if source else None for row, source in rows]))
        logits = self.table(batch["input_ids"][:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, batch["labels"][:, 1:].flatten(), reduction="sum")
        return loss / self.trainer.strategy.reduce(torch.tensor(float(batch.num_targets))).clamp(
            min=1
        )

    def on_validation_start(self):
        self.validations.append((self.current_epoch, []))

    def validation_step(self, batch):
        self.validations[-1][1].extend(key for row in batch.sample_keys for key in row)

    def predict_step(self, batch):
        return batch.sample_keys

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)
        if not self.one_cycle:
            return optimizer
        total = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Journal(L.Callback):
    def __init__(self, folder, kill_at):
        self.folder, self.kill_at = folder, kill_at

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.kill_at:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, trainer, module, *_):
        record = {"steps": module.steps, "validations": module.validations}
        (self.folder / f"rank{trainer.global_rank}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    url, folder, kill_at = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    # Made, and measured, before there is a process group.
    train = ts.PackedDataset(url, seq_len=16, batch_size=4)
    assert len(train) > 0
    val = ts.PackedDataset(url, seq_len=16, batch_size=7, packing="best_fit", shuffle=False)
    save = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
    trainer = L.Trainer(
        **QUIET, devices=2, strategy="ddp", max_epochs=2, callbacks=[Journal(folder, kill_at), save]
    )
    trainer.fit(Recorder(), datamodule=StreamDataModule(train, val))

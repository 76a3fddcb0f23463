"""Anneal a model from its checkpoint, on another mixture and longer rows, repeating no token.

    python examples/anneal.py

Both sources are Python's own standard library, tokenized as bytes, so nothing is downloaded.
"""

import argparse
import tempfile
from pathlib import Path

import lightning as L
import torch
from train_lm import BYTES_VOCAB_SIZE, LanguageModel, documents

import tokenstream as ts
from tokenstream.lightning import StreamDataModule


class Annealed(LanguageModel):
    """The learning rate is constant at first, and then falls to 0."""

    def __init__(self, seq_len: int, steps: int, anneal_steps: int) -> None:
        super().__init__(BYTES_VOCAB_SIZE, seq_len)
        self.steps = steps
        self.anneal_steps = anneal_steps

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, (self.steps - step) / self.anneal_steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def write_sources(folder: Path, files: int) -> tuple[ts.Source, ts.Source]:
    """Plain code, and the smaller, better part that has docstrings."""
    texts = documents(files)
    for name, has_docstring in (("plain", False), ("documented", True)):
        records = [{"text": text} for text in texts if ('"""' in text) == has_docstring]
        ts.tokenize(records, folder / name, tokenizer="bytes")
    return tuple(ts.Source(folder / name, name=name) for name in ("plain", "documented"))


def train(model: Annealed, data: StreamDataModule, steps: int, resume: Path | None) -> L.Trainer:
    trainer = L.Trainer(
        max_steps=steps,
        devices=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    for source in trainer.train_dataloader.progress():
        print("{name}: {tokens:,} tokens so far, {passes:.2f} passes".format(**source))
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="before the annealing")
    parser.add_argument("--anneal-steps", type=int, default=100)
    parser.add_argument("--seq-len", type=int, default=64, help="twice this while annealing")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--files", type=int, default=200, help="how many modules to read")
    args = parser.parse_args()
    all_steps, longer = args.steps + args.anneal_steps, 2 * args.seq_len

    with tempfile.TemporaryDirectory() as scratch:
        plain, documented = write_sources(Path(scratch), args.files)
        checkpoint = Path(scratch, "main.ckpt")
        torch.manual_seed(0)

        mix = ts.Mix([(plain, 0.7), (documented, 0.3)], epoch_tokens=1e9)
        data = ts.PackedDataset(mix, seq_len=args.seq_len, batch_size=args.batch_size)
        model = Annealed(longer, all_steps, args.anneal_steps)
        train(model, StreamDataModule(data), args.steps, None).save_checkpoint(checkpoint)

        # Later, perhaps on another cluster. Each source goes on from its own last token.
        mix = ts.Mix([(plain, 0.1), (documented, 0.9)], epoch_tokens=1e9)
        data = ts.PackedDataset(mix, seq_len=longer, batch_size=args.batch_size)
        model = Annealed(longer, all_steps, args.anneal_steps)
        train(model, StreamDataModule(data, allow_changes=True), all_steps, checkpoint)


if __name__ == "__main__":
    main()

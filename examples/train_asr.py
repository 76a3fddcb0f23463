"""Train a small CTC speech recogniser under Lightning on a NeMo tarred set.

    python examples/train_asr.py                        # on a made-up language of tones
    python examples/train_asr.py --train URL --val URL  # on folders or input_cfg files of your own

Run it again with --resume and it continues from the batch after its last checkpoint.
"""

import argparse
import itertools
import json
from pathlib import Path

import lightning
import numpy as np
import soundfile
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tokenstream as ts
from tokenstream.lightning import StreamDataModule

SAMPLE_RATE = 16_000
WINDOW, HOP = 400, 320
BLANK = 256  # The "bytes" tokenizer gives ids below 256.


class Recogniser(lightning.LightningModule):
    def __init__(self, width=128):
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(WINDOW // 2 + 1, width, 3, padding=1),
            torch.nn.GELU(),
            torch.nn.Conv1d(width, width, 5, padding=2),
            torch.nn.GELU(),
            torch.nn.Conv1d(width, BLANK + 1, 1),
        )

    def forward(self, audio):
        spectrum = torch.stft(
            audio, WINDOW, HOP, window=self.window, pad_mode="constant", return_complex=True
        )
        return self.layers(spectrum.abs().log1p()).log_softmax(dim=1)

    def loss(self, batch):
        """The mean over real clips. Filler has weight 0, so a batch of it gives 0 and not NaN."""
        audio, audio_lengths, tokens, token_lengths = batch
        losses = torch.nn.functional.ctc_loss(
            self(audio).permute(2, 0, 1),
            tokens,
            audio_lengths // HOP + 1,
            token_lengths,
            blank=BLANK,
            reduction="none",
            zero_infinity=True,
        )
        losses = losses / token_lengths.clamp(min=1)
        return (losses * batch.weights).sum() / batch.weights.sum().clamp(min=1)

    def training_step(self, batch):
        loss = self.loss(batch)
        if self.global_step % 20 == 0:
            self.print(f"step {self.global_step}: loss {loss:.3f}")
        return loss

    def validation_step(self, batch):
        clips = int(batch.weights.sum())
        self.log("val_loss", self.loss(batch), batch_size=clips, sync_dist=True)
        if clips:
            best = self(batch.audio[:1, : batch.audio_lengths[0]])[0].argmax(dim=0).tolist()
            heard = bytes(token for token, _ in itertools.groupby(best) if token != BLANK)
            self.example = f"said {batch.text[0]!r}, heard {heard.decode(errors='replace')!r}"

    def on_validation_end(self):
        self.print(f"validation: {self.trainer.callback_metrics['val_loss']:.3f}, {self.example}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def make_tone_set(folder, clips, seed):
    """Loose files in which each letter is a tone, packed as a tarred set."""
    rng, lines = np.random.default_rng(seed), []
    (folder / "loose").mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        letters = rng.integers(8, size=rng.integers(3, 12))
        time = np.arange(int(0.12 * SAMPLE_RATE)) / SAMPLE_RATE
        tones = [np.sin(2 * np.pi * 400 * (n + 1) * time) * np.hanning(len(time)) for n in letters]
        audio = 0.3 * np.concatenate(tones)
        audio += rng.normal(0, 0.01, len(audio))
        soundfile.write(folder / "loose" / f"{number}.flac", audio, SAMPLE_RATE)
        text, seconds = "".join("abcdefgh"[n] for n in letters), len(audio) / SAMPLE_RATE
        lines.append({"audio_filepath": f"{number}.flac", "duration": seconds, "text": text})
    manifest = folder / "loose" / "manifest.json"
    manifest.write_text("".join(json.dumps(line) + "\n" for line in lines))
    ts.repack(folder / "tarred", manifest=manifest, num_shards=2, workers=1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--train", help="a tarred set's folder, or an input_cfg file")
    parser.add_argument("--val", help="the same, for validation")
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/asr"))
    parser.add_argument("--batch-seconds", type=float, default=20)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args(arguments)

    if options.train is None:
        options.train, options.val = options.out / "train/tarred", options.out / "val/tarred"
        for seed, (folder, clips) in enumerate([(options.train, 300), (options.val, 30)]):
            if not (folder / "config_snippet.yaml").exists():
                make_tone_set(folder.parent, clips, seed)

    def dataset(source):
        return source and ts.AudioDataset(
            source,
            batch_seconds=options.batch_seconds,
            max_duration=options.batch_seconds,
            sample_rate=SAMPLE_RATE,
            tokenizer="bytes",
        )

    lightning.seed_everything(0, verbose=False)
    checkpoints = ModelCheckpoint(
        options.out, filename="last", every_n_train_steps=10, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        devices=options.devices,
        callbacks=[checkpoints],
        limit_val_batches=None if options.val else 0,
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        Recogniser(),
        datamodule=StreamDataModule(train=dataset(options.train), val=dataset(options.val)),
        ckpt_path=options.out / "last.ckpt" if options.resume else None,
    )


if __name__ == "__main__":
    main()

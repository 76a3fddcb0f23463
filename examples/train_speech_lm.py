"""Train a small language model over speech tokens under Lightning, from codec shards on any URL.

    python examples/train_speech_lm.py                     # on made-up codes
    python examples/train_speech_lm.py r2://bucket/speech --language hi --language ta

Run it again with --resume and it continues from the batch after its last checkpoint, on the shards
that it began with. Shards that have arrived since are taken in between epochs.
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
from lightning.pytorch.callbacks import ModelCheckpoint
from train_lm import LanguageModel

import tokenstream as ts
from tokenstream.lightning import StreamDataModule

XCODEC2_CODES = 65_536
MADE_UP_CODES = 64


def make_shards(folder: Path) -> None:
    """Codes that climb in small steps, so there is something to learn."""
    rng = np.random.default_rng(0)
    with ts.CodecShardWriter(folder, videos_per_shard=50) as writer:
        for video in range(200):
            lengths = rng.integers(50, 300, size=4)
            segments = [np.cumsum(rng.integers(1, 3, size)) % MADE_UP_CODES for size in lengths]
            writer.add_video(f"video{video:03d}", segments, language=("en", "hi")[video % 2])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?", help="a folder, prefix or pattern of codec shards")
    parser.add_argument("--language", action="append", help="train on these languages only")
    parser.add_argument("--codes", type=int, default=XCODEC2_CODES, help="the codebook's size")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("lightning_logs/speech_lm"))
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args(arguments)

    if args.url is None:
        args.url, args.codes = args.out / "shards", MADE_UP_CODES
        if not args.url.exists():
            make_shards(args.url)

    # The codebook uses every id below its size, so BOS and EOS come after it.
    source = ts.Source(
        args.url,
        where={"language": args.language} if args.language else None,
        bos_id=args.codes,
        eos_id=args.codes + 1,
    )
    train, held_out = source.split(0.05, by="video_id")
    shape = {"seq_len": args.seq_len, "batch_size": args.batch_size, "packing": "best_fit"}
    train_data = ts.PackedDataset(train, **shape)
    print(train_data.summary()[0])
    # Of only a few videos, none may be held out.
    validates = ts.inspect(held_out, examples=0).samples > 0
    data = StreamDataModule(
        train=train_data,
        val=ts.PackedDataset(held_out, **shape, shuffle=False) if validates else None,
        refresh=True,
    )

    L.seed_everything(0, verbose=False)
    checkpoints = ModelCheckpoint(
        args.out, filename="last", every_n_train_steps=10, enable_version_counter=False
    )
    trainer = L.Trainer(
        max_steps=args.steps,
        devices=args.devices,
        callbacks=[checkpoints],
        reload_dataloaders_every_n_epochs=1,
        val_check_interval=max(1, args.steps // 2),
        check_val_every_n_epoch=None,
        limit_val_batches=None if validates else 0,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        LanguageModel(args.codes + 2, args.seq_len, print_every=10),
        datamodule=data,
        ckpt_path=args.out / "last.ckpt" if args.resume else None,
    )


if __name__ == "__main__":
    main()

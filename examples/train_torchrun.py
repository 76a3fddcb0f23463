"""A plain torch loop with checkpoints. Stop it, and run it again on any number of processes.

tokenstream write README.md docs --out corpus --tokenizer bytes
torchrun --nproc-per-node 2 examples/train_torchrun.py corpus --checkpoint run.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from lm import TinyTransformer, summed_loss
from torch.nn.parallel import DistributedDataParallel

import tokenstream as ts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="shards of tokens")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100, help="the step to stop after")
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--global-batch", type=int, default=16, help="rows a step, over all ranks")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=257)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if args.global_batch % world_size:
        parser.error(f"--global-batch must be a multiple of the {world_size} processes")

    data = ts.PackedDataset(
        args.url, seq_len=args.seq_len, batch_size=args.global_batch // world_size
    )
    loader = ts.DataLoader(data, pin_memory=on_gpu)
    torch.manual_seed(0)
    model = TinyTransformer(args.vocab_size, args.seq_len).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    parallel = DistributedDataParallel(model)

    while step < args.steps:  # Each pass over the loader is the rest of an epoch.
        for batch in loader:
            batch = batch.to(device, non_blocking=True)
            loss = summed_loss(parallel(batch["input_ids"], batch["position_ids"]), batch["labels"])
            totals = torch.tensor([loss.item(), batch.num_targets], device=device)
            dist.all_reduce(totals)
            targets = totals[1].clamp(min=1)
            # DDP averages the ranks' gradients, so this is the mean over the step's tokens.
            (loss * world_size / targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if rank == 0:
                print(f"step {step}  loss {totals[0] / targets:.4f}", flush=True)
            if rank == 0 and (step % args.save_every == 0 or step == args.steps):
                # The loader's state is the same on every rank, so one copy serves them all.
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, partial := args.checkpoint.with_suffix(".tmp"))
                partial.replace(args.checkpoint)
            if step == args.steps:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""One rank of two, with a cache of its own. A shard arrives between the two ranks' listings."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import tokenstream as ts
from tests.support.folders import write
from tests.support.layouts import add_shard, pieces

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)


def in_turns(first, arriving, work, add=lambda name: add_shard(folder / "data", name)):
    result = work() if rank == first else None
    if rank == first:
        add(arriving)
    dist.barrier()
    result = result if rank == first else work()
    dist.barrier()
    return result


def packed_data():
    return ts.PackedDataset(folder / "data", seq_len=64, packing="best_fit")


def keys(batches):
    return [key for key, _ in pieces(batches)]


def refreshed():
    loader.refresh()
    return len(loader)


found = {}
loader = ts.DataLoader(in_turns(0, "b", packed_data))
found["first"] = keys(loader), len(loader), loader.state_dict()
in_turns(1, "c", refreshed)
found["refreshed"] = keys(loader), len(loader), loader.state_dict()
samples = in_turns(0, "d", lambda: ts.SampleDataset(folder / "data"))
found["samples"] = [sample["__key__"] for sample in ts.DataLoader(samples, num_workers=1)], 0, {}


def append(name):
    write(folder / "set", [f"{name}{number:04d}" for number in range(6)], append=True)


def packed_set():
    return ts.PackedDataset(folder / "set", seq_len=5, packing="best_fit")


in_turns(0, "a", lambda: None, append)
loader = ts.DataLoader(in_turns(0, "b", packed_set, append))
found["written"] = keys(loader), len(loader), loader.state_dict()
in_turns(1, "c", refreshed, append)
found["appended"] = keys(loader), len(loader), loader.state_dict()
samples = in_turns(0, "d", lambda: ts.SampleDataset(folder / "set"), append)
found["appended samples"] = [sample["__key__"] for sample in samples], 0, {}
print(json.dumps(found))
dist.barrier()
dist.destroy_process_group()

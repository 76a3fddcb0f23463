"""One rank of two, in each of the ways that ranks can come to differ. Prints what it saw."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import tokenstream as ts
from tests.support.layouts import add_shard, pieces
from tokenstream.readers import group

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[3]}", rank=rank, world_size=2)


def opened(url, **options):
    return ts.DataLoader(ts.PackedDataset(url, seq_len=64, **options))


def outcome(loader, patience=60):
    group.PATIENCE_SECONDS = patience
    dist.barrier()
    try:
        return [len(loader), loader.state_dict(), [key for key, _ in pieces(loader)]]
    except ts.DataError as error:
        return str(error)
    finally:
        dist.barrier()


def on_rank_0(work):
    group.PATIENCE_SECONDS = 0.2
    if rank == 0:
        work()
    dist.barrier()


found = {}
found["stale copy"] = outcome(opened(folder / f"copy{rank}"))
found["mended"] = outcome(opened(folder / "copy0"))
found["own seeds"] = outcome(opened(folder / "copy0", seed=1 + rank))

on_rank_0(lambda: next(iter(opened(folder / "copy1", seed=5))))
found["after a look at other data"] = outcome(opened(folder / "copy0", seed=5))

on_rank_0(lambda: len(opened(folder / "growing")))
on_rank_0(lambda: add_shard(folder / "growing", "b"))
loader = opened(folder / "growing")
len(loader)
found["after a look at a growing folder"] = outcome(loader)
loader.refresh()
found["refreshed"] = outcome(loader)

found["opened again"] = outcome(opened(folder / "growing", seed=9))
on_rank_0(lambda: add_shard(folder / "growing", "c"))
found["opened again together"] = outcome(opened(folder / "growing", seed=9))

names = [f"r2://bucket/{'long-name-' * 8}{number}.tar" for number in range(110_000)]
on_rank_0(lambda: group.GroupStore().first("many", json.dumps(names)))
found["long listing"] = json.loads(group.GroupStore().first("many", "[]")) == names
print(json.dumps(found))
dist.barrier()
dist.destroy_process_group()

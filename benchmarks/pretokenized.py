"""Pretokenized files, read in place: start-up, speed, skew and the amount fetched."""

import argparse
import os
import statistics
import struct
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import bucket, corpus, environment, order, timing
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN, VOCABULARY
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, ratios, spread
from benchmarks.store import Store, warm
from tokenstream import DataLoader, PackedDataset, Source

BARE = {"dtype": "uint16", "delimiter_id": VOCABULARY}
LARGE_FILE_TOKENS = 10**10


def write_flat(folder: Path, tokens: int) -> None:
    """One file whose documents end in a delimiter, alone in `bare` and indexed in `megatron`."""
    piece = corpus.make_corpus(min(tokens, order.SHARD_TOKENS))
    piece.tokens[np.cumsum(piece.lengths) - 1] = VOCABULARY
    times = tokens // len(piece.tokens)
    for name in ("bare", "megatron"):
        (folder / name).mkdir(parents=True)
    with open(folder / "bare/a.bin", "wb") as file:
        file.writelines([piece.tokens] * times)
    (folder / "megatron/a.bin").symlink_to(folder / "bare/a.bin")
    lengths = np.tile(piece.lengths, times)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = lengths.astype("<i4"), (np.cumsum(lengths) - lengths) * 2, np.arange(len(lengths) + 1)
    (folder / "megatron/a.idx").write_bytes(header + b"".join(map(bytes, arrays)))


def flat_sources(folder: Path, tokens: int, total: int | None = None) -> dict[str, tuple]:
    """Each kind's folder and options. With `total`, of as many links as give that many tokens."""
    if not (folder := folder / f"flat-{tokens}").exists():
        write_flat(folder, tokens)
    found = {}
    for name, options in (("bare", BARE), ("megatron", {})):
        own = folder / (f"{name}-{total}" if total else name)
        if not own.exists():
            own.mkdir()
            for number in range(total // tokens):
                for file in (folder / name).iterdir():
                    (own / f"{number}x{file.suffix}").symlink_to(file)
        found[name] = own, options
    return found


def read(url: str, options: dict) -> dict:
    def loader(url, workers, cache):
        source = Source(url, **options)
        return DataLoader(PackedDataset(source, seq_len=SEQ_LEN, batch_size=BATCH_SIZE))

    return timing.time_loader(loader, url)


def read_rank(url: str, options: dict, batches: int | None = None, **ranks) -> dict:
    started = time.perf_counter()
    data = PackedDataset(Source(url, **options), seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **ranks)
    loader = DataLoader(data)
    for count, _ in enumerate(loader, 1):
        if count == batches:
            return loader.stats() | {"seconds": time.perf_counter() - started}
    return loader.stats()


def start(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    total = options.simulated_tokens
    sources = flat_sources(folder, options.order_tokens, total)
    (sparse := options.scratch / "sparse").mkdir()
    for number, first in enumerate(range(0, total, LARGE_FILE_TOKENS)):
        with open(sparse / f"{number}.bin", "wb") as file:
            file.write(np.array([number, VOCABULARY], np.uint16))
            file.truncate(2 * min(LARGE_FILE_TOKENS, total - first))
    sources["sparse files of 20 GB"] = sparse, BARE
    runs = {
        n: runner.call("read_rank", url=u, options=o, batches=1) for n, (u, o) in sources.items()
    }
    columns = {
        "Seconds": ("seconds", 1, 5),
        "MB of memory": ("added_mb", 1, 600),
        "MB fetched": ("bytes_fetched", 1e6, 200),
    }
    print_table(
        f"The first batch of {total:,} tokens",
        ["", *columns],
        (
            [name, *(figure(run[k] / unit) for k, unit, _ in columns.values())]
            for name, run in runs.items()
        ),
    )
    return [
        Target(f"First batch: {title}", max(run[key] for run in runs.values()) / unit, at_most=most)
        for title, (key, unit, most) in columns.items()
    ]


def in_turns(calls: dict, repeats: int) -> dict[str, list[float]]:
    """Each call is a runner, its arguments, and the folder to warm. Gives M tokens a second."""
    rates: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, (runner, arguments, files) in calls.items():
            warm(files)
            run = runner.call("read", **arguments)
            rates[name].append(run["tokens"] / run["seconds"] / 1e6)
    return rates


def speed(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    store, variables = Store(folder, options.tokens, "long"), environment.offline_variables(folder)
    with Runner("benchmarks.peer_loaders", folder, environment.peers_python(), variables) as peers:
        flat, arrow, parquet = (
            store.written(peers, n)["url"] for n in ("memmap", "arrow", "parquet")
        )
        own = flat_sources(folder, options.tokens) | {
            "Arrow": (arrow, {}),
            "Parquet": (parquet, {}),
        }
        calls = {name: (runner, {"url": u, "options": o}, u) for name, (u, o) in own.items()}
        calls["A bare np.memmap loop"] = peers, {"name": "memmap", "url": flat}, flat
        calls["datasets"] = peers, {"name": "datasets-mapped", "url": arrow}, arrow
        rates = in_turns(calls, options.repeats)
    print_table("From disk", ["", "M tokens/s"], ([n, spread(r)] for n, r in rates.items()))
    memmap = rates["A bare np.memmap loop"]
    return [
        Target("Bare files over the memmap loop", ratios(rates["bare"], memmap), at_least=1),
        Target("Megatron's over the memmap loop", ratios(rates["megatron"], memmap), at_least=1),
        Target("Arrow over datasets", ratios(rates["Arrow"], rates["datasets"]), at_least=2),
    ]


def remote(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    sources, calls = flat_sources(folder, options.tokens), {}
    with ExitStack() as stack:
        for delay in (0, bucket.DELAY_SECONDS):
            server, s3 = stack.enter_context(bucket.delayed_minio(folder / f"minio-{delay}", delay))
            variables = environment.offline_variables(options.scratch) | s3
            own = Runner("benchmarks.pretokenized", options.scratch, environment=variables)
            stack.enter_context(own)
            for name, (local, reading) in sources.items():
                url, files = bucket.uploaded(server, local)
                calls[name, delay] = own, {"url": url, "options": reading}, files
        rates = in_turns(calls, options.repeats)
    print_table(
        "From MinIO",
        ["", "Delay, ms", "M tokens/s"],
        ([name, figure(1000 * delay), spread(found)] for (name, delay), found in rates.items()),
    )
    return [
        Target(
            f"Delayed over undelayed: {name}",
            ratios(rates[name, bucket.DELAY_SECONDS], rates[name, 0]),
            at_least=0.7,
        )
        for name in sources
    ]


def shuffling(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    tokens, total = options.order_tokens, options.simulated_tokens
    real, large = flat_sources(folder, tokens), flat_sources(folder, tokens, total)
    skews = order.skews(Source(real["bare"][0], **BARE), tokens, 12, order=2)
    print_table("Skew, and topics", [name.title() for name in skews], [map(figure, skews.values())])
    targets = [
        Target("Skew, sorted", skews["sorted"], at_most=0.12),
        Target("Skew, clumped", skews["clumped"], at_most=0.15),
        Target(f"Topics in {order.FEW_ROWS} rows", skews["topics"], at_least=27),
    ]
    rows = []
    for sources, size, ranks, most in (
        (real, tokens, 64, 2),
        (large, total, 256, 1.3),
        (large, total, 1024, 2.6),
    ):
        for name, (url, reading) in sources.items():
            runs = (
                read_rank(url, reading, rank=r, world_size=ranks, order=2)
                for r in (0, ranks // 2 + 1)
            )
            times = statistics.mean(run["bytes_fetched"] for run in runs) * ranks / (2 * size)
            rows.append([name, f"{size:,}", ranks, figure(times)])
            targets.append(Target(f"Fetched by {ranks:,} ranks: {name}", times, at_most=most))
    print_table("Fetched by all ranks", ["", "Tokens", "Ranks", "Times the tokens' bytes"], rows)
    return targets


PARTS = {"start": start, "speed": speed, "remote": remote, "order": shuffling}


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument("--tokens", type=environment.count, default=corpus.TOKENS, help="for speed")
    parser.add_argument("--order-tokens", type=environment.count, default=600_000_000)
    parser.add_argument("--simulated-tokens", type=environment.count, default=102 * 10**9)
    parser.add_argument("--corpus", type=Path, help="a folder that keeps the data for later runs")
    parser.add_argument("--repeats", type=int, default=3, help="rounds")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()

    print(f"{hardware()}. Long documents.")
    with (
        environment.scratch_folder(options.folder) as scratch,
        Runner("benchmarks.pretokenized", scratch) as runner,
    ):
        os.environ["TOKENSTREAM_CACHE"] = str(scratch / "cache")
        options.scratch, folder = scratch, (options.corpus or scratch).resolve()
        targets = [t for part in options.only for t in PARTS[part](runner, folder, options)]
    print_targets(targets)


if __name__ == "__main__":
    main()

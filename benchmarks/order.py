"""The stream's order: how well it shuffles, what many ranks fetch together, and its memory."""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import corpus, environment
from benchmarks.copies import link_copies
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets
from tokenstream import DataLoader, Mix, PackedDataset, ShardWriter, Source
from tokenstream.readers.dataset import reader_of
from tokenstream.tokens.indexes import RunIndexes
from tokenstream.tokens.route import Route

TOPICS = 100
CLUMP = 1_000_000
STEP_ROWS = 1024
FEW_ROWS = 32
SHARD_TOKENS = 60_000_000


def write_corpus(folder: Path, tokens: int) -> None:
    """Each document's key is its place in the corpus, which gives its topic."""
    piece, start = corpus.make_corpus(min(tokens, SHARD_TOKENS)), 0
    with ShardWriter(folder) as writer:
        for document in itertools.cycle(piece.documents()):
            writer.write_tokens(document[: tokens - start], key=f"{start:012d}")
            if (start := start + len(document)) >= tokens:
                return


def skews(url: Path | Source, tokens: int, samples: int, **options) -> dict[str, float]:
    """The mean over steps from all over an epoch, worked out from the indexes."""
    loader = DataLoader(PackedDataset(url, seq_len=SEQ_LEN, **options))
    clumps = -(-tokens // CLUMP)
    clump_topics = np.random.default_rng(0).permutation(np.arange(clumps) % TOPICS)
    layouts = {
        "sorted": lambda places: places * TOPICS // tokens,
        "clumped": lambda places: clump_topics[places // CLUMP],
    }
    found: dict[str, list[float]] = {"sorted": [], "clumped": [], "topics": []}
    for first in np.linspace(0, len(loader) - STEP_ROWS, samples).astype(int).tolist():
        pieces = [
            (number, int(piece["key"].rpartition("@")[2]) + piece["start"], piece["length"])
            for number, row in enumerate(loader.rows_at(first, STEP_ROWS))
            for piece in row
        ]
        rows, places, lengths = np.array(pieces).T
        for name, topic_of in layouts.items():
            wanted = np.bincount(topic_of(np.arange(0, tokens, 1000)), minlength=TOPICS)
            held = np.bincount(topic_of(places), lengths, TOPICS)
            found[name].append(np.abs(held / held.sum() - wanted / wanted.sum()).sum() / 2)
        pairs = np.unique(rows // FEW_ROWS * TOPICS + layouts["sorted"](places))
        found["topics"].append(len(pairs) / (STEP_ROWS / FEW_ROWS))
    return {name: float(np.mean(values)) for name, values in found.items()}


def shuffling(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    cases = {
        "concat": {},
        "best_fit": {"packing": "best_fit"},
        "concat, order 1": {"order": 1},
        "best_fit, order 1": {"packing": "best_fit", "order": 1},
    }
    found = {
        name: skews(folder / "corpus", options.tokens, options.steps, **case)
        for name, case in cases.items()
    }
    print_table(
        f"Skew of {STEP_ROWS:,} rows, and topics in {FEW_ROWS} rows",
        ["", "Sorted", "Clumped", "Topics, sorted"],
        ([name, *map(figure, line.values())] for name, line in found.items()),
    )
    return [
        Target("Skew, sorted", found["concat"]["sorted"], at_most=0.12),
        Target("Skew, clumped", found["concat"]["clumped"], at_most=0.15),
        Target(f"Topics in {FEW_ROWS} rows", found["concat"]["topics"], at_least=27),
    ]


def planned_overlap(urls: list[Path], readers: list[tuple[int, int]]) -> list[float]:
    """For each (ranks, workers): the bytes that all would fetch in an epoch, over the data's.

    It follows the real plan and tables of a few lanes of each source, and fetches no block.
    """
    data = PackedDataset(Mix([(url, 1) for url in urls]), seq_len=SEQ_LEN)
    (phase,) = reader_of(data).stream.phases_of(0)
    indexes, totals = RunIndexes(), np.zeros(len(readers))
    for member, drawn in zip(phase.members, phase.drawn(phase.rows), strict=True):
        source, lanes = member.source, member.bookmark.lanes
        route, sampled = Route(source, member.bookmark, indexes), range(0, lanes, lanes // 2 or 1)
        fetched = sum(_lane_bytes(route.stops(n, range(drawn[n])), indexes) for n in sampled)
        size = sum(shard.entry["size"] for shard in source.catalog.shards)
        once = fetched * lanes / len(sampled) / size
        totals += [once * _readers_of_a_lane(lanes, *reader) for reader in readers]
    return list(totals / len(urls))


def _lane_bytes(stops: Iterator, indexes: RunIndexes) -> int:
    size, runs = 0, set()
    for source, visit, _ in stops:
        for part in visit.window.parts:
            indexed = indexes.get(source, part.run)
            size += sum(
                indexed.table.block_size[b] for b in indexed.window_around(indexed.blocks_of(part))
            )
            runs.add(part.run)
    # A table is fetched from the index, and once more with its run's last block.
    tables = (source.catalog.run(run) for run in runs)
    return size + sum(2 * run.shard.entry["runs"]["table_size"][run.number] for run in tables)


def _readers_of_a_lane(lanes: int, ranks: int, workers: int) -> int:
    rows = np.arange(ranks * BATCH_SIZE * workers) * lanes  # those of lane 0
    return len(np.unique(rows % ranks * workers + rows // (ranks * BATCH_SIZE) % workers))


def read_rank(urls: list[Path], batches: int | None = None, **options) -> dict:
    workers = options.pop("num_workers", 0)
    mix = Mix([(url, 1) for url in urls])
    started = time.perf_counter()
    data = PackedDataset(mix, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options)
    loader, first = DataLoader(data, num_workers=workers), None
    for _ in itertools.islice(loader, batches):
        first = first or time.perf_counter() - started
    return loader.stats() | {"seconds": time.perf_counter() - started, "first_seconds": first}


def fetching(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    readers = [(8, 1), (24, 1), (64, 1), (256, 1), (1024, 1), (8, 2), (8, 4), (64, 2), (64, 4)]
    copies = options.simulated_tokens // options.tokens
    one = planned_overlap([copied(folder, "simulated", copies)], readers)
    twenty = planned_overlap([copied(folder, "twentieth", -(-copies // 20))] * 20, readers)
    print_table(
        f"Times the data that all processes fetch, on {copies * options.tokens:,} simulated tokens",
        ["Ranks", "Workers", "One source", "20 sources"],
        (
            [str(r), str(w * (w > 1)), figure(a), figure(b)]
            for (r, w), a, b in zip(readers, one, twenty, strict=True)
        ),
    )
    size = sum(shard.stat().st_size for shard in (folder / "corpus").glob("*.zst"))
    real = {}
    for ranks, workers in [(1, 0), (64, 0), (64, 2)]:
        sampled = range(0, ranks, 16)
        runs = [
            read_rank([folder / "corpus"], rank=rank, world_size=ranks, num_workers=workers)
            for rank in sampled
        ]
        real[ranks, workers] = np.mean([run["bytes_fetched"] for run in runs]) * ranks / size
    print_table(
        "The same, read for real",
        ["Ranks", "Workers", "Times the data"],
        ([str(ranks), str(workers), figure(times)] for (ranks, workers), times in real.items()),
    )
    return [
        Target("Fetched by 8 to 256 ranks", max(one[:4]), at_most=1.3),
        Target("Fetched by 1,024 ranks", one[4], at_most=2.6),
        Target("Fetched by 64 ranks, for real", real[64, 0], at_most=2),
        Target("Fetched from 20 sources by 8 to 64 ranks", max(twenty[:3]), at_most=2),
    ]


def copied(folder: Path, name: str, copies: int) -> Path:
    if not (folder / name).exists():
        link_copies(folder / "corpus", folder / name, copies)
    return folder / name


def memory(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    whole, copies = [folder / "corpus"], options.simulated_tokens // options.tokens
    large, eighth = [copied(folder, "simulated", copies)], {"rank": 3, "world_size": 8}
    # Long enough for every lane to go through a few windows.
    some = {"batches": options.tokens // (SEQ_LEN * BATCH_SIZE)}
    cases = {
        "The corpus": (600, {"urls": whole}),
        "The corpus, best_fit": (600, {"urls": whole, "packing": "best_fit"}),
        "The corpus, order 1": (600, {"urls": whole, "order": 1}),
        "The corpus, one rank of 8": (150, {"urls": whole, **eighth}),
        "The simulated source": (1000, {"urls": large, **some}),
        "The simulated source, one rank of 8": (
            250,
            {"urls": large, "batches": some["batches"] // 4, **eighth},
        ),
        "20 sources": (
            1000,
            {"urls": [copied(folder, "twentieth", -(-copies // 20))] * 20, **some},
        ),
        "200 sources": (2000, {"urls": whole * 200, **some}),
    }
    runs = {name: runner.call("read_rank", **case) for name, (_, case) in cases.items()}
    print_table(
        "Memory added to the process, at its peak",
        ["", "MB", "M tokens/s", "First batch, s"],
        (
            [
                name,
                figure(run["added_mb"]),
                figure(run["tokens"] / run["seconds"] / 1e6),
                figure(run["first_seconds"]),
            ]
            for name, run in runs.items()
        ),
    )
    return [
        Target(f"MB added: {name}", runs[name]["added_mb"], at_most=most)
        for name, (most, _) in cases.items()
    ]


def long_document(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    ids, rows = corpus.make_corpus(options.tokens // 20).tokens, []
    for times in (1, 10):
        with ShardWriter(folder / f"long-{times}") as writer:
            writer.write_tokens(np.tile(ids, times))
        for order in (1, 2):
            run = runner.call("read_rank", urls=[folder / f"long-{times}"], order=order)
            rows.append(
                (len(ids) * times, order, run["seconds"] / run["tokens"] * 1e9, run["added_mb"])
            )
    print_table(
        "One long document",
        ["Tokens", "Order", "ns for each token", "MB"],
        ([f"{tokens:,}", str(order), figure(ns), figure(mb)] for tokens, order, ns, mb in rows),
    )
    growth = max(long[2] / short[2] for short, long in zip(rows, rows[2:], strict=False))
    return [Target("Time for each token at ten times the length", growth, at_most=1.5)]


PARTS = {"shuffle": shuffling, "fetch": fetching, "memory": memory, "long": long_document}


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument("--tokens", type=environment.count, default=600_000_000, help="corpus size")
    parser.add_argument("--simulated-tokens", type=environment.count, default=102 * 10**9)
    parser.add_argument("--steps", type=int, default=12, help="that each skew is the mean of")
    parser.add_argument("--corpus", type=Path, help="keep the corpus here, or use the one here")
    parser.add_argument("--only", nargs="*", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()

    print(f"{hardware()}. {figure(options.tokens / 1e6)} M tokens in long documents.")
    with (
        environment.scratch_folder(options.folder) as folder,
        Runner("benchmarks.order", folder) as runner,
    ):
        os.environ["TOKENSTREAM_CACHE"] = str(folder / "cache")
        if options.corpus:
            options.corpus.mkdir(exist_ok=True)
            (folder / "corpus").symlink_to(options.corpus.resolve())
        if not any((folder / "corpus").glob("*.zst")):
            write_corpus(folder / "corpus", options.tokens)
        targets = [t for part in options.only for t in PARTS[part](runner, folder, options)]
    print_targets(targets)


if __name__ == "__main__":
    main()

"""Start-up on a trillion tokens, and best-fit planning of ten million samples.

The data sets are simulated: their manifests are full size, but every shard is a link to one file.
Everything else is real, from reading the manifest to the first batch.
"""

import os
import time
import warnings
from statistics import median

from benchmarks import corpus, environment
from benchmarks.copies import link_copies
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, spread
from tokenstream import DataLoader, PackedDataset, ShardWriter
from tokenstream.formats.index.manifest import MANIFEST_NAME


def _loader(url: str, cache: str, **options) -> DataLoader:
    os.environ["TOKENSTREAM_CACHE"] = cache
    warnings.filterwarnings("ignore", message=".*lanes")  # One case leaves them at the default.
    return DataLoader(PackedDataset(url, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, **options))


def late_state(**options) -> dict:
    loader = _loader(**options)
    loader.seek(len(loader) * 9 // 10 * BATCH_SIZE * options["world_size"])
    return {"state": loader.state_dict()}


def first_batch(state: dict | None = None, **options) -> dict:
    started = time.perf_counter()
    loader = _loader(**options)
    if state:
        loader.load_state_dict(state)
    batch = next(iter(loader))
    seconds = time.perf_counter() - started
    if not batch.num_targets:
        raise AssertionError("The first batch is filler")
    return {"seconds": seconds}


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument("--tokens", type=environment.count, default=10**12, help="for concat")
    parser.add_argument("--shards", type=environment.count, default=10_000, help="for concat")
    parser.add_argument("--ranks", type=int, default=1024, help="the world size")
    parser.add_argument("--samples", type=environment.count, default=10**7, help="for best_fit")
    parser.add_argument("--repeats", type=int, default=3, help="runs for each median")
    options = parser.parse_args()

    shard = corpus.make_corpus(options.tokens // options.shards)
    copies = -(-options.samples // len(shard.lengths))
    with (
        environment.scratch_folder(options.folder) as folder,
        Runner("benchmarks.scale", folder) as runner,
    ):
        with ShardWriter(folder / "one", shard_size="1TB") as writer:
            for tokens in shard.documents():
                writer.write_tokens(tokens)
        link_copies(folder / "one", folder / "concat", options.shards)
        link_copies(folder / "one", folder / "best_fit", copies)
        manifest_size = (folder / "concat" / MANIFEST_NAME).stat().st_size

        def repeat(case: str, **arguments) -> list[dict]:
            """Each run has its own cache, which is empty the first time that `case` is used."""
            caches = (folder / f"cache-{case}-{number}" for number in range(options.repeats))
            return [runner.call("first_batch", cache=cache, **arguments) for cache in caches]

        rank = {"rank": options.ranks // 2, "world_size": options.ranks}
        concat = {"url": folder / "concat", "packing": "concat", **rank}
        state = runner.call("late_state", cache=folder / "cache", lanes=options.ranks, **concat)[
            "state"
        ]
        starts = {
            "concat, from the start, default lanes": repeat("default", **concat),
            "concat, from the start, a lane a rank": repeat("lanes", lanes=options.ranks, **concat),
            "concat, resumed at 90 %": repeat("resumed", state=state, **concat),
        }
        best_fit = {
            "url": folder / "best_fit",
            "packing": "best_fit",
            "lanes": options.ranks,
            **rank,
        }
        planning = repeat("best_fit", **best_fit)
        again = repeat("best_fit", **best_fit)

    print(
        f"{hardware()}. One rank of {options.ranks:,}. concat: {options.tokens:,} simulated tokens "
        f"in {options.shards:,} shards, with a manifest of {figure(manifest_size / 1e6)} MB. "
        f"best_fit: {copies * len(shard.lengths):,} simulated samples."
    )
    runs = {**starts, "best_fit, first on the machine": planning, "best_fit, again": again}
    print_table(
        "From nothing to the first batch",
        ["", "Seconds", "MB added"],
        (
            [
                name,
                spread([run["seconds"] for run in done]),
                figure(max(run["added_mb"] for run in done)),
            ]
            for name, done in runs.items()
        ),
    )

    def seconds(done: list[dict]) -> float:
        return median(run["seconds"] for run in done)

    megabytes = max(run["added_mb"] for done in starts.values() for run in done)
    print_targets(
        [
            Target(
                "concat, the slowest start, seconds", max(map(seconds, starts.values())), at_most=5
            ),
            Target("concat, the largest start, MB", megabytes, at_most=500),
            Target("best_fit, first on the machine, seconds", seconds(planning), at_most=15),
        ]
    )


if __name__ == "__main__":
    main()

"""Start-up on a trillion tokens, and planning beside release 0.1.

The data sets are simulated: their manifests are full size, but every shard is a link to one file.
Those that are planned beside 0.1 have an index of their own for each shard, with other lengths.
Everything else is real, from reading the manifest to the first batch.
"""

import os
import shutil
import time
import warnings
from pathlib import Path
from statistics import median

from benchmarks import corpus, environment, planning
from benchmarks.copies import link_copies, varied_copies
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN
from benchmarks.isolation import ROOT, Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, ratios, spread
from tokenstream import DataLoader, PackedDataset, ShardWriter
from tokenstream.formats.index.manifest import INDEX_FOLDER, MANIFEST_NAME

_SPLIT_SHARE = 10  # A split is timed on a tenth of the samples.
_ORDERS = ("best_fit, order 1", "best_fit, order 2")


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


def measure_planning(folder: Path, copies: int, repeats: int) -> dict[str, list[dict]]:
    """Each run is on a new machine: a process with an empty cache."""
    old = planning.unpack(planning.RELEASE_0_1, folder / "0.1")
    varied_copies(folder / "one", large := folder / "varied", copies)
    varied_copies(folder / "one", small := folder / "fewer", -(-copies // _SPLIT_SHARE))
    fit, split = {"url": large, "packing": "best_fit"}, {"url": small, "split": True}
    second = {"tree": ROOT, **fit, "order": 2}
    cases = {
        "best_fit, release 0.1": {"tree": old, **fit},
        _ORDERS[0]: {"tree": ROOT, **fit, "order": 1},
        _ORDERS[1]: second,
        "split, release 0.1": {"tree": old, **split},
        "split": {"tree": ROOT, **split, "order": 1},
    }
    done: dict[str, list[dict]] = {name: [] for name in cases}
    with Runner("benchmarks.planning", folder) as runner:

        def run(**arguments) -> dict:
            shutil.rmtree(cache := folder / "machine", ignore_errors=True)
            return runner.call("plan", cache=cache, **arguments)

        for _ in range(repeats):
            for name, arguments in cases.items():
                done[name].append(run(**arguments))
        first = run(**second, shared=folder / "shared", watch_memory=True)
        done[_ORDERS[1]][0]["added_mb"] = max(first["peak_mb"], first["added_mb"])
        shutil.rmtree(large / INDEX_FOLDER)  # A machine that computed anything would now fail.
        others = [run(**second, shared=folder / "shared") for _ in range(repeats)]
    for alike in (
        done["best_fit, release 0.1"] + done[_ORDERS[0]],
        done["split, release 0.1"] + done["split"],
        [*done[_ORDERS[1]], first, *others],
    ):
        if any(each["plan"] != alike[0]["plan"] for each in alike):
            raise AssertionError(f"The plans differ: {alike}")
    return done | {"best_fit, order 2, from the shared cache": others}


def report_planning(done: dict[str, list[dict]]) -> list[Target]:
    def column(name: str, measure: str = "seconds") -> list[float]:
        return [run[measure] for run in done[name]]

    def gains(name: str) -> list[float]:
        return ratios(column(f"{name.partition(',')[0]}, release 0.1"), column(name))

    print_table(
        "Planning, on an empty cache",
        ["", "Seconds", "CPU seconds", "Times as fast as 0.1", "MB added"],
        (
            [
                name,
                *map(spread, (column(name), column(name, "cpu"), gains(name))),
                figure(max(column(name, "added_mb"))),
            ]
            for name in done
        ),
    )
    print(
        "\nOrder 1 and the split give the plans of release 0.1, which has no order 2. The split is "
        "of a tenth of the samples. The indexes were removed before the shared cache was read. "
        "Order 2's memory includes the worker processes."
    )
    return [Target(f"{name}, times as fast as 0.1", gains(name), at_least=10) for name in _ORDERS]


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
        first = repeat("best_fit", **best_fit)
        again = repeat("best_fit", **best_fit)
        planned = measure_planning(folder, copies, options.repeats)

    print(
        f"{hardware()}. One rank of {options.ranks:,}. concat: {options.tokens:,} simulated tokens "
        f"in {options.shards:,} shards, with a manifest of {figure(manifest_size / 1e6)} MB. "
        f"best_fit: {copies * len(shard.lengths):,} simulated samples."
    )
    runs = {**starts, "best_fit, first on the machine": first, "best_fit, again": again}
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

    planning_targets = report_planning(planned)

    def seconds(done: list[dict]) -> float:
        return median(run["seconds"] for run in done)

    megabytes = max(run["added_mb"] for done in starts.values() for run in done)
    print_targets(
        [
            Target(
                "concat, the slowest start, seconds", max(map(seconds, starts.values())), at_most=5
            ),
            Target("concat, the largest start, MB", megabytes, at_most=500),
            Target("best_fit, first on the machine, seconds", seconds(first), at_most=15),
            *planning_targets,
        ]
    )


if __name__ == "__main__":
    main()

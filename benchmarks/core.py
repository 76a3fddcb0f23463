"""tokenstream beside the plain loop and the plain writer, and its memory. Needs no peers."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks import corpus, environment
from benchmarks.copies import link_copies
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, spread

SOURCES = 20


def rates(runs: list[dict]) -> list[float]:
    return [run["tokens"] / run["seconds"] / 1e6 for run in runs]


def print_rates(title: str, runs: dict[str, list[dict]], baseline: str) -> dict[str, float]:
    """Prints a table, and returns each row's speed as a multiple of the baseline's."""
    factors = {name: median(rates(r)) / median(rates(runs[baseline])) for name, r in runs.items()}
    rows = [
        [
            name,
            spread(rates(done)),
            figure(factors[name]),
            figure(median(run["tokens"] / run["cpu_seconds"] / 1e6 for run in done)),
        ]
        for name, done in runs.items()
    ]
    print_table(title, ["", "M tokens/s", "Times the baseline", "M tokens a CPU second"], rows)
    return factors


def in_turns(runner: Runner, function: str, repeats: int, calls: dict[str, dict]) -> dict:
    """Each call `repeats` times, in turns, so that all share any noise."""
    runs: dict[str, list[dict]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, arguments in calls.items():
            runs[name].append(runner.call(function, **arguments))
    return runs


def writing(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    source = {"corpus": folder / "corpus.npz"}
    calls = {
        "The plain writer": {
            "name": "plain",
            "folder": folder / "plain",
            "seconds": options.seconds,
            **source,
        },
        "ShardWriter": {"name": "tokenstream", "folder": folder / "shards", **source},
    }
    runs = in_turns(runner, "write", min(options.repeats, 3), calls)
    factor = print_rates("Writing", runs, "The plain writer")["ShardWriter"]
    return [Target("ShardWriter over the plain writer", factor, at_least=4)]


def reading(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    calls = {
        "The plain loop": {"name": "plain", "url": folder / "plain", "seconds": options.seconds},
        "concat": {"name": "concat", "url": folder / "shards"},
        "best_fit": {"name": "best_fit", "url": folder / "shards"},
    }
    for packing in ("concat", "best_fit"):
        check(runner, calls[packing], folder)
    factors = print_rates(
        "Reading", in_turns(runner, "read", options.repeats, calls), "The plain loop"
    )
    return [
        Target("concat over the plain loop", factors["concat"], at_least=25),
        Target("best_fit over the plain loop", factors["best_fit"], at_least=20),
    ]


def codec_shards(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    url, cache = folder / "codec", folder / "codec-cache"
    runner.call("write", name="codec", corpus=folder / "corpus.npz", folder=url)
    indexing = runner.call("index_shards", url=url, cache=cache)["seconds"]
    warm, cold = "concat, on the machine that indexed", "concat, with an empty cache"
    calls = {
        "The plain loop": {"name": "plain-codec", "url": url, "seconds": options.seconds},
        warm: {"name": "concat", "url": url, "cache": cache},
        cold: {"name": "concat", "url": url},
    }
    check(runner, calls[warm], folder)
    runs = in_turns(runner, "read", options.repeats, calls)
    title = f"Reading one-frame codec shards, indexed in {figure(indexing)} s"
    factors = print_rates(title, runs, "The plain loop")
    return [
        Target(f"Codec shards over the plain loop: {n}", factors[n], at_least=15)
        for n in (warm, cold)
    ]


def check(runner: Runner, call: dict, folder: Path) -> None:
    result = runner.call("read", **call, check_against=folder / "corpus.npz")
    if result["missing"] or result["repeated"]:
        raise SystemExit(f"{call} did not deliver the corpus's tokens: {result}")


def memory(runner: Runner, folder: Path, options: argparse.Namespace) -> list[Target]:
    """benchmarks.order has that of order 2."""
    copies = -(-options.memory_tokens // options.tokens)
    size = copies * options.tokens
    sources = [folder / f"source-{number}" for number in range(SOURCES)]
    for source in sources:
        link_copies(folder / "shards", source, copies)
    link_copies(folder / "shards", folder / "tenfold", 10 * copies)
    runs = {
        "One source": (size, runner.call("read", name="concat-order-1", url=sources[0])),
        "Ten times the data": (
            10 * size,
            runner.call("read", name="concat-order-1", url=folder / "tenfold"),
        ),
        "One source, best_fit": (
            size,
            runner.call("read", name="best_fit-order-1", url=sources[0]),
        ),
        f"{SOURCES} sources": (
            SOURCES * size,
            runner.call("read_mix", urls=sources, tokens=2 * size),
        ),
    }
    print_table(
        "Memory added to the process, at its peak, in order 1",
        ["", "M tokens stored", "M tokens read", "MB", "M tokens/s"],
        (
            [
                name,
                figure(stored / 1e6),
                figure(run["tokens"] / 1e6),
                figure(run["added_mb"]),
                spread(rates([run])),
            ]
            for name, (stored, run) in runs.items()
        ),
    )
    one, tenfold, best_fit, mix = (run["added_mb"] for _, run in runs.values())
    return [
        Target("MB added on one source", max(one, best_fit), at_most=600),
        Target("MB added on ten times the data", tenfold, at_most=600),
        Target("Memory on ten times the data, over that on the data", tenfold / one, at_most=1.1),
        Target(f"MB added with {SOURCES} sources", mix, at_most=1000),
    ]


PARTS = {"read": reading, "codec": codec_shards, "memory": memory}


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument(
        "--tokens", type=environment.count, default=corpus.TOKENS, help="corpus size"
    )
    parser.add_argument(
        "--memory-tokens",
        type=environment.count,
        default=480_000_000,
        help="size of the smaller data set for memory; it must be enough to fill every window",
    )
    parser.add_argument(
        "--documents", choices=list(corpus.MEDIAN_LENGTHS), default="long", help="their length"
    )
    parser.add_argument(
        "--only", nargs="*", choices=list(PARTS), default=list(PARTS), help="a subset"
    )
    parser.add_argument("--repeats", type=int, default=5, help="passes for each median")
    parser.add_argument(
        "--seconds", type=float, default=1.5, help="where a plain pass is cut short"
    )
    options = parser.parse_args()

    print(
        f"{hardware()}. {figure(options.tokens / 1e6)} M tokens in {options.documents} documents."
    )
    with (
        environment.scratch_folder(options.folder) as folder,
        Runner("benchmarks.own_loaders", folder) as runner,
    ):
        corpus.make_corpus(options.tokens, options.documents).save(folder / "corpus.npz")
        targets = writing(runner, folder, options)  # The other parts read what this one writes.
        for part in dict.fromkeys(options.only):
            targets += PARTS[part](runner, folder, options)
    print_targets(targets)


if __name__ == "__main__":
    main()

"""tokenstream beside zstd alone, the plain loop, the plain writer and a training step. No peers."""

import argparse
from statistics import median

import numpy as np

from benchmarks import environment
from benchmarks.copies import link_copies
from benchmarks.corpus import SEQ_LEN, TRAINING_BATCH_SIZE
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, ratios, spread
from benchmarks.store import Store, add_arguments, warm
from tokenstream import kernels

SOURCES = 20
SHARE_OF_ZSTD = {"long": 0.40, "short": 0.45}
FORMATS = {"concat": "tar.zst", "best_fit": "masked"}


def rates(runs: list[dict], clock: str = "seconds") -> list[float]:
    return [run["tokens"] / run[clock] / 1e6 for run in runs]


def times(runs: dict, name: str, baseline: str, clock: str = "seconds") -> list[float]:
    return ratios(rates(runs[name], clock), rates(runs[baseline], clock))


def print_rates(title: str, runs: dict[str, list[dict]]) -> None:
    """The first row is the baseline."""
    rows = [
        [
            name,
            spread(rates(done)),
            figure(median(times(runs, name, next(iter(runs))))),
            spread(rates(done, "cpu_seconds")),
        ]
        for name, done in runs.items()
    ]
    print_table(title, ["", "M tokens/s", "Times the baseline", "M tokens a CPU second"], rows)


def in_turns(runner: Runner, repeats: int, calls: dict[str, dict]) -> dict[str, list[dict]]:
    """Each call `repeats` times, in turns, so that all share any noise."""
    runs: dict[str, list[dict]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            arguments = {key: value for key, value in call.items() if key != "stored"}
            if "url" in call:
                warm(call["url"])
            run = runner.call(**arguments)
            if stored := call.get("stored"):  # A whole epoch, in which padding does not count.
                if run.get("tokens", stored) < stored:
                    raise SystemExit(f"{name} gave {run['tokens']:,} of {stored:,} tokens")
                run["tokens"] = stored
            runs[name].append(run)
    return runs


def whole(written: dict, function: str = "read", **arguments: object) -> dict:
    return {"function": function, "url": written["url"], "stored": written["tokens"], **arguments}


def in_part(written: dict, name: str, seconds: float) -> dict:
    return {"function": "read", "name": name, "url": written["url"], "seconds": seconds}


def check(runner: Runner, store: Store, written: dict, **call: object) -> None:
    corpus = {"check_against": store.make(), "check_tokens": written["tokens"]}
    result = runner.call("read", url=written["url"], **call, **corpus)
    if result["missing"] or result["repeated"]:
        raise SystemExit(f"{call} did not deliver the corpus's tokens: {result}")


def checking(runner: Runner, store: Store, options: argparse.Namespace) -> list[Target]:
    for packing, format in FORMATS.items():
        for order in options.orders:
            check(runner, store, store.written(runner, format), name=f"{packing}-{order}")
    print(f"\nEach packing and order delivered each token of the {store.documents} documents once.")
    return []


def writing(runner: Runner, store: Store, options: argparse.Namespace) -> list[Target]:
    call = {"function": "write", "corpus": store.make(), "folder": options.scratch / "unused"}
    plain, ours = "The plain writer", "write_tokens"
    calls = {
        plain: {**call, "name": "plain", "seconds": options.seconds},
        ours: {**call, "name": "tar.zst"},
    }
    runs = in_turns(runner, options.repeats, calls)
    print_rates(f"Writing {store.documents} documents", runs)
    name = f"{store.documents.capitalize()}: write_tokens over the plain writer"
    return [Target(name, times(runs, ours, plain), at_least=9)]


def reading(runner: Runner, store: Store, options: argparse.Namespace) -> list[Target]:
    shards, masked = (store.written(runner, format) for format in FORMATS.values())
    plain, zstd = "The plain loop", "zstd alone"
    concat, best_fit = "concat, order {}".format, "best_fit with masks, order {}".format
    calls = {
        plain: in_part(store.written(runner, "plain"), "plain", options.seconds),
        zstd: whole(shards, "decompress"),
        **{concat(order): whole(shards, name=f"concat-{order}") for order in options.orders},
        "zstd alone, with masks": whole(masked, "decompress"),
        **{best_fit(order): whole(masked, name=f"best_fit-{order}") for order in options.orders},
    }
    runs = in_turns(runner, options.repeats, calls)
    print_rates(f"Reading {store.documents} documents", runs)
    targets = []
    for order in options.orders:
        case = f"{store.documents.capitalize()}, order {order}"
        targets += [
            Target(
                f"{case}: concat's share of zstd alone, for each CPU second",
                times(runs, concat(order), zstd, "cpu_seconds"),
                at_least=SHARE_OF_ZSTD[store.documents],
            ),
            Target(
                f"{case}: best_fit with masks over concat, for each CPU second",
                times(runs, best_fit(order), concat(order), "cpu_seconds"),
                at_least=0.75,
            ),
            Target(
                f"{case}: concat over the plain loop",
                times(runs, concat(order), plain),
                at_least=60,
            ),
        ]
    return targets


def training(runner: Runner, store: Store, options: argparse.Namespace) -> list[Target]:
    epoch = store.tokens // (TRAINING_BATCH_SIZE * SEQ_LEN)
    steps = min(options.steps or epoch, epoch)
    names = {f"concat-{order}": f"order {order}" for order in options.orders}
    warm(url := store.written(runner, "tar.zst")["url"])
    arms = runner.call("train", names=list(names), url=url, steps=steps)["arms"]

    def summary(seconds: list[float]) -> np.ndarray:
        return 1e3 * np.array([np.mean(seconds), np.percentile(seconds, 99), np.mean(seconds[1:])])

    one, other = arms["ready"]["seconds"], arms["ready again"]["seconds"]
    ready = summary(one + other)
    noise = [f"±{abs(share):.1f}" for share in 100 * (summary(one) / summary(other) - 1)]
    rows, targets = [["A ready batch", *map(figure, ready[:2]), *noise, "", "", ""]], []
    for name, title in names.items():
        arm = arms[name]
        own = summary(arm["seconds"])
        loss = 100 * (own / ready - 1)
        costs = (arm["waits"][0], np.mean(arm["waits"][1:]), arm["other_threads_seconds"] / steps)
        row = [*map(figure, own[:2]), *(f"{x:.1f}" for x in loss)]
        rows.append([f"concat, {title}", *row, *(figure(1e3 * cost) for cost in costs)])
        case = f"{store.documents.capitalize()}, {title}: the training thread's loss"
        targets += [
            Target(f"{case} on average, %", loss[0], at_most=3),
            Target(f"{case} at the 99th percentile, %", loss[1], at_most=20),
        ]
    columns = [
        *("", "Mean step, ms", "99th percentile, ms", "Mean loss, %", "Loss at the 99th, %"),
        *("Mean loss after the first step, %", "First batch, ms", "Later next(), ms"),
        "Other threads, CPU ms a step",
    ]
    title = f"Training on {store.documents} documents, for {steps:,} of an epoch's {epoch:,} steps"
    print_table(title, columns, rows)
    return targets


def codec_shards(runner: Runner, store: Store, options: argparse.Namespace) -> list[Target]:
    shards, cache = store.written(runner, "codec"), options.scratch / "codec-cache"
    indexing = runner.call("index_shards", url=shards["url"], cache=cache)["seconds"]
    check(runner, store, shards, name="concat-1", cache=cache)
    plain = "The plain loop"
    indexed, cold = "concat, on the machine that indexed", "concat, with an empty cache"
    calls = {
        plain: in_part(shards, "plain-codec", options.seconds),
        indexed: whole(shards, name="concat-1", cache=cache),
        cold: whole(shards, name="concat-1"),
    }
    runs = in_turns(runner, options.repeats, calls)
    size = figure(shards["tokens"] / 1e6)
    print_rates(f"{size} M tokens of one-frame codec shards, indexed in {figure(indexing)} s", runs)
    return [
        Target(f"Codec shards over the plain loop: {n}", times(runs, n, plain), at_least=15)
        for n in (indexed, cold)
    ]


def memory(runner: Runner, store: Store, options: argparse.Namespace) -> list[Target]:
    """benchmarks.order has that of order 2."""
    folder, shards = options.scratch, store.written(runner, "tar.zst")["url"]
    copies = -(-options.memory_tokens // options.tokens)
    size = copies * options.tokens
    sources = [folder / f"source-{number}" for number in range(SOURCES)]
    for source in sources:
        link_copies(shards, source, copies)
    link_copies(shards, folder / "tenfold", 10 * copies)
    runs = {
        "One source": (size, runner.call("read", name="concat-1", url=sources[0])),
        "Ten times the data": (
            10 * size,
            runner.call("read", name="concat-1", url=folder / "tenfold"),
        ),
        "One source, best_fit": (
            size,
            runner.call("read", name="best_fit-1", url=sources[0]),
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


PARTS = {
    "check": checking,
    "write": writing,
    "read": reading,
    "training": training,
    "codec": codec_shards,
    "memory": memory,
}
ON_ONE_CORPUS = ("codec", "memory")


def main() -> None:
    parser = environment.parser(__doc__)
    add_arguments(parser)
    for flag, choices in (("--only", list(PARTS)), ("--orders", ["1", "2"])):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help="a subset")
    parser.add_argument("--steps", type=int, help="training steps, if not the whole epoch")
    parser.add_argument(
        "--memory-tokens",
        type=environment.count,
        default=480_000_000,
        help="size of the smaller data set for memory; it must be enough to fill every window",
    )
    options = parser.parse_args()

    path = "Compiled kernels" if kernels.ARE_COMPILED else "NumPy in place of the compiled kernels"
    print(f"{hardware()}. {path}. {figure(options.tokens / 1e6)} M tokens.")
    targets = []
    with (
        environment.scratch_folder(options.folder) as options.scratch,
        Runner("benchmarks.own_loaders", options.scratch) as runner,
    ):
        parent = options.corpus or options.scratch
        for part in dict.fromkeys(options.only):
            for documents in options.documents[: 1 if part in ON_ONE_CORPUS else None]:
                targets += PARTS[part](runner, Store(parent, options.tokens, documents), options)
    print_targets(targets)


if __name__ == "__main__":
    main()

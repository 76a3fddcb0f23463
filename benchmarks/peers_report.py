"""The tables and targets for the results of `benchmarks.peers`."""

from collections.abc import Iterator
from statistics import median

from benchmarks.contenders import CONTENDERS
from benchmarks.report import Target, figure, print_table, print_targets, ratios, spread

_PLACES = {"disk": "from disk", "minio": "from MinIO with 50 ms of delay"}


def rates(loader: dict) -> list[float]:
    return [run["rate"] for run in loader["runs"]]


def rate(loader: dict) -> float:
    return median(rates(loader))


def fastest_first(loaders: dict[str, dict]) -> list[str]:
    return sorted(loaders, key=lambda key: -rate(loaders[key]))


def case_title(case: str) -> str:
    documents, storage = case.split("/")
    return f"{documents.capitalize()} documents {_PLACES[storage]}"


def print_results(results: dict) -> None:
    versions = "".join(f", {name} {version}" for name, version in results["versions"].items())
    path = "Compiled kernels" if results["compiled"] else "NumPy in place of the compiled kernels"
    print(f"{results['hardware']}{versions}. {path}. {figure(results['tokens'] / 1e6)} M tokens.")
    print("\nRates are the median, then the range. A * marks figures scaled up from a part.")
    for case, loaders in results["loaders"].items():
        rows = [_row(key, loaders[key]) for key in fastest_first(loaders)]
        if case.endswith("/disk") and (zstd := results["zstd"].get(case.split("/")[0])):
            seconds = figure(results["tokens"] / 1e6 / median(zstd))
            rows.insert(
                0, ["zstd alone, one core", "tar.zst", "", spread(zstd), seconds, "", "", ""]
            )
        columns = [
            "Loader",
            "Format",
            "Workers",
            "M tokens/s",
            "CPU s",
            "Peak MB",
            "First batch, s",
            "Its batches hold",
        ]
        print_table(case_title(case), columns, rows)
    for documents, writers in results["writers"].items():
        print_table(
            f"Writing {documents} documents",
            ["Format", "M tokens/s", "CPU s", "Bytes a token"],
            (
                [
                    format + " *" * writer["scaled"],
                    spread(writer["rates"]),
                    figure(writer["cpu_seconds"]),
                    f"{writer['bytes_per_token']:.2f}",
                ]
                for format, writer in sorted(writers.items(), key=lambda w: -median(w[1]["rates"]))
            ),
        )
    if (missing := results["missing"]) is not None:
        short = ", ".join(f"{key} {share:.2%}" for key, share in missing.items() if share)
        print(f"\nTokens left out of the small corpus that checks each loader: {short or 'none'}.")
    print_targets(targets(results))
    for case, loader, format, workers in results["failures"]:
        print(f"\n{case_title(case)}: {loader}, {format}, {workers} workers hung or died.")


def _row(key: str, loader: dict) -> list[object]:
    runs, (_, format, workers) = loader["runs"], loader["setup"]
    return [
        CONTENDERS[key].title + " *" * any(run["scaled"] for run in runs),
        format,
        workers,
        spread(rates(loader)),
        figure(median(run["cpu_seconds"] for run in runs)),
        "" if loader["peak_mb"] is None else f"{loader['peak_mb']:.0f}",
        f"{median(run['first_seconds'] for run in runs):.2f}",
        CONTENDERS[key].holds,
    ]


def targets(results: dict) -> Iterator[Target]:
    """Those that the contenders which ran can decide."""
    for case, loaders in results["loaders"].items():
        for ours in filter(lambda key: CONTENDERS[key].order, loaders):
            for role, peer, factor in _rivals(case, ours, loaders):
                if peer in loaders:
                    against = f"{CONTENDERS[ours].title}, over {role}{CONTENDERS[peer].title}"
                    measured = ratios(rates(loaders[ours]), rates(loaders[peer]))
                    yield Target(f"{case_title(case)}: {against}", measured, at_least=factor)
    for documents, writers in results["writers"].items():
        for peer, title, factor in (
            ("plain", "the plain writer", 9),
            ("litdata-zstd", "LitData's zstd writer", 2),
        ):
            if {"tar.zst", peer} <= writers.keys():
                measured = ratios(writers["tar.zst"]["rates"], writers[peer]["rates"])
                name = f"{documents.capitalize()} documents: write_tokens over {title}"
                yield Target(name, measured, at_least=factor)


def _rivals(case: str, ours: str, loaders: dict) -> list[tuple[str, str | None, float]]:
    """Each peer that `ours` is held against: why, which, and by what factor."""
    peers = [key for key in fastest_first(loaders) if not CONTENDERS[key].order]
    if case.endswith("/minio"):
        return [("the fastest peer, ", next(iter(peers), None), 1.25)]
    if "tar" in CONTENDERS[ours].formats:
        return [("", "litdata-tokens", 1.5)]
    keeper = next((key for key in peers if CONTENDERS[key].holds.boundaries), None)
    return [
        ("", "plain", 60),
        ("the fastest peer that keeps boundaries, ", keeper, 3),
        ("", "litdata-tokens", 1),
    ]

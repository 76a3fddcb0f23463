"""The tables and targets for the results of `benchmarks.peers`."""

from collections.abc import Iterator
from statistics import median

from benchmarks.report import Target, figure, print_table, print_targets, spread

_PLACES = {"disk": "from disk", "minio": "from MinIO with 50 ms of delay"}


def rate(loader: dict) -> float:
    return median(run["rate"] for run in loader["runs"])


def case_title(case: str) -> str:
    documents, storage = case.split("/")
    return f"{documents.capitalize()} documents {_PLACES[storage]}"


def print_results(results: dict) -> None:
    versions = "".join(f", {name} {version}" for name, version in results["versions"].items())
    print(f"{results['hardware']}{versions}. {figure(results['tokens'] / 1e6)} M tokens.")
    print("\nRates are the median, then the range. A * marks figures scaled up from a part.")
    for case, loaders in results["loaders"].items():
        rows = [_row(loader) for loader in sorted(loaders.values(), key=rate, reverse=True)]
        if case.endswith("/disk") and (zstd := results["zstd"].get(case.split("/")[0])):
            seconds = figure(results["tokens"] / 1e6 / median(zstd))
            rows.insert(
                0, ["zstd alone, one core", "tokenstream", "", spread(zstd), seconds, "", ""]
            )
        columns = [
            "Loader",
            "Format",
            "Workers",
            "M tokens/s",
            "CPU s",
            "Peak MB",
            "First batch, s",
        ]
        print_table(case_title(case), columns, rows)
    for documents, writers in results["writers"].items():
        print_table(
            f"Writing {documents} documents",
            ["Format", "M tokens/s", "CPU s", "Bytes a token"],
            (
                [
                    format + " *" * (writer["stored_tokens"] < results["tokens"]),
                    spread(writer["rates"]),
                    figure(writer["cpu_seconds"]),
                    f"{writer['bytes_per_token']:.2f}",
                ]
                for format, writer in sorted(writers.items(), key=lambda w: -median(w[1]["rates"]))
            ),
        )
    short = ", ".join(f"{key} {share:.2%}" for key, share in results["missing"].items() if share)
    print(f"\nTokens left out of the small corpus that checks each loader: {short or 'none'}.")
    print_targets(targets(results))


def _row(loader: dict) -> list[object]:
    runs, (_, format, workers) = loader["runs"], loader["setup"]
    return [
        loader["title"] + " *" * any(run["scaled"] for run in runs),
        format,
        workers,
        spread([run["rate"] for run in runs]),
        figure(median(run["cpu_seconds"] for run in runs)),
        f"{loader['peak_mb']:.0f}",
        f"{median(run['first_seconds'] for run in runs):.2f}",
    ]


def targets(results: dict) -> Iterator[Target]:
    """Those that the contenders which ran can decide."""
    for case, loaders in results["loaders"].items():
        if "tokenstream" not in loaders:
            continue
        ours = rate(loaders["tokenstream"])
        if case == "long/disk":
            for key, factor in (("plain", 40), ("litdata", 3), ("litdata-tokens", 1)):
                if peer := loaders.get(key):
                    name = f"{case_title(case)}, against: {peer['title']}"
                    yield Target(name, ours / rate(peer), at_least=factor)
        rivals = [
            v
            for key, v in loaders.items()
            if key not in ("tokenstream", "tokenstream-order-1", "litdata-tokens")
        ]
        if best := max(rivals, key=rate, default=None):
            name = f"{case_title(case)}, against the best that keeps boundaries: {best['title']}"
            yield Target(name, ours / rate(best), at_least=1)
    for documents, writers in results["writers"].items():
        if {"tokenstream", "litdata-zstd"} <= writers.keys():
            ratio = median(writers["tokenstream"]["rates"]) / median(
                writers["litdata-zstd"]["rates"]
            )
            yield Target(
                f"Writing {documents} documents, against LitData's zstd", ratio, at_least=1
            )

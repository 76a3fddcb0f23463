"""tokenstream beside its peers: long and short documents, from disk and from delayed MinIO."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import corpus, environment, peers_report
from benchmarks.isolation import ROOT, Failed, Runner
from benchmarks.report import hardware
from tests.support import daemons

BUCKET = "benchmark"
DELAY_SECONDS = 0.05
CHECK_DOCUMENTS = 4096  # Zephon leaves out what does not fill its last group of 1,024.
OWN_FORMATS = ("tokenstream", "plain")
# The formats of loaders that are fast enough to need the whole corpus.
READ_WHOLE = ("tokenstream", "litdata-raw", "litdata-zstd", "litdata-blocks", "arrow")


@dataclass(frozen=True)
class Contender:
    title: str
    setups: tuple[tuple[str, str], ...]  # A loader and a format. The fastest setup is reported.
    workers: tuple[int, ...] = (0, 2)
    may_drop: float = 0.0  # The share of the check's tokens that it is known to leave out.


CONTENDERS = {
    "tokenstream": Contender("tokenstream", (("concat", "tokenstream"),)),
    "tokenstream-order-1": Contender("tokenstream, order 1", (("concat-order-1", "tokenstream"),)),
    "plain": Contender("The plain loop", (("plain", "plain"),), workers=(0,)),
    "plain-workers": Contender("The plain loop in workers", (("plain", "plain"),), workers=(2,)),
    "webdataset": Contender("webdataset", (("webdataset", "webdataset-tar"),)),
    "litdata": Contender(
        "LitData by document", (("litdata", "litdata-raw"), ("litdata", "litdata-zstd"))
    ),
    "litdata-tokens": Contender(
        "LitData TokensLoader", (("litdata-tokens", "litdata-blocks"),), may_drop=0.01
    ),
    "mosaic": Contender("MosaicML streaming", (("mosaic", "mds-raw"), ("mosaic", "mds-zstd"))),
    "datasets": Contender(
        "datasets", (("datasets-mapped", "arrow"), ("datasets-streamed", "parquet"))
    ),
    "zephon": Contender("Zephon", (("zephon", "mds-arrays"), ("zephon", "parquet")), may_drop=0.01),
}


class Bench:
    def __init__(self, options, folder: Path, own: Runner, peers: Runner | None) -> None:
        self.options, self.folder, self.own, self.peers = options, folder, own, peers
        self.contenders = {key: CONTENDERS[key] for key in options.only}
        setups = [setup for c in self.contenders.values() for setup in c.setups]
        self.formats = list(dict.fromkeys(format for _, format in setups))
        self.failures: list[list] = []

    def write(
        self, format: str, name: str, seconds: float | None = None, keep: bool = True
    ) -> dict:
        return self._runner(format).call(
            "write",
            name=format,
            corpus=self.folder / f"{name}.npz",
            folder=self.folder / name / format if keep else self.folder / "unused",
            seconds=seconds,
        )

    def read(self, base: str | Path, loader: str, format: str, workers: int, **more) -> dict:
        url = f"{base}/{format}"
        return self._runner(format).call(
            "read",
            name=loader,
            url=url,
            workers=workers,
            timeout_seconds=30 + self.options.seconds,
            **more,
        )

    def check(self) -> dict[str, float]:
        """Each setup reads a small corpus whole. Returns the most that each contender left out."""
        tokens = self.folder / "check.npz"
        larger = corpus.make_corpus(1000 * CHECK_DOCUMENTS, "long")
        lengths = larger.lengths[:CHECK_DOCUMENTS]
        corpus.Corpus(larger.tokens[: lengths.sum()], lengths).save(tokens)
        for format in self.formats:
            self.write(format, "check")
        missing = dict.fromkeys(self.contenders, 0.0)
        for key, contender in self.contenders.items():
            _say(f"Checking {contender.title}")
            for setup in _setups(contender):
                result = self.read(self.folder / "check", *setup, check_against=tokens)
                if result["repeated"] or result["missing"] > contender.may_drop:
                    raise Failed(f"{setup} did not deliver the corpus's tokens: {result}")
                missing[key] = max(missing[key], result["missing"])
        return missing

    def time_writers(self, documents: str) -> dict[str, dict]:
        corpus.make_corpus(self.options.tokens, documents).save(self.folder / f"{documents}.npz")
        _say(f"Writing {documents} documents")
        tokens, seconds = self.options.tokens, self.options.seconds
        runs = {
            format: [self.write(format, documents, None if format in READ_WHOLE else seconds)]
            for format in self.formats
        }
        for _ in range(min(self.options.repeats, 3) - 1):
            for format, done in runs.items():
                shortest_pass = done[0]["seconds"] * (tokens / 4) / done[0]["tokens"]
                if shortest_pass < 2 * seconds:
                    done.append(self.write(format, documents, seconds, keep=False))
        return {
            format: {
                "rates": [run["tokens"] / run["seconds"] / 1e6 for run in done],
                "cpu_seconds": statistics.median(
                    run["cpu_seconds"] * tokens / run["tokens"] for run in done
                ),
                "bytes_per_token": done[0]["bytes"] / done[0]["tokens"],
                "stored_tokens": done[0]["tokens"],
            }
            for format, done in runs.items()
        }

    def time_loaders(self, base: str | Path, written: dict[str, dict]) -> dict[str, dict]:
        def run(key: str, setup: tuple[str, str, int], **more) -> dict | None:
            try:
                result = self.read(base, *setup, seconds=self.options.seconds, **more)
            except Failed as failure:
                if setup[1] in OWN_FORMATS:
                    raise
                _say(f"Going on without this setup: {failure}")  # It must not cost the whole run.
                self.failures.append([str(base).rpartition("/")[2], "://" in str(base), *setup])
                return None
            stored = written[setup[1]]["stored_tokens"]
            if result["finished"] and result["tokens"] < stored and not CONTENDERS[key].may_drop:
                raise Failed(f"{setup} gave {result['tokens']:,} of {stored:,} tokens")
            return _whole_epoch(result, stored, self.options.tokens)

        results, first_tries, stopped = {}, {}, set()
        for key, contender in self.contenders.items():
            _say(f"Trying {contender.title} on {base}")
            tried = {setup: run(key, setup, watch_memory=True) for setup in _setups(contender)}
            if not (trials := {setup: trial for setup, trial in tried.items() if trial}):
                raise Failed(f"Every setup of {contender.title} failed on {base}")
            best = max(trials, key=lambda setup: trials[setup]["rate"])
            first_tries[key] = trials[best]
            results[key] = {
                "title": contender.title,
                "setup": best,
                "peak_mb": trials[best]["peak_mb"],
                "trials": [[*setup, trial["rate"]] for setup, trial in trials.items()],
                "runs": [],
            }
        for repeat in range(self.options.repeats):  # In turns, so that all share any noise.
            _say(f"Round {repeat + 1} on {base}")
            for key, result in results.items():
                if key in stopped or (repeat >= 3 and result["runs"][0]["scaled"]):
                    continue
                if measured := run(key, result["setup"]):
                    result["runs"].append(measured)
                else:
                    result["runs"] = result["runs"] or [first_tries[key]]
                    stopped.add(key)
        return results

    def _runner(self, format: str) -> Runner:
        return self.own if format in OWN_FORMATS else self.peers


def _setups(contender: Contender) -> list[tuple[str, str, int]]:
    return [(*setup, workers) for setup in contender.setups for workers in contender.workers]


def _whole_epoch(result: dict, stored: int, tokens: int) -> dict:
    """A pass's figures for all `tokens`. If it saw fewer, its start-up still counts only once."""
    seen = min(result["tokens"], stored)
    first, seconds = result["first_seconds"], result["seconds"]
    scale = (tokens - result["first_tokens"]) / max(seen - result["first_tokens"], 1)
    return {
        "rate": tokens / (first + (seconds - first) * scale) / 1e6,
        "cpu_seconds": result["first_cpu_seconds"]
        + (result["cpu_seconds"] - result["first_cpu_seconds"]) * scale,
        "first_seconds": first,
        "peak_mb": result.get("peak_mb"),
        "scaled": not result["finished"] or stored < tokens,
    }


@contextmanager
def _delayed_minio(folder: Path) -> Iterator[tuple[daemons.S3Server, dict[str, str]]]:
    """The server, and the variables that point every S3 client at a slow proxy in front of it."""
    with daemons.S3Server(folder / "minio") as server:
        server.client.create_bucket(Bucket=BUCKET)
        command = [sys.executable, "-m", "tests.support.proxy", server.url]
        with subprocess.Popen(
            [*command, "--delay", str(DELAY_SECONDS)],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as proxy:
            url = proxy.stdout.readline().strip()
            variables = {
                "AWS_ENDPOINT_URL": url,
                "S3_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": daemons.KEY,
                "AWS_SECRET_ACCESS_KEY": daemons.SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
            }
            yield server, variables


def _upload(server: daemons.S3Server, folder: Path) -> str:
    for path in folder.rglob("*"):
        if path.is_file():
            server.client.upload_file(str(path), BUCKET, str(path.relative_to(folder.parent)))
    return f"s3://{BUCKET}/{folder.name}"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(options: argparse.Namespace) -> dict:
    with ExitStack() as stack:
        folder = stack.enter_context(environment.scratch_folder(options.folder))
        variables = environment.offline_variables(folder)
        peers = python = None
        if any(CONTENDERS[key].setups[0][1] not in OWN_FORMATS for key in options.only):
            python = environment.peers_python()
        if "minio" in options.storage:
            server, s3_variables = stack.enter_context(_delayed_minio(folder))
            variables |= s3_variables
        own = stack.enter_context(Runner("benchmarks.own_loaders", folder, environment=variables))
        if python:
            peers = stack.enter_context(
                Runner("benchmarks.peer_loaders", folder, python, variables)
            )
        bench = Bench(options, folder, own, peers)
        results = {
            "hardware": hardware(),
            "tokens": options.tokens,
            "versions": peers.call("versions")["versions"] if peers else {},
            "missing": bench.check(),
            "failures": bench.failures,
            "writers": {},
            "zstd": {},
            "loaders": {},
        }
        for documents in options.documents:
            written = results["writers"][documents] = bench.time_writers(documents)
            if "tokenstream" in written:
                shards, tokens = (
                    folder / documents / "tokenstream",
                    written["tokenstream"]["stored_tokens"],
                )
                runs = [own.call("decompress", folder=shards) for _ in range(options.repeats)]
                results["zstd"][documents] = [tokens / run["seconds"] / 1e6 for run in runs]
            for storage in options.storage:
                base = (
                    folder / documents if storage == "disk" else _upload(server, folder / documents)
                )
                results["loaders"][f"{documents}/{storage}"] = bench.time_loaders(base, written)
    return results


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument(
        "--tokens", type=environment.count, default=corpus.TOKENS, help="corpus size"
    )
    for flag, choices in (
        ("--only", list(CONTENDERS)),
        ("--documents", list(corpus.MEDIAN_LENGTHS)),
        ("--storage", ["disk", "minio"]),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help="a subset")
    parser.add_argument("--repeats", type=int, default=5, help="slow loaders get up to 3")
    parser.add_argument("--seconds", type=float, default=1.5, help="where a slow pass is cut short")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if "minio" in options.storage and not daemons.find_program("minio"):
        sys.exit(f"MinIO is not installed. Give --storage disk, or run: {daemons.INSTALL}")
    results = measure(options)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    peers_report.print_results(results)
    for documents, remote, loader, format, workers in results["failures"]:
        place = f"{documents} documents from {'MinIO' if remote else 'disk'}"
        print(f"\nHung or died once on {place}: {loader}, {format}, {workers} workers.")


if __name__ == "__main__":
    main()

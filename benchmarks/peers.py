"""tokenstream beside its peers: long and short documents, from disk and from delayed MinIO."""

import argparse
import itertools
import json
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import bucket, corpus, environment, peers_report
from benchmarks.contenders import CONTENDERS, OWN_FORMATS, READ_WHOLE, Contender, Setup, choose
from benchmarks.isolation import Failed, Runner
from benchmarks.report import hardware
from benchmarks.store import Store, add_arguments, say, warm
from tests.support import daemons
from tokenstream import kernels

CHECK_DOCUMENTS = 4096  # Zephon leaves out what does not fill its last group of 1,024.
MEASURES = ["check", "write", "read"]


class Bench:
    def __init__(
        self,
        options: argparse.Namespace,
        contenders: dict[str, Contender],
        own: Runner,
        peers: Runner | None,
    ) -> None:
        self.options, self.contenders, self.own, self.peers = options, contenders, own, peers
        self.failures: list[list] = []

    def check(self) -> dict[str, float]:
        """Each setup reads a small corpus whole. Returns the most that each contender left out."""
        larger = corpus.make_corpus(1000 * CHECK_DOCUMENTS, "long")
        small = larger.head(larger.lengths[:CHECK_DOCUMENTS].sum())
        store = Store(self.options.scratch / "check", len(small.tokens), "long")
        small.save(store.corpus)
        missing = dict.fromkeys(self.contenders, 0.0)
        for key, contender in self.contenders.items():
            say(f"Checking {contender.title}")
            may_repeat = 0 if contender.holds.once else contender.may_drop
            for setup in contender.setups:
                written = store.written(self._runner(setup.format), setup.format)
                result = self._read(written["url"], setup, check_against=store.corpus)
                if result["repeated"] > may_repeat or result["missing"] > contender.may_drop:
                    raise Failed(f"{setup} did not deliver the corpus's tokens: {result}")
                missing[key] = max(missing[key], result["missing"])
        return missing

    def time_writers(self, store: Store) -> dict[str, dict]:
        runs: dict[str, list[dict]] = {format: [] for format in _formats(self.contenders)}
        for repeat in range(self.options.repeats):
            say(f"Round {repeat + 1} of writing {store.documents} documents")
            for format, done in runs.items():
                seconds = None if format in ("tar.zst", "tar") else self.options.seconds
                places = {"corpus": store.make(), "folder": self.options.scratch / "unused"}
                runner = self._runner(format)
                done.append(runner.call("write", name=format, seconds=seconds, **places))
        return {
            format: {
                "rates": [run["tokens"] / run["seconds"] / 1e6 for run in done],
                "cpu_seconds": statistics.median(
                    run["cpu_seconds"] * store.tokens / run["tokens"] for run in done
                ),
                "bytes_per_token": done[0]["bytes"] / done[0]["tokens"],
                "scaled": any(run["tokens"] < store.tokens for run in done),
            }
            for format, done in runs.items()
        }

    def time_zstd(self, store: Store) -> list[float]:
        url = store.written(self.own, "tar.zst")["url"]
        runs = [self.own.call("decompress", url=url) for _ in range(self.options.repeats)]
        return [store.tokens / run["seconds"] / 1e6 for run in runs]

    def prepare(self, store: Store, server: daemons.S3Server | None) -> dict[str, tuple]:
        """Each format's URL, on the server or else on disk; its files; and its tokens."""
        written = {}
        for format in _formats(self._on("minio" if server else "disk")):
            found = store.written(self._runner(format), format)
            url, files = bucket.uploaded(server, found["url"]) if server else (found["url"],) * 2
            written[format] = url, files, found["tokens"]
        return written

    def time_loaders(self, store: Store, server: daemons.S3Server | None) -> dict[str, dict]:
        storage = "minio" if server else "disk"
        case, contenders = f"{store.documents}/{storage}", self._on(storage)
        written = self.prepare(store, server)

        def run(key: str, setup: Setup, whole: bool, **more) -> dict | None:
            url, files, stored = written[setup.format]
            warm(files)
            seconds = None if whole else self.options.seconds
            try:
                result = self._read(url, setup, seconds=seconds, **more)
            except Failed as failure:
                if setup.format in OWN_FORMATS:
                    raise
                say(f"Going on without this setup: {failure}")  # It must not cost the whole run.
                self.failures.append([case, *setup])
                return None
            if result["finished"] and result["tokens"] < stored * (1 - contenders[key].may_drop):
                raise Failed(f"{setup} gave {result['tokens']:,} of {stored:,} tokens")
            return _whole_epoch(result, stored, store.tokens)

        results, watch = {}, not self.options.no_memory
        for key, contender in contenders.items():
            best, trials = contender.setups[0], {}
            if watch or len(contender.setups) > 1:
                say(f"Trying {contender.title} on {case}")
                whole = bool(contender.order)
                tried = {s: run(key, s, whole, watch_memory=watch) for s in contender.setups}
                trials = {setup: trial for setup, trial in tried.items() if trial}
                best = max(trials, key=lambda setup: trials[setup]["rate"], default=best)
            results[key] = {
                "setup": best,
                "peak_mb": trials.get(best, {}).get("peak_mb"),
                "trials": [[*setup, trial["rate"]] for setup, trial in trials.items()],
                "runs": [],
            }
        for repeat in range(self.options.repeats):  # In turns, so that all share any noise.
            say(f"Round {repeat + 1} on {case}")
            for key, result in results.items():
                setup = result["setup"]
                if [case, *setup] in self.failures:
                    continue
                if measured := run(key, setup, setup.format in READ_WHOLE):
                    result["runs"].append(measured)
        return {key: result for key, result in results.items() if result["runs"]}

    def _read(self, url: str | Path, setup: Setup, **more) -> dict:
        seconds = more.get("seconds")
        return self._runner(setup.format).call(
            "read",
            name=setup.loader,
            url=url,
            workers=setup.workers,
            timeout_seconds=30 + (seconds or self.options.tokens / 2e6),
            **more,
        )

    def _on(self, storage: str) -> dict[str, Contender]:
        return {key: c for key, c in self.contenders.items() if storage in c.storage}

    def _runner(self, format: str) -> Runner:
        return self.own if format in OWN_FORMATS else self.peers


def _formats(contenders: dict[str, Contender]) -> list[str]:
    return list(dict.fromkeys(format for c in contenders.values() for format in c.formats))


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


def measure(options: argparse.Namespace, contenders: dict[str, Contender]) -> dict:
    with ExitStack() as stack:
        scratch = options.scratch = stack.enter_context(environment.scratch_folder(options.folder))
        parent, variables = options.corpus or scratch, environment.offline_variables(scratch)
        storages = options.storage if "read" in options.measure else []
        peers = server = None
        if "minio" in storages:
            if not daemons.find_program("minio"):
                sys.exit(f"MinIO is not installed. Give --storage disk, or run: {daemons.INSTALL}")
            server, s3 = stack.enter_context(bucket.delayed_minio(parent.resolve() / "minio"))
            variables |= s3
        own = stack.enter_context(Runner("benchmarks.own_loaders", scratch, environment=variables))
        if set(_formats(contenders)) - set(OWN_FORMATS):
            python = environment.peers_python()
            peers = stack.enter_context(
                Runner("benchmarks.peer_loaders", scratch, python, variables)
            )
        bench = Bench(options, contenders, own, peers)
        stores = [Store(parent, options.tokens, documents) for documents in options.documents]
        servers = {storage: server if storage == "minio" else None for storage in storages}
        if options.prepare:
            for store, place in itertools.product(stores, servers.values()):
                bench.prepare(store, place)
            return {}
        results = {
            "hardware": hardware(),
            "compiled": kernels.ARE_COMPILED,
            "tokens": options.tokens,
            "versions": peers.call("versions")["versions"] if peers else {},
            "missing": bench.check() if "check" in options.measure else None,
            "failures": bench.failures,
            "writers": {},
            "zstd": {},
            "loaders": {},
        }
        for store in stores:
            documents = store.documents
            if "write" in options.measure:
                results["writers"][documents] = bench.time_writers(store)
            for storage, place in servers.items():
                if loaders := bench.time_loaders(store, place):
                    results["loaders"][f"{documents}/{storage}"] = loaders
            if "disk" in storages and "tar.zst" in _formats(contenders):
                results["zstd"][documents] = bench.time_zstd(store)
    return results


def main() -> None:
    parser = environment.parser(__doc__)
    add_arguments(parser)
    parser.add_argument(
        "--only",
        nargs="+",
        default=list(CONTENDERS),
        metavar="NAME[:FORMAT][:WORKERS]",
        help="a subset of the contenders, and of their setups",
    )
    for flag, choices in (("--storage", ["disk", "minio"]), ("--measure", MEASURES)):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices, help="a subset")
    parser.add_argument("--no-memory", action="store_true", help="spare the pass that measures it")
    parser.add_argument(
        "--prepare", action="store_true", help="only write and upload the data, for --corpus"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    try:
        contenders = dict(map(choose, options.only))
    except ValueError as error:
        parser.error(str(error))
    if options.prepare and not options.corpus:
        parser.error("--prepare needs --corpus, or the data would be removed at once")
    results = measure(options, contenders)
    if options.prepare:
        return
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    peers_report.print_results(results)


if __name__ == "__main__":
    main()

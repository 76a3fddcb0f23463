"""Streams from MinIO through a proxy that delays each request: python -m benchmarks.remote"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tokenstream as ts
from benchmarks import environment, plain
from benchmarks.corpus import BATCH_SIZE, SEQ_LEN, make_corpus
from benchmarks.isolation import ROOT, Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, spread
from tests.support.daemons import INSTALL, S3Server, find_program
from tokenstream import DataLoader, PackedDataset
from tokenstream.storage import FileInfo, Storage

BUCKET = "benchmark"
PLAIN_SECONDS = 6
MOST_REQUESTS_FOR_A_GB = {1: 400, 2: 4000}  # by order


def read_epoch(url: str | list[str], options: dict, cache: str, order: int) -> dict:
    """Timed from before the dataset is made. Only torch and tokenstream are loaded by then."""
    os.environ["TOKENSTREAM_CACHE"] = cache
    cpu, started = time.process_time(), time.perf_counter()
    data = PackedDataset(
        url, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, order=order, storage_options=options
    )
    loader, tokens, first = DataLoader(data), 0, None
    for batch in loader:
        first = first or time.perf_counter() - started
        tokens += batch["input_ids"].numel()
    seconds = time.perf_counter() - started
    return {
        "first_seconds": first,
        "speed": tokens / seconds / 1e6,
        "cpu_speed": tokens / (time.process_time() - cpu) / 1e6,
        "bytes": loader.stats()["bytes_fetched"],
    }


def read_plainly(shards: list[str], options: dict) -> dict:
    """Its speed leaves out the wait for its first batch, which a short pass would overweigh."""
    cpu, started = time.process_time(), time.perf_counter()
    batches = plain.loop(shards, storage_options=options)
    next(batches)
    first, tokens = time.perf_counter() - started, 0
    for batch in batches:
        tokens += batch["input_ids"].numel()
        if (seconds := time.perf_counter() - started - first) > PLAIN_SECONDS:
            break
    return {
        "first_seconds": first,
        "speed": tokens / seconds / 1e6,
        "cpu_speed": tokens / (time.process_time() - cpu) / 1e6,
    }


class Link:
    """The proxy, in a process of its own. Requests are counted there, not by the loader."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process, self._counted = process, 0
        self.url = process.stdout.readline().strip()

    def new_requests(self) -> int:
        print(file=self._process.stdin, flush=True)
        before, self._counted = self._counted, int(self._process.stdout.readline())
        return self._counted - before


@contextmanager
def link_to(server: S3Server, delay: float) -> Iterator[Link]:
    command = [sys.executable, "-m", "tests.support.proxy", server.url, "--delay", str(delay)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        yield Link(process)


def write_source(url: str, options: dict, tokens: int) -> list[FileInfo]:
    """The corpus over and over. Keys differ, so the cache finds no two runs alike."""
    with ts.ShardWriter(url, storage_options=options) as writer:
        for document in itertools.cycle(make_corpus(60_000_000).documents()):
            writer.write_tokens(document)
            if (tokens := tokens - len(document)) <= 0:
                break
    return Storage(options).glob(f"{url}/*.tar.zst")


def measure(scratch: Path, server: S3Server, arguments) -> None:
    large, cache = f"r2://{BUCKET}/corpus", scratch / "cache"
    files = write_source(large, server.options(), arguments.tokens)
    small = [file.url for file in files[: arguments.shards]]
    small_size = sum(file.size for file in files[: arguments.shards])
    large_size = sum(file.size for file in files)
    os.sync()
    with ExitStack() as stack:
        near = stack.enter_context(link_to(server, 0))
        far = stack.enter_context(link_to(server, arguments.delay))
        variables = environment.offline_variables(scratch)
        variables.pop("TOKENSTREAM_CACHE_SIZE", None)
        runner = stack.enter_context(Runner("benchmarks.remote", scratch, environment=variables))

        def epoch(url: str | list[str], link: Link, *, cold: bool = True) -> dict:
            if cold:
                shutil.rmtree(cache, ignore_errors=True)
            result = runner.call(
                "read_epoch",
                url=url,
                options=server.options(link.url),
                cache=cache,
                order=arguments.order,
            )
            return {**result, "requests": link.new_requests()}

        rounds = [(epoch(small, near), epoch(small, far)) for _ in range(arguments.repeats)]
        undelayed, delayed = zip(*rounds, strict=True)
        second = epoch(small, far, cold=False)
        whole = epoch(large, far)
        s3_shards = [url.replace("r2://", "s3://") for url in small]
        baseline = runner.call("read_plainly", shards=s3_shards, options=server.options(far.url))
        baseline["requests"] = far.new_requests()

    late, size = f"{arguments.delay * 1000:g} ms", f"{figure(small_size / 1e9)} GB"
    passes = {
        f"{size}, cold cache, no delay": undelayed,
        f"{size}, cold cache, {late}": delayed,
        f"{size}, second epoch, {late}": [second],
        f"{figure(large_size / 1e9)} GB, cold cache, {late}": [whole],
        f"The plain loop, {late}, for {PLAIN_SECONDS} s": [baseline],
    }
    columns = {
        "speed": "M tokens/s",
        "cpu_speed": "M tokens per CPU second",
        "first_seconds": "First batch, s",
        "requests": "Requests",
    }
    print_table(
        "Streaming from MinIO, which shares the cores with the proxy and the loader",
        ["Pass", *columns.values()],
        (
            [name, *(spread([r[key] for r in runs]) for key in columns)]
            for name, runs in passes.items()
        ),
    )

    def speed(runs) -> float:
        return statistics.median(run["speed"] for run in runs)

    manifest = Storage(server.options()).stat(f"{large}/tokenstream.json").size
    most_requests = MOST_REQUESTS_FOR_A_GB[arguments.order]
    slowest_start = max(run["first_seconds"] for run in (*delayed, whole))
    print_targets(
        [
            Target("Seconds to the first batch, at worst", slowest_start, at_most=2),
            Target("Speed with the delay, against none", speed(delayed) / speed(undelayed), 0.7),
            Target("Speed against the plain loop", speed(delayed) / baseline["speed"], 10),
            Target(
                "Requests for each GB", whole["requests"] / large_size * 1e9, at_most=most_requests
            ),
            Target("Shard bytes in a second epoch", max(0, second["bytes"] - manifest), at_most=0),
        ]
    )


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument("--tokens", type=environment.count, default=1_400_000_000, help="in all")
    parser.add_argument("--shards", type=int, default=2, help="how many the repeated passes read")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds added to each request")
    parser.add_argument("--repeats", type=int, default=3, help="passes with and without the delay")
    parser.add_argument("--order", type=int, choices=[1, 2], default=2, help="of the stream")
    arguments = parser.parse_args()
    if not find_program("minio"):
        sys.exit(f"This benchmark needs MinIO. Run: {INSTALL}")
    print(hardware())
    with (
        environment.scratch_folder(arguments.folder) as scratch,
        S3Server(scratch / "s3") as server,
    ):
        server.client.create_bucket(Bucket=BUCKET)
        measure(scratch, server, arguments)


if __name__ == "__main__":
    main()

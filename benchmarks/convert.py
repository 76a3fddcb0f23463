"""The memory and speed of `convert --shuffle`, on a corpus and on ten times as much."""

import time
from pathlib import Path

import numpy as np

from benchmarks import corpus, environment
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets
from tokenstream import ShardWriter, convert

SCALES = (1, 10)


def write_copies(folder: str, tokens: int) -> dict:
    """Ten data sets, each with the ids of the first moved up, so that few documents recur."""
    made = corpus.make_corpus(tokens)
    for number in range(max(SCALES)):
        with ShardWriter(f"{folder}/{number}") as writer:
            for document in made.documents():
                writer.write_tokens(document + np.uint16(number))
    return {}


def shuffle(inputs: list[str], out: str, dedupe: bool) -> dict:
    """In this process alone, so that its memory is that of one worker."""
    start = time.process_time()
    report = convert(inputs, out, layout="tokens", shuffle=True, dedupe=dedupe, workers=1)
    return {"seconds": time.process_time() - start, "shards": report.shards}


def measure(runner: Runner, folder: Path, scale: int, dedupe: bool) -> dict:
    inputs = [folder / str(number) for number in range(scale)]
    return runner.call("shuffle", inputs=inputs, out=folder / f"out-{scale}", dedupe=dedupe)


def main() -> None:
    parser = environment.parser(__doc__)
    parser.add_argument("--tokens", type=environment.count, default=30_000_000, help="at first")
    parser.add_argument("--dedupe", action="store_true", help="leave out copies too")
    options = parser.parse_args()

    print(f"{hardware()}. Long documents.")
    with (
        environment.scratch_folder(options.folder) as folder,
        Runner("benchmarks.convert", folder) as runner,
    ):
        runner.call("write_copies", folder=folder, tokens=options.tokens)
        results = [measure(runner, folder, scale, options.dedupe) for scale in SCALES]
    rows = []
    for scale, result in zip(SCALES, results, strict=True):
        millions = scale * options.tokens / 1e6
        figures = (millions, result["added_mb"], millions / result["seconds"], result["shards"])
        rows.append(list(map(figure, figures)))
    columns = ["M tokens", "Memory added (MB)", "M tokens a CPU second", "Shards"]
    print_table("convert --shuffle, on one worker", columns, rows)
    growth = results[1]["added_mb"] / results[0]["added_mb"]
    print_targets([Target("Memory on ten times the data, as a ratio", growth, at_most=1.1)])


if __name__ == "__main__":
    main()

"""The corpus in each format, written on first use. `--corpus` keeps it for later runs."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import corpus, environment
from benchmarks.isolation import Runner

# Formats that are slow to write and are only read in part hold just this many tokens.
_PARTS = {
    "plain": 15_000_000,
    "webdataset-tar": 15_000_000,
    "mds-raw": 30_000_000,
    "mds-zstd": 30_000_000,
    "mds-arrays": 30_000_000,
    "codec": 60_000_000,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens", type=environment.count, default=corpus.TOKENS, help="corpus size"
    )
    lengths = list(corpus.MEDIAN_LENGTHS)
    parser.add_argument("--documents", nargs="+", choices=lengths, default=lengths, help="a subset")
    parser.add_argument(
        "--corpus", type=Path, help="a folder that keeps the written data, for later runs to reuse"
    )
    parser.add_argument("--repeats", type=int, default=3, help="rounds")
    parser.add_argument("--seconds", type=float, default=1.5, help="where a slow pass is cut short")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warm(folder: Path) -> None:
    """Bring the files into the page cache, before each pass: some systems soon drop idle pages."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


class Store:
    """One corpus, and a folder beside it for each format."""

    def __init__(self, parent: Path, tokens: int, documents: str) -> None:
        self.tokens, self.documents = tokens, documents
        self.folder = parent.resolve() / f"{documents}-{tokens}"
        self.corpus = self.folder / "corpus.npz"
        self.folder.mkdir(parents=True, exist_ok=True)

    def make(self) -> Path:
        if not self.corpus.exists():
            unfinished = self.folder / "unfinished.npz"
            corpus.make_corpus(self.tokens, self.documents).save(unfinished)
            unfinished.replace(self.corpus)
        return self.corpus

    def written(self, runner: Runner, format: str) -> dict:
        """The `url`, `tokens` and `bytes` of the corpus in a format that `runner` writes."""
        folder, receipt = self.folder / format, self.folder / f"{format}.json"
        if not receipt.exists():
            say(f"Writing {folder}")
            result = runner.call(
                "write", name=format, corpus=self.make(), folder=folder, part=_PARTS.get(format)
            )
            receipt.write_text(json.dumps({key: result[key] for key in ("tokens", "bytes")}))
        return {"url": folder, **json.loads(receipt.read_text())}

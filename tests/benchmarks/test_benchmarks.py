import subprocess
import sys

import numpy as np
import pytest

from benchmarks import corpus, plain
from benchmarks.isolation import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_the_core_benchmark_runs_and_judges_every_target(tmp_path):
    sizes = ["--tokens", "200000", "--memory-tokens", "200000", "--repeats", "1"]
    command = [sys.executable, "-m", "benchmarks.core", *sizes, "--folder", tmp_path]
    printed = subprocess.run(
        command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    verdicts = [line for line in printed.splitlines() if line.endswith(("met |", "missed** |"))]
    assert len(verdicts) == 2 + 12 + 8 + 2 + 4  # write, read, training, codec, memory
    assert not list(tmp_path.iterdir())


def test_the_plain_loop_does_the_whole_work(tmp_path):
    documents = [np.array(ids, np.uint16) for ids in ([1, 2, 3], [4, 5, 6, 7, 8, 9], [10])]
    shards = plain.write(documents, tmp_path, shard_documents=2)
    first, last = plain.pack(plain.read_documents(shards), batch_size=2, seq_len=4)
    assert first["input_ids"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert first["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 3]]
    assert first["labels"].tolist() == [[-100, 2, 3, -100], [-100, 6, 7, 8]]
    assert last["input_ids"].tolist() == [[9, 10, 0, 0], [0, 0, 0, 0]]
    assert (last["labels"] == -100).all()


@pytest.mark.parametrize(("documents", "median"), corpus.MEDIAN_LENGTHS.items())
def test_the_corpus_has_the_stated_shape(documents, median):
    made = corpus.make_corpus(2_000_000, documents)
    assert len(made.tokens) == made.lengths.sum() == 2_000_000
    assert np.median(made.lengths) == pytest.approx(median, rel=0.1)
    counts = np.bincount(made.tokens)
    assert counts[0] / counts[9] == pytest.approx(10**1.05, rel=0.05)

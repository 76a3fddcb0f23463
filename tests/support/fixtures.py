import pytest

from tests.support import streams

_KINDS = ("concat", "best_fit", "mixture")


@pytest.fixture
def tiny_windows(monkeypatch):
    streams.shrink(monkeypatch)


@pytest.fixture
def corpus(tmp_path, tiny_windows):
    """About 300 rows of 32 tokens, in several shards, runs and windows."""
    documents = streams.random_documents(300)
    return streams.write(tmp_path / "corpus", documents, shard_size="16kB", eos_id=50_000)


@pytest.fixture(params=[f"{kind}{order}" for order in ("", "-2") for kind in _KINDS])
def setup(request, corpus, tmp_path):
    """A source and its options, for each kind of stream in each order."""
    import tokenstream as ts

    kind, _, order = request.param.partition("-")
    options = {"seq_len": 32, "order": int(order) if order else None}
    if kind != "mixture":
        return corpus, options | {"packing": kind}
    documents = streams.random_documents(25, seed=1, longest=30)
    masks = {key: [i % 2 for i in range(len(ids))] for key, ids in documents.items()}
    chat = streams.write(tmp_path / "chat", documents, masks)
    return ts.Mix([(corpus, 0.8), (chat, 0.2)]), options

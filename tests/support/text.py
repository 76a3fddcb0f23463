"""Reads written data sets with the standard library, and makes small tokenizers."""

import io
import json
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import zstandard

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|end|>"


def manifest(folder):
    return json.loads((Path(folder) / "tokenstream.json").read_text())


def samples(folder):
    """{key: arrays} in stored order."""
    found = {}
    for shard in manifest(folder)["shards"]:
        data = (Path(folder) / shard["name"]).read_bytes()
        if shard["name"].endswith(".zst"):
            data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            for member in tar:
                assert member.name[:-4] not in found
                found[member.name[:-4]] = dict(np.load(io.BytesIO(tar.extractfile(member).read())))
    return found


def from_bytes(ids):
    return b"".join(END.encode() if i == 256 else bytes([i]) for i in ids.tolist()).decode()


def texts(folder, decode=from_bytes):
    return [decode(sample["tokens"]) for sample in samples(folder).values()]


def learned(folder, decode=from_bytes):
    """For each sample, the text of each stretch that carries a loss."""
    result = []
    for sample in samples(folder).values():
        edges = np.flatnonzero(np.diff(sample["loss_mask"], prepend=0, append=0))
        result.append([decode(sample["tokens"][a:b]) for a, b in edges.reshape(-1, 2)])
    return result


def files(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def documents(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"text": f"{n} " + rng.bytes(rng.integers(1, 200)).hex()} for n in range(count)]


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]}


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(city, name="weather", number=0):
    function = {"name": name, "arguments": {"city": city}}
    return {"id": f"call{number:05d}", "type": "function", "function": function}


def result(content, number=0):
    return {"role": "tool", "content": content, "tool_call_id": f"call{number:05d}"}


@cache
def pretrained(name=CHAT_MODEL):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@cache
def sentencepiece_like():
    """Marks word starts with "▁" and puts <s> before every text, as Llama 2's does."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<a>", "<u>", "<eot>"],
        initial_alphabet=[chr(n) for n in range(10, 127)],
        show_progress=False,
    )
    tokenizer.train_from_iterator(["one two three four five"] * 5, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")

"""bf16 compression beside ZipNN and zstd, on layers that the profile never saw."""

import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import environment
from benchmarks.isolation import Runner
from benchmarks.report import Target, figure, hardware, print_table, print_targets, spread

# The measurements below run in two environments, and each has only its own codecs.
if sys.prefix == str(environment.PEERS_VENV):
    import zipnn
else:
    import zstandard

    from tokenstream import bf16
    from tokenstream.formats.bf16 import container
    from tokenstream.formats.bf16 import safetensors as bf16_safetensors
    from tokenstream.runtime.threads import usable_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN_LAYERS = (0, 6, 12, 18, 24)
TEST_LAYERS = (3, 9, 15, 21, 27)
FAST, PRETRAINED, ZIPNN, ZSTD = "tokenstream, fast", "tokenstream, pretrained", "ZipNN", "zstd 3"


def layers(model: bytes, numbers: tuple[int, ...]) -> bytes:
    header = model[: bf16_safetensors.header_end(model, len(model))]
    return b"".join(
        model[start:end]
        for name, (start, end) in bf16_safetensors.bf16_spans(header, len(model), MODEL).items()
        if (layer := re.search(r"\.layers\.(\d+)\.", name)) and int(layer[1]) in numbers
    )


def measure(codec: str, folder: str, threads: int) -> dict:
    data = Path(folder, "test.bf16").read_bytes()
    if codec == ZIPNN:
        coder = zipnn.ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=threads)
        compress, decompress = coder.compress, coder.decompress
    elif codec == ZSTD:
        compress = zstandard.ZstdCompressor(level=3, threads=threads if threads > 1 else 0).compress
        decompress = zstandard.decompress
    else:
        text = Path(folder, "profile.json").read_bytes()
        profile = container.Profile.from_json(text, "profile") if codec == PRETRAINED else None
        compress = partial(container.compress_bytes, profile=profile, threads=threads)
        decompress = partial(container.decompress_bytes, profile=profile, label="", threads=threads)

    for _ in range(2):  # The first round warms up.
        copy = bytearray(data)  # ZipNN rearranges its input in place.
        started = time.perf_counter()
        packed = compress(copy)
        compressed = time.perf_counter()
        restored = decompress(packed)
        finished = time.perf_counter()
        if bytes(restored) != data:
            raise AssertionError(f"{codec} did not restore its input")
    return {
        "ratio": len(packed) / len(data),
        "encode": len(data) / 1e6 / (compressed - started),
        "decode": len(data) / 1e6 / (finished - compressed),
    }


def main() -> None:
    from huggingface_hub import hf_hub_download

    parser = environment.parser(__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, usable_cores()}))
    options = parser.parse_args()

    model = Path(hf_hub_download(MODEL, "model.safetensors")).read_bytes()
    results = {(c, n): [] for n in options.threads for c in (FAST, PRETRAINED, ZIPNN, ZSTD)}
    with environment.scratch_folder(options.folder) as folder:
        (folder / "train.bf16").write_bytes(layers(model, TRAIN_LAYERS))
        size = (folder / "test.bf16").write_bytes(layers(model, TEST_LAYERS))
        training = bf16.train(folder / "train.bf16", folder / "profile.json")
        variables = environment.offline_variables(folder)
        with (
            Runner("benchmarks.bf16", folder) as ours,
            Runner("benchmarks.bf16", folder, environment.peers_python(), variables) as peers,
        ):
            for _ in range(options.repeats):
                for (codec, threads), runs in results.items():
                    runner = peers if codec == ZIPNN else ours
                    runs.append(runner.call("measure", codec=codec, folder=folder, threads=threads))

    def values(codec: str, threads: int, name: str) -> list[float]:
        return [run[name] for run in results[codec, threads]]

    print(
        f"{hardware()}. {figure(size / 1e6)} MB of {MODEL}: layers {TEST_LAYERS}, with a profile "
        f"of {training.profile_bytes:,} bytes from layers {TRAIN_LAYERS}."
    )
    print_table(
        "bf16, from memory to memory",
        ["Codec", "Threads", "Size", "Encode, MB/s", "Decode, MB/s"],
        (
            [
                *key,
                f"{runs[0]['ratio']:.4f}",
                *(spread(values(*key, n)) for n in ("encode", "decode")),
            ]
            for key, runs in results.items()
        ),
    )
    first = options.threads[0]
    print_targets(
        [
            Target("Pretrained size", values(PRETRAINED, first, "ratio")[0], at_most=0.662),
            Target("Fast size", values(FAST, first, "ratio")[0], at_most=0.685),
            *(
                Target(
                    f"Fast decoding over ZipNN's, threads: {threads}",
                    statistics.median(values(FAST, threads, "decode"))
                    / statistics.median(values(ZIPNN, threads, "decode")),
                    at_least=1,
                )
                for threads in options.threads
            ),
        ]
    )


if __name__ == "__main__":
    main()

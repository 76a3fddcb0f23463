"""Audio hours a second from flac tars, beside webdataset and Lhotse; then padding and memory.

python -m benchmarks.audio
"""

import gzip
import io
import json
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import soundfile

import tokenstream as ts
import tokenstream.readers.audio.dataset  # Loaded here, so that its time is not counted.
import tokenstream.readers.loader
from benchmarks import environment
from benchmarks.audio_peers import BATCH_SECONDS, RATE, time_epoch
from benchmarks.isolation import ROOT, Runner, cpu_seconds
from benchmarks.report import Target, figure, hardware, print_table, print_targets, ratios, spread
from tokenstream.audio.decode import decode
from tokenstream.plan.buckets import BucketPlan
from tokenstream.runtime.threads import usable_cores

_SHARDS = 8
_DISTINCT_CLIPS = 250
_MEMORY_CLIPS = (3_000, 30_000, 300_000)
_MEMORY_PROGRAM = """
import itertools, sys
import tokenstream as ts
loader = ts.DataLoader(ts.AudioDataset(manifest=sys.argv[1], tars=sys.argv[2], batch_seconds=300))
for _ in itertools.islice(loader, 80):
    pass
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def durations(count: int) -> np.ndarray:
    return np.clip(np.random.default_rng(0).lognormal(np.log(7), 0.6, count), 1, 30)


def speech_like(seconds: float, rng: np.random.Generator) -> bytes:
    """Noise with speech's falling spectrum and bursts, which flac halves as it does speech."""
    count = round(seconds * RATE)
    size = 1 << (count - 1).bit_length()
    slope = 1 + (np.fft.rfftfreq(size, 1 / RATE) / 500) ** 2
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=size)) / slope)[:count]
    bursts = 0.05 + np.sin(np.arange(count) * 9 / RATE) ** 2
    file = io.BytesIO()
    soundfile.write(file, 0.1 * bursts * noise / noise.std(), RATE, format="FLAC")
    return file.getvalue()


def write_set(folder: Path, clips: int) -> list[dict]:
    """Tars that all three read: Lhotse's Shar layout, with a NeMo manifest beside it."""
    rng, lines = np.random.default_rng(0), []
    seconds = np.round(durations(_DISTINCT_CLIPS) * RATE) / RATE
    files = [speech_like(length, rng) for length in seconds]
    folder.mkdir()
    for shard in range(_SHARDS):
        with (
            tarfile.open(folder / f"recording.{shard:06d}.tar", "w") as tar,
            gzip.open(folder / f"cuts.{shard:06d}.jsonl.gz", "wt") as cuts,
        ):
            for number in range(shard, clips, _SHARDS):
                key, which, text = f"clip{number}", rng.integers(len(files)), "some words " * 10
                span = {"id": key, "duration": seconds[which]}
                recording = span | {
                    "sources": [{"type": "shar", "channels": [0], "source": ""}],
                    "sampling_rate": RATE,
                    "num_samples": round(seconds[which] * RATE),
                }
                for name, data in (
                    ("flac", files[which]),
                    ("json", json.dumps(recording).encode()),
                ):
                    member = tarfile.TarInfo(f"{key}.{name}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
                cut = span | {"start": 0, "channel": 0}
                said = [cut | {"recording_id": key, "text": text}]
                print(json.dumps(cut | {"supervisions": said, "type": "MonoCut"}), file=cuts)
                line = {"audio_filepath": f"{key}.flac", "duration": seconds[which], "text": text}
                lines.append(line | {"shard_id": shard})
    write_manifest(folder.parent / "manifest.json", lines)
    return lines


def write_manifest(path: Path, lines: list[dict]) -> Path:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def read_tokenstream(folder: str, workers: int) -> dict:
    def batches():
        manifest = Path(folder).parent / "manifest.json"
        data = ts.AudioDataset(manifest=manifest, tars=folder, batch_seconds=BATCH_SECONDS)
        return ts.DataLoader(data, num_workers=workers)

    return time_epoch(batches)


def decode_alone(folder: str, workers: int) -> dict:
    """The limit: a process for each core, decoding files that are in memory already."""
    manifest = (Path(folder).parent / "manifest.json").read_text().splitlines()
    seconds_of = {line["audio_filepath"]: line["duration"] for line in map(json.loads, manifest)}
    files = []
    for path in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(path) as tar:
            files += [
                (tar.extractfile(m).read(), seconds_of[m.name]) for m in tar if m.name in seconds_of
            ]
    context = multiprocessing.get_context("fork")
    taken, samples = context.Value("q"), context.Value("q")

    def work() -> None:
        count = 0
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(files):
                break
            data, duration = files[number]
            count += len(decode(data, RATE, 0, duration))
        with samples.get_lock():
            samples.value += count

    cpu, started = cpu_seconds(), time.perf_counter()
    processes = [context.Process(target=work) for _ in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "cpu_seconds": cpu_seconds() - cpu, "samples": samples.value}


def lhotse_python() -> Path:
    """The Python that has the audio peers. They are installed on first use."""
    venv, requirements = ROOT / ".venv-lhotse", ROOT / "benchmarks/lhotse-requirements.txt"
    python, installed = venv / "bin/python", venv / ".installed"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pip = [python, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt"]
        for wanted in (["torch"], ["-r", requirements]):
            subprocess.run([*pip, *wanted], check=True, stdout=sys.stderr)
        installed.write_text(requirements.read_text())
    return python


def measure_speed(scratch: Path, variables: dict, samples: int, options: Namespace) -> list[Target]:
    cores, folder = usable_cores(), scratch / "shar"
    with ExitStack() as stack:
        own = stack.enter_context(Runner("benchmarks.audio", scratch, environment=variables))
        cases = [
            ("decoding alone", own, "decode_alone", cores),
            ("tokenstream", own, "read_tokenstream", 0),
        ]
        if "peers" in options.only:
            runner = Runner("benchmarks.audio_peers", scratch, lhotse_python(), variables)
            peers = stack.enter_context(runner)
            cases += [
                ("tokenstream", own, "read_tokenstream", cores),
                ("webdataset with soundfile", peers, "read_webdataset", 0),
                ("webdataset with soundfile", peers, "read_webdataset", cores),
                ("Lhotse", peers, "read_lhotse", 0),
                ("Lhotse", peers, "read_lhotse", cores),
            ]
        cold = own.call("read_tokenstream", folder=folder, workers=0)
        runs = [[] for _ in cases]
        for _ in range(options.repeats):  # In turns, so that a slow spell hits them all.
            for (name, runner, function, workers), results in zip(cases, runs, strict=True):
                results.append(runner.call(function, folder=folder, workers=workers))
                if results[-1]["samples"] != samples:
                    raise SystemExit(f"{name} gave {results[-1]['samples']} of {samples} samples")

    hours, rows, best = samples / RATE / 3600, [], {}
    for (name, _, _, workers), results in zip(cases, runs, strict=True):
        speeds = [hours / result["seconds"] for result in results]
        best[name] = max(best.get(name, 0), statistics.median(speeds))
        cpu, first, padding = (
            statistics.median(result.get(key, 0) for result in results)
            for key in ("cpu_seconds", "first_seconds", "padding")
        )
        batches = [figure(first), f"{padding:.1%}"] if first else ["", ""]
        rows.append([name, workers, spread(speeds), figure(cpu), *batches])
    print_table(
        f"One shuffled epoch of {hours:.1f} hours of 16 kHz flac, in batches of {BATCH_SECONDS} s",
        ["Loader", "Workers", "Audio hours a second", "CPU seconds", "First batch, s", "Padding"],
        rows,
    )
    print(f"\nWith an empty cache, the first batch took {cold['first_seconds']:.1f} s.")
    if "peers" in options.only:
        peer = max(best["Lhotse"], best["webdataset with soundfile"])
        print(f"tokenstream is {best['tokenstream'] / peer:.2f} times the faster peer.")
    alone, ours = runs[:2]
    return [
        Target(name, ratios([r[clock] for r in alone], [r[clock] for r in ours]), at_least=0.9)
        for name, clock in (
            ("Share of decoding alone", "seconds"),
            ("Share of decoding alone, for each CPU second", "cpu_seconds"),
        )
    ]


def measure_padding() -> list[Target]:
    lengths, budget = np.round(durations(30_000) * RATE).astype(np.int64), BATCH_SECONDS * RATE
    plan = BucketPlan([lengths], budget)
    epoch = plan.epoch(0, seed=0)
    batches = [lengths[epoch.batch(row)[0]] for row in range(len(plan))]
    padded = sum(len(batch) * batch.max() for batch in batches)
    return [
        Target("Padding on 30,000 clips, %", 100 * (1 - lengths.sum() / padded), at_most=3),
        Target("Budget filled, %", 100 * lengths.sum() / (len(plan) * budget), at_least=93),
    ]


def measure_memory(scratch: Path, variables: dict, lines: list[dict]) -> list[Target]:
    rows, peaks = [], []
    for count in _MEMORY_CLIPS:
        many = [lines[number % len(lines)] for number in range(count)]
        manifest = write_manifest(scratch / f"{count}.json", many)
        command = [sys.executable, "-c", _MEMORY_PROGRAM, manifest, scratch / "shar"]
        peaks.append(int(subprocess.check_output(command, env=variables)) * 1024 / 1e6)
        hours = sum(line["duration"] for line in many) / 3600
        rows.append([f"{count:,}", figure(hours), figure(peaks[-1])])
    print_table(
        "Peak memory of a process, torch included, that reads a new manifest and 80 batches",
        ["Clips (lines that share files)", "Hours", "MB"],
        rows,
    )
    return [Target("Peak memory, MB", max(peaks), at_most=1000)]


def main() -> None:
    parser = environment.parser(__doc__.partition("\n")[0])
    parser.add_argument("--clips", type=environment.count, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    parts = ["speed", "peers", "padding", "memory"]
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=parts, help="a subset; only peers needs Lhotse"
    )
    options = parser.parse_args()
    print(hardware())
    with environment.scratch_folder(options.folder) as scratch:
        variables = environment.offline_variables(scratch)
        variables["TOKENSTREAM_CACHE"] = str(scratch / "cache")
        lines = write_set(scratch / "shar", options.clips)
        samples = sum(round(line["duration"] * RATE) for line in lines)
        targets = []
        if {"speed", "peers"} & set(options.only):
            targets += measure_speed(scratch, variables, samples, options)
        if "padding" in options.only:
            targets += measure_padding()
        if "memory" in options.only:
            targets += measure_memory(scratch, variables, lines)
        print_targets(targets)


if __name__ == "__main__":
    main()

"""The same documents in each kind of pretokenized file, from its own library where one installs."""

import csv
import gzip
import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

import tokenstream as ts
from tests.support import streams
from tokenstream.catalog.containers import pieces
from tokenstream.catalog.pretokenized import boundaries, views
from tokenstream.formats.tokens import builder

END = 60_000


class Written(NamedTuple):
    url: object
    options: dict
    documents: list  # as they are stored, with any delimiter
    has_masks: bool = False

    def source(self, **more):
        return ts.Source(more.pop("url", self.url), **self.options | more)


def shrink(monkeypatch, *, in_ranges):
    """Tiny blocks and runs. `in_ranges` reads even a small source as a large one is."""
    streams.shrink(monkeypatch, run=1500)
    monkeypatch.setattr(builder, "BLOCK_SIZE", 512)
    monkeypatch.setattr(builder, "BLOCKS_IN_A_RUN", 4)
    monkeypatch.setattr(boundaries, "_PAGE", 16)
    monkeypatch.setattr(boundaries, "_SCANNED_AT_ONCE", 50)
    monkeypatch.setattr(pieces, "_LOOK_BACK", 8)
    if in_ranges:
        monkeypatch.setattr(views, "FEW_TOKENS", 0)


def documents(count=150, seed=0, first=1, longest=40):
    """No id comes twice. Some documents are empty."""
    lengths = np.random.default_rng(seed).integers(0, longest, count)
    lengths[[0, count // 2]] = 0
    ends = first + np.cumsum(lengths)
    return [list(range(end - length, end)) for end, length in zip(ends, lengths, strict=True)]


def is_target(token):
    return token % 3 != 0


def flat(documents, dtype="u2"):
    return np.array([token for document in documents for token in document], dtype)


def labels(document):
    return [token if is_target(token) else -100 for token in document]


def ended(documents):
    return [[*document, END] for document in documents]


def halves(documents):
    return documents[: len(documents) // 2], documents[len(documents) // 2 :]


def write_megatron(prefix, documents, dtype="<u2", *, sentence=None, modes=False):
    """With `sentence`, documents are cut in sequences of that length, and empty ones have none."""
    cut = (
        [[d[at : at + sentence] for at in range(0, len(d), sentence)] for d in documents]
        if sentence
        else [[d] for d in documents]
    )
    lengths = np.array([len(sequence) for own in cut for sequence in own], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    edges = np.cumsum([0, *map(len, cut)], dtype="<i8")
    code = {"<u2": 8, "<i4": 4, "<i8": 5}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(edges))
    arrays = lengths, starts, edges, np.zeros(len(lengths) * modes, "i1")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_name(prefix.name + ".idx").write_bytes(header + b"".join(map(bytes, arrays)))
    flat(documents, dtype).tofile(prefix.with_name(prefix.name + ".bin"))
    return prefix


def write_llmc(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:4] = magic, version, len(tokens), np.dtype(dtype).itemsize * (magic == 278895051)
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())


def write_dolma(stem, documents, dtype="<u4", spare=0):
    np.append(flat(documents, dtype), np.zeros(spare, dtype)).tofile(f"{stem}.npy")
    ends = np.cumsum([len(document) for document in documents]).tolist()
    with gzip.open(f"{stem}.csv.gz", "wt", newline="") as file:
        for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            csv.writer(file).writerow([start, end, f'a "b",\n{number}', "in.jsonl.gz", number])


def megatron(folder, documents):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    file = MegatronTokenizedFile(str(folder), "pile_text_document")
    for document in documents:
        file.write(document)
    file.close()
    return Written(folder / "pile_text_document", {}, documents)


def megatron_sentences(folder, documents):
    for number, half in enumerate(halves(documents)):
        write_megatron(folder / f"{number}_sentence", half, "<i4", sentence=7, modes=bool(number))
    return Written(folder, {}, documents)


def neox(folder, documents):
    write_megatron(folder / "chat_text_document", documents, "<i4")
    write_megatron(folder / "chat_text_label_document", list(map(labels, documents)), "<i4")
    return Written(folder, {}, documents, has_masks=True)


def llmc(folder, documents, **header):
    """Its second file lies wholly inside one document."""
    begun = [[END, *document] for document in documents]
    tokens = flat(begun)
    inside = next(at for at in range(900, len(tokens)) if END not in tokens[at - 1 : at + 9])
    for number, part in enumerate(np.split(tokens, [inside, inside + 4, inside + 1001]), 8):
        write_llmc(folder / f"fineweb_train_{number:06d}.bin", part, **header)
    return Written(folder, {"delimiter_id": END}, begun)


def llmc_llama(folder, documents):
    return llmc(folder, documents, magic=20240801, version=7, dtype="<u4")


def automodel(folder, documents):
    (folder / "fineweb_train_000008.bos.idx").write_bytes(bytes(4))
    return llmc(folder, documents, magic=278895051, dtype="<u4")


def nanogpt(folder, documents):
    flat(ended(documents)).tofile(folder / "train.bin")
    return Written(folder / "train.bin", {"dtype": "uint16", "delimiter_id": END}, ended(documents))


def real_npy(folder, documents):
    np.save(folder / "tokens.npy", flat(ended(documents), ">i4"))
    return Written(folder, {"delimiter_id": END}, ended(documents))


def dolma(folder, documents):
    for number, half in enumerate(halves(ended(documents))):
        write_dolma(folder / f"part-0-{number:05d}", half)
    return Written(folder, {}, ended(documents))


def dolma_unclosed(folder, documents):
    for number, half in enumerate(halves(ended(documents))):
        write_dolma(folder / f"part-0-{number:05d}", half, spare=999 * number)
    return Written(folder, {"dtype": "uint32", "delimiter_id": END}, ended(documents))


def olmo_masks(folder, documents):
    for number, half in enumerate(halves(ended(documents))):
        flat(half, "u4").tofile(folder / f"token_ids_part_{number:04d}.npy")
        is_target(flat(half)).tofile(folder / f"masks_{number:04d}.npy")
    options = {"dtype": np.uint32, "delimiter_id": END, "mask_url": folder / "masks_*.npy"}
    return Written(folder, options, ended(documents), has_masks=True)


def datatrove(folder, documents):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    for number, half in enumerate(halves(documents)):
        file = TokenizedFile(
            str(folder),
            f"{number:05d}_shuffled.ds",
            save_loss_metadata=True,
            save_final_metadata=bool(number),
            token_size=4,
        )
        for document in half:
            file.write(document, is_target(np.array(document)))
        file.close()
    return Written(folder, {}, documents, has_masks=True)


def saved_dataset(folder, documents):
    import datasets

    columns = {"input_ids": documents, "labels": list(map(labels, documents))}
    columns["language"] = ["hi" if number % 2 else "en" for number in range(len(documents))]
    data = datasets.Dataset.from_dict(columns)
    data.save_to_disk(folder, num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: row)  # It leaves a copy in the folder.
    return Written(folder, {}, documents, has_masks=True)


def padded_arrow(folder, documents):
    """Padded on either side, in several record batches."""

    def padded(values, number):
        pad = [0] * (40 - len(values))
        return values + pad if number % 2 else pad + values

    fixed = pa.list_(pa.uint16(), 40)
    columns = {
        "input_ids": documents,
        "attention_mask": [[1] * len(document) for document in documents],
        "completion_mask": [[int(is_target(t)) for t in document] for document in documents],
    }
    table = pa.table(
        {
            name: pa.array([padded(row, n) for n, row in enumerate(rows)], fixed)
            for name, rows in columns.items()
        }
    )
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=23)
    return Written(folder / "a.arrow", {}, documents, has_masks=True)


def feather(folder, documents):
    masks = [[is_target(token) for token in document] for document in documents]
    table = pa.table({"tokens": documents, "assistant_masks": masks})
    pyarrow.feather.write_feather(table, folder / "a.feather", compression="lz4", chunksize=40)
    return Written(folder, {}, documents, has_masks=True)


def parquet(folder, documents):
    for number, half in enumerate(halves(documents)):
        ids = pa.array(half, pa.large_list(pa.int32()))
        table = pa.table({"input_ids": ids, "labels": list(map(labels, half))})
        pyarrow.parquet.write_table(
            table, folder / f"{number}.parquet", row_group_size=7 + 50 * number
        )
    return Written(folder / "*.parquet", {}, documents, has_masks=True)


def packed_parquet(folder, documents):
    rows = [documents[at : at + 4] for at in range(0, len(documents), 4)]
    columns = {
        "input_ids": [flat(row).tolist() for row in rows],
        "seq_lengths": [list(map(len, row)) for row in rows],
    }
    pyarrow.parquet.write_table(pa.table(columns), folder / "a.parquet", row_group_size=9)
    return Written(folder, {}, documents)


FLAT = (
    *(megatron, megatron_sentences, neox, llmc, llmc_llama, automodel, nanogpt, real_npy),
    *(dolma, dolma_unclosed, olmo_masks, datatrove),
)
TABLES = (saved_dataset, padded_arrow, feather, parquet, packed_parquet)


def segments(source, world_size=1, **options):
    """The (key, ids, labels) of every piece of a document that the ranks get in one pass."""
    options = {"seq_len": 48, "batch_size": 2} | options
    return [
        segment
        for rank in range(world_size)
        for batch in ts.PackedDataset(source, rank=rank, world_size=world_size, **options)
        for row in streams.segments_of(batch)
        for segment in row
        if segment[0] is not None
    ]

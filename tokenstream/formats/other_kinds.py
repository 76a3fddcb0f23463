"""Files that people give in place of a shard: what each is, and what to do with it."""

import re

from tokenstream.errors import DataError, damaged

PICKLE_REMEDY = (
    "Pickles are never loaded: load it yourself, and write its arrays with tokenstream.ShardWriter."
)

_TOKENIZE = "To make shards from its text, run `tokenstream write`."
_REWRITE = "Read it with its own library, and write the data with tokenstream.ShardWriter."
_BARE = f"If it is bare token ids, give PackedDataset a Source(..., dtype=...). {_REWRITE}"
_OWN_READERS = "If it holds token ids, read it with PackedDataset."
_DOWNLOAD = "A server may have sent it in place of the file: check the URL and your access to it."
_TEXT_START = rb"(\xef\xbb\xbf)?\s*"

# How each kind starts, as a regular expression. The first that matches holds.
_KINDS = (
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
    (rb"(\.\./)*(\.git)?/annex/objects/", "a git-annex pointer", "Fetch it with `git annex get`."),
    (rb"PAR1", "a Parquet file", f"{_OWN_READERS} {_TOKENIZE}"),
    (rb"ARROW1|\xff\xff\xff\xff..\0\0.\0\0\0", "an Arrow file", f"{_OWN_READERS} {_TOKENIZE}"),
    (rb"MMIDIDX\0|TNTIDX\0", "the index of a Megatron data set", "Use PackedDataset."),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file", _REWRITE),
    (rb"\x89HDF\r\n", "an HDF5 file", _REWRITE),
    (rb"SQLite format 3\0", "an SQLite database", _REWRITE),
    (rb"Obj\x01", "an Avro file", _REWRITE),
    (rb"GGUF", "a GGUF model", "Give the data's shards."),
    (rb"\x80[\x02-\x05][\x8a\x95c(}\]]", "a pickle", PICKLE_REMEDY),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", "Repack it as .tar, .tar.zst or .tar.gz."),
    (rb"\x93NUMPY", "a compressed npy array", "Decompress it, or put it in a tar."),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|PK\x03\x04", "compressed twice", "Decompress it once."),
    (rb"TSBF", "a bf16 container", "Open it with `tokenstream bf16 decompress`."),
    (rb"TSINDEX\0", "the index of a shard", "Give the folder that holds tokenstream.json."),
    (
        rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]",
        "an audio file",
        "List it in a NeMo manifest, or put it in a tar beside its transcript.",
    ),
    (rb"\x89PNG|\xff\xd8\xff|%PDF-|....ftyp", "an image, a video or a PDF", "Put it in a tar."),
    (_TEXT_START + rb"(?i:<!doctype html|<html)", "an HTML page", _DOWNLOAD),
    (_TEXT_START + rb"(<\?xml|<Error>)", "an XML document", _DOWNLOAD),
    (_TEXT_START + rb'(\{\s*"|\[\s*[\[{"\d])[^\0]*\Z', "JSON", _TOKENIZE),
    (rb"\xff\xfe.\0|\xfe\xff\0|[^\0-\x08\x0e-\x1a]+\Z", "text", _TOKENIZE),
)
# Starts that are too long for a file of bare ids to have by chance.
_SURELY_NO_IDS = re.compile(
    rb"version https://git-lfs|(\.\./)*(\.git)?/annex/|\x28\xb5\x2f\xfd|\x1f\x8b\x08|PK\x03\x04"
    rb"|\x89HDF|MMIDIDX|TSINDEX|.{4}\0{4}\{\"|\s*(?i:<!doctype html|<html|<\?xml)",
    re.DOTALL,
)
_SHARD_ENDING = re.compile(r"\.(tar|tgz|tzst|npy|npz)\b", re.IGNORECASE)


def refuse_other_kind(head: bytes, label: str) -> None:
    """Raise if a file that has no tar header at its start, `head`, is plainly something else."""
    if b"ustar" in head[250:270]:
        return
    name = label.partition("?")[0].rpartition("/")[2]
    should_be_shard = "." not in name or bool(_SHARD_ENDING.search(name))
    for start, kind, remedy in _KINDS:
        if re.match(start, head, re.DOTALL):
            cause = f"{label} is {kind}, not a shard"
            # Under a shard's name it stands for a shard that is lost, which readers may skip.
            raise damaged(cause, remedy) if should_be_shard else DataError(f"{cause}. {remedy}")
    if name.endswith(".npy"):
        raise damaged(
            f"{label} has no npy header",
            "If it is bare token ids, as Dolma's are, give PackedDataset a Source(..., dtype=...), "
            "or restore its .csv.gz. Else it is damaged: restore it from a copy.",
        )
    if not should_be_shard:
        raise DataError(f"{label} is not a shard: a tar, an npz or an npy file. {_BARE}")


def refuse_as_bare_ids(head: bytes, label: str) -> None:
    """Raise if a file that starts with `head` is plainly not an array with no header."""
    if _SURELY_NO_IDS.match(head):
        known = ((k, r) for start, k, r in _KINDS if re.match(start, head, re.DOTALL))
        kind, remedy = next(known, ("a file of another kind", "Check the URL, or restore it."))
        kind = kind.replace("compressed twice", "compressed")
        raise damaged(f"{label} is {kind}, not an array of token ids", remedy)

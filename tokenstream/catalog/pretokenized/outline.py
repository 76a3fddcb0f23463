"""A flat file as fixed ranges, which takes no scan. Saved positions depend on their sizes."""

from tokenstream.catalog.listing import Shard, pretokenized_shard
from tokenstream.catalog.pretokenized.layout import PretokenizedFile
from tokenstream.formats.index.manifest import RunColumns, ShardEntry
from tokenstream.formats.tokens import builder
from tokenstream.storage import urls


def tokens_in_a_block(file: PretokenizedFile) -> int:
    return builder.BLOCK_SIZE // file.dtypes[0].itemsize


def run_range(file: PretokenizedFile, number: int) -> range:
    """A run's tokens, in steps of a block."""
    step = tokens_in_a_block(file)
    size = step * builder.BLOCKS_IN_A_RUN
    return range(number * size, min((number + 1) * size, file.tokens), step)


def outline(file: PretokenizedFile, indexed: Shard | None = None) -> Shard:
    """Each block counts as a sample. It keeps the checksums of `indexed`, if that has any."""
    step = tokens_in_a_block(file)
    full, rest = divmod(file.tokens, step * builder.BLOCKS_IN_A_RUN)

    def column(each: int, last: int) -> list[int]:
        return [each] * full + [last] * bool(rest)

    size = step * builder.BLOCKS_IN_A_RUN
    samples = column(builder.BLOCKS_IN_A_RUN, -(-rest // step))
    sizes = column(size * file.bytes_per_token, rest * file.bytes_per_token)
    entry = ShardEntry(
        name=urls.name(file.url),
        size=file.size,
        container="pieces",
        index=indexed.entry["index"] if indexed else file.identity,
        layout="",
        version=file.version,
        runs=RunColumns(
            size=sizes,
            checksum=[file.identity] * len(sizes),
            samples=samples,
            payload=sizes,
            table_size=[],
            table_at=[],
        ),
        fields=file.summaries(sum(samples), column(size, rest)),
        pretokenized=file.stored(),
    )
    if indexed and "sums_at" in indexed.entry:
        entry["sums_at"] = indexed.entry["sums_at"]
    return pretokenized_shard(file, entry, indexed.index_file if indexed else b"", {})

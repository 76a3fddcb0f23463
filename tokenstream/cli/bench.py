"""`tokenstream bench`"""

import time
from typing import Annotated, Any

import typer

from tokenstream import kernels
from tokenstream.arguments import format_size
from tokenstream.cli.options import (
    DelimiterFirst,
    DelimiterId,
    Dtype,
    Field,
    MaskField,
    MaskUrl,
    Quiet,
    StorageOptions,
    storage_options,
    token_options,
)
from tokenstream.runtime.progress import progress_bar


def bench(
    url: Annotated[str, typer.Argument(help="A data set, folder, shard or pattern.")],
    seq_len: Annotated[int, typer.Option(min=1, help="Tokens in a row.")] = 4096,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a batch.")] = 8,
    packing: Annotated[str, typer.Option(help="auto, concat, best_fit or prepacked.")] = "auto",
    overlong: Annotated[str, typer.Option(help="auto, split, truncate, drop or error.")] = "auto",
    field: Field = None,
    mask_field: MaskField = "loss_mask",
    dtype: Dtype = None,
    delimiter_id: DelimiterId = None,
    delimiter_first: DelimiterFirst = False,
    mask_url: MaskUrl = None,
    num_workers: Annotated[int, typer.Option(min=0, help="DataLoader worker processes.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after this long, at most.")] = 30,
    quiet: Quiet = False,
    options: StorageOptions = None,
) -> None:
    """Stream packed batches for up to an epoch, and print the speed."""
    from tokenstream import DataLoader, PackedDataset, Source

    began = time.perf_counter()
    policies: dict[str, Any] = {"packing": packing, "overlong": overlong}
    reading = token_options(field, mask_field, dtype, delimiter_id, delimiter_first, mask_url)
    source = Source(url, **reading, storage_options=storage_options(options))
    loader = DataLoader(
        PackedDataset(source, seq_len=seq_len, batch_size=batch_size, **policies),
        num_workers=num_workers,
    )
    first, shown = None, 0.0
    with progress_bar("Reading", 1.0, show=not quiet) as advance:
        for step, _ in enumerate(loader, 1):
            elapsed = time.perf_counter() - began
            first = first or elapsed
            if elapsed - first >= seconds:
                break
            if (done := max(step / len(loader), (elapsed - first) / seconds)) > shown + 0.005:
                advance(done - shown)
                shown = done
    stats, elapsed = loader.stats(), time.perf_counter() - began
    print(f"speed        {stats['tokens'] / elapsed:,.0f} tokens/s")
    print(f"padding      {stats['padding']:.2%}")
    print(f"first batch  {first:.3f} s")
    print(
        f"read         {stats['tokens']:,.0f} tokens in {stats['batches']:,.0f} of {len(loader):,} "
        f"batches, from {format_size(stats['bytes_fetched'])}, in {elapsed:.2f} s"
    )
    print(f"kernels      {'compiled' if kernels.ARE_COMPILED else 'NumPy, which is slower'}")

"""Where the bf16 tensors lie in a safetensors file: a length, a JSON header, then the data."""

import json

from tokenstream.errors import DamagedError

PREFIX_SIZE = 8
_MAX_HEADER_SIZE = 100_000_000  # The format's own limit.


def header_end(start: bytes, file_size: int) -> int | None:
    """Where the header ends, if a file that begins with `start` looks like safetensors."""
    size = int.from_bytes(start[:PREFIX_SIZE], "little")
    fits = 2 <= size <= min(_MAX_HEADER_SIZE, file_size - PREFIX_SIZE)
    return PREFIX_SIZE + size if fits and start[PREFIX_SIZE : PREFIX_SIZE + 1] == b"{" else None


def bf16_spans(header: bytes, file_size: int, label: str) -> dict[str, tuple[int, int]]:
    """Each bf16 tensor's start and end in the file. `header` is the file up to `header_end`."""
    try:
        tensors = json.loads(header[PREFIX_SIZE:])
    except (ValueError, RecursionError):
        tensors = None
    if not isinstance(tensors, dict):
        raise damaged(label, "its header is not a JSON object")
    spans = {}
    for name, tensor in tensors.items():
        if name == "__metadata__":
            continue
        match tensor:
            case {"dtype": str(dtype), "data_offsets": [int(start), int(end)]} if 0 <= start <= end:
                if len(header) + end > file_size:
                    raise damaged(label, f"it is cut short in the tensor {name!r}")
                if dtype == "BF16":
                    spans[name] = (len(header) + start, len(header) + end)
            case _:
                raise damaged(label, f"the tensor {name!r} has no valid dtype and offsets")
    return spans


def damaged(label: str, cause: str) -> DamagedError:
    return DamagedError(
        f"The safetensors file {label} is damaged: {cause}. Fetch it again, or leave it out."
    )

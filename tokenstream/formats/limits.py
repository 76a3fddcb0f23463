"""Size limits, far above real use, that keep a damaged length from exhausting memory."""

import os
from collections.abc import Callable
from typing import NamedTuple

from tokenstream.arguments import format_size, parse_size
from tokenstream.errors import DamagedError

SURELY_SMALL = 1 << 20  # Up to here, writers spare themselves the look at a variable.


class Limit(NamedTuple):
    variable: str
    default: int
    in_words: Callable[[int], str] = format_size

    def value(self) -> int:
        text = os.environ.get(self.variable)
        return parse_size(text, self.variable) if text else self.default

    def check(self, size: int, what: str) -> None:
        if size > self.value():
            found, limit = self.in_words(min(size, 1 << 64)), self.in_words(self.value())
            excess = "more than" if found == limit else f"{found}, over"
            raise DamagedError(
                f"{what} takes {excess} the limit of {limit}. "
                f"If that size is right, raise the limit with the variable {self.variable}."
            )


MEMBER = Limit("TOKENSTREAM_MAX_MEMBER_SIZE", 1_000_000_000)
BLOCK = Limit("TOKENSTREAM_MAX_BLOCK_SIZE", 2_000_000_000)
RUN = Limit("TOKENSTREAM_MAX_RUN_SIZE", 16_000_000_000)
HEADER = Limit("TOKENSTREAM_MAX_HEADER_SIZE", 1_000_000)
INDEX = Limit("TOKENSTREAM_MAX_INDEX_SIZE", 1_000_000_000)
PADDING = Limit("TOKENSTREAM_MAX_PADDING_SIZE", 100_000_000)
# An array with no values has no bytes to bound its shape, yet each row may become a document.
EMPTY_ROWS = Limit("TOKENSTREAM_MAX_EMPTY_ROWS", 1_000_000, "{:,} rows".format)

"""Size limits, far above real use, that keep a damaged length from exhausting memory."""

import os
from typing import NamedTuple

from tokenstream.arguments import format_size, parse_size
from tokenstream.errors import DamagedError


class Limit(NamedTuple):
    variable: str
    default: int

    def value(self) -> int:
        text = os.environ.get(self.variable)
        return parse_size(text, self.variable) if text else self.default

    def check(self, size: int, what: str) -> None:
        if size > self.value():
            raise DamagedError(
                f"{what} takes {format_size(size)}, over the limit of {format_size(self.value())}. "
                f"If that size is right, raise the limit with the variable {self.variable}."
            )


MEMBER = Limit("TOKENSTREAM_MAX_MEMBER_SIZE", 1_000_000_000)
BLOCK = Limit("TOKENSTREAM_MAX_BLOCK_SIZE", 2_000_000_000)
HEADER = Limit("TOKENSTREAM_MAX_HEADER_SIZE", 1_000_000)
INDEX = Limit("TOKENSTREAM_MAX_INDEX_SIZE", 1_000_000_000)

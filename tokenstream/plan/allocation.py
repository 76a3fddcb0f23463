"""How many lanes each source gets in order 2. Saved positions depend on it.

More lanes mix better, and let more ranks read without overlap. But each holds a window in memory,
and decodes a window that its neighbour decodes too.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from tokenstream.plan import strata

DEFAULT_LANES = 1536  # Most cluster sizes divide it: powers of two, and 24, 48 and 96.

_WINDOWS_IN_MEMORY = 2208
_WINDOWS_FOR_EACH_SOURCE = 16  # where that is more in all
# In a mixture the lanes drift about 3 rows apart. That must be little against a pass, also when a
# run goes on with rows of twice the length.
_FEWEST_ROWS_IN_A_LANE = 200


class Demand(NamedTuple):
    share: float
    rows: int
    memory: int  # of the whole source, in bytes
    window: int  # bytes that one lane holds
    most_lanes: int


def lane_counts(lanes: int) -> list[int]:
    """The divisors of `lanes` that a source may get: 1, 2, 4 ... 64, 96, 192 ... 1536."""
    counts = {lanes, *(1 << power for power in range(7) if lanes % (1 << power) == 0)}
    while lanes % 2 == 0 and (lanes := lanes // 2) > 64:
        counts.add(lanes)
    return sorted(counts)


def allocate_lanes(demands: Sequence[Demand], lanes: int) -> list[int]:
    """Hands out memory step by step, each time where it spares the most overlap between ranks.

    So a source's lanes go with the square root of its share, which also leaves a small source
    enough of them for a larger share later.
    """
    windows = _WINDOWS_IN_MEMORY * max(lanes, DEFAULT_LANES) // DEFAULT_LANES
    windows = max(windows, _WINDOWS_FOR_EACH_SOURCE * len(demands))
    room = windows * strata.WINDOW_SIZE - sum(demand.window for demand in demands)
    counts = lane_counts(lanes)
    steps = [0] * len(demands)
    waiting: list[tuple[float, int]] = []

    def offer_next_step(number: int) -> None:
        demand, step = demands[number], steps[number]
        if step + 1 < len(counts) and _can_fill(demand, counts[step + 1]):
            gain = demand.share / (counts[step] * counts[step + 1] * demand.window)
            heapq.heappush(waiting, (-gain, number))

    for number in range(len(demands)):
        offer_next_step(number)
    while waiting:
        _, number = heapq.heappop(waiting)
        cost = (counts[steps[number] + 1] - counts[steps[number]]) * demands[number].window
        if cost <= room:
            room -= cost
            steps[number] += 1
            offer_next_step(number)
    return [counts[step] for step in steps]


def _can_fill(demand: Demand, lanes: int) -> bool:
    """The first lanes are worth a lot of decoding twice, and the last ones little."""
    windows_in_a_lane = 1.5 if lanes <= 64 else 2.5 if lanes <= 768 else 8
    return (
        lanes <= demand.most_lanes
        and lanes * _FEWEST_ROWS_IN_A_LANE <= demand.rows
        and lanes * windows_in_a_lane * demand.window <= demand.memory
    )

"""What a cell's samples so far say, and so whether it needs more."""

import math
import statistics

from .cells import PARITY, Side

Speeds = dict[Side, list[float]]

# Standard deviations, as shares of a speed.
UNKNOWN_SPREAD = 0.3  # of samples that are too few to show theirs
START_SPREAD = 0.02  # between two starts of one side, whose memory lies elsewhere each time
MEDIAN_COST = 1.25  # a median's standard error, against a mean's


def best_stock(speeds: Speeds) -> list[float]:
    return max((found for side, found in speeds.items() if side.kind == "stock"), key=statistics.median, default=[])


def is_outrun(side: Side, speeds: Speeds) -> bool:
    return max(speeds.get(side, [math.inf])) < statistics.median(best_stock(speeds) or [0]) / 3


def standard_error(samples: list[float], starts: int) -> float:
    spread = statistics.stdev(map(math.log, samples)) if len(samples) > 2 else UNKNOWN_SPREAD
    return math.hypot(MEDIAN_COST * spread / math.sqrt(len(samples)), START_SPREAD / math.sqrt(starts))


def is_undecided(speeds: Speeds, starts: int) -> bool:
    """Whether a side of skua lies within two standard errors of PARITY, above it or below."""
    best = best_stock(speeds)
    return any(abs(math.log(statistics.median(found) / statistics.median(best) / PARITY))
               < 2 * math.hypot(standard_error(found, starts), standard_error(best, starts))
               for side, found in speeds.items() if side.kind == "skua" and best)

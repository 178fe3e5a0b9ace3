"""The ways of dividing one FFN between the devices that can be part of a best placement.

A layer's units all store the same bytes, so for each count of hot units only the fastest set matters. While the CPU
is the slower side, that set is the most-read units, and the time is convex in the count. Past that knee the best set
is the one that balances the devices, which is a subset-sum problem.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from solver.cost import ffn_seconds
from solver.problem import Hardware

EXACT_UNITS = 16  # up to here every subset is tried
_TANGENT_ERROR = 0.002
_MAX_SWAPS = 8


@dataclass(frozen=True, eq=False)
class Balanced:
    """A hot set past the knee."""

    unit_ids: NDArray[np.int64]
    seconds: float  # never above the true time of any set that this one stands for


@dataclass(frozen=True, eq=False)
class Splits:
    by_heat: NDArray[np.int64]  # unit ids, most read first, ties to the lowest id
    knee: int  # the most units, taken by heat, that leave the CPU the slower side
    tangents: list[tuple[float, float]]  # (a, b): up to the knee, seconds >= a - b x count
    balanced: list[Balanced]


def find_splits(read_bytes: NDArray[np.floating], hardware: Hardware) -> Splits:
    by_heat = np.argsort(-read_bytes, kind="stable")
    reads = read_bytes[by_heat]
    hot_bytes = np.concatenate([[0.0], np.cumsum(reads)])
    total = float(hot_bytes[-1])
    ideal_seconds = total / (hardware.cpu_bytes_per_second + hardware.gpu_bytes_per_second)
    ideal_hot_bytes = ideal_seconds * hardware.gpu_bytes_per_second
    knee = int(np.searchsorted(hot_bytes, ideal_hot_bytes, side="right")) - 1
    cold_seconds = (total - hot_bytes[: knee + 1]) / hardware.cpu_bytes_per_second

    if len(reads) <= EXACT_UNITS:
        return Splits(by_heat, knee, _tangents(cold_seconds, 0.0), _enumerate(read_bytes, knee, hardware))
    balanced = []
    if knee < len(reads):
        # One set stands for every count past the knee, at a time that none of them can beat. The ILP's bound then
        # holds for all subsets, and what this set falls short by shows in the gap.
        floor = max(ideal_seconds, float(reads[-(knee + 1) :].sum()) / hardware.gpu_bytes_per_second)
        if floor < cold_seconds[knee]:
            ranks = _balance(reads, knee + 1, ideal_hot_bytes, hardware)
            balanced.append(Balanced(np.sort(by_heat[ranks]), floor))
    return Splits(by_heat, knee, _tangents(cold_seconds, _TANGENT_ERROR), balanced)


def _tangents(seconds: NDArray[np.floating], error: float) -> list[tuple[float, float]]:
    """Lines that lie under a convex, falling curve, and whose maximum is within the share `error` of it."""
    counts = np.arange(len(seconds))
    lines = []
    count = 0
    while True:
        slope = float(seconds[count - 1] - seconds[count]) if count else 0.0
        if count == 0 and len(seconds) > 1:
            slope = float(seconds[0] - seconds[1])
        intercept = float(seconds[count]) + slope * count
        lines.append((intercept, slope))
        too_low = (counts > count) & (intercept - slope * counts < seconds * (1 - error - 1e-12))
        if not too_low.any():
            return lines
        count = int(too_low.argmax())


def _enumerate(reads: NDArray[np.floating], knee: int, hardware: Hardware) -> list[Balanced]:
    """The fastest set of each count past the knee, where it beats every smaller set."""
    hot_bytes, counts = np.zeros(1), np.zeros(1, dtype=np.int64)
    for read in reads:  # bit i of a subset's index says whether unit i is hot
        hot_bytes, counts = np.concatenate([hot_bytes, hot_bytes + read]), np.concatenate([counts, counts + 1])
    seconds = np.maximum(hot_bytes / hardware.gpu_bytes_per_second, hot_bytes[::-1] / hardware.cpu_bytes_per_second)
    best = seconds[counts <= knee].min()
    found = []
    for count in range(knee + 1, len(reads) + 1):
        subset = int(np.where(counts == count, seconds, np.inf).argmin())
        if seconds[subset] < best:
            best = seconds[subset]
            found.append(Balanced(np.flatnonzero(subset >> np.arange(len(reads)) & 1), float(best)))
    return found


def _balance(reads: NDArray[np.floating], count: int, ideal_hot_bytes: float, hardware: Hardware) -> NDArray[np.int64]:
    """Positions of `count` of the falling `reads` whose sum is near the ideal: the first ones, improved by swaps."""
    hot = np.arange(len(reads)) < count
    for _ in range(_MAX_SWAPS):
        inside, outside = np.flatnonzero(hot), np.flatnonzero(~hot)[::-1]
        if not len(outside):
            break
        hot_bytes, cold_bytes = float(reads[inside].sum()), float(reads[outside].sum())
        # For each hot unit, try the two cold ones on either side of the read that would balance exactly.
        above = np.searchsorted(reads[outside], reads[inside] - (hot_bytes - ideal_hot_bytes))
        leaving = np.concatenate([inside, inside])
        entering = outside[np.concatenate([above - 1, above]).clip(0, len(outside) - 1)]
        moved = reads[leaving] - reads[entering]
        seconds = np.maximum(
            (hot_bytes - moved) / hardware.gpu_bytes_per_second, (cold_bytes + moved) / hardware.cpu_bytes_per_second
        )
        swap = int(seconds.argmin())
        if seconds[swap] >= ffn_seconds(hot_bytes, cold_bytes, hardware):
            break
        hot[leaving[swap]], hot[entering[swap]] = False, True
    return np.flatnonzero(hot)

"""Where the threads' time goes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hybrid.kernels.cpu.compiler import Kernel
from hybrid.kernels.cpu.isa import Isa
from hybrid.kernels.cpu.pool import Pool, clock

OUTSIDE = "waiting, sampling and Python"


class _NoArgs(NamedTuple):
    unused: int = 0


@Kernel
def read_clock(item: int, scratch: int, a: _NoArgs) -> int:
    return clock()


@contextmanager
def time_shares(isa: Isa, threads: int) -> Iterator[dict[str, float]]:
    """After the block, the result has each kind of work's share of all the threads' time, largest first."""
    shares: dict[str, float] = {}
    start, Pool.clocks = read_clock.run(isa, (), _NoArgs()), {}
    try:
        yield shares
        total = max(read_clock.run(isa, (), _NoArgs()) - start, 1) * threads
        ticks: Counter[str] = Counter()
        for program, counts in Pool.clocks.items():
            for label, count in zip(program.labels, counts.tolist(), strict=True):
                ticks[label.work] += count
        ticks[OUTSIDE] = max(total - ticks.total(), 0)
        shares |= {work: count / total for work, count in ticks.most_common()}
    finally:
        Pool.clocks = None

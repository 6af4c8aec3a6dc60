"""How the Python benchmarks time a whole call."""

import statistics
import time
from collections.abc import Callable

Work = Callable[[], object]


def seconds(work: Work, synchronize: Work) -> float:
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def median_us(work: Work, synchronize: Work) -> float:
    """The median of 9 calls after a first, or of as many as fit in 2 seconds."""
    work()
    samples: list[float] = []
    while len(samples) < 9 and sum(samples) < 2:
        samples.append(seconds(work, synchronize))
    return statistics.median(samples) * 1e6

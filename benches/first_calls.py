"""The first call of each operation on the flights, in a new process with an empty kernel cache.

usage: first_calls.py FLIGHTS.parquet
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import pyarrow.parquet as pq
from report import report
from timing import seconds

import cuarrow
from cuarrow import RecordBatch, col, compute

CALLS: dict[str, Callable[[RecordBatch], object]] = {
    "evaluate": lambda flights: compute.evaluate(col("dep_delay") > 60, flights),
    "filter": lambda flights: compute.filter(flights, col("dep_delay") > 60),
    "select": lambda flights: compute.select(
        flights, {"to": col("dest"), "speed": col("distance") / col("air_time")}, where=col("air_time") > 0
    ),
    "take": lambda flights: compute.take(flights, np.arange(len(flights))[::-1].copy()),
    "compact": lambda flights: compute.compact(flights.slice(1)),
    "concat": lambda flights: compute.concat([flights, flights]),
    "sum": lambda flights: compute.sum(flights["distance"]),
    "cumulative_sum": lambda flights: compute.cumulative_sum(flights["distance"]),
    "min of numbers": lambda flights: compute.min(flights["dep_delay"]),
    "min of strings": lambda flights: compute.min(flights["tailnum"]),
    "max of every column": compute.max,
    "sort by numbers": lambda flights: compute.sort_indices(flights["dep_delay"]),
    "sort by strings": lambda flights: compute.sort_indices(flights["tailnum"]),
    "sort by both": lambda flights: compute.sort_indices(flights.project(["tailnum", "dep_delay"])),
    "hash_partition": lambda flights: compute.hash_partition(flights, "dest", 8),
    "aggregate by a number": lambda flights: compute.aggregate(
        flights, {"miles": col("distance").sum()}, "flight"
    ),
    "aggregate by strings": lambda flights: compute.aggregate(
        flights,
        {"flights": compute.count_rows(), "mean": col("arr_delay").mean(), "worst": col("arr_delay").max()},
        ["origin", "dest"],
        where=col("dep_delay") > 0,
    ),
    "count_distinct": lambda flights: compute.aggregate(
        flights, {"planes": col("tailnum").count_distinct()}, "dest"
    ),
    "join": lambda flights: compute.join(
        flights, flights.project(["tailnum", "year"]).slice(0, 1000), "tailnum"
    ),
    "top_k": lambda flights: compute.top_k(flights, 10, "dep_delay"),
    "distinct": lambda flights: compute.distinct(flights, "tailnum"),
    "encode": lambda flights: compute.encode(flights["tailnum"]),
}


def time_first_call(name: str, path: str) -> None:
    flights, ctx = cuarrow.record_batch(pq.read_table(path)), cuarrow.ExecContext.for_thread()
    report("first calls", name, "cuarrow", seconds(lambda: CALLS[name](flights), ctx.synchronize) * 1e3, "ms")


def main() -> None:
    for name in CALLS:
        with tempfile.TemporaryDirectory() as os.environ["CUARROW_CACHE_DIR"]:
            process = multiprocessing.get_context("spawn").Process(
                target=time_first_call, args=(name, sys.argv[1])
            )
            process.start()
            process.join()
        if process.exitcode:
            sys.exit(f"{name} failed")


if __name__ == "__main__":
    main()

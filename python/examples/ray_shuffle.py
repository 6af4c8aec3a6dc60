"""Totals each plane's flights, and finds its most delayed ones, with a grouped aggregate and a join across Ray's actors.

usage: ray_shuffle.py FLIGHTS.parquet

Each actor reads a share of the file, and splits it by plane. `hash_partition` gives a key the same part in every
process, so the actor that receives part 2 from all the actors has everything about the planes in part 2.
"""

import sys
from typing import Any

import pyarrow as pa
import ray

import cuarrow
import cuarrow.ray
from cuarrow import RecordBatch, col, compute, io

COLUMNS = ["tailnum", "carrier", "dest", "distance", "dep_delay"]

cuarrow.ray.register()


class Worker:
    def __init__(self) -> None:
        self.out = cuarrow.Statistics(cuarrow.Pool())
        self.parts: dict[int, RecordBatch] = {}
        # A batch from this node and device arrives with no copy. Any other is copied to `out`.
        cuarrow.ray.receive_on(out=self.out)

    def load(self, path: str, index: int, count: int) -> None:
        flights = io.read(path, columns=COLUMNS, shard=(index, count), out=self.out)
        self.parts = dict(enumerate(compute.hash_partition(flights, "tailnum", count, out=self.out)))

    @ray.method(tensor_transport="cuarrow")
    def subtotal(self, index: int) -> RecordBatch:
        """One row for each plane in a part, however many flights the plane has."""
        aggregates = {
            "flights": compute.count_rows(),
            "miles": col("distance").sum(),
            "worst_delay": col("dep_delay").max(),
        }
        return compute.aggregate(self.parts[index], aggregates, by="tailnum", out=self.out)

    def total(self, *subtotals: RecordBatch) -> pa.Table:
        """The totals of this actor's planes, which it keeps for `join`. Flights with no tail number are one group."""
        aggregates = {
            "flights": col("flights").sum(),
            "miles": col("miles").sum(),
            "worst_delay": col("worst_delay").max(),
        }
        self.planes = compute.aggregate(subtotals, aggregates, by="tailnum", out=self.out)
        return pa.table(self.planes.to_host())

    @ray.method(tensor_transport="cuarrow")
    def part(self, index: int) -> RecordBatch:
        return self.parts.pop(index)

    def join(self, *parts: RecordBatch) -> pa.Table:
        """The flights that had their plane's worst delay, with the plane's totals. A null key matches nothing."""
        planes = compute.JoinTable(self.planes, ["tailnum", "worst_delay"], out=self.out)
        del self.planes
        worst = [planes.join(part, left_on=["tailnum", "dep_delay"], out=self.out) for part in parts]
        return pa.table(compute.concat(worst, out=self.out).to_host())


def shuffle(workers: list[Any], path: str) -> tuple[pa.Table, pa.Table]:
    """Each plane's totals, and each plane's most delayed flights."""
    ray.get([worker.load.remote(path, index, len(workers)) for index, worker in enumerate(workers)])
    # The driver passes on references. The batches go from one actor to another.
    planes = ray.get(
        [
            worker.total.remote(*[source.subtotal.remote(index) for source in workers])
            for index, worker in enumerate(workers)
        ]
    )
    worst = ray.get(
        [
            worker.join.remote(*[source.part.remote(index) for source in workers])
            for index, worker in enumerate(workers)
        ]
    )
    return pa.concat_tables(planes), pa.concat_tables(worst)


def main(path: str) -> None:
    share = 0.25 if "GPU" in ray.cluster_resources() else 0
    # If each actor reserved a CPU, a machine with fewer than four would wait for ever.
    actor = ray.remote(Worker).options(num_cpus=0, num_gpus=share)
    planes, worst = shuffle([actor.remote() for _ in range(4)], path)
    print("The planes that flew furthest:")
    print(*planes.sort_by([("miles", "descending")])[:5].to_pylist(), sep="\n")
    print("The planes with the worst delays:")
    print(*worst.sort_by([("dep_delay", "descending")])[:5].to_pylist(), sep="\n")


if __name__ == "__main__":
    ray.init()
    main(sys.argv[1])

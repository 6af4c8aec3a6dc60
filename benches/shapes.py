"""Shapes of data that the other benchmarks leave out. A rate counts the bytes that are read and written once.

usage: shapes.py FLIGHTS.parquet
"""

import sys
from functools import partial
from typing import Any

import cupy as cp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from report import report
from timing import Work, median_us

import cuarrow
from cuarrow import array, col, compute

random = np.random.default_rng(0)


def row(name: str, work: Work, size: int = 0, *, benchmark: str = "shapes", who: str = "cuarrow") -> None:
    micros = median_us(work, cp.cuda.runtime.deviceSynchronize)
    report(benchmark, name, who, micros, "µs")
    if size:
        report(benchmark, name, who, size / micros / 1e3, "GB/s")


def small_batches(table: pa.Table) -> None:
    flights = cuarrow.record_batch(table)
    some, rows = flights.slice(0, 8192), array(random.integers(0, len(flights), 4096))
    late = partial(compute.evaluate, col("dep_delay") > 60, some)
    row("8,192 rows: evaluate, filter, sum", lambda: compute.sum(compute.filter(some["distance"], late())))
    row("take 4,096 of the flights", partial(compute.take, flights, rows))
    row("sort the flights by tailnum", partial(compute.sort_indices, flights["tailnum"]))
    row("partition the flights in 8", partial(compute.hash_partition, flights, "dest", 8))
    wide = cuarrow.record_batch({f"c{index}": np.arange(8192) for index in range(1000)})
    row("1,000 columns of 8,192: filter", partial(compute.filter, wide, array(random.random(8192) < 0.5)))
    slices = [flights.slice(start, 300) for start in range(0, len(flights) - 300, 300)][:1000]
    row(f"concat {len(slices):,} slices of the flights", partial(compute.concat, slices))
    coded = [array(pa.array([f"{part}-{n}" for n in range(1000)]).dictionary_encode()) for part in range(100)]
    row("concat 100 dictionaries", partial(compute.concat, coded))
    for count in (1000, 100_000):
        keys = array(random.integers(-(2**62), 2**62, count))
        row(f"sort {count:,} Int64", partial(compute.sort_indices, keys))


def letters(lengths: Any) -> cuarrow.Array:
    offsets = np.r_[0, np.cumsum(lengths)].astype(np.int64)
    text = random.integers(97, 123, offsets[-1], dtype=np.uint8)
    return array(pa.LargeStringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(text)))


def strings() -> None:
    for name, lengths in (
        ("of 32 B", np.full(1 << 23, 32)),
        ("of 4 KiB", np.full(1 << 16, 4096)),
        ("of 8 B, and one of 200 MB", np.r_[np.full(1 << 22, 8), 200_000_000]),
        ("of lognormal lengths", random.lognormal(2, 2, 1 << 22).astype(np.int64)),
    ):
        words, size = letters(lengths), int(lengths.sum())
        row(
            f"strings {name}: take",
            partial(compute.take, words, array(random.permutation(len(words)))),
            2 * size,
        )
        row(f"strings {name}: partition", partial(compute.hash_partition, words, words, 16), 2 * size)
        row(f"strings {name}: min", partial(compute.min, words), size)
        row(f"strings {name}: sort", partial(compute.sort_indices, words))
    numbers = pa.array(random.integers(0, 10**9, 1 << 20)).cast(pa.string())
    for width in (10, 100, 1000):
        words = array(pc.binary_join_element_wise("x" * width, numbers, ""))
        row(f"2^20 strings with a prefix of {width}: sort", partial(compute.sort_indices, words))
    words = array(pa.array(["y" * 100_000] * 2 + ["a"] * 1000))
    row("1,002 strings, two equal of 100 kB: sort", partial(compute.sort_indices, words))


def long_rows() -> None:
    count = 1 << 20
    order, half = array(random.permutation(count)), array(random.random(count) < 0.5)
    embeddings = array(random.random((count, 256), dtype=np.float32))
    row("2^20 embeddings of 1 KiB: take", partial(compute.take, embeddings, order), 2 << 30)
    row("2^20 embeddings of 1 KiB: filter", partial(compute.filter, embeddings, half), 1 << 30)
    offsets = np.r_[0, np.cumsum(random.integers(0, 512, count))].astype(np.int32)
    tokens = array(pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int32)))
    row("2^20 lists of about 256 tokens: take", partial(compute.take, tokens, order), 8 * int(offsets[-1]))
    pixels = cp.random.default_rng(0).integers(0, 255, (4096, 150_528), dtype=cp.uint8)
    images, copy = array(pixels), cp.empty_like(pixels)
    order = array(random.permutation(4096))
    for who, work in (
        ("cuarrow's `take`", partial(compute.take, images, order)),
        ("the driver's copy", partial(copy.data.copy_from_device, pixels.data, pixels.size)),
    ):
        row("4,096 images of 150 kB", work, 2 * pixels.size, benchmark="images", who=who)


def main() -> None:
    table = pq.read_table(sys.argv[1]).combine_chunks()
    small_batches(table)
    strings()
    long_rows()


if __name__ == "__main__":
    main()

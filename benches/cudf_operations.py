"""Whole calls beside libcudf, which runs through pylibcudf on RMM's pool. Inputs have 2^27 rows unless stated.

usage: cudf_operations.py
"""

from functools import partial
from typing import Any

import cupy as cp
import pyarrow as pa
import pyarrow.compute as pc
import pylibcudf as plc
import rmm
from report import report
from timing import Work, median_us

import cuarrow
from cuarrow import compute

ROWS = 1 << 27
UPPER = "for (i64 i = 0; i < s.len; i++) out.push(s[i] >= 'a' && s[i] <= 'z' ? s[i] - 32 : s[i]);"
random = cp.random.default_rng(1)

# The same column in libcudf and in cuarrow.
Pair = tuple[Any, cuarrow.Array]


def row(name: str, theirs: Work, ours: Work) -> None:
    for who, work in (("libcudf", theirs), ("cuarrow", ours)):
        report("libcudf", name, who, median_us(work, cp.cuda.runtime.deviceSynchronize), "µs")


def both(values: Any) -> Pair:
    make = plc.Column.from_arrow if isinstance(values, pa.Array) else plc.Column.from_array
    return make(values), cuarrow.array(values)


def tables(*columns: Pair) -> tuple[Any, cuarrow.RecordBatch]:
    theirs, ours = zip(*columns, strict=True)
    return plc.Table(list(theirs)), cuarrow.record_batch(
        {str(index): each for index, each in enumerate(ours)}
    )


def below(bound: int, rows: int = ROWS) -> Any:
    return random.integers(0, bound, rows, dtype=cp.int64)


def scattered(keys: Any) -> Any:
    """The same groups, spread over all 64 bits."""
    return (keys.view(cp.uint64) * cp.uint64(0x9E3779B97F4A7C15)).view(cp.int64)


def text(prefix: str, bound: int, rows: int) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(below(bound, rows).get()).cast(pa.string()), "")


def gather(table: Any, rows: Any) -> Any:
    return plc.copying.gather(table, rows, plc.copying.OutOfBoundsPolicy.DONT_CHECK)


def filter_row(name: str, *columns: Pair) -> None:
    (theirs, ours), (mask, our_mask) = tables(*columns), both(below(2, len(columns[0][1])).astype(bool))
    keep = plc.stream_compaction.apply_retention_mask
    row(f"filter {name}", partial(keep, theirs, mask), partial(compute.filter, ours, our_mask))


def take_row(name: str, column: Pair) -> None:
    count = len(column[1])
    (theirs, ours), (rows, our_rows) = tables(column), both(below(count, count).astype(cp.int32))
    row(f"take {name}", partial(gather, theirs, rows), partial(compute.take, ours, our_rows))


def sort_row(name: str, *keys: Pair) -> None:
    theirs, ours = tables(*keys)
    options = [plc.types.Order.ASCENDING] * len(keys), [plc.types.NullOrder.BEFORE] * len(keys)
    order = partial(plc.sorting.stable_sorted_order, theirs, *options)
    row(f"sort {name}", order, partial(compute.sort_indices, ours))


def numbers() -> None:
    wide, narrow = both(scattered(below(1 << 62))), both(below(10**6))
    filter_row("Int64", wide)
    take_row("Int64", wide)
    sort_row("full-range keys", wide)
    sort_row("keys under 10^6", narrow)
    sort_row("by both", narrow, wide)
    theirs, ours = tables(narrow, wide)
    # libcudf 26.10 overflows at 10,000 partitions of this many rows, and loses the context.
    for parts in (8, 200):
        row(
            f"partition two columns in {parts}",
            partial(plc.partitioning.hash_partition, theirs, [0], parts),
            partial(compute.hash_partition, ours, narrow[1], parts),
        )


def strings() -> None:
    upper = compute.Elementwise({"s": pa.string()}, UPPER, pa.string())
    for name, prefix in (
        ("2^24 IDs", "id"),
        ("2^24 URLs", "https://shop.example.com/catalogue/spring/items/"),
    ):
        words = both(text(prefix, 10**9, 1 << 24))
        filter_row(name, words)
        take_row(name, words)
        sort_row(name, words)
        row(f"upper-case {name}", partial(plc.strings.case.to_upper, words[0]), partial(upper, words[1]))


def small_batches() -> None:
    columns = [both(below(1000, 1000)) for _ in range(16)]
    filter_row("1,000 rows of 16 columns", *columns)
    theirs, ours = tables(*columns)
    concat = partial(plc.concatenate.concatenate, [theirs] * 1000)
    row("concat 1,000 such batches", concat, partial(compute.concat, [ours] * 1000))


def use_a_pool() -> None:
    rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 28 << 30))


if __name__ == "__main__":
    use_a_pool()
    for part in (numbers, strings, small_batches):
        part()
        cp.get_default_memory_pool().free_all_blocks()

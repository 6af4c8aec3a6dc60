"""libcudf alone, on the work for which cuarrow has no operation. Inputs have 2^27 rows unless stated.

usage: cudf_queries.py [TPCH_FOLDER]   The folder has tpchgen-cli's Parquet files.
"""

import sys
from datetime import date
from functools import partial
from typing import Any

import cupy as cp
import pyarrow as pa
import pylibcudf as plc
from cudf_operations import ROWS, below, gather, random, scattered, text, use_a_pool
from pylibcudf import Table, aggregation
from timing import Work, median_us

Operator, column_of = plc.binaryop.BinaryOperator, plc.Column.from_array
UNEQUAL = plc.types.NullEquality.UNEQUAL
BOOL, FLOAT = plc.DataType(plc.TypeId.BOOL8), plc.DataType(plc.TypeId.FLOAT64)


def row(name: str, work: Work) -> None:
    print(f"{name:52} libcudf {median_us(work, cp.cuda.runtime.deviceSynchronize):8.0f} us", flush=True)


def grouped(keys: list[Any], *requests: tuple[Any, list[Any]]) -> Any:
    return plc.groupby.GroupBy(Table(keys)).aggregate(
        [plc.groupby.GroupByRequest(*each) for each in requests]
    )


def sum_row(name: str, keys: Any) -> None:
    row(
        f"sum by {name}", partial(grouped, [keys], (column_of(below(1000, keys.size())), [aggregation.sum()]))
    )


def groups() -> None:
    for count in (4, 100, 10**4, 10**6, 10**8):
        sum_row(f"{count:,} dense keys", column_of(below(count)))
        sum_row(f"{count:,} scattered keys", column_of(scattered(below(count))))
    sum_row(
        "10^6 scattered keys, Zipf", column_of(scattered((10 ** (6 * random.random(ROWS))).astype(cp.int64)))
    )
    for count in (100, 10**6):
        sum_row(f"{count:,} strings, in 2^24 rows", plc.Column.from_arrow(text("customer#", count, 1 << 24)))
    sum_row("one key, in 1,000 rows", column_of(below(1000, 1000)))
    row("top 100", partial(plc.sorting.top_k_order, column_of(scattered(below(1 << 62))), 100))


def joins() -> None:
    for bits in (10, 20, 24, 27):
        dense = below(1 << bits), cp.random.permutation(1 << bits).astype(cp.int64)
        for name, sides in (("dense", dense), ("scattered", tuple(map(scattered, dense)))):
            left, right = (Table([column_of(keys)]) for keys in sides)
            row(f"join with 2^{bits} unique {name} keys", partial(plc.join.inner_join, left, right, UNEQUAL))


def calculate(left: Any, operator: Any, right: Any, result: Any = FLOAT) -> Any:
    sides = [
        side if isinstance(side, plc.Column) else plc.Scalar.from_arrow(pa.scalar(side))
        for side in (left, right)
    ]
    return plc.binaryop.binary_operation(*sides, operator, result)


def where(columns: list[Any], left: Any, operator: Any, right: Any) -> list[Any]:
    mask = calculate(left, operator, right, BOOL)
    return list(plc.stream_compaction.apply_retention_mask(Table(columns), mask).columns())


def tpch(folder: str) -> None:
    """Money is Float64."""

    def read(name: str, columns: str = "") -> list[Any]:
        source = plc.io.SourceInfo([f"{folder}/{name}.parquet"])
        options = plc.io.parquet.ParquetReaderOptions.builder(source).build()
        if columns:
            options.set_column_names(columns.split())
        return list(plc.io.parquet.read_parquet(options).tbl.columns())

    row("read lineitem.parquet", partial(read, "lineitem"))
    names = "l_orderkey l_quantity l_extendedprice l_discount l_tax l_returnflag l_linestatus l_shipdate"
    order, *money, flag, status, shipped = read("lineitem", names)
    quantity, price, discount, tax = (plc.unary.cast(column, FLOAT) for column in money)
    orders = read("orders", "o_orderkey o_custkey o_orderdate o_shippriority")
    customer, segment = read("customer", "c_custkey c_mktsegment")
    total, mean = aggregation.sum(), aggregation.mean()

    def discounted(prices: Any, discounts: Any) -> Any:
        return calculate(prices, Operator.MUL, calculate(1.0, Operator.SUB, discounts))

    def query_1() -> object:
        used = [quantity, price, discount, tax, flag, status]
        counts, prices, discounts, taxes, *keys = where(used, shipped, Operator.LESS_EQUAL, date(1998, 9, 2))
        net = discounted(prices, discounts)
        charge = calculate(net, Operator.MUL, calculate(1.0, Operator.ADD, taxes))
        sums = (counts, [total, mean, aggregation.count()]), (prices, [total, mean]), (net, [total])
        return grouped(keys, *sums, (charge, [total]), (discounts, [mean]))

    def query_3() -> object:
        buyers = where([customer], segment, Operator.EQUAL, "BUILDING")
        early = where(orders, orders[2], Operator.LESS, date(1995, 3, 15))
        bought = plc.join.left_semi_join(Table([early[1]]), Table(buyers), UNEQUAL)
        theirs = gather(Table(early), bought).columns()
        lines = where([order, price, discount], shipped, Operator.GREATER, date(1995, 3, 15))
        left, right = plc.join.inner_join(Table(lines[:1]), Table([theirs[0]]), UNEQUAL)
        key, prices, discounts = gather(Table(lines), left).columns()
        keys = [key, *gather(Table(theirs[2:]), right).columns()]
        found, [sums] = grouped(keys, (discounted(prices, discounts), [total]))
        return gather(found, plc.sorting.top_k_order(sums.columns()[0], 10))

    row(f"TPC-H query 1, on {order.size():,} rows", query_1)
    row("TPC-H query 3", query_3)


if __name__ == "__main__":
    use_a_pool()
    parts: list[Work] = [groups, joins, *(partial(tpch, folder) for folder in sys.argv[1:])]
    for part in parts:
        part()
        cp.get_default_memory_pool().free_all_blocks()

"""Aggregates, joins and top-k, as whole calls beside libcudf's. Inputs have 2^27 rows unless stated.

usage: cudf_queries.py [TPCH_FOLDER]   The folder has tpchgen-cli's Parquet files.
"""

import sys
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any

import cupy as cp
import pyarrow as pa
import pylibcudf as plc
import rmm
from cudf_operations import ROWS, Pair, below, both, gather, random, scattered, text, use_a_pool
from pylibcudf import Table, aggregation
from report import report
from timing import Work, median_us

import cuarrow
from cuarrow import RecordBatch, col, compute

Operator = plc.binaryop.BinaryOperator
UNEQUAL = plc.types.NullEquality.UNEQUAL
BOOL, FLOAT = plc.DataType(plc.TypeId.BOOL8), plc.DataType(plc.TypeId.FLOAT64)
MIB = 1 << 20
LINEITEM = "l_orderkey l_quantity l_extendedprice l_discount l_tax l_returnflag l_linestatus l_shipdate"
ORDERS, CUSTOMER = "o_orderkey o_custkey o_orderdate o_shippriority", "c_custkey c_mktsegment"

# It takes `ctx` and `out`, or neither.
Query = Callable[..., RecordBatch]


def their_memory(work: Work) -> tuple[float, int]:
    """The MiB that libcudf holds at its peak beyond its result, and the rows of that result."""
    pool = rmm.mr.get_current_device_resource()
    counted = rmm.mr.StatisticsResourceAdaptor(pool)
    rmm.mr.set_current_device_resource(counted)
    result: Any = work()
    usage = counted.allocation_counts
    first = result[0] if isinstance(result, tuple) else result
    rows = first.num_rows() if isinstance(first, Table) else first.size()
    del result, first
    rmm.mr.set_current_device_resource(pool)
    return (usage.peak_bytes - usage.current_bytes) / MIB, rows


def our_memory(query: Query) -> tuple[float, int]:
    counted = cuarrow.Statistics(cuarrow.default_resource())
    result = query(ctx=cuarrow.ExecContext(temp=counted), out=counted)
    usage = counted.usage()
    return (usage.peak_bytes - usage.current_bytes) / MIB, len(result)


def row(name: str, theirs: Work, ours: Query) -> None:
    cudf, own = (median_us(work, cp.cuda.runtime.deviceSynchronize) for work in (theirs, ours))
    (their_mib, their_rows), (our_mib, our_rows) = their_memory(theirs), our_memory(ours)
    if their_rows != our_rows:
        sys.exit(f"{name}: libcudf gives {their_rows} rows, and cuarrow {our_rows}")
    for who, micros, mib in (("cuarrow", own, our_mib), ("libcudf", cudf, their_mib)):
        report("queries", name, who, micros, "µs")
        report("queries", name, who, mib, "MiB")


def grouped(keys: list[Any], *requests: tuple[Any, list[Any]]) -> Any:
    return plc.groupby.GroupBy(Table(keys)).aggregate(
        [plc.groupby.GroupByRequest(*each) for each in requests]
    )


def batch(**columns: Pair) -> RecordBatch:
    return cuarrow.record_batch({name: ours for name, (_, ours) in columns.items()})


def sum_row(name: str, keys: Any) -> None:
    key, value = both(keys), both(below(1000, len(keys)))
    theirs = partial(grouped, [key[0]], (value[0], [aggregation.sum()]))
    ours = partial(compute.aggregate, batch(key=key, value=value), {"sum": col("value").sum()}, "key")
    row(f"sum by {name}", theirs, ours)


def groups() -> None:
    for name, count in (("4", 4), ("100", 100), ("10^4", 10**4), ("10^6", 10**6), ("10^8", 10**8)):
        sum_row(f"{name} keys", scattered(below(count)))
        if count >= 10**6:
            sum_row(f"{name} dense keys", below(count))
    sum_row("10^6 keys, Zipf", scattered((10 ** (6 * random.random(ROWS))).astype(cp.int64)))
    for name, count in (("100", 100), ("10^6", 10**6)):
        sum_row(f"{name} strings, 2^24 rows", text("customer#", count, 1 << 24))
    sum_row("one key, 1,000 rows", below(1000, 1000))
    values = both(scattered(below(1 << 62)))
    ours = partial(compute.top_k, batch(value=values), 100, "value")
    row("top 100", partial(plc.sorting.top_k_order, values[0], 100), ours)


def join_row(name: str, left_keys: Any, right_keys: Any) -> None:
    """libcudf gives only the numbers of the rows. cuarrow gives the key and a payload from the right side."""
    left, right, payload = both(left_keys), both(right_keys), both(below(1000, len(right_keys)))
    theirs = partial(plc.join.inner_join, Table([left[0]]), Table([right[0]]), UNEQUAL)
    ours = partial(compute.join, batch(key=left), batch(key=right, payload=payload), "key")
    row(f"join with {name}", theirs, ours)


def joins() -> None:
    for bits in (10, 20, 24, 27):
        left, right = below(1 << bits), cp.random.permutation(1 << bits).astype(cp.int64)
        join_row(f"2^{bits} keys", scattered(left), scattered(right))
        if bits == 24:
            join_row(f"2^{bits} dense keys", left, right)
    join_row("2^20 keys, each twice", scattered(below(1 << 21)), scattered(cp.arange(1 << 21) // 2))


def calculate(left: Any, operator: Any, right: Any, result: Any = FLOAT) -> Any:
    sides = [
        side if isinstance(side, plc.Column) else plc.Scalar.from_arrow(pa.scalar(side))
        for side in (left, right)
    ]
    return plc.binaryop.binary_operation(*sides, operator, result)


def where(columns: list[Any], left: Any, operator: Any, right: Any) -> list[Any]:
    mask = calculate(left, operator, right, BOOL)
    return list(plc.stream_compaction.apply_retention_mask(Table(columns), mask).columns())


def their_tpch(folder: str) -> tuple[Work, Work]:
    def read(name: str, columns: str) -> list[Any]:
        source = plc.io.SourceInfo([f"{folder}/{name}.parquet"])
        options = plc.io.parquet.ParquetReaderOptions.builder(source).build()
        options.set_column_names(columns.split())
        return list(plc.io.parquet.read_parquet(options).tbl.columns())

    order, *money, flag, status, shipped = read("lineitem", LINEITEM)
    quantity, price, discount, tax = (plc.unary.cast(column, FLOAT) for column in money)
    orders = read("orders", ORDERS)
    customer, segment = read("customer", CUSTOMER)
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

    return query_1, query_3


def our_tpch(folder: str) -> tuple[Query, Query]:
    lineitem, orders, customer = (
        cuarrow.io.read(f"{folder}/{name}.parquet", columns=columns.split(), progress=False)
        for name, columns in (("lineitem", LINEITEM), ("orders", ORDERS), ("customer", CUSTOMER))
    )
    money = LINEITEM.split()[1:5]
    lineitem = compute.with_columns(lineitem, {name: col(name).cast("float64") for name in money})
    quantity, price, discount, tax = map(col, money)

    def query_1(**place: Any) -> RecordBatch:
        net = price * (1 - discount)
        aggregates = {
            "sum_qty": quantity.sum(),
            "sum_base_price": price.sum(),
            "sum_disc_price": net.sum(),
            "sum_charge": (net * (1 + tax)).sum(),
            "avg_qty": quantity.mean(),
            "avg_price": price.mean(),
            "avg_disc": discount.mean(),
            "count_order": compute.count_rows(),
        }
        shipped = col("l_shipdate") <= date(1998, 9, 2)
        return compute.aggregate(
            lineitem, aggregates, ["l_returnflag", "l_linestatus"], where=shipped, **place
        )

    def query_3(**place: Any) -> RecordBatch:
        day, used = date(1995, 3, 15), ["l_orderkey", "l_extendedprice", "l_discount"]
        buyers = compute.select(customer, "c_custkey", where=col("c_mktsegment") == "BUILDING", **place)
        early = compute.filter(orders, col("o_orderdate") < day, **place)
        theirs = compute.join(early, buyers, how="semi", left_on="o_custkey", right_on="c_custkey", **place)
        theirs = theirs.project(["o_orderkey", "o_orderdate", "o_shippriority"])
        lines = compute.select(lineitem, used, where=col("l_shipdate") > day, **place)
        lines = compute.join(lines, theirs, left_on="l_orderkey", right_on="o_orderkey", **place)
        revenue = {"revenue": (price * (1 - discount)).sum()}
        found = compute.aggregate(lines, revenue, ["l_orderkey", "o_orderdate", "o_shippriority"], **place)
        return compute.top_k(found, 10, "revenue", **place)

    return query_1, query_3


def tpch(folder: str) -> None:
    """The tables are on the GPU, with money as Float64."""
    for number, theirs, ours in zip((1, 3), their_tpch(folder), our_tpch(folder), strict=True):
        row(f"TPC-H query {number}", theirs, ours)


if __name__ == "__main__":
    use_a_pool()
    parts: list[Work] = [groups, joins, *(partial(tpch, folder) for folder in sys.argv[1:])]
    for part in parts:
        part()
        cp.get_default_memory_pool().free_all_blocks()

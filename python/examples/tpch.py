"""Answers TPC-H queries 1, 3, 5 and 6 from Parquet files. Money stays decimal, so every sum is exact.

usage: tpch.py FOLDER

`tpchgen-cli parquet --scale-factor 1 --output-dir FOLDER` makes the files.
"""

import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

from cuarrow import RecordBatch, col, compute, io

PRICE, DISCOUNT = col("l_extendedprice"), col("l_discount")
REVENUE = PRICE * (1 - DISCOUNT)


def query_1(folder: Path) -> RecordBatch:
    """Totals and means of the items that have shipped, by their status."""
    keys = ["l_returnflag", "l_linestatus"]
    # A scan is aggregated one batch at a time, so the table need not fit in memory.
    items = io.scan(
        folder / "lineitem.parquet",
        columns=[*keys, "l_quantity", "l_extendedprice", "l_discount", "l_tax"],
        filter=col("l_shipdate") <= date(1998, 9, 2),
    )
    summary = {
        "sum_qty": col("l_quantity").sum(),
        "sum_base_price": PRICE.sum(),
        "sum_disc_price": REVENUE.sum(),
        "sum_charge": (REVENUE * (1 + col("l_tax"))).sum(),
        "avg_qty": col("l_quantity").mean(),
        "avg_price": PRICE.mean(),
        "avg_disc": DISCOUNT.mean(),
        "count_order": compute.count_rows(),
    }
    return compute.sort(compute.aggregate(items, summary, by=keys), keys)


def query_3(folder: Path) -> RecordBatch:
    """The ten orders from one market segment that have the most revenue still to ship."""
    day = date(1995, 3, 15)
    customers = io.read(
        folder / "customer.parquet", columns=["c_custkey"], filter=col("c_mktsegment") == "BUILDING"
    )
    orders = io.read(
        folder / "orders.parquet",
        columns=["o_orderkey", "o_custkey", "o_orderdate", "o_shippriority"],
        filter=col("o_orderdate") < day,
    )
    items = io.read(
        folder / "lineitem.parquet",
        columns=["l_orderkey", "l_extendedprice", "l_discount"],
        filter=col("l_shipdate") > day,
    )
    orders = compute.join(orders, customers, how="semi", left_on="o_custkey", right_on="c_custkey")
    items = compute.join(items, orders, left_on="l_orderkey", right_on="o_orderkey")
    totals = compute.aggregate(
        items, {"revenue": REVENUE.sum()}, by=["l_orderkey", "o_orderdate", "o_shippriority"]
    )
    top = compute.top_k(totals, 10, ["revenue", "o_orderdate"], descending=[True, False])
    return top.project(["l_orderkey", "revenue", "o_orderdate", "o_shippriority"])


def query_5(folder: Path) -> RecordBatch:
    """A year's revenue in each nation of Asia, from items whose customer and supplier are both in that nation."""
    asia = io.read(folder / "region.parquet", columns=["r_regionkey"], filter=col("r_name") == "ASIA")
    nations = io.read(folder / "nation.parquet", columns=["n_nationkey", "n_regionkey", "n_name"])
    customers = io.read(folder / "customer.parquet", columns=["c_custkey", "c_nationkey"])
    suppliers = io.read(folder / "supplier.parquet", columns=["s_suppkey", "s_nationkey"])
    orders = io.read(
        folder / "orders.parquet",
        columns=["o_orderkey", "o_custkey"],
        filter=(col("o_orderdate") >= date(1994, 1, 1)) & (col("o_orderdate") < date(1995, 1, 1)),
    )
    items = io.read(
        folder / "lineitem.parquet", columns=["l_orderkey", "l_suppkey", "l_extendedprice", "l_discount"]
    )
    # Joins run in the order in which they are written, so the small tables come first.
    nations = compute.join(nations, asia, how="semi", left_on="n_regionkey", right_on="r_regionkey")
    customers = compute.join(customers, nations, left_on="c_nationkey", right_on="n_nationkey")
    orders = compute.join(orders, customers, left_on="o_custkey", right_on="c_custkey")
    items = compute.join(items, orders, left_on="l_orderkey", right_on="o_orderkey")
    items = compute.join(
        items, suppliers, left_on=["l_suppkey", "c_nationkey"], right_on=["s_suppkey", "s_nationkey"]
    )
    totals = compute.aggregate(items, {"revenue": REVENUE.sum()}, by="n_name")
    return compute.sort(totals, "revenue", descending=True)


def query_6(folder: Path) -> RecordBatch:
    """The revenue that a year's discounts of 5 to 7 percent gave away on small quantities."""
    is_in_year = (col("l_shipdate") >= date(1994, 1, 1)) & (col("l_shipdate") < date(1995, 1, 1))
    is_discounted = (DISCOUNT >= Decimal("0.05")) & (DISCOUNT <= Decimal("0.07"))
    items = io.scan(
        folder / "lineitem.parquet",
        columns=["l_extendedprice", "l_discount"],
        filter=is_in_year & is_discounted & (col("l_quantity") < 24),
    )
    return compute.aggregate(items, {"revenue": (PRICE * DISCOUNT).sum()})


QUERIES = {1: query_1, 3: query_3, 5: query_5, 6: query_6}


def main(folder: Path) -> None:
    for number, query in QUERIES.items():
        answer = query(folder).to_pyarrow()
        print(f"query {number}")
        print(*answer.column_names, sep="\t")
        for row in answer.to_pylist():
            print(*row.values(), sep="\t")
        print()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

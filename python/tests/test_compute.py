"""The operations, against pyarrow."""

import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, on_host, values

import cuarrow
from cuarrow import col, compute, lit


@pytest.fixture(scope="module")
def table():
    return pq.read_table(FLIGHTS).slice(0, 5000).combine_chunks().to_batches()[0]


def test_rows_are_picked_and_joined(table, out):
    flights = cuarrow.record_batch(table, out=out)
    late = compute.filter(flights, compute.evaluate(col("dep_delay") > 60, flights), out=out)
    assert on_host(late) == table.filter(pc.greater(table["dep_delay"], 60))
    assert on_host(compute.filter(flights, np.arange(5000) % 7 == 0)) == table[::7]
    assert values(compute.take(flights["dest"], pa.array([9, None]))) == [table["dest"][9].as_py(), None]
    assert on_host(compute.concat(flights.slice(start, 2500) for start in (0, 2500))) == table
    assert on_host(compute.compact(flights.slice(7, 9))) == table.slice(7, 9)
    assert compute.null_count(flights["dep_delay"].slice(1)) == table["dep_delay"].slice(1).null_count


def test_reductions_sorting_and_partitions(table, out):
    flights, delays = cuarrow.record_batch(table, out=out), table["dep_delay"]
    for ours, theirs in (
        ("sum", pc.sum),
        ("sum_checked", pc.sum),
        ("min", pc.min),
        ("max", pc.max),
        ("count", pc.count),
    ):
        assert values(getattr(compute, ours)(flights["dep_delay"])) == [theirs(delays).as_py()]
    order = compute.sort_indices(flights.project(["hour", "distance"]), descending=[False, True])
    assert (
        values(order)
        == pc.sort_indices(table, [("hour", "ascending"), ("distance", "descending")]).to_pylist()
    )
    assert (
        values(compute.sort_indices(flights["dep_delay"], nulls_first=False))
        == pc.sort_indices(delays).to_pylist()
    )
    parts = [values(part["carrier"]) for part in compute.hash_partition(flights, ["carrier"], 3)]
    assert sorted(carrier for part in parts for carrier in set(part)) == sorted(
        set(table["carrier"].to_pylist())
    )
    assert sum(map(len, parts)) == 5000


a, b = col("a"), col("b")


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ((a + 1) * 2 - a // 2 + a % 4, [16, None, -1]),
        (10 - a + 14 // a + 1 * (9 % a) + (0 + -a), [0, None, 11]),
        (a / 2 + 21 / a, [6.5, None, -8.5]),
        (a * 0.5, [3.5, None, -1.5]),
        (a + 1000, [1007, None, 997]),
        (compute.if_else(a > 0, (a / 0).trunc(), a.try_cast("uint8")), [math.inf, None, None]),
        (col("delay") > 60, [False, False, True]),
        (col("delay") / col("delay") < 0, [False, False, False]),
        ((a >= 7) | (a == -3) & ~(a != -3), [True, None, True]),
        (True & (a < 0) | (False | (a <= -9)), [False, None, True]),
        (compute.if_else(a.is_not_null(), a.cast("float64") / 2, -1.5), [3.5, -1.5, -1.5]),
        (a.wrapping_add(127).wrapping_neg().wrapping_sub(1).wrapping_mul(1), [121, None, -125]),
        (a.fill_null(lit(np.int8(5))).cast(pa.int64()), [7, 5, -3]),
        (b == "x", [True, False, None]),
        (col("day") > datetime.date(2020, 1, 1), [False, True, None]),
        (col("price") == decimal.Decimal("1.5"), [True, False, None]),
        (a + None, [None, None, None]),
        (col("day") < np.datetime64("2020-01-02"), [True, False, None]),
        (np.datetime64("2020-01-01", "ns") == col("day"), [True, False, None]),
        (col("day") - datetime.date(2020, 1, 1) == np.timedelta64(96, "15m"), [False, True, None]),
        (col("delay") < decimal.Decimal("Infinity"), [False, True, True]),
        (np.int8(2) * a, [14, None, -6]),
    ],
)
def test_expressions(out, expr, expected):
    batch = {
        "a": pa.array([7, None, -3], pa.int8()),
        "delay": np.array([np.nan, 0, 70]),
        "b": pa.array(["x", "y", None]),
        "day": pa.array([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), None]),
        "price": pa.array([decimal.Decimal("1.50"), decimal.Decimal("2.00"), None]),
    }
    assert values(compute.evaluate(expr, cuarrow.record_batch(batch, out=out))) == expected


def test_errors_are_pythons_too(out):
    batch = cuarrow.record_batch({"a": pa.array([127], pa.int8())}, out=out)
    for call, error, kind in (
        (lambda: compute.evaluate(a + 1, batch), ArithmeticError, "Arithmetic"),
        (lambda: compute.evaluate(a // 0, batch), ArithmeticError, "Arithmetic"),
        (lambda: compute.take(batch, np.array([1])), ValueError, "InvalidArgument"),
        (lambda: compute.filter(batch, np.ones(0, bool)), ValueError, "InvalidArgument"),
        (lambda: lit(np.timedelta64(1, "M")), ValueError, "InvalidArgument"),
        (lambda: compute.sort_indices(batch, descending=[True, False]), ValueError, "InvalidArgument"),
        (lambda: compute.concat([]), ValueError, "InvalidArgument"),
        (lambda: compute.compact(batch, out=cuarrow.Limit(out, 0)), MemoryError, "OutOfMemory"),
    ):
        with pytest.raises(error) as raised:
            call()
        assert isinstance(raised.value, cuarrow.Error) and raised.value.kind == kind
    with pytest.raises(TypeError, match="not on a device"):
        compute.sum(pa.array([1]))
    with pytest.raises(TypeError, match="parentheses"):
        assert 0 < a < 9


def test_a_zoned_timestamp_takes_only_a_zoned_literal(out):
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
    batch = cuarrow.record_batch({"a": pa.array([noon], pa.timestamp("us", "-05:00"))}, out=out)
    assert values(compute.evaluate(a - noon, batch)) == [datetime.timedelta(0)]
    with pytest.raises(ValueError, match="time zone"):
        compute.evaluate(a - noon.replace(tzinfo=None), batch)


def test_an_expression_that_is_too_long_is_cheap_to_build_and_is_refused(out):
    doubled, long = a, sum([a] * 100_000, a)
    for _ in range(100):
        doubled += doubled
    for expr in (doubled, long):
        with pytest.raises(NotImplementedError, match="4,096"):
            compute.evaluate(expr, cuarrow.record_batch({"a": np.ones(1)}, out=out))


def test_several_columns_are_calculated_in_the_rows_that_are_kept(table, out):
    flights, is_late = cuarrow.record_batch(table, out=out), col("dep_delay") > 60
    late = table.filter(pc.greater(table["dep_delay"], 60))
    assert on_host(compute.filter(flights, is_late)) == late
    gain = col("dep_delay") - col("arr_delay")
    picked = on_host(compute.select(flights, {"to": col("dest"), "gain": gain, "one": 1}, where=is_late))
    gains = pc.subtract(late["dep_delay"], late["arr_delay"]).to_pylist()
    assert picked.to_pydict() == {"to": late["dest"].to_pylist(), "gain": gains, "one": [1] * len(late)}
    assert on_host(compute.select(flights, ["dest", "year"])).columns == [table["dest"], table["year"]]

    widened = on_host(
        compute.with_columns(flights, {"ahead": col("distance") - compute.min(flights["distance"])})
    )
    assert widened == table.append_column("ahead", pc.subtract(table["distance"], pc.min(table["distance"])))


def test_scalar_functions_are_as_in_pyarrow(table, out):
    flights, tails, delays = (
        cuarrow.record_batch(table, out=out),
        table["tailnum"].cast(pa.string()),
        table["dep_delay"],
    )
    for ours, theirs in (
        (col("tailnum").starts_with("N1"), pc.starts_with(tails, "N1")),
        (col("tailnum").ends_with("AA"), pc.ends_with(tails, "AA")),
        (col("tailnum").contains("23"), pc.match_substring(tails, "23")),
        (col("tailnum").is_in(["N14228", None]), pc.is_in(tails, pa.array(["N14228", None]))),
        (col("dep_delay").is_in(range(0, 100, 3)), pc.is_in(delays, pa.array(range(0, 100, 3), delays.type))),
        (abs(col("dep_delay")), pc.abs_checked(delays)),
        ((col("dep_delay") / 0.0).is_nan(), pc.equal(delays, 0)),
    ):
        assert pa.array(compute.evaluate(ours, flights).to_host()) == theirs, ours


def test_money_is_exact_as_in_pyarrow(out):
    cents = np.random.default_rng(0).integers(-(10**9), 10**9, (2, 100))
    price, rate = (
        pa.array([decimal.Decimal(int(n)) / 100 for n in row], pa.decimal128(15, 2)) for row in cents
    )
    lines = cuarrow.record_batch({"price": price, "rate": rate}, out=out)
    for ours, theirs in (
        (col("price") + col("rate"), pc.add(price, rate)),
        (
            col("price") * (decimal.Decimal(1) - col("rate")),
            pc.multiply(price, pc.subtract(decimal.Decimal(1), rate)),
        ),
    ):
        assert pa.array(compute.evaluate(ours, lines).to_host()) == theirs
    ratios = pc.divide(price.cast(pa.float64()), rate.cast(pa.float64())).to_pylist()
    assert values(compute.evaluate(col("price") / col("rate"), lines)) == pytest.approx(ratios, rel=1e-15)

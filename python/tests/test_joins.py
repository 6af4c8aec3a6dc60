"""Joins, against pyarrow and DuckDB. CUARROW_SEEDS raises the number of seeds."""

import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import generated
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from generated import shown
from keyed import (
    JOINS,
    assert_joined,
    downloaded,
    each_key_type,
    keys_of,
    large_keys,
    numbered,
    pools_of,
    randoms,
    uploaded,
)
from support import FLIGHTS, values

import cuarrow
from cuarrow import compute


def sides(left, right):
    return numbered(left, "left"), numbered(right, "right")


def pairs(left, right, out, how="inner"):
    """The rows of two arrays that a join pairs, in order. `JoinTable` must agree, whichever side is smaller."""
    left, right = (uploaded(side, out) for side in sides(pa.table({"key": left}), pa.table({"key": right})))
    once, again = (
        sorted(zip(values(found["left"]), values(found["right"]), strict=True), key=repr)
        for found in (compute.join(left, right, "key", how), compute.JoinTable(right, "key").join(left, how))
    )
    assert once == again
    return once


@each_key_type
def test_keys_of_every_type_give_pyarrows_rows(types, out):
    for random in randoms(types):
        pools, lengths = pools_of(random, types), [random.choice([0, 1, 33, 33]), 70]
        random.shuffle(lengths)
        left, right = sides(*(keys_of(random, types, length, pools) for length in lengths))
        on, ours, theirs = left.column_names[:-1], uploaded(left, out), uploaded(right, out)
        table = compute.JoinTable(theirs, on, out=out)
        for how in JOINS:
            assert_joined(compute.join(ours, theirs, on, how, out=out), left, right, on, how)
            assert_joined(table.join(ours, how, out=out), left, right, on, how)


def test_other_columns_may_have_any_type(out):
    for random in randoms("payloads"):
        tables = []
        for side in ("left", "right"):
            columns = {
                f"{side} {at}": generated.column(random, generated.any_type(random), 20) for at in range(6)
            }
            tables.append(numbered(pa.table({"key": random.choices(range(25), k=20), **columns}), side))
        found = compute.join(*(uploaded(table, out) for table in tables), "key", "full")
        for table in tables:
            rows = values(found[table.column_names[-1]])
            assert set(rows) >= set(range(20))
            for name in table.column_names[1:]:
                given = shown(table[name])
                assert shown(found[name]) == ["None" if row is None else given[row] for row in rows], name


@pytest.mark.parametrize(
    ("left", "right", "hows"),
    [
        (("dense", 60_000), ("dense", 50_000), ["inner", "anti"]),
        (("unique", 50_000), ("unique", 70_000), ["full", "semi"]),
        (("hundreds", 600_000), ("unique", 100), ["inner"]),
        (("zipf", 60_000), ("unique", 1000), ["left", "right"]),
        (("unique", 60_000), ("zipf", 50_000), ["inner"]),
        (("multiples of 2^32", 50_000), ("multiples of 2^32", 50_000), ["inner"]),
        (("unique", 300_000), ("late variety", 200_000), ["semi"]),
        (("strings", 50_000), ("strings", 5000), ["left"]),
        (("categories", 100_000), ("categories", 30), ["inner"]),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
def test_many_rows(left, right, hows, out):
    left, right = sides(pa.table({"key": large_keys(*left, 1)}), pa.table({"key": large_keys(*right, 2)}))
    for how in hows:
        found = compute.join(uploaded(left, out), uploaded(right, out), "key", how)
        assert len(found) > 0
        assert_joined(found, left, right, ["key"], how)


@pytest.fixture(scope="module")
def days():
    """The flights of two days, whose columns other than the keys have different names."""
    flights = pq.read_table(FLIGHTS)
    keys = ["tailnum", "carrier"]
    return *sides(flights[:900].select([*keys, "dest"]), flights[900:1800].select([*keys, "origin"])), keys


@pytest.mark.parametrize("how", JOINS)
def test_flights(how, days, out):
    left, right, on = days
    assert_joined(compute.join(uploaded(left, out), uploaded(right, out), on, how), left, right, on, how)


def test_many_threads_probe_one_table(days, out):
    left, right, on = days
    table, hows = compute.JoinTable(uploaded(right, out), on, out=out), [*JOINS] * 4
    parts = [numbered(left.drop_columns("left")[task * 30 :], "left") for task in range(len(hows))]
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda part, how: table.join(uploaded(part, out), how, out=out), parts, hows)
        for found, part, how in zip(results, parts, hows, strict=True):
            assert_joined(found, part, right, on, how)


@pytest.mark.parametrize("how", ["inner", "left", "right", "full"])
def test_integers_of_two_types_and_floats_match_as_in_duckdb(how, out):
    """pyarrow refuses keys of two types, and compares floats by their bits."""
    duckdb = pytest.importorskip("duckdb")
    cases = [(pa.float64(), pa.float64())]
    if how != "full":
        cases += [(pa.int8(), pa.int64()), (pa.uint64(), pa.int64())]
    for types in cases:
        for random in randoms(types):
            left, right = sides(*(pa.table({"key": generated.column(random, type, 60)}) for type in types))
            query = f'select l.left, r.right from "left" l {how} join "right" r on l.key = r.key'
            expected = sorted(duckdb.sql(query).fetchall(), key=repr)
            assert pairs(left["key"], right["key"], out, how) == expected


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (pa.array([-1, 5], pa.int8()), pa.array([5, 255, 261], pa.int64())),
        (pa.array([2**64 - 1, 5], pa.uint64()), pa.array([5, -1, None], pa.int64())),
        (pa.array(["p", "q"]).dictionary_encode(), pa.array(["q", "z"]).dictionary_encode()),
        (pa.array(["p", "q"]).dictionary_encode(), pa.array(["q", "z", ""], pa.large_string())),
        (pa.array(["p", "q" * 20], pa.string_view()), pa.array(["q" * 20, "q" * 21])),
        (pa.array([b"p", b"q"], pa.binary(1)), pa.array([b"q", b"qq", b""])),
        (pa.array([1, 2], pa.timestamp("s", "UTC")), pa.array([2], pa.timestamp("s", "+05:30"))),
        (
            pa.array([Decimal(1), Decimal(2)], pa.decimal128(5, 2)),
            pa.array([Decimal(2)], pa.decimal128(9, 2)),
        ),
        (pa.array([1.0, -0.0]), pa.array([0.0])),
        (pa.array([None, math.nan]), pa.array([-math.nan, None])),
    ],
    ids=lambda keys: str(keys.type),
)
def test_keys_match_by_value(left, right, out):
    assert pairs(left, right, out, "left") == [(0, None), (1, 0)]


@pytest.mark.parametrize(
    ("left", "right", "how"),
    [
        (pa.int64(), pa.float64(), "inner"),
        (pa.float32(), pa.float64(), "inner"),
        (pa.string(), pa.binary(), "inner"),
        (pa.timestamp("s"), pa.timestamp("ms"), "inner"),
        (pa.timestamp("s"), pa.timestamp("s", "UTC"), "inner"),
        (pa.decimal128(5, 2), pa.decimal128(5, 3), "inner"),
        (pa.int8(), pa.int64(), "full"),
    ],
    ids=str,
)
def test_keys_that_cannot_be_compared_are_refused(left, right, how, out):
    with pytest.raises(ValueError, match="a full join" if how == "full" else "cast one of them"):
        pairs(pa.nulls(1, left), pa.nulls(1, right), out, how)


def test_each_key_appears_once_and_other_names_that_clash_get_a_suffix(out):
    left = uploaded(pa.table({"x": [10, 20], "a": [1, 2]}), out)
    right = uploaded(pa.table({"b": [2, 3], "x": [200, 300]}), out)
    table = compute.JoinTable(right, "b")
    for how, expected in {
        "inner": {"x": [20], "a": [2], "x2": [200]},
        "right": {"x": [20, None], "b": [2, 3], "x2": [200, 300]},
        "full": {"x": [10, 20, None], "a": [1, 2, 3], "x2": [None, 200, 300]},
    }.items():
        for found in (
            compute.join(left, right, how=how, left_on="a", right_on="b", suffix="2"),
            table.join(left, how, left_on="a", suffix="2"),
        ):
            assert [*downloaded(found).sort_by("x").to_pydict().items()] == [*expected.items()]
    assert compute.join(left, left, "a").schema.names == ["x", "a", "x_right"]


def test_a_result_of_too_many_rows_is_refused_with_its_size(out):
    zeros = cuarrow.record_batch({"key": np.zeros(65_536, "int64")}, out=out)
    with pytest.raises(cuarrow.Error, match="4,294,967,296"):
        compute.join(zeros, zeros, "key")


def test_repeated_keys_and_nulls_that_match_nothing_cost_no_pairs(out):
    same, others = (
        cuarrow.record_batch({"key": keys}, out=out)
        for keys in (np.zeros(200_000, "int64"), np.arange(1, 1001))
    )
    assert len(compute.JoinTable(same, "key").join(others)) == 0
    nulls = cuarrow.record_batch({"key": pa.array([None] * 200_000 + [1])}, out=out)
    assert values(compute.join(nulls, nulls, "key", "semi")["key"]) == [1]


def test_a_lookup_shares_the_columns_of_the_side_that_it_keeps(out):
    left = cuarrow.record_batch({"key": np.arange(1000) % 3}, out=out)
    table = compute.JoinTable(cuarrow.record_batch({"key": np.arange(2), "x": np.arange(2)}, out=out), "key")
    results = cuarrow.Statistics(cuarrow.Pool(out.device))
    found = table.join(left, "left", out=results)
    assert values(found["x"]) == [[0, 1, None][row % 3] for row in range(1000)]
    assert results.usage().current_bytes < 2 * left.nbytes


def test_a_full_join_refuses_to_put_two_right_keys_in_one_column(out):
    left, right = (
        cuarrow.record_batch(pa.table(side), out=out) for side in ({"a": [1]}, {"x": [5], "y": [6]})
    )
    with pytest.raises(ValueError, match="must all differ"):
        compute.join(left, right, how="full", left_on=["a", "a"], right_on=["x", "y"])

"""`sort`, `top_k`, `distinct` and `encode` against pyarrow, and what all operations on keys have in common."""

import math
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from keyed import (
    assert_same_rows,
    downloaded,
    each_column,
    each_key_type,
    exact,
    keys_of,
    large_keys,
    numbered,
    plain,
    randoms,
    rows_at,
    uploaded,
)
from support import FLIGHTS, values

import cuarrow
from cuarrow import col, compute


def assert_ordered(table, by, descending, counts, out):
    """`sort` and `top_k` give the rows of pyarrow's stable sort."""
    batch, keys = uploaded(table, out), each_column(plain, table.select(by))
    directions = [
        (key, "descending" if down else "ascending") for key, down in zip(by, descending, strict=True)
    ]
    expected = rows_at(table, pc.sort_indices(keys, directions))
    found = downloaded(compute.sort(batch, by, descending=descending, nulls_first=False, out=out))
    assert found.schema == table.schema
    assert_same_rows(found, expected)
    for k in counts:
        assert_same_rows(
            downloaded(compute.top_k(batch, k, by, descending=descending, out=out)), expected[:k]
        )


def first_rows(table, on):
    keys = numbered(each_column(exact, table.select(on)))
    return keys.group_by(on, use_threads=False).aggregate([("row", "min")])["row_min"].sort()


def assert_distinct(table, on, out):
    found = downloaded(compute.distinct(uploaded(table, out), on, out=out))
    assert found.schema == table.schema
    assert_same_rows(found, rows_at(table, first_rows(table, on)))


def assert_encoded(column, out):
    found = pa.array(compute.encode(uploaded(pa.table({"x": column}), out)["x"], out=out).to_host())
    found.validate(full=True)
    if pa.types.is_dictionary(column.type):
        assert (found.type, exact(pa.chunked_array([found]))) == (column.type, exact(column))
        return
    expected = exact(column).dictionary_encode()
    assert found.type == pa.dictionary(pa.int32(), column.type)
    assert (found.indices, exact(pa.chunked_array([found.dictionary]))) == (
        expected.indices,
        expected.dictionary,
    )


@each_key_type
def test_keys_of_every_type_are_ordered_and_told_apart_as_by_pyarrow(types, out):
    for random in randoms(types):
        for length in (random.choice([0, 1, 33]), 300):
            keys = keys_of(random, types, length)
            table, by = numbered(keys), keys.column_names
            assert_ordered(table, by, [random.random() < 0.5 for _ in by], [0, 1, 40, 1000], out)
            assert_distinct(table, by, out)
            assert_encoded(keys["k0"], out)


@pytest.mark.parametrize("shape", ["few", "dense", "unique", "one hot key", "strings", "categories"])
def test_many_rows(shape, out):
    table = numbered(pa.table({"key": large_keys(shape, 50_000)}))
    assert_ordered(table, ["key"], [shape != "dense"], [100, 5000], out)
    assert_distinct(table, ["key"], out)
    assert_encoded(table["key"], out)


@pytest.mark.parametrize("descending", [True, False])
def test_the_top_of_many_floats_that_are_almost_in_order(descending, out):
    floats = np.arange(300_000) // 3 + np.where(np.arange(300_000) % 1000 == 0, np.nan, 0)
    table = numbered(pa.table({"key": pa.array(floats, mask=np.arange(300_000) % 777 == 0)}))
    expected = table.sort_by([("key", "descending" if descending else "ascending")])[:100]
    assert_same_rows(
        downloaded(compute.top_k(uploaded(table, out), 100, "key", descending=descending)), expected
    )


def test_flights(out):
    flights = pq.read_table(FLIGHTS, columns=["carrier", "tailnum", "dep_delay", "time_hour"])
    assert_ordered(flights, ["dep_delay", "carrier"], [True, False], [10], out)
    assert_distinct(flights, ["tailnum", "carrier"], out)
    assert_encoded(flights["tailnum"], out)


def test_where_nulls_and_nan_go_by_default(out):
    batch = uploaded(pa.table({"x": [None, 4, math.nan, 9]}), out)
    assert repr(values(compute.sort(batch, "x")["x"])) == "[None, 4.0, 9.0, nan]"
    assert repr(values(compute.sort(batch, "x", descending=np.True_)["x"])) == "[None, 9.0, 4.0, nan]"
    assert repr(values(compute.top_k(batch, 10**30, "x")["x"])) == "[9.0, 4.0, nan, None]"
    assert values(compute.top_k(batch, np.int64(2), "x", descending=False)["x"]) == [4, 9]


def test_an_ordered_dictionary_goes_by_its_order(out):
    levels = pa.DictionaryArray.from_arrays([1, 2, 0], ["low", "middle", "high"], ordered=True)
    batch = uploaded(pa.table({"level": levels}), out)
    assert values(compute.sort(batch, "level")["level"]) == ["low", "middle", "high"]
    assert values(compute.top_k(batch, 1, "level")["level"]) == ["high"]
    assert pa.array(compute.encode(batch["level"]).to_host()) == levels


def test_distinct_compares_whole_rows_unless_it_is_given_keys(out):
    batch = uploaded(pa.table({"a": [1, 1, 1, None, None], "b": [2, 3, 2, 2, 2]}), out)
    assert downloaded(compute.distinct(batch)).to_pydict() == {"a": [1, 1, None], "b": [2, 3, 2]}
    assert downloaded(compute.distinct(batch, "a")).to_pydict() == {"a": [1, None], "b": [2, 2]}


def test_keys_keep_their_extension_type(out):
    ids = pa.array([uuid.UUID(int=number).bytes for number in (7, 8, 7)], pa.uuid())
    batch = uploaded(pa.table({"id": ids}), out)
    for found in (
        compute.aggregate(batch, {}, "id"),
        compute.aggregate([batch, batch], {"max": col("id").max()}, "id"),
        compute.join(batch, batch, "id", "full"),
        compute.top_k(batch, 1, "id"),
        compute.distinct(batch),
    ):
        assert set(downloaded(found).schema.types) == {pa.uuid()}
    encoded = compute.encode(batch["id"])
    expected = pa.DictionaryArray.from_arrays(pa.array([0, 1, 0], pa.int32()), ids[:2])
    assert pa.array(encoded.to_host()) == expected
    assert encoded.type == cuarrow.array(expected, out=out).type


COUNT = {"n": compute.count_rows()}
MEAN = {"mean": col("n").mean()}
AGGREGATES = {"last": col("s").max(), "numbers": col("n").count_distinct()}
OPERATIONS = {
    "aggregate": lambda batch, **place: compute.aggregate(batch, AGGREGATES, "s", **place),
    "aggregate with a mask": lambda batch, **place: compute.aggregate(
        batch, MEAN, where=np.arange(len(batch)) > 1, **place
    ),
    "aggregate of batches": lambda batch, **place: compute.aggregate([batch] * 2, COUNT, "s", **place),
    **{
        f"{how} join": lambda batch, how=how, **place: compute.join(batch, batch.slice(3), "s", how, **place)
        for how in ("full", "semi")
    },
    "JoinTable": lambda batch, ctx, out: compute.JoinTable(batch, "s", ctx=ctx, out=ctx.temp).join(
        batch, "semi", ctx=ctx, out=out
    ),
    "sort": lambda batch, **place: compute.sort(batch, "s", **place),
    "top_k": lambda batch, **place: compute.top_k(batch, 2, "s", **place),
    "distinct": lambda batch, **place: compute.distinct(batch, "s", **place),
    "encode": lambda batch, **place: compute.encode(batch["s"], **place),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_resource_contract(name, out):
    batch = uploaded(pa.table({"s": ["a", None, "bc", "a", "d", "d"], "n": [1, 2, None, 4, 5, 6]}), out)
    cuarrow.testing.assert_resource_contract(
        lambda ctx, out: OPERATIONS[name](batch, ctx=ctx, out=out), out.device
    )


TABLE = pa.table({"k": [1], "s": ["a"], "list": [[1]]})
MISTAKES = [
    (lambda _: compute.aggregate(TABLE, COUNT), TypeError, "Table is not on a device"),
    (lambda _: compute.aggregate(TABLE.to_reader(), COUNT), TypeError, "RecordBatchReader.*record_batches"),
    (lambda b: compute.aggregate({"k": b["k"]}, COUNT), TypeError, "dict is not on a device"),
    (lambda _: compute.aggregate("t.parquet", COUNT), TypeError, "cuarrow.io.scan"),
    (lambda b: compute.aggregate(b["k"], COUNT), TypeError, "not one column"),
    (lambda _: compute.aggregate([], COUNT), ValueError, "no batch"),
    (lambda b: compute.aggregate(b, {}), ValueError, "at least one key or aggregate"),
    (lambda b: compute.aggregate(b, "k", COUNT), TypeError, "must be a dict"),
    (lambda b: compute.aggregate(b, {"x": col("k")}), TypeError, "'x' is Expr, not an aggregate"),
    (lambda b: compute.aggregate(b, COUNT, col("k")), TypeError, "with_columns"),
    (lambda b: compute.aggregate(b, COUNT, "other"), ValueError, 'no column "other"'),
    (
        lambda b: compute.aggregate(b, COUNT, "list"),
        NotImplementedError,
        '"list".*cannot be ordered or hashed',
    ),
    (lambda b: compute.aggregate(b, {"k": col("k").sum()}, "k"), ValueError, 'two columns are named "k"'),
    (
        lambda b: compute.aggregate(b, {"x": col("s").sum()}),
        NotImplementedError,
        '"x": Utf8 cannot be summed',
    ),
    (lambda b: compute.aggregate(b, COUNT, where=col("k")), ValueError, "must be Boolean"),
    (lambda b: compute.aggregate(b, COUNT, where=np.ones(2, bool)), ValueError, "has 2 rows"),
    (lambda b: compute.aggregate([b], COUNT, where=np.ones(1, bool)), TypeError, "must be an expression"),
    (lambda b: compute.select(b, {"x": col("k").sum()}), TypeError, "compute.aggregate"),
    (lambda _: col("k") - col("k").mean(), TypeError, "compute.aggregate"),
    (lambda b: compute.join(b, b), TypeError, "name the keys"),
    (lambda b: compute.join(b, b, "k", left_on="k"), TypeError, "name the keys"),
    (lambda b: compute.join(b, b, []), ValueError, "at least one key"),
    (lambda b: compute.join(b, b, "k", "outer"), ValueError, 'full, semi or anti, not "outer"'),
    (lambda b: compute.join(b, b, "k", None), TypeError, "how must be a str"),
    (lambda b: compute.join(b, b, "k", suffix=""), ValueError, "another suffix"),
    (lambda b: compute.join(b, b, left_on=["k", "s"], right_on="k"), ValueError, "2 keys.*right side 1"),
    (lambda b: compute.join(b, b.project(["s"]), "k"), ValueError, 'the right side.*no column "k"'),
    (lambda b: compute.join(b, TABLE, "k"), TypeError, "Table is not on a device"),
    (lambda b: compute.join(b, compute.JoinTable(b, "k"), "k"), TypeError, "its join method"),
    (lambda b: compute.sort(b, []), ValueError, "at least one key"),
    (lambda b: compute.sort(b, [("k", "descending")]), TypeError, "names of columns, not tuple"),
    (lambda b: compute.sort(b, "k", descending=[True, False]), ValueError, "one for each key"),
    (lambda b: compute.top_k(b, -1, "k"), ValueError, "negative"),
    (lambda b: compute.top_k(b, "k", 1), TypeError, "k is the number of rows"),
    (lambda b: compute.distinct(b, []), ValueError, "at least one key"),
    (lambda b: compute.encode(b), TypeError, "one column"),
    (lambda b: compute.encode(b["list"]), NotImplementedError, "cannot be ordered or hashed"),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_explained(call, kind, message, out):
    with pytest.raises(kind, match=message):
        call(cuarrow.record_batch(TABLE, out=out))

"""Operations that users write, against pyarrow."""

import decimal
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, values

import cuarrow
from cuarrow import compute
from cuarrow.compute import Elementwise
from cuarrow.testing import assert_resource_contract

LOWER = Elementwise(
    {"s": pa.string()},
    "for (i64 i = 0; i < s.len; i++) out.push(s[i] >= 'A' && s[i] <= 'Z' ? s[i] + 32 : s[i]);",
    pa.string(),
)


@pytest.fixture(scope="module")
def tails():
    return pq.read_table(FLIGHTS)["tailnum"].combine_chunks().cast(pa.string())


@pytest.mark.parametrize(
    "layout", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int16(), pa.string())]
)
def test_strings_are_read_in_every_layout(tails, out, layout):
    column = cuarrow.array(tails.cast(layout), out=out).slice(3)
    assert pa.array(LOWER(column, out=out).to_host()) == pc.ascii_lower(tails[3:])


def test_a_list_is_exploded_as_in_pyarrow(tails, out):
    lists = pc.split_pattern(tails, "1")
    repeat = Elementwise(
        {"parts": lists.type, "row": "int64"},
        "for (i64 i = 0; i < parts.len; i++) out.push(row);",
        pa.list_(pa.int64()),
    )
    column, rows = cuarrow.array(lists, out=out).slice(5), cuarrow.array(np.arange(len(lists) - 5), out=out)
    assert pa.array(repeat(column, rows).children[0].to_host()) == pc.list_parent_indices(lists[5:])
    assert_resource_contract(lambda ctx, out: repeat(column, rows, ctx=ctx, out=out), out.device)


def test_scalars_are_fitted_to_their_inputs(out):
    money = pa.decimal128(12, 2)
    add = Elementwise({"price": money, "fee": money}, "price + fee", money)
    prices = cuarrow.array(pa.array([decimal.Decimal("1.25"), None], money), out=out)
    assert values(add(prices, decimal.Decimal("0.5"))) == [decimal.Decimal("1.75"), None]
    assert values(add(2, prices)) == [decimal.Decimal("3.25"), None]
    assert values(add(prices, compute.max(prices))) == [decimal.Decimal("2.50"), None]
    assert values(add(prices, None)) == [None, None]
    with pytest.raises(cuarrow.Error, match="fee: Decimal128"):
        add(prices, decimal.Decimal("0.001"))


def test_a_function_pickles(out):
    assert values(pickle.loads(pickle.dumps(LOWER))(cuarrow.array(pa.array(["Ab"]), out=out))) == ["ab"]


def test_a_compile_error_points_into_the_source(out):
    with pytest.raises(cuarrow.Error, match=r"expression.2.*sqroot"):
        Elementwise({"x": "float64"}, "x +\n sqroot(x)", "float64")(cuarrow.array(np.ones(2), out=out))


def test_the_parts_are_as_in_pyarrow(tails, out):
    lengths = pc.binary_length(tails)
    column = cuarrow.array(lengths, out=out).slice(9)
    totals = pc.cumulative_sum(lengths[9:].cast(pa.int64()), skip_nulls=True)
    assert pa.array(compute.cumulative_sum(column).to_host()) == totals
    assert values(compute.offsets(column)) == [0, *pc.cumulative_sum(lengths[9:].fill_null(0)).to_pylist()]
    bits = pa.py_buffer(compute.validity(column).to_pybytes())
    assert pa.Array.from_buffers(pa.bool_(), len(column), [None, bits]) == lengths[9:].is_valid()


def test_too_many_bytes_need_a_large_type(out):
    lengths = cuarrow.array(np.full(3, 1 << 30), out=out)
    assert values(compute.offsets(lengths, large=True))[-1] == 3 << 30
    pad = Elementwise(
        {"n": "int64"}, 'for (i64 i = 0; i < n / 64; i++) out.push("' + "x" * 64 + '");', pa.string()
    )
    for too_many in (
        lambda: compute.offsets(lengths),
        lambda: pad(cuarrow.array(np.full(3 << 10, 1 << 20), out=out)),
    ):
        with pytest.raises(cuarrow.Error, match="3,221,225,472"):
            too_many()


def test_other_libraries_columns_are_uploaded(out):
    repeat = Elementwise({"s": "string", "n": "int64"}, "for (i64 i = 0; i < n; i++) out.push(s);", "string")
    words = pa.chunked_array([["a", None], ["bc"]])
    assert values(repeat(words, np.array([3, 1, 2]), out=out)) == ["aaa", None, "bcbc"]
    assert values(repeat(words, np.int64(1), out=out)) == words.to_pylist()
    with pytest.raises(TypeError, match="ctx="):
        repeat(words, 1, out)


def test_a_sum_of_decimals_and_a_null_list_are_scalars(out):
    money = pa.decimal128(9, 2)
    prices = cuarrow.array(pa.array([decimal.Decimal("1.50"), decimal.Decimal("4.50")], money), out=out)
    percent = Elementwise({"part": money, "whole": money}, "100 * part / whole", "int8")
    assert values(percent(prices, compute.sum(prices))) == [25, 75]
    count = Elementwise({"part": money, "tags": pa.list_(pa.string())}, "tags.len", "int8")
    assert values(count(prices, None)) == [None, None]


def test_a_result_becomes_a_column_or_a_mask(tails, out):
    table = pa.record_batch({"tail": tails, "row": np.arange(len(tails))}, metadata={"of": "2013"})
    batch = cuarrow.record_batch(table, out=out)
    lower, expected = LOWER(batch["tail"]), pc.ascii_lower(tails)
    added = compute.with_columns(batch, {"tail": lower, "was": compute.col("tail"), "again": expected})
    wanted = {"tail": expected, "row": table["row"], "was": tails, "again": expected}
    assert pa.record_batch(added.to_host()).equals(pa.record_batch(wanted, metadata={"of": "2013"}), True)

    is_short = Elementwise({"s": "string"}, "s.len < 6", "bool")(batch["tail"])
    short = compute.select(batch, {"tail": lower}, where=is_short)
    assert pa.array(short["tail"].to_host()) == expected.filter(pc.less(pc.binary_length(tails), 6))
    with pytest.raises(cuarrow.Error, match='"tail" has 2 rows'):
        compute.with_columns(batch, {"tail": lower.slice(0, 2)})


@pytest.mark.parametrize("where", [None, compute.col("row") >= 0, compute.col("row") > 0])
def test_columns_that_select_uploads_land_on_out(out, where):
    batch = cuarrow.record_batch({"row": np.arange(3)}, out=out)
    columns = {"n": np.arange(3), "kind": pa.array(["a", "b", "a"]).dictionary_encode(), "one": np.arange(1)}
    assert_resource_contract(
        lambda ctx, out: compute.select(batch, columns, where=where, ctx=ctx, out=out), out.device
    )

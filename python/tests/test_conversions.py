"""Slices, single values, and conversions to pyarrow, pandas and NumPy."""

import itertools
import random
from datetime import datetime
from decimal import Decimal

import generated
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import SAMPLE

import cuarrow
from cuarrow import col, compute


@pytest.fixture(params=["device", "host copy"])
def put(request, out):
    """Gives pyarrow's array or table as one of cuarrow's, on the device or downloaded again."""

    def put(data):
        is_column = isinstance(data, pa.Array | pa.ChunkedArray)
        made = (cuarrow.array if is_column else cuarrow.record_batch)(data, out=out)
        return made if request.param == "device" else made.to_host()

    return put


def test_slices_follow_pythons_rules_and_copy_nothing(put, out):
    words = ["a", None, "bc", "", "d"]
    batch = put(pa.table({"s": words}))
    allocations = out.usage().total_count
    for start, stop in itertools.product([None, 0, 2, 5, 9, -1, -4, -9, np.int8(1), 10**30], repeat=2):
        assert batch["s"][start:stop].to_pyarrow().to_pylist() == words[start:stop]
        assert batch[start:stop:1][1:].to_pyarrow().to_pydict() == {"s": words[start:stop][1:]}
    assert out.usage().total_count == allocations


def test_other_keys_are_refused_by_name(put):
    batch = put(SAMPLE)
    for data, step in itertools.product((batch, batch["n"]), (2, -1)):
        with pytest.raises(ValueError, match=f"step must be 1, not {step}: use compute.take"):
            data[::step]
    with pytest.raises(TypeError, match="name or position, not list"):
        batch[["n"]]
    with pytest.raises(TypeError, match="position or a slice .*, not str"):
        batch["n"]["a"]
    with pytest.raises(IndexError, match="no row -4 of 3"):
        batch["n"][-4]
    with pytest.raises(KeyError):
        batch["x"]


@pytest.mark.parametrize(
    "type", [*generated.KEYS, pa.list_(pa.int8()), pa.struct({"a": pa.string()})], ids=str
)
def test_a_row_is_the_scalar_and_the_value_that_pyarrow_gives(put, type):
    given = generated.column(random.Random(1), type, 12)
    column = put(given)
    for row in (0, 3, 7, 10, -1):
        assert column[row].type == type
        try:
            expected = repr(given[row].as_py())
        except (OverflowError, ValueError) as error:
            with pytest.raises(error.__class__):
                column[row:][:1].as_py()
        else:
            assert repr(column[row].as_py()) == repr(column[row:][:1].as_py()) == expected


@pytest.mark.parametrize(
    "given",
    [
        pa.array([1, 2, 3, 4]),
        pa.array([1, 2, None, 4], pa.int8()),
        pa.array([0.5, np.nan, None, -0.0]),
        pa.array([True, False, None, True]),
        pa.array(["a", "b", None, "c"]),
        pa.array(["a", "b", None, "a"]).dictionary_encode(),
        pa.array([5, 6, None, 5]).dictionary_encode(),
        pa.array([0, 1, None, 2], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array([Decimal("1.5"), Decimal("2.5"), None, None]),
        pa.array([[1], [2], None, [3]]),
    ],
    ids=lambda given: str(given.type),
)
def test_a_column_converts_as_pyarrows_does(put, given):
    column, given = put(pa.table({"c": given}))["c"][1:], pa.record_batch({"c": given[1:]})["c"]
    assert repr(column.to_pyarrow().to_pylist()) == repr(given.to_pylist()) and column.type == given.type
    pd.testing.assert_series_equal(column.to_pandas(), given.to_pandas())
    expected = repr(given.to_numpy(zero_copy_only=False))
    assert repr(column.to_numpy()) == repr(np.asarray(cuarrow.array(column).to_host())) == expected


def test_a_frame_gets_its_index_and_dtypes_back(put):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int64"),
            "kind": pd.Categorical(["b", "a", None], ["b", "a"], ordered=True),
        },
        index=pd.Index(["x", "y", "z"], name="key"),
    )
    table = pa.Table.from_pandas(frame)
    batch = put(table)
    pd.testing.assert_frame_equal(batch.to_pandas(), frame)
    pd.testing.assert_frame_equal(batch[1:].to_pandas(), frame[1:])
    assert batch.to_pyarrow().schema.equals(table.schema, check_metadata=True)
    assert batch["n"].to_pandas(types_mapper=pd.ArrowDtype).dtype == pd.ArrowDtype(pa.int64())


def test_a_batch_is_a_matrix_in_numpy(put):
    given = pa.record_batch({"a": [1, 2, 3], "b": [0.5, None, 1.5]})
    np.testing.assert_array_equal(put(given).to_numpy(), np.asarray(given), strict=True)
    assert put(SAMPLE)[:1].to_numpy().tolist() == [[1, "a"]]
    assert put(given.select([])).to_numpy().shape == (3, 0)
    with pytest.raises(TypeError, match="no one dtype"):
        put(pa.table({"a": [1.5], "t": [datetime.fromisoformat("2013-01-01")]})).to_numpy()


def test_numpy_cannot_change_a_host_copy(out):
    batch = cuarrow.record_batch({"a": np.arange(3), "b": pa.array([1, None, 3])}, out=out).to_host()
    for mine in (np.array(batch["a"]), batch["a"].to_numpy(writable=True), np.asarray(batch)):
        mine += 1
    view = np.asarray(batch["a"], copy=False)
    assert view.tolist() == [0, 1, 2] and not view.flags.writeable
    assert np.asarray(batch["a"], "f4").dtype == "f4"
    for data, dtype in ((batch["b"], None), (batch["a"], "f4"), (batch, None)):
        with pytest.raises(ValueError, match="copy"):
            np.asarray(data, dtype, copy=False)


def test_a_host_array_is_a_collection_of_its_values(out):
    column = cuarrow.array(SAMPLE["n"], out=out).to_host()
    assert list(column) == list(SAMPLE["n"])
    pd.testing.assert_series_equal(pd.Series(column), pd.Series([1, None, 3]))


def test_a_reduction_gives_its_value(out):
    batch = cuarrow.record_batch(pa.table({"n": [2**62, 2**62, None], "x": [0.5, None, 2.0]}), out=out)
    assert (
        compute.max(batch["n"]).as_py()
        == compute.max(batch["n"]).item()
        == int(compute.max(batch["n"]))
        == 2**62
    )
    assert float(compute.sum(batch["x"])) == float(compute.sum(batch["x"]).to_host()) == 2.5
    assert compute.max(batch).as_py() == {"n": 2**62, "x": 2.0}
    assert compute.aggregate(batch, {"mean": col("x").mean()}).item() == 1.25
    assert compute.sum(batch["n"][2:]).as_py() is None
    for convert, data, words in [
        (int, compute.sum(batch["n"][2:]), "null"),
        (float, batch["x"], "this has 3"),
        (cuarrow.Array.as_py, batch["x"][:0], "this has 0"),
        (cuarrow.RecordBatch.as_py, batch, "this has 3"),
        (cuarrow.RecordBatch.as_py, batch[:1].project([0, 0]), "several columns"),
        (cuarrow.RecordBatch.item, batch[:1], "needs one column"),
    ]:
        with pytest.raises(ValueError, match=words):
            convert(data)


def test_only_a_reduction_is_as_true_as_its_value(out):
    zeros, flags = (cuarrow.array(pa.array(given), out=out) for given in ([0, 0], [False, True, None]))
    assert [bool(zeros[:rows]) for rows in range(3)] == [False, True, True]
    assert not compute.sum(zeros) and compute.count(zeros) and not compute.max(zeros[:0])
    assert compute.max(flags) and not compute.min(flags) and flags and flags[1:2]
    for ambiguous in (flags[:1], flags[2:]):
        with pytest.raises(ValueError, match="ambiguous"):
            bool(ambiguous)


def test_one_row_compares_as_its_value_and_more_rows_point_to_expressions(out):
    column = cuarrow.array([5, -5], out=out)
    for total in (compute.sum(column), compute.sum(column).to_host()):
        assert total == 0 and total != 1 and -1 < total <= 0.0 and not total
        assert {total: "found"}[total] == "found"
    assert compute.min(cuarrow.array(["b", "a"], out=out)) == "a"
    for rows in (column, column.to_host(), column[:0]):
        with pytest.raises(TypeError, match="use an expression"):
            _ = rows == 5
    batch = cuarrow.record_batch({"n": column})
    assert compute.filter(batch, compute.min(column) < cuarrow.col("n")).item() == 5


@pytest.mark.parametrize("dtype", ["Int64", "int64", "int64[pyarrow]"])
def test_a_column_of_a_new_type_does_not_get_its_old_dtype_from_pandas(out, dtype):
    frame = pd.DataFrame({"x": [3, 1, 2], "kept": [7, 8, 9], "i": [1, 5, 3]}, dtype=dtype).set_index("i")
    halves = {name: cuarrow.col(name) / 2 for name in "xi"}
    found = compute.with_columns(cuarrow.record_batch(frame, out=out), halves).to_pandas()
    expected = pd.DataFrame({"x": [1.5, 0.5, 1], "kept": pd.array([7, 8, 9], dtype), "i": [0.5, 2.5, 1.5]})
    pd.testing.assert_frame_equal(found, expected.set_index("i"))


@pytest.mark.parametrize(
    "values", [np.array(["a", "é"]), np.array([1, "NaT"], "M8[us]"), np.array([None, 2])]
)
def test_numpy_arrays_that_are_not_tensors_become_pyarrows_columns(out, values):
    assert cuarrow.array(values, out=out).to_pyarrow() == pa.array(values)

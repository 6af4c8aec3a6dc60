"""Arrow data as other tools make it, against pyarrow."""

import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import on_host, values

import cuarrow
from cuarrow import col, compute

MIB = 1 << 20
LEVELS = ["low", "medium", "high"]


def views_with_garbage_under_a_null():
    views = struct.pack("<i12s", 2, b"ok") + b"\xee" * 16
    return pa.Array.from_buffers(pa.string_view(), 2, [pa.py_buffer(b"\1"), pa.py_buffer(views)])


def moved(array, shift):
    data = array.buffers()[1].to_pybytes()
    room = pa.allocate_buffer(len(data) + shift)
    memoryview(room).cast("B")[shift:] = data
    return pa.Array.from_buffers(array.type, len(array), [None, room.slice(shift)])


ODD_COLUMNS = {
    "bad text under a null": lambda: pc.if_else([True, False], pa.array([b"ok", b"\xff\xfe"]), None).cast(
        "string"
    ),
    "any view under a null": views_with_garbage_under_a_null,
    "a dictionary of an extension": lambda: pa.DictionaryArray.from_arrays(
        [0, 0], pa.array([b"x" * 16], pa.uuid())
    ),
    "an unaligned decimal": lambda: moved(pa.array([Decimal("1.5"), Decimal("2.5")]), 8),
    "an unaligned integer": lambda: moved(pa.array([1, 3]), 3),
    "a null where the field allows none": lambda: pa.StructArray.from_arrays(
        [pa.array([1, None])], fields=[pa.field("strict", pa.int64(), nullable=False)]
    ),
    "a null where the item allows none": lambda: pa.ListArray.from_arrays(
        [0, 1, 2], [1, None], pa.list_(pa.field("strict", pa.int64(), nullable=False))
    ),
}


@pytest.mark.parametrize("name", ODD_COLUMNS)
def test_what_pyarrow_validates_comes_back_and_can_be_used(name, out):
    table = pa.table({"c": ODD_COLUMNS[name]()}, metadata={b"\xff": b"\x80\0"})
    table.validate(full=True)
    batch = cuarrow.record_batch(table, out=out)
    compute.validate(batch)
    picked = [
        compute.compact(batch),
        compute.take(batch, np.arange(2)),
        compute.filter(batch, np.ones(2, bool)),
    ]
    for found in (batch, *picked, compute.concat([batch.slice(0, 1), batch.slice(1)])):
        assert pa.table(found.to_host()).equals(table, check_metadata=True)


@pytest.mark.parametrize(("categories", "groups"), [(3, 2), (126, 3)])
def test_a_categorical_in_row_groups_has_each_category_once(categories, groups, out, tmp_path):
    words = pa.array([f"c{row % categories}" for row in range(1000 * groups)])
    column = words.cast(pa.dictionary(pa.int8(), pa.string()))
    pq.write_table(pa.table({"c": column}), tmp_path / "t.parquet", row_group_size=1000)
    found = on_host(cuarrow.record_batch(pq.read_table(tmp_path / "t.parquet"), out=out))["c"]
    assert (found.type, len(found.dictionary), found.dictionary_decode()) == (column.type, categories, words)


@pytest.mark.parametrize("value_type", [pa.int64(), pa.string(), pa.large_string()], ids=str)
def test_large_dictionaries_are_merged_in_the_order_of_first_sight(value_type, out):
    numbers = np.random.default_rng(1).integers(0, 200_000, (6, 70_000))
    chunks = [pa.array(own, mask=own % 97 == 0).cast(value_type) for own in numbers]
    column = pa.chunked_array(chunk.dictionary_encode(null_encoding="encode") for chunk in chunks)
    found = on_host(cuarrow.record_batch(pa.table({"c": column}), out=out))["c"]
    assert found == pa.concat_arrays(chunks).dictionary_encode(null_encoding="encode")


def test_an_ordered_categorical_keeps_its_order_and_goes_by_it(out):
    chunks = [pa.DictionaryArray.from_arrays(keys, LEVELS, ordered=True) for keys in ([2], [0, 1])]
    batch = cuarrow.record_batch(pa.table({"c": pa.chunked_array(chunks)}), out=out)
    found = on_host(batch)["c"]
    assert (found.type.ordered, found.dictionary.to_pylist()) == (True, LEVELS)
    assert values(compute.max(batch["c"])) == ["high"]
    assert values(compute.evaluate(col("c") > "low", batch)) == [True, False, True]
    assert values(compute.sort_indices(batch)) == [1, 2, 0]


@pytest.mark.parametrize(
    "load", [cuarrow.record_batch, lambda *given, **place: list(cuarrow.record_batches(*given, **place))]
)
def test_a_dictionary_that_chunks_share_goes_up_once(load, out):
    rows = np.arange(50_000, dtype="int32")
    column = pa.DictionaryArray.from_arrays(rows, pa.array(rows).cast("string"))
    table = pa.Table.from_batches(pa.table({"d": column}).to_batches(1000))
    load(table, ctx=cuarrow.ExecContext(temp=out), out=out)
    assert out.usage().peak_bytes < 3 * table.get_total_buffer_size()


def test_a_row_that_stands_for_a_null_counts_as_one(out):
    items = pa.array([1, None, None, 2])
    for column in (
        pa.DictionaryArray.from_arrays([0, 1, None, 3], items),
        pc.run_end_encode(items),
        pa.UnionArray.from_sparse(pa.array([0] * 4, pa.int8()), [items]),
    ):
        uploaded = cuarrow.array(column, out=out)
        assert (compute.null_count(uploaded), values(compute.count(uploaded))) == (2, [2])


def test_an_extension_type_is_kept_or_refused(out):
    def periods(unit):
        return pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), unit, "tests"), pa.array([5, 7]))

    table = pa.record_batch({"days": periods("day"), "months": periods("month")})
    batch = cuarrow.record_batch(table, out=out)
    assert on_host(compute.max(batch)) == table.slice(1)
    assert pa.array(compute.count(batch["days"]).to_host()) == pa.array([2])
    assert values(compute.evaluate(col("days") <= col("days"), batch)) == [True, True]
    for refused in (
        lambda: compute.sum(batch),
        lambda: compute.sum(batch["days"]),
        lambda: compute.evaluate(col("days") < col("months"), batch),
    ):
        with pytest.raises(cuarrow.Error, match="extension type"):
            refused()


def test_polars_enums_with_different_categories_are_not_joined(out):
    def enum(words):
        column = pa.DictionaryArray.from_arrays([0], words, ordered=True)
        listed = {"_PL_ENUM_VALUES2": "".join(f"{len(word)};{word}" for word in words)}
        return cuarrow.record_batch(
            pa.record_batch([column], pa.schema([pa.field("e", column.type, metadata=listed)])), out=out
        )

    assert len(compute.concat([enum(LEVELS), enum(LEVELS)])) == 2
    with pytest.raises(ValueError, match="_PL_ENUM_VALUES2"):
        compute.concat([enum(LEVELS[:2]), enum(LEVELS)])


def test_an_ambiguous_name_picks_no_column(out, path):
    table = pa.record_batch([pa.array([1, 2]), pa.array(["x", "y"]), pa.array([30, 40])], names=["id"] * 3)
    with cuarrow.Server(path, out=out) as server:
        ticket = server.put("t", cuarrow.record_batch(table, out=out))
        [batch] = ticket.open()
        assert on_host(compute.concat([batch, batch])) == pa.concat_batches([table, table])
        for pick in (
            lambda: batch["id"],
            lambda: batch.project(["id"]),
            lambda: compute.evaluate(col("id") > 1, batch),
            lambda: compute.hash_partition(batch, "id", 2),
            lambda: ticket.open(columns=["id"]),
        ):
            with pytest.raises((cuarrow.Error, KeyError), match="ambiguous"):
                pick()


def test_too_many_runs_are_an_error_and_no_panic(out, capfd):
    runs = cuarrow.array(pa.RunEndEncodedArray.from_arrays(pa.array([1, 2], pa.int16()), [1, 2]), out=out)
    for grow in (lambda: compute.take(runs, np.arange(40_000) % 2), lambda: compute.concat([runs] * 20_000)):
        with pytest.raises(ValueError, match="40,000"):
            grow()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "make",
    [
        lambda piece: pa.table({"v": pa.chunked_array([piece] * 9)}),
        lambda piece: {str(name): piece for name in range(9)},
        lambda piece: pa.record_batch({str(name): piece for name in range(9)}),
    ],
)
def test_an_exception_holds_none_of_the_failed_calls_memory(make, device):
    pool = cuarrow.Pool(device, limit=8 * MIB)
    with pytest.raises(MemoryError) as raised:
        cuarrow.record_batch(make(pa.array(np.zeros(MIB // 8))), ctx=cuarrow.ExecContext(temp=pool), out=pool)
    assert (raised.value.kind, pool.report().live_bytes) == ("OutOfMemory", 0)


def test_a_result_with_no_rows_keeps_its_categories(out):
    column = cuarrow.array(pa.array(["a", "b"]).dictionary_encode(), out=out)
    for empty in (
        compute.filter(column, pa.array([False, False])),
        compute.take(column, pa.array([], "int8")),
    ):
        assert pa.array(empty.to_host()).dictionary.to_pylist() == ["a", "b"]

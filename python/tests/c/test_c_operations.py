"""The C library's built-in operations."""

import ctypes as ct
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import generated
import library
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from library import PEOPLE, Array, array_from, call, elementwise, fails, list_of, names, operands, type_of
from support import FLIGHTS, eventually, rows_of

import cuarrow

pytestmark = pytest.mark.skipif("CUARROW_C_PREFIX" not in os.environ, reason="needs CUARROW_C_PREFIX")


def listed(data):
    return repr(data.to_pylist())


@pytest.mark.parametrize("skip", [0, 3, 11])
@pytest.mark.parametrize("column", [None, *PEOPLE.schema.names])
def test_filter_take_and_concat_match_a_model_and_keep_the_contract(c, column, skip):
    whole = PEOPLE if column is None else PEOPLE[column]
    type, rows, data = type_of(whole), whole.to_pylist()[skip:], c.upload(whole, skip)
    for keep in ([True, None, False, True] * 3, [True] * 12, [False] * 12):
        mask = c.upload(pa.array(keep[: len(rows) + 1], pa.bool_()), 1)
        assert c.run(type, "filter", *data, *mask).to_pylist() == list(itertools.compress(rows, keep[1:]))
    null = dict.fromkeys(PEOPLE.schema.names) if column is None else None
    for indices in ([2, None, 0, 2], [0], []) if rows else ([], [None]):
        taken = c.run(type, "take", *data, *c.upload(pa.array(indices, pa.uint8())))
        assert taken.to_pylist() == [null if index is None else rows[index] for index in indices]
    parts = list_of(Array, [data[1], c.upload(whole[:2])[1], data[1]])
    assert c.run(type, "concat", data[0], parts, 3).to_pylist() == rows + whole[:2].to_pylist() + rows
    assert c.run(type, "concat", data[0], parts, 1).to_pylist() == rows
    assert len(c.run(type, "concat", data[0], None, 0)) == 0


@pytest.mark.parametrize("seed", range(20))
def test_any_type_is_filtered_and_joined(c, seed):
    draw = random.Random(seed)
    chunks = generated.column(draw, generated.any_type(draw), 40)
    type, parts = pa.field("", chunks.type), [c.upload(chunk) for chunk in chunks.chunks]
    schema, keep = parts[0][0], [draw.random() < 0.5 for _ in range(40)]
    parts = list_of(Array, [array for _, array in parts])
    joined = c.keep(array_from("concat", schema, parts, len(parts), c.ctx, c.out))
    kept = array_from("filter", schema, joined, *c.upload(pa.array(keep)), c.ctx, c.out)
    assert listed(c.download(type, kept)) == repr(list(itertools.compress(chunks.to_pylist(), keep)))


def test_a_nullable_struct_is_an_array(c):
    points = pa.array([{"x": 1}, None, {"x": None}])
    taken = c.run(type_of(points), "take", *c.upload(points), *c.upload(pa.array([2, 1, None, 0])))
    assert taken.to_pylist() == [{"x": None}, None, None, {"x": 1}]


def test_an_ordered_dictionary_sorts_by_its_order(c):
    sizes = pa.DictionaryArray.from_arrays([2, 0, 1], ["small", "medium", "large"], ordered=True)
    by_itself = list_of(library.SortKey, [(None, 0, 0)])
    assert (
        c.run(type_of(sizes), "sort", *c.upload(sizes), by_itself, 1).to_pylist()
        == sizes.dictionary.to_pylist()
    )


@pytest.mark.parametrize("skip", [0, 3, 11])
@pytest.mark.parametrize(("descending", "nulls_last"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_sorts_match_a_model(c, descending, nulls_last, skip):
    def in_order(rows, value):
        nulls, rest = ([row for row in rows if (value(row) is None) == wanted] for wanted in (True, False))
        rest.sort(key=value, reverse=descending)
        return rest + nulls if nulls_last else nulls + rest

    rows, people = PEOPLE.to_pylist()[skip:], c.upload(PEOPLE, skip)
    keys = list_of(library.SortKey, [(name, descending, nulls_last) for name in (b"town", b"age")])
    order = in_order(in_order(range(len(rows)), lambda at: rows[at]["age"]), lambda at: rows[at]["town"])
    assert c.run(pa.uint32(), "sort_indices", *people, keys, 2).to_pylist() == order
    assert c.run(PEOPLE.schema, "sort", *people, keys, 2).to_pylist() == [rows[at] for at in order]
    by_itself = list_of(library.SortKey, [(None, descending, nulls_last)])
    sorted_names = c.run(pa.string(), "sort", *c.upload(PEOPLE["name"], skip), by_itself, 1)
    assert sorted_names.to_pylist() == in_order([row["name"] for row in rows], lambda name: name)


def partition(c, type, data, keys, count):
    report = c.check(data[0], lambda *rest: call("hash_partition", *data, names(keys), count, *rest), count)
    assert report.broken_rule == 0, report.words
    call("hash_partition", *data, names(keys), count, c.ctx, c.out, parts := (Array * count)())
    return [c.download(type, part).to_pylist() for part in parts]


@pytest.mark.parametrize("skip", [0, 3, 11])
def test_partitions_keep_keys_together_and_rows_in_order(c, skip):
    rows, parts = PEOPLE.to_pylist()[skip:], partition(c, PEOPLE.schema, c.upload(PEOPLE, skip), ["age"], 3)
    part_of = {row["age"]: index for index, part in enumerate(parts) for row in part}
    assert parts == [[row for row in rows if part_of[row["age"]] == index] for index in range(3)]
    assert not rows or len(set(part_of.values())) > 1
    ages = partition(c, pa.int32(), c.upload(PEOPLE["age"], skip), None, 3)
    assert ages == [[row["age"] for row in part] for part in parts]


def test_real_flights_match_pyarrow(c):
    [flights] = pq.read_table(FLIGHTS).combine_chunks().to_batches()
    late, data = pc.greater(flights["dep_delay"], 60), c.upload(flights)
    kept = c.keep(array_from("filter", *data, *c.upload(late), c.ctx, c.out))
    keys = list_of(library.SortKey, [(b"carrier", 0, 1), (b"dep_delay", 1, 1)])
    result = c.download(flights.schema, array_from("sort", data[0], kept, keys, 2, c.ctx, c.out))
    expected = flights.filter(late)
    plain = pa.table({"carrier": expected["carrier"].cast(pa.string()), "delay": expected["dep_delay"]})
    order = pc.sort_indices(plain, [("carrier", "ascending"), ("delay", "descending")])
    assert len(result) > 1000 and rows_of(result) == rows_of(expected.take(order))


def test_a_result_that_shares_memory_outlives_its_input(c):
    people = c.upload(PEOPLE, 3)
    towns = array_from("batch_column", *people, 2, c.ctx, c.out)
    assert c.usage(c.out).total_bytes == 0
    everyone = array_from("filter", *people, *c.upload(pa.array([True] * 8)), c.ctx, c.out)
    c.release_all()
    assert c.usage(c.inputs).current_bytes > 0
    # These would take the input's place, if it had been freed.
    for _ in range(20):
        c.upload(pa.array([-1] * 30))
    assert c.download(PEOPLE["town"].type, towns).to_pylist() == PEOPLE["town"][3:].to_pylist()
    assert c.download(PEOPLE.schema, everyone).to_pylist() == PEOPLE[3:].to_pylist()


@pytest.mark.parametrize("skip", [0, 3, 11])
def test_no_result_shares_another_librarys_memory(c, out, skip):
    rows = PEOPLE.to_pylist()[skip:]
    people = c.adopt(cuarrow.record_batch(PEOPLE, out=out).slice(skip))
    mask = c.adopt(cuarrow.array(pa.array([True] * len(rows), pa.bool_()), out=out))
    assert c.run(PEOPLE.schema, "filter", *people, *mask).to_pylist() == rows
    assert sum(map(len, partition(c, PEOPLE.schema, people, ["age"], 3))) == len(rows)
    for index, field in enumerate(PEOPLE.schema):
        assert c.run(field, "batch_column", *people, index).to_pylist() == [row[field.name] for row in rows]
    everyone = array_from("filter", *people, *mask, c.ctx, c.out)
    notes = array_from("batch_column", *people, 3, c.ctx, c.out)
    c.release_all()
    eventually(lambda: out.usage().current_bytes == 0)
    others = [cuarrow.array(np.full(30, -1), out=out) for _ in range(40)]
    assert c.download(PEOPLE.schema, everyone).to_pylist() == rows
    assert c.download(pa.string_view(), notes).to_pylist() == [row["note"] for row in rows]
    del others


@pytest.mark.parametrize("misalignment", [0, 1])
def test_a_result_does_not_share_a_column_that_is_still_writable(c, misalignment):
    columns, pointer = pa.schema({"n": pa.int32()}), library.POINTER
    scratch = library.pointer_from("writable_array_new", c.schema(pa.int32()), 3, c.ctx, c.out)
    address = call("writable_array_values", scratch) + misalignment
    c.write(address, np.array([5, 6], "i4"))
    call("context_synchronize", c.ctx)

    never_called = library.RELEASE(lambda _: None)
    common = {"length": 2, "release": ct.cast(never_called, pointer)}
    column = Array(n_buffers=2, buffers=list_of(pointer, [None, address]), **common)
    children = list_of(pointer, [ct.addressof(column)])
    batch = Array(n_buffers=1, buffers=list_of(pointer, [None]), n_children=1, **common)
    batch.children, batch.device_id = ct.addressof(children), c.ordinal
    batch.device_type = 1 if c.ordinal < 0 else 2

    assert c.run(pa.int32(), "batch_column", c.schema(columns), batch, 0).to_pylist() == [5, 6]
    result = array_from("batch_column", c.schema(columns), batch, 0, c.ctx, c.out)
    c.write(address, bytes(8))
    call("writable_array_free", scratch)
    assert c.download(pa.int32(), result).to_pylist() == [5, 6]


@pytest.mark.parametrize("format", ["+l", "+L", "+vl", "+vL", "+m", "+w:2", "+r"])
def test_a_schema_that_lacks_a_child_is_refused_quietly(c, format, capfd):
    schema, text = library.Schema.from_buffer_copy(c.schema(pa.int8())), ct.c_char_p(format.encode())
    schema._head[0] = ct.cast(text, library.POINTER)
    with fails(f"INVALID_DATA: the schema lacks a child: .* needs {2 if format == '+r' else 1}, and has 0"):
        array_from("concat", schema, None, 0, c.ctx, c.out)
    assert capfd.readouterr().err == ""


def test_validating_another_librarys_array_lets_results_share_it(c, out):
    people = c.adopt(cuarrow.record_batch(PEOPLE, out=out))
    call("validate", *people, c.ctx)
    column = array_from("batch_column", *people, 1, c.ctx, c.out)
    c.release_all()
    assert c.usage(c.out).total_bytes == 0 and out.usage().current_bytes > 0
    assert c.download(pa.string(), column) == PEOPLE["name"]
    eventually(lambda: out.usage().current_bytes == 0)


def test_threads_share_one_input(c):
    people, indices = c.upload(PEOPLE), c.upload(pa.array([4, 0]))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: array_from("take", *people, *indices, c.ctx, c.out), range(40)))
    expected = [PEOPLE.to_pylist()[row] for row in (4, 0)]
    assert [c.download(PEOPLE.schema, result).to_pylist() for result in results] == [expected] * 40


def test_an_operation_names_each_null_argument(c):
    data, mask, indices = (c.upload(pa.array(values)) for values in ([5, 6], [True, False], [1]))
    batch, key = c.upload(PEOPLE), list_of(library.SortKey, [(None, 0, 0)])
    function, operand = elementwise(c, {"x": pa.int64()}, "x", pa.int64()), operands(data)
    for name, *arguments in [
        ("filter", *data, *mask),
        ("take", *data, *indices),
        ("concat", *data, 1),
        ("sort", *data, key, 1),
        ("sort_indices", *data, key, 1),
        ("hash_partition", *data, None, 1),
        ("batch_column", *batch, 0),
        ("elementwise_call", function, operand, 1),
    ]:
        arguments += [c.ctx, c.out, result := Array()]
        for index, parameter in enumerate(library.prototypes()[name][1]):
            if "*" in parameter and arguments[index] is not None:
                with fails(f"INVALID_ARGUMENT: `{parameter.split('*')[-1]}` is null"):
                    call(name, *arguments[:index], None, *arguments[index + 1 :])
        assert not result.release
        call(name, *arguments)
        result.close()


def test_wrong_arguments_are_refused_and_the_input_survives(c):
    people, ages = c.upload(PEOPLE), c.upload(PEOPLE["age"])
    strict = c.schema(pa.field("", pa.int64(), nullable=False)), c.upload(pa.array([1]))[1]

    def key(name):
        return list_of(library.SortKey, [(name, 0, 0)]), 1

    for pattern, name, *arguments in [
        ("must be Boolean, not Int32", "filter", *people, *ages),
        ("the mask has 1 rows", "filter", *people, *c.upload(pa.array([True]))),
        ("`input` has been released", "filter", people[0], Array(), *ages),
        ("indices must be integers", "take", *people, *c.upload(pa.array([0.5]))),
        ("row 1 is outside", "take", *people, *c.upload(pa.array([0, 11]))),
        ("row 0 is outside", "take", *people, *c.upload(pa.array([-1]))),
        ("not nullable", "take", *strict, *c.upload(pa.array([0, None]))),
        ("INVALID_DATA.*parts.0.", "concat", people[0], ages[1], 1),
        ("INVALID_DATA.*44 bytes", "concat", c.schema(pa.int64()), ages[1], 1),
        ("absent", "sort", *people, *key(b"absent")),
        ("`column` is null", "sort", *people, *key(None)),
        ("its own key", "sort", *ages, *key(b"age")),
        ("at least one key", "sort", *people, None, 0),
        ("UNSUPPORTED.*tags", "sort", *people, *key(b"tags")),
        ("partitions, not 0", "hash_partition", *ages, None, 0),
        ("partitions, not", "hash_partition", *ages, None, -1),
        ("its own key", "hash_partition", *ages, names(["age"]), 1),
        ("absent", "hash_partition", *people, names(["absent"]), 1),
        ("5 columns, so none has index 5", "batch_column", *people, 5),
        ("a batch is a struct", "batch_column", *ages, 0),
    ]:
        with fails(pattern):
            array_from(name, *arguments, c.ctx, c.out)
    assert c.download(PEOPLE.schema, people[1]) == PEOPLE

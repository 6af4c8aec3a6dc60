"""Writing an operation in C, and checking where its memory goes."""

import ctypes as ct
import os
import re
from contextlib import ExitStack

import library
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from library import (
    PEOPLE,
    Array,
    Failure,
    array_from,
    call,
    elementwise,
    fails,
    operands,
    pointer_from,
)

pytestmark = pytest.mark.skipif("CUARROW_C_PREFIX" not in os.environ, reason="needs CUARROW_C_PREFIX")

# Elementwise


@pytest.mark.parametrize("skip", [0, 3, 11])
def test_elementwise_takes_slices_dictionaries_and_scalars(c, skip):
    source = "out.push(name); out.push(town); out.push_digits(age + extra);"
    inputs = {"name": pa.string(), "town": pa.string(), "age": pa.int32(), "extra": pa.int32()}
    columns = [c.upload(PEOPLE[name], skip) for name in ("name", "town", "age")]
    given = operands(*columns, c.upload(pa.array([100], pa.int32())), scalars=[3])
    result = c.run(pa.string(), "elementwise_call", elementwise(c, inputs, source, pa.string()), given, 4)
    ages = pc.add(PEOPLE["age"], 100).cast(pa.string())
    assert (
        result
        == pc.binary_join_element_wise(PEOPLE["name"], PEOPLE["town"].cast(pa.string()), ages, "")[skip:]
    )


def test_a_result_that_could_have_had_nulls_keeps_the_contract(c):
    halve = elementwise(c, {"x": pa.int64()}, "x % 2 ? null_row() : x / 2", pa.int64())
    for values, halves in ([2, 8], [1, 4]), ([2, 3], [1, None]):
        given = operands(c.upload(pa.array(values)))
        assert c.run(pa.int64(), "elementwise_call", halve, given, 1).to_pylist() == halves


def test_elementwise_errors_name_their_cause(c):
    add = elementwise(c, {"x": pa.int64(), "y": pa.int64()}, "x + y", pa.int64())
    broken = elementwise(c, {"x": pa.int64()}, "x + undeclared", pa.int64())
    not_text = elementwise(c, {"x": pa.int64()}, "out.push(u8(255));", pa.string())
    one, two, words = (c.upload(pa.array(values)) for values in ([1], [1, 2], ["a"]))
    for pattern, function, given in [
        ("takes .x: Int64, y: Int64., and was given .Int64.", add, operands(one)),
        ("was given .Int64, Utf8.", add, operands(one, words)),
        ("1 and 2 rows", add, operands(one, two)),
        ("a scalar must have one row", add, operands(one, two, scalars=[1])),
        (r"`operands\[0\].schema` is null", add, (library.Operand * 2)()),
        ("undeclared", broken, operands(one)),
        ("INVALID_DATA.*UTF-?8", not_text, operands(one)),
    ]:
        with fails(pattern):
            array_from("elementwise_call", function, given, len(given), c.ctx, c.out)
    with fails("named as a variable"):
        elementwise(c, {"a b": pa.int64()}, "1", pa.int64())
    with fails("must be a struct"):
        pointer_from("elementwise_new", one[0], "1", one[0])


@pytest.mark.skipif("CUARROW_NVRTC" not in os.environ, reason="needs CUARROW_NVRTC")
def test_elementwise_source_is_checked_for_a_gpu(c):
    call("elementwise_check", elementwise(c, {"x": pa.int64()}, "x + 1", pa.int64()), 90)
    with fails("undeclared"):
        call("elementwise_check", elementwise(c, {"x": pa.int64()}, "undeclared", pa.int64()), 90)


# Writable columns


def fill(c, schema, length, buffers, ctx, out, result):
    """Writes Arrow's buffers, as pyarrow lists them, into a writable column, and freezes it."""
    validity, *offsets, values = buffers
    column = pointer_from("writable_array_new", schema, length, ctx, out)
    try:
        if validity is not None:
            c.write(pointer_from("writable_array_allocate_validity", column), validity, ctx)
        if offsets:
            c.write(call("writable_array_offsets", column), offsets[0], ctx)
            assert call("writable_array_values", column) is None
            address = pointer_from("writable_array_allocate_bytes", column, len(values))
            assert address == call("writable_array_values", column)
        c.write(call("writable_array_values", column), values, ctx)
    except Failure:
        call("writable_array_free", column)
        raise
    call("writable_array_freeze", column, result)


@pytest.mark.parametrize(
    "expected",
    [
        pa.array([1, None, 3] * 30, pa.int16()),
        pa.array([True, None, False] * 30),
        pa.array([[1.5, 2.5], None], pa.list_(pa.float32(), 2)),
        pa.array(["日本", None, "", "a"] * 20),
        pa.array(["a", "bc"], pa.large_string()),
        pa.array([b"\xff", None], pa.binary()),
        pa.array([None, ""], pa.large_binary()),
        pa.array([], pa.string()),
    ],
    ids=lambda array: str(array.type),
)
def test_a_writable_column_has_nulls_and_strings(c, expected):
    buffers = expected.buffers()
    if pa.types.is_fixed_size_list(expected.type):
        del buffers[1]
    arguments = c, c.schema(expected.type), len(expected), buffers
    report = c.check(arguments[1], lambda *rest: fill(*arguments, *rest))
    assert report.broken_rule == 0, report.words
    fill(*arguments, c.ctx, c.out, result := Array())
    assert result.null_count == expected.null_count
    assert c.download(expected.type, result) == expected


def test_a_bitmap_with_no_nulls_is_not_taken_for_a_temporary(c):
    schema = c.schema(pa.int8())

    def through_statistics(ctx, out, result):
        with ExitStack() as stack:
            stack.callback(call, "resource_free", counted := pointer_from("statistics_new", out))
            fill(c, schema, 1, [b"", b"\7"], ctx, counted, result)

    for operation in (lambda *rest: fill(c, schema, 1, [b"", b"\7"], *rest), through_statistics):
        report = c.check(schema, operation)
        assert report.broken_rule == 0, report.words


def test_a_bitmap_that_is_a_temporary_counts_as_one(c):
    """A value of this type has no bytes, so the scratch column's only allocation is its bitmap."""
    scratch_type, schema = c.schema(pa.binary(0)), c.schema(pa.int8())

    def operation(scratch_on, ctx, out, result):
        for _ in range(3):
            fill(c, scratch_type, 1, [b"\0", b""], ctx, scratch_on, scratch := Array())
            scratch.close()
        fill(c, schema, 1, [None, b"\7"], ctx, out, result)

    wrong = c.check(schema, lambda ctx, out, result: operation(out, ctx, out, result))
    assert wrong.broken_rule == 2 and "8 bytes from `out` were used as a temporary" in wrong.words
    right = c.check(schema, lambda ctx, *rest: operation(call("context_temp", ctx), ctx, *rest))
    assert (right.broken_rule, right.temp.peak_bytes) == (0, 8), right.words


def test_a_bitmap_with_no_nulls_passes_through_later_steps(c):
    schema, columns = c.schema(pa.int8()), pa.schema({"n": pa.int8()})

    def operation(ctx, out, result):
        fill(c, schema, 3, [b"", b"\5\6\7"], ctx, out, column := Array())
        assert column.null_count == 0 and not column.buffers[0]
        column.offset, column.length, column.null_count = 1, 2, -1
        call("batch_from_columns", c.schema(columns), column, 1, ctx, result)

    report = c.check(c.schema(columns), operation)
    assert report.broken_rule == 0, report.words
    operation(c.ctx, c.out, result := Array())
    assert c.download(columns, result).to_pydict() == {"n": [6, 7]}


@pytest.mark.parametrize(("type", "empty"), [(pa.string(), ""), (pa.int8(), 0)])
def test_an_untouched_column_is_empty_strings_or_zeros(c, type, empty):
    column = pointer_from("writable_array_new", c.schema(type), 70, c.ctx, c.out)
    pointer_from("writable_array_allocate_validity", column)
    assert c.download(type, array_from("writable_array_freeze", column)).to_pylist() == [empty] * 70


@pytest.mark.parametrize(("type", "width"), [(pa.string(), "i4"), (pa.large_string(), "i8")])
@pytest.mark.parametrize(
    ("offsets", "data", "validity"),
    [
        ([0, 2, 5], b"abcd", None),
        ([0, 3, 2], b"abcd", None),
        ([-1, 0, 2], b"abcd", None),
        ([0, 1, 1], b"", None),
        ([0, 2**31 - 1, 4], b"abcd", b"\0"),
        ([0, 1, 2], b"a\xff", None),
        ([0, 1, 2], "é".encode(), None),
    ],
)
def test_freezing_refuses_bad_offsets_and_text(c, type, width, offsets, data, validity):
    with fails("INVALID_DATA"):
        fill(
            c, c.schema(type), 2, [validity, np.array(offsets, width).tobytes(), data], c.ctx, c.out, Array()
        )


def test_writable_columns_refuse_misuse(c):
    def column(type, length=1):
        return c.new("writable_array_new", "writable_array_free", c.schema(type), length, c.ctx, c.pool)

    words, strict = column(pa.string()), column(pa.field("", pa.int8(), nullable=False))
    for name, *arguments in [("allocate_bytes", words, 1), ("allocate_validity", words)]:
        pointer_from(f"writable_array_{name}", *arguments)
        with fails("allocated already"):
            pointer_from(f"writable_array_{name}", *arguments)
    with fails("ARROW_FLAG_NULLABLE"):
        pointer_from("writable_array_allocate_validity", strict)
    with fails("not Int8"):
        pointer_from("writable_array_allocate_bytes", strict, 1)
    assert call("writable_array_offsets", strict) is None
    with fails("UNSUPPORTED: a writable column has strings.*not Utf8View"):
        column(pa.string_view())
    with fails("OUT_OF_MEMORY"):
        column(pa.large_string(), -1)


def test_a_buffer_is_zeros_on_the_temporary_resource(c):
    buffer = pointer_from("buffer_new", 1000, c.ctx, call("context_temp", c.ctx))
    address = call("buffer_address", buffer)
    assert address % 256 == 0 and c.usage(call("context_temp", c.ctx)).current_bytes == 1000
    assert c.ordinal >= 0 or ct.string_at(address, 1000) == bytes(1000)
    c.write(address, b"x" * 1000)
    call("buffer_free", buffer)
    assert c.usage(c.temp).current_bytes == 0


# The contract check


@pytest.mark.parametrize(
    ("mistake", "rule", "words"),
    [
        (None, 0, "the resource contract was kept: 32 B of output"),
        ("leak", 1, "mine: rule 1 .*: 100 bytes from .* are still live"),
        ("scratch on out", 2, "100 bytes from `out` were used as a temporary"),
        ("leak on out", 2, "100 bytes from `out` are live, but not in the result"),
        ("result on temp", 3, "32 bytes of the result lie on"),
        ("result elsewhere", 3, "32 bytes of the result lie on"),
        ("scratch elsewhere", 4, "100 bytes were taken from"),
        ("leak on failure", 5, "100 bytes from .* leaked, when allocation 2 of 2 failed"),
        ("wrong status", 5, "were refused, and the call reported"),
    ],
)
def test_the_check_finds_each_kind_of_mistake(c, mistake, rule, words):
    schema = c.schema(pa.int64())

    def operation(ctx, out, result):
        temp = call("context_temp", ctx)
        scratch_on = {"scratch on out": out, "leak on out": out, "scratch elsewhere": c.pool}.get(
            mistake, temp
        )
        result_on = {"result on temp": temp, "result elsewhere": c.pool}.get(mistake, out)
        scratch, leaks = pointer_from("buffer_new", 100, ctx, scratch_on), mistake in ("leak", "leak on out")
        try:
            fill(c, schema, 4, [None, bytes(32)], ctx, result_on, result)
        except Failure as failure:
            leaks = mistake == "leak on failure"
            return 1234 if mistake == "wrong status" else failure.status
        finally:
            if leaks:
                c.callback(call, "buffer_free", scratch)
            else:
                call("buffer_free", scratch)

    report = c.check(schema, operation)
    assert report.broken_rule == rule and re.search(words, report.words), report.words
    if not mistake:
        assert (report.allocations, report.out.current_bytes, report.temp.peak_bytes) == (2, 32, 100)


def test_the_check_passes_on_an_operations_own_failure(c):
    ages = c.upload(PEOPLE["age"])
    with fails("INVALID_ARGUMENT: the operation failed: a mask must be Boolean"):
        c.check(ages[0], lambda *rest: call("filter", *ages, *ages, *rest))
    with fails("ABORTED: the operation failed: it returned status -5"):
        c.check(ages[0], lambda *_: -5)
    with fails(r"results\[0\]: the array has been released"):
        c.check(ages[0], lambda *_: 0)
    with fails("cannot hold"):
        c.check(ages[0], lambda *_: 0, count=-1)

"""Every operation on generated data, against pyarrow. CUARROW_SEEDS raises the number of seeds."""

import math
import operator
import os
from random import Random

import generated
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from generated import DECIMALS, FLAT, INTEGERS, NUMBERS, plain, shown
from support import values

import cuarrow
from cuarrow import col, compute

SEEDS = int(os.environ.get("CUARROW_SEEDS", "4"))
a, b = col("c0"), col("c1")


@pytest.fixture(params=range(SEEDS))
def random(request):
    return Random(request.param)


def each_row(function, *columns):
    """The function's scalar for each row, or None where pyarrow refuses the row."""

    def attempt(*scalars):
        try:
            return function(*scalars)
        except pa.ArrowInvalid:
            return None

    return [attempt(*row) for row in zip(*columns, strict=True)]


def accepted_rows(batch, results):
    return compute.filter(batch, pa.array([result is not None for result in results], pa.bool_()))


def test_rows_of_any_type_are_picked_and_joined(random, out):
    for _ in range(10):
        types = [generated.any_type(random) for _ in range(6)]
        (table, batch), (more, other) = (generated.table(random, types, out) for _ in range(2))
        rows = range(len(table))
        mask = generated.column(random, pa.bool_(), len(table))
        indices = [random.choice([*rows, None]) for _ in range(40)]
        for found, source, picked in (
            (compute.compact(batch), table, rows),
            (batch.ensure_on(out=cuarrow.Pool(out.device)), table, rows),
            (compute.filter(batch, mask), table, pc.filter(pa.array(rows, pa.int64()), mask).to_pylist()),
            (compute.take(batch, pa.array(indices, pa.int16())), table, indices),
            (compute.concat([batch, other]), pa.concat_tables([table, more]), range(len(table) + len(more))),
        ):
            assert pa.schema(found.schema) == table.schema
            for ours, theirs in zip(found.columns, map(shown, source.columns), strict=True):
                assert shown(ours) == ["None" if row is None else theirs[row] for row in picked], ours.type


def test_sorts_and_partitions(random, out):
    for first in FLAT:
        table, batch = generated.table(random, [first, *random.choices(FLAT, k=random.randrange(3))], out)
        keys = pa.table([plain(column) for column in table.columns], table.column_names)
        descending = [random.random() < 0.5 for _ in table.columns]
        order = [(f"c{at}", "descending" if down else "ascending") for at, down in enumerate(descending)]
        found = compute.sort_indices(batch, descending=descending, nulls_first=False)
        assert values(found) == pc.sort_indices(keys, order).to_pylist(), table.schema

        parts = [
            values(part)
            for part in compute.hash_partition(cuarrow.array(np.arange(len(table)), out=out), batch["c0"], 5)
        ]
        assert sorted(row for part in parts for row in part) == [*range(len(table))]
        key_of = [
            "NaN" if isinstance(key, float) and math.isnan(key) else key for key in keys["c0"].to_pylist()
        ]
        assert sum(len({key_of[row] for row in part}) for part in parts) == len(set(key_of)), first


def test_extremes_and_counts(random, out):
    table, batch = generated.table(random, FLAT, out)
    for ours, theirs in ((compute.min, pc.min), (compute.max, pc.max), (compute.count, pc.count)):
        for found, column in zip(ours(batch).columns, table.columns, strict=True):
            [found], expected = plain(found).to_pylist(), theirs(plain(column)).as_py()
            assert found == expected or math.isnan(found) and math.isnan(expected), (theirs, column.type)


def test_sums(random, out):
    table, batch = generated.table(random, [pa.bool_(), *NUMBERS, *DECIMALS], out, random.choice([2, 5, 200]))
    for ours, column in zip(batch.columns, table.columns, strict=True):
        expected, items = pc.sum(column), column.drop_null().to_pylist()
        if pa.types.is_floating(column.type):
            # Where the largest floats cancel or overflow, the total depends on the order.
            is_tame = pc.invert(pc.and_(pc.is_finite(column), pc.greater(pc.abs(column), 1e30)))
            ours, expected = compute.filter(ours, is_tame), pc.sum(column.filter(is_tame))
            size = sum(abs(item) for item in items if abs(item) <= 1e30)
            assert values(compute.sum(ours)) == [
                pytest.approx(expected.as_py(), abs=size * 1e-13, nan_ok=True)
            ]
            continue
        # pyarrow's total wraps, where ours is an error.
        if pa.types.is_decimal(column.type):
            total = sum(int(f"{item:f}".replace(".", "")) for item in items)
            fits = abs(total) < 10**expected.type.precision
        else:
            fits = sum(items) == (expected.as_py() or 0)
        if fits:
            assert pa.array(compute.sum(ours).to_host())[0] == expected, column.type
        else:
            with pytest.raises(ArithmeticError, match="overflow"):
                compute.sum(ours)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (operator.add, pc.add_checked),
        (operator.sub, pc.subtract_checked),
        (operator.mul, pc.multiply_checked),
    ],
)
def test_arithmetic_between_any_two_numbers(random, out, ours, theirs):
    for _ in range(4):
        table, batch = generated.table(random, random.choices(NUMBERS, k=2), out, 100)
        results = each_row(theirs, *table.columns)
        expected = pa.array([result for result in results if result is not None])
        found = compute.evaluate(ours(a, b), accepted_rows(batch, results))
        assert (plain(found).type, shown(found)) == (expected.type, shown(expected)), table.schema
        if pa.types.is_integer(expected.type):
            for row in (row for row, result in enumerate(results) if result is None):
                with pytest.raises(ArithmeticError, match="in row 0"):
                    compute.evaluate(ours(a, b), batch.slice(row, 1))


@pytest.mark.parametrize("divide", [operator.truediv, operator.floordiv, operator.mod])
def test_division_is_numpys(random, out, divide):
    for type in (random.choice(INTEGERS), pa.float32(), pa.float64()):
        table, batch = generated.table(random, [type, type], out, 200)
        x, y = (column.fill_null(1).to_numpy() for column in table.columns)
        defined = np.full(200, True)
        if type in INTEGERS and divide != operator.truediv:
            defined = (y != 0) & ~((x == np.iinfo(x.dtype).min) & (y == -1))
        with np.errstate(all="ignore"):
            # NumPy's own float32 rounds a large quotient twice.
            exact = divide(x.astype("f8"), y).astype("f4") if type == pa.float32() else divide(x, y)
        expected = pa.array(exact[defined])
        found = compute.evaluate(divide(a.fill_null(1), b.fill_null(1)), compute.filter(batch, defined))
        assert (plain(found).type, shown(found)) == (expected.type, shown(expected))


def test_comparisons(random, out):
    functions = {
        operator.eq: pc.equal,
        operator.ne: pc.not_equal,
        operator.lt: pc.less,
        operator.le: pc.less_equal,
        operator.gt: pc.greater,
        operator.ge: pc.greater_equal,
    }
    alike = [[type, type] for type in random.sample(FLAT, 6)]
    mixed = [random.sample(kinds, 2) for kinds in (NUMBERS, NUMBERS, NUMBERS, DECIMALS, DECIMALS + INTEGERS)]
    for types in alike + mixed:
        (table, batch), compare = generated.table(random, types, out, 200), random.choice(list(functions))
        x, y = map(plain, table.columns)
        # pyarrow refuses two values that no one type holds. Python compares them exactly, as we do.
        exact = [
            None if None in pair else compare(*pair)
            for pair in zip(x.to_pylist(), y.to_pylist(), strict=True)
        ]
        expected = functions[compare](x, y).to_pylist() if types in alike else exact
        assert values(compute.evaluate(compare(a, b), batch)) == expected, (compare, types)


def test_casts(random, out):
    def cast(scalar, to):
        if pa.types.is_integer(to) or not scalar.is_valid:
            return scalar.cast(to)
        # pyarrow lets a float overflow, and refuses large integers that a float holds exactly.
        result, value = pc.cast(scalar, to, safe=False), scalar.as_py()
        fits = (
            result.as_py() == value
            if isinstance(value, int)
            else math.isinf(result.as_py()) == math.isinf(value)
        )
        return result if fits else None

    for _ in range(6):
        source, to = random.sample(NUMBERS, 2)
        table, batch = generated.table(random, [source], out, 100)
        results = each_row(cast, table["c0"], [to] * 100)
        assert shown(compute.evaluate(a.try_cast(to), batch)) == shown(pa.array(results, to)), (source, to)
        if refused := [row for row, result in enumerate(results) if result is None]:
            with pytest.raises(ArithmeticError, match=f"in row {refused[0]} does not fit"):
                compute.evaluate(a.cast(to), batch)

"""What pyarrow gives for aggregates and joins, and comparisons that ignore the order of groups and pairs."""

import os
from random import Random

import generated
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import cuarrow
from cuarrow import col, compute

SEEDS = range(int(os.environ.get("CUARROW_SEEDS", "2")))
JOINS = {
    "inner": "inner",
    "left": "left outer",
    "right": "right outer",
    "full": "full outer",
    "semi": "left semi",
    "anti": "left anti",
}
# The types of one key or several. A GPU compiles kernels for each list, so the lists are not chosen at random.
KEY_TYPES = [
    *([type] for type in generated.KEYS),
    [pa.bool_(), pa.int8(), pa.date32()],
    [pa.int64(), pa.float64()],
    [pa.string(), pa.int32()],
    [generated.CATEGORIES[0], pa.string_view(), pa.decimal128(38, 6), pa.float32()],
]
each_key_type = pytest.mark.parametrize("types", KEY_TYPES, ids=lambda types: "+".join(map(str, types)))


def randoms(subject):
    """A generator for each seed, which gives other data for each subject."""
    return [Random(f"{seed} {subject}") for seed in SEEDS]


def keys_of(random, types, rows, pools=None):
    """A table of skewed keys, named k0, k1 and so on."""
    pools = pools or pools_of(random, types)
    columns = [generated.column(random, type, rows, pool) for type, pool in zip(types, pools, strict=True)]
    return pa.table(columns, [f"k{at}" for at in range(len(types))])


def pools_of(random, types):
    return [generated.pool(random, type, 30 if len(types) == 1 else 4) for type in types]


def large_keys(shape, rows, seed=0):
    """Keys for which a GPU uses each of its methods."""
    random = np.random.default_rng(seed)

    def scattered(numbers):
        return (numbers.astype("uint64") * np.uint64(0x9E3779B97F4A7C15)).view("int64")

    def text(numbers):
        return pc.binary_join_element_wise("more than twelve bytes ", pa.array(numbers).cast("string"), "")

    makers = {
        "few": lambda: scattered(random.integers(4, size=rows)),
        "hundreds": lambda: scattered(random.integers(700, size=rows)),
        "dense": lambda: random.integers(-1000, rows // 3, size=rows),
        "unique": lambda: scattered(random.permutation(rows)),
        "zipf": lambda: scattered(random.zipf(1.2, size=rows)),
        "one hot key": lambda: np.where(random.random(rows) < 0.99, 7, scattered(np.arange(rows))),
        "multiples of 2^32": lambda: random.integers(rows // 2, size=rows) << 32,
        # An estimate from the first rows is far too low.
        "late variety": lambda: scattered(np.where(np.arange(rows) < rows * 0.7, 1, np.arange(rows))),
        "strings": lambda: text(random.integers(rows // 4, size=rows)),
        "categories": lambda: text(random.integers(100, size=rows)).dictionary_encode(),
    }
    return pa.array(makers[shape]()).take(pa.array(np.arange(rows), mask=random.random(rows) < 0.01))


def numbered(table, name="row"):
    return table.append_column(name, pa.array(np.arange(len(table))))


def uploaded(table, out, spare=3):
    """The table on the device, as a slice of a longer batch."""
    first = table.slice(0, spare)
    return cuarrow.record_batch(pa.concat_tables([first, table]), out=out).slice(len(first))


def downloaded(batch):
    table = pa.table(batch.to_host())
    table.validate(full=True)
    return table


def plain(column):
    """As a type that pyarrow can group, join and sort, in the same order. -0.0 becomes 0.0, and NaNs become one."""
    types, type = pa.types, column.type
    if types.is_dictionary(type):
        return plain(column.cast(type.value_type))
    if types.is_floating(type):
        floats = pc.add(column.cast(pa.float64()), 0.0)
        return pc.if_else(pc.is_nan(floats), np.nan, floats)
    if types.is_interval(type):
        fields = [parts and "".join(f"{part + 2**63:020}" for part in parts) for parts in column.to_pylist()]
        return pa.chunked_array([fields], pa.string())
    if types.is_decimal(type) and type.bit_width < 128:
        return column.cast(pa.decimal128(type.precision, type.scale))
    others = {pa.null(): pa.int8(), pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
    return column.cast(others[type]) if type in others else generated.plain(column)


def exact(column):
    """As `plain`, with floats as their bits, so that NaN equals NaN."""
    column = plain(column).combine_chunks()
    return column.view(pa.int64()) if pa.types.is_floating(column.type) else column


def each_column(function, table):
    return pa.table([function(column) for column in table.columns], table.column_names)


def assert_same_rows(found, expected):
    """Both tables have the same names and values, in the same order."""
    assert found.column_names == expected.column_names
    for name in found.column_names:
        assert exact(found[name]) == exact(expected[name]), name


def rows_at(table, rows):
    return each_column(plain, table).take(rows)


def aggregates_of(wanted):
    """Our aggregates for pairs of a column and a function, with names such as "x sum"."""
    named = {f"{name} {function}": getattr(col(name), function)() for name, function in wanted}
    return named | {"rows": compute.count_rows()}


def assert_groups(found, table, by, wanted):
    """`found` has what pyarrow gives for `aggregates_of(wanted)`."""
    assert found.schema.names == [*by, *aggregates_of(wanted)]
    found = downloaded(found)
    assert [found[key].type for key in by] == [table[key].type for key in by]

    inputs, calls = {key: exact(table[key]) for key in by}, []
    for name, function in wanted:
        values = exact(table[name]) if function == "count_distinct" else plain(table[name])
        if function in ("mean", "var", "std"):
            values = values.cast(pa.float64(), safe=False)
        inputs[f"{name} {function}"] = values
        calls.append((f"{name} {function}", {"var": "variance", "std": "stddev"}.get(function, function)))
    inputs["rows"] = np.zeros(len(table))
    expected = pa.table(inputs).group_by(by, use_threads=False).aggregate([*calls, ("rows", "count")])
    expected = expected.select([*by, *(f"{name}_{function}" for name, function in calls), "rows_count"])
    expected = expected.rename_columns(found.column_names)

    assert len(found) == len(expected)
    for at, key in enumerate(by):
        found = found.set_column(at, key, exact(found[key]))
    found, order = each_column(plain, found), [(key, "ascending") for key in by]
    if by:
        found, expected = found.sort_by(order), expected.sort_by(order)
    for name, ours, theirs in zip(found.column_names, found.columns, expected.columns, strict=True):
        if pa.types.is_floating(theirs.type) and not name.endswith((" min", " max")):
            assert ours.is_null() == theirs.is_null(), name
            np.testing.assert_allclose(ours.to_numpy(), theirs.to_numpy(), 1e-9, 1e-9, err_msg=name)
        else:
            assert exact(ours) == exact(theirs), name


def assert_joined(found, left, right, on, how):
    """`found` has pyarrow's rows. The sides number their rows in "left" and "right", and share only the keys' names."""
    found = downloaded(found)
    sides = [
        pa.table({**{key: exact(side[key]) for key in on}, name: side[name]})
        for side, name in ((left, "left"), (right, "right"))
    ]
    pairs = sides[0].join(sides[1], on, join_type=JOINS[how], use_threads=False)
    if how in ("semi", "anti"):
        assert found.schema == left.schema
        assert_same_rows(found, rows_at(left, pairs["left"].sort()))
        return

    kept = [left.drop_columns(on), right] if how == "right" else [left, right.drop_columns(on)]
    assert found.schema == pa.schema([*kept[0].schema, *kept[1].schema])
    order = [("left", "ascending"), ("right", "ascending")]
    pairs = pairs.sort_by(order)
    of_left, of_right = rows_at(left, pairs["left"]), rows_at(right, pairs["right"])
    expected = {name: side[name] for side in (of_left, of_right) for name in side.column_names}
    expected |= {key: pc.coalesce(of_left[key], of_right[key]) for key in on}
    assert_same_rows(each_column(plain, found).sort_by(order), pa.table(expected).select(found.column_names))

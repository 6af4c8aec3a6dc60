"""Aggregates of one batch and of many, against pyarrow and DuckDB. CUARROW_SEEDS raises the number of seeds."""

import math
import statistics
from decimal import Decimal

import generated
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from keyed import (
    aggregates_of,
    assert_groups,
    downloaded,
    each_key_type,
    keys_of,
    large_keys,
    numbered,
    randoms,
    uploaded,
)
from support import FLIGHTS, start

import cuarrow
from cuarrow import col, compute

ARITHMETIC = ["sum", "mean", "var", "std"]
DELAYS = [
    *(("dep_delay", function) for function in ("sum", "mean", "std", "min", "count")),
    ("tailnum", "count_distinct"),
    ("dest", "max"),
]


@pytest.fixture(scope="module")
def flights():
    return pq.read_table(FLIGHTS)


@pytest.fixture(params=["batch", "parts"])
def source_of(request, out):
    """Uploads a table as one batch, or as three that each have their own dictionaries."""

    def parts(table):
        third = len(table) // 3
        return [uploaded(part, out) for part in (table[:third], table[third : third + 1], table[third + 1 :])]

    return parts if request.param == "parts" else lambda table: uploaded(table, out)


def rows(batch):
    return sorted((tuple(row.values()) for row in downloaded(batch).to_pylist()), key=repr)


@each_key_type
def test_keys_of_every_type_make_pyarrows_groups(types, out):
    wanted = [("row", "sum"), ("row", "min")]
    for random in randoms(types):
        for length in (random.choice([0, 1, 33]), 300):
            keys = keys_of(random, types, length)
            table, by = numbered(keys), keys.column_names
            found = compute.aggregate(uploaded(table, out), aggregates_of(wanted), by, out=out)
            assert_groups(found, table, by, wanted)


@pytest.mark.parametrize(
    "type", [pa.string(), pa.string_view(), pa.float64(), *generated.CATEGORIES], ids=str
)
def test_groups_are_merged_across_batches(type, out):
    wanted = [("row", "sum"), ("row", "min")]
    for random in randoms(type):
        pools = [generated.pool(random, type)]
        # Enough for the partial results to be merged more than once.
        tables = [numbered(keys_of(random, [type], random.choice([0, 1, 20]), pools)) for _ in range(70)]
        found = compute.aggregate((uploaded(table, out) for table in tables), aggregates_of(wanted), "k0")
        assert_groups(found, pa.concat_tables(tables), ["k0"], wanted)


def test_extremes_and_counts_of_every_type(source_of):
    types = [type for type in generated.KEYS if type not in (pa.month_day_nano_interval(), pa.null())]
    for random in randoms("extremes"):
        values = {str(type): generated.column(random, type, 200) for type in types}
        table = pa.table({"key": generated.column(random, pa.int8(), 200), **values})
        wanted = [(name, function) for name in values for function in ("min", "max", "count")]
        found = compute.aggregate(source_of(table), aggregates_of(wanted), "key")
        assert_groups(found, table, ["key"], wanted)
        assert [pa.schema(found.schema).field(f"{type} max").type for type in types] == types


@pytest.mark.parametrize("by", [[], ["key"]], ids=["no key", "one key"])
def test_sums_means_and_variances_of_every_type(by, source_of):
    types = [*generated.NUMBERS, pa.bool_(), pa.decimal128(15, 2), pa.decimal256(50, 3)]
    for random in randoms("arithmetic"):
        values = {}
        for type in types:
            least = 0 if pa.types.is_unsigned_integer(type) else -100
            pool = [random.randint(least, 100) for _ in range(30)]
            if pa.types.is_floating(type):
                pool = [*(number / 7 for number in pool), math.nan]
            elif pa.types.is_decimal(type):
                pool = [Decimal(number) / 4 for number in pool]
            values[str(type)] = generated.column(random, type, 200, None if type == pa.bool_() else pool)
        table = pa.table({"key": generated.column(random, pa.int8(), 200), **values})
        wanted = [(name, function) for name in values for function in ARITHMETIC]
        wanted += [("bool", "any"), ("bool", "all")]
        assert_groups(compute.aggregate(source_of(table), aggregates_of(wanted), by), table, by, wanted)


@pytest.mark.parametrize("by", [[], ["key"]], ids=["no key", "one key"])
def test_distinct_counts(by, source_of):
    types = [pa.int64(), pa.float64(), pa.string(), generated.CATEGORIES[0]]
    for random in randoms("distinct counts"):
        values = {str(type): generated.column(random, type, 200) for type in types}
        table = pa.table({"key": generated.column(random, pa.int8(), 200), **values})
        wanted = [(name, "count_distinct") for name in values]
        assert_groups(compute.aggregate(source_of(table), aggregates_of(wanted), by), table, by, wanted)


@pytest.mark.parametrize(
    ("shape", "length"),
    [
        ("few", 300_000),
        ("hundreds", 100_000),
        ("dense", 100_000),
        ("unique", 50_000),
        ("zipf", 100_000),
        ("one hot key", 100_000),
        ("multiples of 2^32", 50_000),
        ("late variety", 600_000),
        ("strings", 50_000),
        ("categories", 100_000),
    ],
)
def test_many_rows(shape, length, out):
    floats = pa.array(np.random.default_rng(1).normal(50, 9, length), mask=np.arange(length) % 11 == 0)
    table = numbered(pa.table({"key": large_keys(shape, length), "x": floats}))
    wanted = [("row", "sum"), ("x", "mean"), ("x", "max")]
    found = compute.aggregate(uploaded(table, out), aggregates_of(wanted), "key", where=col("row") >= 9)
    assert_groups(found, table[9:], ["key"], wanted)


def test_more_keys_than_one_kernel_takes(out):
    [random, *_] = randoms("wide")
    keys = keys_of(random, [pa.int8()] * 20, 40)
    table = pa.concat_tables([keys, keys[10:]])
    found = compute.aggregate(uploaded(table, out), aggregates_of([]), keys.column_names)
    assert_groups(found, table, keys.column_names, [])


@pytest.mark.parametrize("by", [[], ["carrier"], ["origin", "dest", "time_hour"]], ids=len)
def test_flights(by, flights, out):
    found = compute.aggregate(cuarrow.io.read(FLIGHTS, out=out), aggregates_of(DELAYS), by, out=out)
    assert_groups(found, flights, by, DELAYS)


def test_expressions_filters_and_sample_variances_are_duckdbs(flights, source_of):
    duckdb = pytest.importorskip("duckdb")
    gain = col("dep_delay") - col("arr_delay")
    aggregates = {
        "gain": gain.sum(),
        "speed": (col("distance") / col("air_time")).mean(),
        "variance": gain.var(ddof=1),
        "deviation": gain.std(1),
        "hours": (col("sched_dep_time") // 100).count_distinct(),
        "was late": (col("arr_delay") > 0).any(),
    }
    found = rows(compute.aggregate(source_of(flights), aggregates, "tailnum", where=col("distance") > 2000))
    query = """
        select tailnum, sum(dep_delay - arr_delay), avg(distance / air_time), var_samp(dep_delay - arr_delay),
            stddev_samp(dep_delay - arr_delay), count(distinct sched_dep_time // 100), bool_or(arr_delay > 0)
        from flights where distance > 2000 group by tailnum
    """
    assert found == [pytest.approx(row) for row in sorted(duckdb.sql(query).fetchall(), key=repr)]


def test_a_filter_is_an_expression_or_a_mask_and_hides_errors(out):
    batch = uploaded(pa.table({"key": [1, 1, 2, 3], "n": [4, 0, 6, None]}), out)
    quotients = {"sum": (12 // col("n")).sum()}
    for where in (col("n") != 0, pa.array([True, False, True, None]), np.array([True, False, True, False])):
        assert rows(compute.aggregate(batch, quotients, "key", where=where)) == [(1, 3), (2, 2)]
    with pytest.raises(ArithmeticError, match="zero"):
        compute.aggregate(batch, quotients, "key")


def test_with_no_rows_there_is_one_row_or_no_group(source_of):
    table, aggregates = (
        pa.table({"key": [1], "n": [1]}),
        aggregates_of([("n", "sum"), ("n", "count_distinct")]),
    )
    for source, where in ((source_of(table[:0]), None), (source_of(table), col("n") < 0)):
        assert rows(compute.aggregate(source, aggregates, where=where)) == [(None, 0, 0)]
        assert rows(compute.aggregate(source, aggregates, "key", where=where)) == []


def test_zeros_and_nans_of_any_bits_are_one_key_each(out):
    nans = np.array([0x7FF8 << 48, 0xFFF8 << 48, (0x7FF8 << 48) + 1], "uint64").view("float64")
    batch = cuarrow.record_batch({"key": np.array([0.0, -0.0, *nans])}, out=out)
    assert sorted(count for _, count in rows(compute.aggregate(batch, aggregates_of([]), "key"))) == [2, 3]


def test_bytes_under_a_null_key_are_ignored(out):
    dates = pa.Array.from_buffers(
        pa.date32(), 70, [pa.py_buffer(bytes(9)), pa.py_buffer(np.arange(70, dtype="i4"))]
    )
    batch = cuarrow.record_batch({"a": np.ones(70, "uint8"), "b": dates}, out=out)
    assert rows(compute.aggregate(batch, aggregates_of([]), ["a", "b"])) == [(1, None, 70)]


def test_a_dictionary_is_grouped_by_value_and_an_ordered_one_has_extremes_by_its_order(source_of):
    keys = pa.DictionaryArray.from_arrays([0, 1, 2, None, 3], ["a", None, "a", "b"])
    levels = pa.DictionaryArray.from_arrays([1, 0, 2, 2, None], ["low", "middle", "high"], ordered=True)
    aggregates = {"min": col("level").min(), "max": col("level").max()}
    found = compute.aggregate(source_of(pa.table({"key": keys, "level": levels})), aggregates, "key")
    assert rows(found) == [("a", "middle", "high"), ("b", None, None), (None, "low", "high")]


def test_keys_of_a_mebibyte(out):
    keys = ["x" * 2**20 + end for end in "abab"]
    found = compute.aggregate(uploaded(pa.table({"key": keys}), out), aggregates_of([]), "key")
    assert rows(found) == [(keys[0], 2), (keys[1], 2)]


def test_only_a_final_sum_must_fit_and_a_mean_never_overflows(source_of):
    most = 2**63 - 1

    def of(function, values):
        table = pa.table({"key": [1] * len(values), "n": values})
        [(_, result)] = rows(compute.aggregate(source_of(table), {"x": getattr(col("n"), function)()}, "key"))
        return result

    assert of("sum", [most, most, most, -most, -most, -1]) == most - 1
    assert of("mean", [most, most]) == 9.223372036854776e18
    assert of("mean", [1.5e308] * 6) == pytest.approx(1.5e308)
    with pytest.raises(ArithmeticError, match='"x".*overflow'):
        of("sum", [most, 1])


def test_a_variance_keeps_its_digits_far_from_zero_and_needs_more_values_than_ddof(source_of):
    values = [1e9 + offset for offset in (1, 2, 4, 8, 16, 32)]
    source = source_of(pa.table({"key": [1] * 6 + [2], "x": [*values, 5.0]}))
    found = rows(compute.aggregate(source, {"all": col("x").var(), "sample": col("x").var(ddof=1)}, "key"))
    assert found == [
        pytest.approx((1, statistics.pvariance(values), statistics.variance(values))),
        (2, 0, None),
    ]


@pytest.mark.parametrize("groups", [128, 129])
def test_decimal_sums_are_exact(groups, source_of):
    money = pa.array([Decimal(f"{(-7) ** (row % 35)}e-2") for row in range(2000)], pa.decimal128(33, 2))
    table, wanted = pa.table({"key": np.arange(2000) % groups, "money": money}), [("money", "sum")]
    assert_groups(compute.aggregate(source_of(table), aggregates_of(wanted), "key"), table, ["key"], wanted)


def test_a_scan_is_aggregated(flights, out):
    scan = cuarrow.io.scan(FLIGHTS, batch_rows=5000, out=out)
    found = compute.aggregate(scan, aggregates_of(DELAYS), "carrier", where=col("day") > 9)
    assert_groups(found, flights.filter(pc.field("day") > 9), ["carrier"], DELAYS)


def test_a_scan_of_no_rows_gives_the_types_on_its_own_device(flights, file, out):
    pq.write_table(flights[:0], file)
    for source, filter in ((file, None), (FLIGHTS, col("day") > 99)):
        for by in ([], ["carrier"]):
            found = compute.aggregate(
                cuarrow.io.scan(source, filter=filter, out=out), aggregates_of(DELAYS), by
            )
            assert found.device == out.device
            assert_groups(found, flights[:0], by, DELAYS)


def test_an_empty_arrow_stream_gives_the_result_for_no_rows(out):
    reader = pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int8()}), [])
    found = compute.aggregate(cuarrow.record_batches(reader, out=out), aggregates_of([("n", "sum")]), out=out)
    assert rows(found) == [(None, 0)]


@pytest.mark.parametrize("outlier", [0, 150_000, -1])
def test_an_outlier_costs_a_variance_no_digits_wherever_it_is(outlier, source_of):
    count, value = 300_000, 1.7e9 + 0.1
    values = np.full(count, value)
    values[outlier] = 0
    [(found,)] = rows(compute.aggregate(source_of(pa.table({"x": values})), {"var": col("x").var()}))
    assert found == pytest.approx(value**2 * (count - 1) / count**2, rel=1e-12)


def test_a_variance_keeps_the_digits_that_a_partial_mean_would_round_away(out):
    values = [1e15 + 0.375 * step for step in range(10)]
    parts = [uploaded(pa.table({"x": part}), out) for part in (values[:2], values[2:6], values[6:])]
    [(found,)] = rows(compute.aggregate(parts, {"var": col("x").var()}))
    assert found == pytest.approx(statistics.pvariance(values), rel=1e-12)


@pytest.mark.parametrize("key_type", [pa.int16(), pa.int32()], ids=str)
def test_values_that_no_group_uses_are_not_kept_across_batches(key_type, out):
    def batch(number):
        values = pa.array([f"{number:03} {row:03}" for row in range(500)])
        names = pa.DictionaryArray.from_arrays(pa.array([None, *range(1, 500)], key_type), values)
        return uploaded(pa.table({"key": np.arange(500) % 2, "name": names}), out)

    found = compute.aggregate(map(batch, range(80)), {"last": col("name").max()}, "key")
    assert rows(found) == [(0, "079 498"), (1, "079 499")]
    assert len(downloaded(found)["last"].chunk(0).dictionary) < 100


def test_small_batches_of_new_keys_after_a_large_one_are_all_kept(out):
    sizes = [5000] + [1 + number % 7 for number in range(200)]
    keys = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    found = compute.aggregate([cuarrow.record_batch({"key": part}, out=out) for part in keys], {}, "key")
    assert sorted(downloaded(found)["key"].to_pylist()) == list(range(sum(sizes)))


def test_dictionaries_that_cannot_be_merged_are_named(out):
    def batch(first):
        names = pa.array([str(first + row) for row in range(100)], pa.dictionary(pa.int8(), pa.string()))
        return cuarrow.record_batch({"name": names}, out=out)

    with pytest.raises(ValueError, match='merging the results so far: column "name"'):
        compute.aggregate([batch(0), batch(100)], {}, "name")


SEND = """
    with cuarrow.listen(sys.argv[1]) as listener:
        print("listening")
        scan = cuarrow.io.scan(sys.argv[2], batch_rows=3000)
        with listener.accept(timeout=60).reply(scan.schema, window=1) as sender:
            for batch in scan if sys.argv[3] == "all" else []:
                sender.send(batch, timeout=60)
"""


@pytest.mark.parametrize("sent", ["all", "none"])
def test_a_receiver_is_aggregated_and_each_batch_is_handed_back(sent, flights, path, device):
    """The window is one batch, so the sender would stall if a batch were kept."""
    with start(SEND, path, FLIGHTS, sent, device=device) as sender:
        try:
            assert sender.stdout.readline() == "listening\n"
            found = compute.aggregate(cuarrow.connect(path, timeout=60), aggregates_of(DELAYS), "carrier")
            assert sender.wait(60) == 0
        finally:
            sender.kill()
    assert found.device == device
    assert_groups(found, flights if sent == "all" else flights[:0], ["carrier"], DELAYS)


@pytest.mark.parametrize("type", [pa.string(), pa.string_view(), generated.CATEGORIES[0]], ids=str)
def test_memory_does_not_grow_with_the_number_of_batches(type, device):
    table = numbered(
        pa.table({"k0": pa.array([f"more than twelve bytes {row % 50}" for row in range(500)], type)})
    )
    wanted = [("row", "sum"), ("row", "min")]

    def peaks(count):
        inputs, temp = (cuarrow.Statistics(cuarrow.Pool(device)) for _ in range(2))
        ctx, held = cuarrow.ExecContext(device, temp=temp), []

        def batches():
            for _ in range(count):
                ctx.stream.synchronize()
                held.append(inputs.usage().current_bytes)
                yield cuarrow.record_batch(table, ctx=ctx, out=inputs)

        found = compute.aggregate(batches(), aggregates_of(wanted), "k0", ctx=ctx)
        assert_groups(found, pa.concat_tables([table] * count), ["k0"], wanted)
        assert held == [0] * count
        return temp.usage().peak_bytes

    assert 0 < peaks(140) <= 1.5 * peaks(40)


def test_an_error_names_its_batch_and_an_iterables_own_is_passed_on(out):
    good, other = (uploaded(pa.table({"n": values}), out) for values in ([1], [1.5]))
    with pytest.raises(ValueError, match="batch 2.*Float64.*Int64"):
        compute.aggregate([good, good, other], {"sum": col("n").sum()})

    def failing():
        yield good
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        compute.aggregate(failing(), {"sum": col("n").sum()})

"""`filter=`, and the row groups that it skips."""

import math
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import PARQUET_FILES, loaded, needs_parquet_files, scanned

import cuarrow
from cuarrow import col


def filters():
    n, x, s = col("n"), col("x"), col("s")
    yield from [
        n < 10,
        n <= 10,
        n > 89,
        n >= 90,
        n == 50,
        n != 50,
        30 > n,
        n > 10.5,
        n.is_in([3, 77]),
        n.is_in([None]),
    ]
    yield from [
        ~(n < 50),
        (n < 5) | (n > 95),
        (n > 20) & (x < 30),
        ~((n > 20) | (x < 9)),
        n + 1 == 10,
        n.is_null(),
    ]
    yield from [
        x > 50,
        ~(x > 50),
        x != 15.0,
        x == 0.0,
        ~(x <= 99),
        x.is_nan(),
        x < cuarrow.lit(math.nan),
        x.is_not_null(),
    ]
    yield from [
        s > "p" * 5000 + "55",
        s == "p" * 5000 + "07",
        s < "é",
        s.starts_with("é"),
        col("u") > 2**63 + 49,
    ]
    yield from [
        col("d") > Decimal("-0.5"),
        col("b"),
        ~col("b"),
        col("c") == "k7",
        col("o") < "k5",
        col("t") >= datetime(1970, 1, 1, 0, 1),
    ]


@pytest.mark.parametrize("has_statistics", [True, False])
def test_a_filter_gives_the_rows_that_filtering_everything_does(has_statistics, file, out):
    n = pa.array([None if 60 <= row < 70 or row == 5 else row for row in range(100)])
    x = [
        math.nan if row % 20 == 3 or 40 <= row < 50 else 15.0 if 10 <= row < 30 else -0.0 if row < 3 else row
        for row in range(100)
    ]
    keys = pa.array(np.arange(100) // 10, pa.int8())
    table = pa.table(
        {
            "n": n,
            "x": x,
            "s": [("é" if row > 80 else "p") * 5000 + f"{row:02}" for row in range(100)],
            "u": np.arange(100, dtype="u8") + (2**63 - 1),
            "d": pa.array([Decimal(row - 70) / 10 for row in range(100)], pa.decimal128(20, 1)),
            "b": pc.greater(n, 34),
            "t": n.cast(pa.timestamp("s")),
            "c": pa.DictionaryArray.from_arrays(keys, [f"k{key}" for key in range(10)]),
            "o": pa.DictionaryArray.from_arrays(keys, [f"k{9 - key}" for key in range(10)], ordered=True),
        }
    )
    pq.write_table(
        table.append_column("row", [range(100)]), file, row_group_size=10, write_statistics=has_statistics
    )
    whole = cuarrow.io.read(file, out=out)
    for index, condition in enumerate(filters()):
        expected = pa.array(cuarrow.compute.filter(whole, condition)["row"].to_host()).to_pylist()
        for read in (loaded, scanned):
            assert read(file, out, columns=["row"], filter=condition).to_pydict() == {"row": expected}, index


@needs_parquet_files
@pytest.mark.parametrize(
    "name",
    ["binary_truncated_min_max", "floating_orders_nan_count", "single_nan", "fixed_length_decimal_legacy"],
)
def test_odd_statistics_lose_no_rows(name, out):
    path = PARQUET_FILES / f"{name}.parquet"
    whole = cuarrow.io.read(path, out=out)
    for field in pq.read_schema(path):
        if field.type != pa.float16():
            for value in pc.unique(pq.read_table(path)[field.name]).drop_null().to_pylist()[:12]:
                for condition in (col(field.name) == value, col(field.name) != value):
                    assert len(cuarrow.io.read(path, filter=condition, out=out)) == len(
                        cuarrow.compute.filter(whole, condition)
                    )


def test_row_groups_that_a_filter_rules_out_are_not_read(file, out):
    pq.write_table(pa.table({"n": range(20), "s": list("abcdefghijklmnopqrst")}), file, row_group_size=10)
    with file.open("r+b") as damaged:
        damaged.seek(4)
        damaged.write(b"\xff" * 20)
    for condition in (col("n") > 17, col("s") >= "s", col("n").is_in([18, 19]), ~(col("n") < 18)):
        assert loaded(file, out, filter=condition)["n"].to_pylist() == [18, 19]
    with pytest.raises(cuarrow.Error, match='column "n"'):
        loaded(file, out, filter=col("n") > 8)
    with pytest.raises(cuarrow.Error, match="the filter"):
        loaded(file, out, filter=(col("n") > 99) & (col("s") > 1))


def test_a_row_group_of_only_nulls_adds_no_category(file, out):
    levels = pa.DictionaryArray.from_arrays([1, 0], ["lo", "hi"], ordered=True)
    with pq.ParquetWriter(file, pa.schema([("c", levels.type)])) as writer:
        for column in (levels, pa.nulls(2, levels.type)):
            writer.write_table(pa.table({"c": column}))
    assert loaded(file, out)["c"].chunk(0).dictionary == levels.dictionary
    assert scanned(file, out, filter=col("c") > "lo", batch_rows=2)["c"].to_pylist() == ["hi"]
    assert loaded(file, out, filter=col("c") > "hi")["c"].chunk(0).dictionary == levels.dictionary


def test_a_filtered_read_does_not_hold_the_text_of_dropped_rows(file, out, device):
    schema = pa.schema([("n", pa.int64()), ("s", pa.string_view())])
    with pa.ipc.new_stream(file, schema) as writer:
        for row in range(64):
            writer.write_table(pa.table([[row, 7], [f"{row:02}" * 2**19, "kept, and not inline"]], schema))
    temp = cuarrow.Statistics(cuarrow.Pool(device))
    found = loaded(file, out, filter=col("n") == 7, ctx=cuarrow.ExecContext(temp=temp))
    assert len(found) == 65 and found["s"][7].as_py() == "07" * 2**19 and temp.usage().peak_bytes < 16 << 20

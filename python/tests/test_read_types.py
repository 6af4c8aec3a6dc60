"""The types and values that are read from files that other tools wrote."""

import base64
import os
import random
import re
from datetime import datetime
from decimal import Decimal

import generated
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import PARQUET_FILES, loaded, needs_parquet_files, rows_of, scanned

import cuarrow

REFUSED = {
    "datapage_v1-corrupt-checksum.parquet": "checksum",
    "rle-dict-uncompressed-corrupt-checksum.parquet": "checksum",
    "uniform_encryption.parquet.encrypted": "encrypted",
}


def assert_reads_as_pyarrow_does(file, out, **options):
    expected = pq.read_table(file)
    for found in (loaded(file, out), scanned(file, out, **options)):
        assert found.schema == expected.schema
        assert found.equals(expected) or rows_of(found) == rows_of(expected)


@needs_parquet_files
@pytest.mark.parametrize("name", sorted(path.name for path in PARQUET_FILES.glob("*.parquet*")) or ["none"])
def test_a_public_file_gives_pyarrows_values(name, out):
    if name in REFUSED:
        with pytest.raises(cuarrow.Error, match=f"{name}.*{REFUSED[name]}"):
            loaded(PARQUET_FILES / name, out)
    elif name == "int96_from_spark.parquet":
        # From the file's description in apache/parquet-testing.
        expected = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, None]
        assert loaded(PARQUET_FILES / name, out)["a"].cast("int64").to_pylist() == [
            *expected,
            9089380393200000000,
        ]
    elif name == "incorrect_map_schema.parquet":
        # pyarrow refuses it, and DuckDB gives this.
        assert dict(loaded(PARQUET_FILES / name, out)[0][0].as_py()) == {
            "parent": "another",
            "name": "report",
        }
    elif name == "large_string_map.brotli.parquet":
        if "CUARROW_SLOW_TESTS" not in os.environ:
            pytest.skip("needs CUARROW_SLOW_TESTS")
        maps = loaded(PARQUET_FILES / name, out)["arr"].chunk(0)
        assert maps.keys.type == pa.large_string() and maps.items.to_pylist() == [1, 1]
        assert pc.count_substring(maps.keys, "a").to_pylist() == [2**30] * 2
    else:
        assert_reads_as_pyarrow_does(PARQUET_FILES / name, out, batch_rows=1000)


@pytest.mark.parametrize("seed", range(30))
def test_generated_tables_are_read_however_they_were_written(seed, file, out):
    chance = random.Random(seed)
    types = [generated.any_type(chance) for _ in range(4)]
    # pyarrow cannot read back a fixed-size list that has nulls, nor write a slice of nested views.
    types = [type for type in types if not re.search("fixed_size_list|dictionary|<.*string_view", str(type))]
    table = pa.table({f"c{index}": generated.column(chance, type, 300) for index, type in enumerate(types)})
    table = table.append_column("n", [range(300)]) if types else pa.table({"n": range(300)})
    options = {
        "compression": chance.choice(["none", "snappy", "gzip", "brotli", "lz4", "zstd"]),
        "data_page_version": chance.choice(["1.0", "2.0"]),
        "use_dictionary": chance.random() < 0.5,
        "store_schema": chance.random() < 0.7,
    }
    pq.write_table(
        table, file, row_group_size=chance.choice([70, 300]), data_page_size=64, write_batch_size=9, **options
    )
    assert_reads_as_pyarrow_does(file, out, batch_rows=chance.choice([7, 128]))


def test_version_2_booleans_keep_their_nulls(file, out):
    table = pa.table({"b": [True, None, False]})
    pq.write_table(table, file, data_page_version="2.0", use_dictionary=False, column_encoding="RLE")
    assert loaded(file, out) == table


@pytest.mark.parametrize("type", [pa.string(), pa.string_view(), pa.int64()], ids=str)
def test_a_dictionary_may_give_way_to_plain_pages(type, file, out):
    table = pa.table({"c": pa.array(np.arange(200_000) * 10**9).cast("string").cast(type)})
    pq.write_table(table, file, dictionary_pagesize_limit=4096, data_page_size=8192)
    assert {"PLAIN", "RLE_DICTIONARY"} <= set(pq.read_metadata(file).row_group(0).column(0).encodings)
    assert_reads_as_pyarrow_does(file, out)


@pytest.mark.parametrize(
    ("rows", "group_rows", "columns"), [(3_000_000, 3_000_000, 1), (200_000, 10, 2), (20, 20, 5000)]
)
def test_row_groups_may_have_any_shape(rows, group_rows, columns, file, out):
    table = pa.table({f"c{index}": np.arange(rows) * 7 + index for index in range(columns)})
    pq.write_table(table, file, row_group_size=group_rows)
    assert loaded(file, out) == table and scanned(file, out) == table


@pytest.mark.parametrize(("far", "unit"), [([], "ns"), ([datetime(9999, 12, 31), datetime(1, 1, 1)], "us")])
def test_int96_timestamps_keep_their_dates(far, unit, file, out):
    dates = pa.array([datetime(2024, 5, 17, 1, 2, 3, 4), None] * 10 + far, pa.timestamp("us"))
    table = pa.table({"until": dates, "all": pa.ListArray.from_arrays(range(len(dates) + 1), dates)})
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, store_schema=False, row_group_size=10)
    for found in (loaded(file, out), scanned(file, out, batch_rows=5)):
        assert found["until"].type == pa.timestamp(unit) and found.cast(table.schema) == table


def test_int96_timestamps_that_no_unit_holds_are_refused_by_name(tmp_path, out):
    for name, value, unit in [("a", 1, "ns"), ("b", 10**17, "us")]:
        pq.write_table(
            pa.table({"until": pa.array([value], pa.timestamp(unit))}),
            tmp_path / name,
            use_deprecated_int96_timestamps=True,
        )
    with pytest.raises(cuarrow.Error, match='column "until".*INT96'):
        loaded(tmp_path, out)


@pytest.mark.parametrize(
    "column",
    [pa.array([True, False]), pa.array([5], pa.decimal128(20, 2)), pa.array([7, 5])],
    ids=["bool", "decimal", "int"],
)
def test_other_dictionaries_than_text_are_read_as_pyarrow_reads_them(column, file, out):
    pq.write_table(
        pa.table(
            {
                "c": column.dictionary_encode(),
                "t": pa.array([0] * len(column), pa.timestamp("s", "Asia/Tokyo")),
            }
        ),
        file,
    )
    assert_reads_as_pyarrow_does(file, out)


@pytest.mark.parametrize("group_rows", [100, 200])
def test_categories_may_outnumber_their_keys(group_rows, file, out):
    type = pa.dictionary(pa.int8(), pa.string())
    table = pa.table(
        {"c": pa.chunked_array([pa.array([f"{part}{n}" for n in range(100)], type) for part in "ab"])}
    )
    pq.write_table(table, file, row_group_size=group_rows)
    assert loaded(file, out)["c"].type.index_type == pa.int16() and scanned(file, out)["c"].type == type
    assert rows_of(loaded(file, out)) == rows_of(scanned(file, out)) == rows_of(table)


def test_an_order_that_the_file_has_lost_is_not_claimed(file, out):
    levels = pa.DictionaryArray.from_arrays([1, 0], ["lo", "hi"], ordered=True)
    for has_dictionary in (True, False):
        pq.write_table(pa.table({"c": levels}), file, use_dictionary=has_dictionary)
        column = loaded(file, out)["c"]
        assert column.type.ordered == has_dictionary and column.to_pylist() == ["hi", "lo"]


def test_nesting_is_read_up_to_its_limit(file, out):
    column = pa.array([1])
    for depth in range(1, 1501):
        column = pa.StructArray.from_arrays([column], ["x"])
        if depth in (61, 70, 1500):
            pq.write_table(pa.table({"a": column}), file, store_schema=depth == 61)
        if depth == 61:
            assert loaded(file, out)["a"].chunk(0) == column
        elif depth in (70, 1500):
            with pytest.raises(cuarrow.Error, match="nest only 64 deep"):
                loaded(file, out)


def test_polars_columns_may_share_one_enum(tmp_path, out):
    pl = pytest.importorskip("polars")
    levels = pl.Enum([f"category number {n}" for n in range(250)])
    frame = pl.DataFrame({f"c{n}": pl.Series([f"category number {n}"], dtype=levels) for n in range(23)})
    frame.write_ipc_stream(tmp_path / "s")
    assert pl.DataFrame(cuarrow.io.read(tmp_path / "s", out=out).to_host()).equals(frame)


def test_runs_with_version_4_metadata(tmp_path, out):
    table = pa.table({"r": pc.run_end_encode(pa.array(["a", "a", None, "b"])), "n": range(4)})
    options = pa.ipc.IpcWriteOptions(metadata_version=pa.ipc.MetadataVersion.V4)
    with pa.ipc.new_stream(tmp_path / "s", table.schema, options=options) as writer:
        writer.write_table(table)
    assert loaded(tmp_path / "s", out) == table


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        (pa.decimal128(10, 2), pa.decimal64(10, 4)),
        (pa.binary(), pa.string()),
        (pa.binary(), pa.string_view()),
    ],
    ids=str,
)
def test_a_stored_schema_that_is_out_of_date_changes_no_value(written, stored, file, out):
    table = pa.table(
        {"c": pa.array([b"\xff" if written == pa.binary() else Decimal("12345678.90")], written)}
    )
    with pq.ParquetWriter(file, table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(
            {"ARROW:schema": base64.b64encode(pa.schema([("c", stored)]).serialize())}
        )
    if written == pa.binary():
        with pytest.raises(cuarrow.Error, match='column "c".*UTF-8'):
            loaded(file, out)
    else:
        assert loaded(file, out) == table

"""`io.read` and `io.scan`, on files that other tools wrote."""

import base64
import io
import math
import os
import pty
import random
import re
import threading
import time
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import generated
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, loaded, rows_of, run, scanned, start

import cuarrow
from cuarrow import col

PUBLIC = Path(os.environ.get("PARQUET_TEST_DATA", "/nonexistent"))
REFUSED = {
    "datapage_v1-corrupt-checksum.parquet": "checksum",
    "rle-dict-uncompressed-corrupt-checksum.parquet": "checksum",
    "uniform_encryption.parquet.encrypted": "encrypted",
}
needs_public = pytest.mark.skipif(not PUBLIC.exists(), reason="needs PARQUET_TEST_DATA")
slow = pytest.mark.skipif("CUARROW_SLOW_TESTS" not in os.environ, reason="needs CUARROW_SLOW_TESTS")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "t.parquet"


def assert_reads_as_pyarrow_does(file, out, **options):
    expected = pq.read_table(file)
    for found in (loaded(file, out), scanned(file, out, **options)):
        assert found.schema == expected.schema
        assert found.equals(expected) or rows_of(found) == rows_of(expected)


@needs_public
@pytest.mark.parametrize("name", sorted(path.name for path in PUBLIC.glob("*.parquet*")) or ["none"])
def test_a_public_file_gives_pyarrows_values(name, out):
    if name in REFUSED:
        with pytest.raises(cuarrow.Error, match=f"{name}.*{REFUSED[name]}"):
            loaded(PUBLIC / name, out)
    elif name == "int96_from_spark.parquet":
        # From the file's description in apache/parquet-testing.
        expected = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, None]
        assert loaded(PUBLIC / name, out)["a"].cast("int64").to_pylist() == [*expected, 9089380393200000000]
    elif name == "incorrect_map_schema.parquet":
        # pyarrow refuses it, and DuckDB gives this.
        assert dict(loaded(PUBLIC / name, out)[0][0].as_py()) == {"parent": "another", "name": "report"}
    elif name == "large_string_map.brotli.parquet":
        if "CUARROW_SLOW_TESTS" not in os.environ:
            pytest.skip("needs CUARROW_SLOW_TESTS")
        maps = loaded(PUBLIC / name, out)["arr"].chunk(0)
        assert maps.keys.type == pa.large_string() and maps.items.to_pylist() == [1, 1]
        assert pc.count_substring(maps.keys, "a").to_pylist() == [2**30] * 2
    else:
        assert_reads_as_pyarrow_does(PUBLIC / name, out, batch_rows=1000)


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


def test_batches_are_sized_by_their_bytes_even_if_a_dictionary_hides_them(file, out):
    image = pa.table({"image": [b"x" * 270_000] * 300})
    pq.write_table(image, file, compression="zstd", use_dictionary=True)
    sizes = [batch.nbytes for batch in cuarrow.io.scan(file, out=out)]
    assert sum(sizes) >= image.nbytes and max(sizes) < 18 << 20


@slow
@pytest.mark.parametrize("format", ["parquet", "arrows"])
def test_over_2_gib_of_text_is_read_as_large_and_scanned_as_it_is(format, file, out):
    part = pa.table({"s": [letter * 2**20 for letter in "abc"] * 23})
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with (
        pq.ParquetWriter(file, part.schema)
        if format == "parquet"
        else pa.ipc.new_stream(file, part.schema, options=options) as writer
    ):
        for _ in range(30):
            writer.write_table(part)
    assert {pa.schema(batch.schema) for batch in cuarrow.io.scan(file, out=out)} == {part.schema}
    whole = cuarrow.io.read(file, out=out)
    for first in (0, 29 * 69):
        assert pa.array(whole["s"].slice(first, 69).to_host()) == part["s"].chunk(0).cast("large_string")


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("format", ["parquet", "arrows"])
def test_shards_are_even_and_have_each_row_once(format, count, file, out):
    table = pa.table(
        {"n": np.arange(600_000), "l": pa.ListArray.from_arrays(np.arange(600_001), np.arange(600_000))}
    )
    if format == "parquet":
        pq.write_table(table, file, row_group_size=400_000, data_page_size=4096)
    else:
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, 400_000)
    shards = [scanned(file, out, shard=(index, count)) for index in range(count)]
    assert max(map(len, shards)) - min(map(len, shards)) <= 2
    whole = pa.concat_tables(shards).sort_by("n")
    assert whole["n"] == table["n"] and pc.list_flatten(whole["l"]) == table["n"]
    assert loaded(file, out, shard=(count - 1, count)) == shards[-1]


def test_columns_and_batch_rows(out):
    expected = pq.read_table(FLIGHTS, columns=["tailnum", "month"])
    batches = list(cuarrow.io.scan(FLIGHTS, columns=["tailnum", "month"], batch_rows=5000, out=out))
    assert {len(batch) for batch in batches[:-1]} == {5000}
    assert pa.Table.from_batches([pa.record_batch(batch.to_host()) for batch in batches]) == expected
    assert len(cuarrow.io.read(FLIGHTS, columns=[], out=out)) == len(expected)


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


@needs_public
@pytest.mark.parametrize(
    "name",
    ["binary_truncated_min_max", "floating_orders_nan_count", "single_nan", "fixed_length_decimal_legacy"],
)
def test_odd_statistics_lose_no_rows(name, out):
    path = PUBLIC / f"{name}.parquet"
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


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("claims", "claims to hold"),
        ("ends", "ends early"),
        ("checksum", "checksum"),
        ("key", "cannot be decoded"),
    ],
)
def test_a_damaged_page_is_an_error_that_names_the_file_and_the_column(damage, words, file, out):
    table = pa.table({"good": [1] * 96, "bad": ["a", "b", "c"] * 32})
    codec, has_checksums = ("snappy" if damage == "claims" else "none"), damage == "checksum"
    pq.write_table(table, file, compression=codec, write_page_checksum=has_checksums, write_statistics=False)
    chunk, data = pq.read_metadata(file).row_group(0).column(1), bytearray(file.read_bytes())
    header, end = chunk.data_page_offset, chunk.dictionary_page_offset + chunk.total_compressed_size
    if damage in ("claims", "ends"):
        # A header starts with three integers: the page's type, its size, and its compressed size.
        at = header + (3 if damage == "claims" else 5)
        data[at:end] = (varint(2 * (2**31 - 1)) + data[at + 1 : end])[: end - at]
        if damage == "claims":
            data[at + 6] -= 8
    else:
        data[end - 1] = 0xFF
    file.write_bytes(data)
    for read in (loaded, scanned):
        with pytest.raises(cuarrow.Error, match=f't.parquet.*column "bad".*{words}'):
            read(file, out)
    assert loaded(file, out, columns=["good"]) == table.select(["good"])
    assert out.usage().current_bytes == 0


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "empty"), (b"a,b\n1,2\n", "formats"), (b"PAR1" + bytes(99), "cut short")]
)
def test_what_is_no_table_is_refused(content, words, file, out):
    file.write_bytes(content)
    with pytest.raises(cuarrow.Error, match=f"t.parquet.*{words}"):
        loaded(file, out)


def test_a_scan_repeats_its_error(file, out):
    pq.write_table(pa.table({"n": range(20)}), file, row_group_size=10)
    with file.open("r+b") as damaged:
        damaged.seek(pq.read_metadata(file).row_group(1).column(0).dictionary_page_offset)
        damaged.write(b"\xff" * 20)
    scan = cuarrow.io.scan(file, batch_rows=10, out=out)
    assert len(next(scan)) == 10
    for _ in range(2):
        with pytest.raises(cuarrow.Error, match='column "n"'):
            next(scan)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_folder_as_spark_writes_it(suffix, tmp_path, out):
    write = pq.write_table if suffix == "parquet" else pytest.importorskip("pyarrow.feather").write_feather
    parts = [
        "year=2014/to=a%2Fb/part-0",
        "year=2013/to=007/part-1",
        "year=2013/to=007/part-0",
        "year=2015/to=__HIVE_DEFAULT_PARTITION__/p",
    ]
    for number, part in enumerate(parts):
        path = tmp_path / f"{part}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        write(pa.table({"n": [number], "m": [0]}).select(["m", "n"] if number == 1 else ["n", "m"]), path)
        path.with_name(f".{path.name}.crc").write_bytes(b"crc")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_temporary").mkdir()
    (tmp_path / "_temporary/part").write_bytes(b"half")
    expected = {
        "n": [2, 1, 0, 3],
        "m": [0] * 4,
        "year": [2013, 2013, 2014, 2015],
        "to": ["007", "007", "a/b", None],
    }
    assert loaded(tmp_path, out).to_pydict() == scanned(tmp_path, out).to_pydict() == expected
    assert loaded(tmp_path, out, columns=["n"], filter=col("year") == 2014).to_pydict() == {"n": [0]}
    assert loaded(tmp_path, out, columns=["year"])["year"].to_pylist() == expected["year"]


def test_files_may_differ_as_one_writers_files_do(tmp_path, out):
    def write(name, keys, text, **more):
        pq.write_table(
            pa.table({"c": pa.array([name], pa.dictionary(keys, pa.string())), "s": [text], **more}),
            tmp_path / name,
        )
        return tmp_path / name

    paths = [write("b", pa.int8(), None), write("a", pa.int16(), "text")]
    table = loaded(paths, out)
    assert (
        table.to_pydict() == {"c": ["b", "a"], "s": [None, "text"]}
        and table["c"].type.index_type == pa.int16()
    )
    with pytest.raises(cuarrow.Error, match='/c": column "s": it is Int64, where Utf8'):
        loaded([*paths, write("c", pa.int8(), 1)], out)
    with pytest.raises(cuarrow.Error, match='/d": it has the column "extra"'):
        loaded([*paths, write("d", pa.int8(), "", extra=[1])], out)


@pytest.mark.parametrize("format", ["parquet", "arrow", "arrows"])
def test_file_objects_and_pipes(format, tmp_path, out):
    table, sink = pa.table({"n": np.random.default_rng(0).integers(0, 2**62, 2_500_000)}), io.BytesIO()
    make = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_file, "arrows": pa.ipc.new_stream}[format]
    with make(sink, table.schema) as writer:
        writer.write_table(table, 1_000_000)
    assert loaded(io.BytesIO(sink.getvalue()), out) == table
    os.mkfifo(pipe := tmp_path / "pipe")
    feeder = threading.Thread(target=pipe.write_bytes, args=[sink.getvalue()], daemon=True)
    feeder.start()
    assert scanned(pipe, out) == table


def test_what_a_file_object_raises_comes_through(out):
    class Broken:
        def read(self, size):
            raise ConnectionResetError("the line is down")

    with pytest.raises(ConnectionResetError):
        cuarrow.io.read(Broken(), out=out)
    with pytest.raises(TypeError, match="binary mode"):
        cuarrow.io.read(io.StringIO("PAR1"), out=out)


def test_a_long_load_shows_progress_on_a_terminal_alone():
    source = """
        import time
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, pa.schema([("n", pa.int64())])) as writer:
            writer.write_table(pa.table({"n": range(8)}), 1)
        class Slow(__import__("io").BytesIO):
            def read(self, size):
                time.sleep(0.06)
                return super().read(min(size, 100))
        cuarrow.io.read(Slow(sink.getvalue()))
    """
    screen, terminal = pty.openpty()
    with start(source, stderr=terminal) as shown, start(source, stderr=-1) as piped:
        assert shown.wait(60) == 0 and piped.communicate(timeout=60)[1] == ""
    os.close(terminal)
    assert b"loading the file object" in os.read(screen, 4096)
    os.close(screen)


def test_closing_a_scan_ends_its_threads(out):
    def decoders():
        return [task for task in Path("/proc/self/task").glob("*/comm") if "parquet" in task.read_text()]

    with cuarrow.io.scan(FLIGHTS, batch_rows=10, out=out) as scan:
        next(scan)
        assert decoders()
    time.sleep(0.05)
    assert not decoders() and out.usage().current_bytes == 0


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


@pytest.mark.parametrize("encoding", ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_delta_strings_are_read_unless_they_claim_too_many_lengths(encoding, version, file, out):
    table = pa.table({"s": [None if row % 9 == 0 else "ab" * (row % 13) for row in range(300)]})
    pq.write_table(
        table,
        file,
        use_dictionary=False,
        column_encoding=encoding,
        compression="none",
        data_page_version=version,
    )
    assert loaded(file, out) == table
    # A run of lengths starts with the size of a block, its number of parts, and the count.
    header = varint(128) + varint(4) + varint(266)
    data = file.read_bytes()
    at = data.rindex(header) + 3
    file.write_bytes(data[:at] + varint(2**42 - 1) + data[at + 6 :])
    with pytest.raises(cuarrow.Error, match='column "s".*damaged'):
        loaded(file, out)


@pytest.mark.parametrize("start", [b"\x15\x02\x11", b"\x18\xff\xff\x7f\x19"], ids=["boolean", "string"])
def test_a_deep_schema_cannot_hide_behind_a_wrong_type(start, file, out):
    depth = 200_000
    elements = (
        b"\xfc"
        + varint(depth + 1)
        + b"\x35\x00\x18\x01x\x15\x02\x00" * depth
        + b"\x15\x02\x25\x00\x18\x01x\x00"
    )
    footer = (start + elements).ljust(2**21 + 8, b"\0")
    file.write_bytes(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(cuarrow.Error, match="footer is damaged"):
        loaded(file, out)


def test_a_row_group_of_only_nulls_adds_no_category(file, out):
    levels = pa.DictionaryArray.from_arrays([1, 0], ["lo", "hi"], ordered=True)
    with pq.ParquetWriter(file, pa.schema([("c", levels.type)])) as writer:
        for column in (levels, pa.nulls(2, levels.type)):
            writer.write_table(pa.table({"c": column}))
    assert loaded(file, out)["c"].chunk(0).dictionary == levels.dictionary
    assert scanned(file, out, filter=col("c") > "lo", batch_rows=2)["c"].to_pylist() == ["hi"]
    assert loaded(file, out, filter=col("c") > "hi")["c"].chunk(0).dictionary == levels.dictionary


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


def test_files_may_have_small_and_large_types_and_listed_paths_keep_their_folders(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [Path("k=1/j=2/a"), Path("j=3/k=4/a"), Path("a")]
    for path, text, items in zip(
        paths,
        [pa.string(), pa.large_string(), pa.string_view()],
        [pa.list_, pa.large_list, pa.list_],
        strict=True,
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"s": pa.array(["x"], text), "l": pa.array([["y"]], items(text))}), path)
    scan = cuarrow.io.scan(paths, batch_rows=1, out=out)
    monkeypatch.chdir("/")
    table = pa.Table.from_batches([pa.record_batch(batch.to_host()) for batch in scan])
    assert table.to_pydict() == {"s": ["x"] * 3, "l": [["y"]] * 3, "k": [1, 4, None], "j": [2, 3, None]}
    assert table["s"].type == pa.large_string()
    with pytest.raises(FileNotFoundError):
        loaded(tmp_path / "missing", out)


def test_an_arrow_stream_is_read_as_it_comes_and_no_further(out):
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", 0) as sink:
        for number in range(2):
            with pa.ipc.new_stream(sink, pa.schema([("n", pa.int64())])) as writer:
                writer.write_table(pa.table({"n": [number]}))
        assert [loaded(source, out)["n"].to_pylist() for _ in range(2)] == [[0], [1]]


def test_shards_of_tiny_arrow_batches_are_even(tmp_path, out):
    with pa.ipc.new_stream(tmp_path / "s", pa.schema([("n", pa.int64())])) as writer:
        writer.write_table(pa.table({"n": range(100)}), 1)
    assert [len(loaded(tmp_path / "s", out, shard=(index, 4))) for index in range(4)] == [25] * 4


@pytest.mark.parametrize("call", ["read(pipe)", "write(pipe, batch, format='arrows')"])
@pytest.mark.parametrize("has_other_end", [False, True])
def test_ctrl_c_ends_a_wait_for_a_pipe(call, has_other_end, tmp_path):
    source = f"""
        import os, signal
        os.mkfifo(pipe := sys.argv[1])
        batch = cuarrow.record_batch(pa.table({{"n": range(10**6)}}))
        {has_other_end} and os.open(pipe, os.O_RDWR)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            cuarrow.io.{call}
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run(source, tmp_path / "pipe") == "stopped"


def test_a_filtered_read_does_not_hold_the_text_of_dropped_rows(file, out, device):
    schema = pa.schema([("n", pa.int64()), ("s", pa.string_view())])
    with pa.ipc.new_stream(file, schema) as writer:
        for row in range(64):
            writer.write_table(pa.table([[row, 7], [f"{row:02}" * 2**19, "kept, and not inline"]], schema))
    temp = cuarrow.Statistics(cuarrow.Pool(device))
    found = loaded(file, out, filter=col("n") == 7, ctx=cuarrow.ExecContext(temp=temp))
    assert len(found) == 65 and found["s"][7].as_py() == "07" * 2**19 and temp.usage().peak_bytes < 16 << 20

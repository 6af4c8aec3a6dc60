"""`io.write` and the command, against the tools that will read their files."""

import io
import os
import random
import stat
import subprocess
from datetime import date
from decimal import Decimal

import generated
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, loaded, rows_of

import cuarrow

READERS = {
    "parquet": pq.read_table,
    "arrow": lambda path: pa.ipc.open_file(path).read_all(),
    "arrows": lambda path: pa.ipc.open_stream(path).read_all(),
}


@pytest.fixture
def write(out):
    return lambda path, table, **options: cuarrow.io.write(
        path, cuarrow.record_batches(table, out=out), schema=table.schema, **options
    )


@pytest.fixture
def through(tmp_path, out):
    """Scans a file, and writes it again."""

    def through(path, suffix="parquet"):
        cuarrow.io.write(copy := tmp_path / f"copy.{suffix}", cuarrow.io.scan(path, out=out))
        return copy

    return through


@pytest.mark.parametrize("seed", range(30))
def test_generated_tables_reach_pyarrow_and_come_back(seed, file, write, out):
    chance = random.Random(seed)
    table = pa.table(
        {f"c{index}": generated.column(chance, generated.any_type(chance), 200) for index in range(4)}
    )
    assert (
        write(file, table, compression=chance.choice(["none", "snappy", "gzip", "brotli", "lz4", "zstd"]))
        == 200
    )
    back = loaded(file, out)
    assert back.schema == table.schema and rows_of(back) == rows_of(table)
    # pyarrow cannot read a fixed-size list that has nulls.
    names = [field.name for field in table.schema if "fixed_size_list" not in str(field.type)]
    assert rows_of(pq.read_table(file, columns=names)) == rows_of(table.select(names))


def test_times_are_times_for_other_readers_and_keep_their_units_for_cuarrow(file, write, out):
    table = pa.table(
        {
            "ts": pa.array([1700000000, None], pa.timestamp("s", "Asia/Tokyo")),
            "time": pa.array([1, 86399], pa.time32("s")),
            "date": pa.array([date(1, 1, 1), None], pa.date64()),
            "long": pa.array([-1, 2**62], pa.duration("s")),
        }
    )
    write(file, table)
    assert pq.read_table(file).cast(table.schema) == table and loaded(file, out) == table
    assert [str(column.logical_type.type) for column in pq.ParquetFile(file).schema][:3] == [
        "TIMESTAMP",
        "TIME",
        "DATE",
    ]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1], pa.date64()),
        pa.array([2**62], pa.timestamp("s")),
        pa.array([(0, 0, 1)], pa.month_day_nano_interval()),
        pa.array([(-1, 0, 0)], pa.month_day_nano_interval()),
        pa.array([Decimal(2**40)], pa.decimal128(20, 0)).view(pa.decimal128(5, 0)),
        pa.DictionaryArray.from_arrays([0], [7, 5], ordered=True),
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
        pa.array([{}], pa.struct([])),
        pa.array([b""], pa.binary(0)),
    ],
    ids=lambda column: str(column.type),
)
def test_what_parquet_cannot_keep_is_refused_by_name(column, file, write):
    file.write_bytes(b"old")
    with pytest.raises(cuarrow.Error, match='t.parquet.*column "odd"'):
        write(file, pa.table({"n": [1], "odd": column}))
    assert file.read_bytes() == b"old" and os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("suffix", READERS)
def test_metadata_survives_even_if_it_is_not_utf8(suffix, tmp_path, write, out):
    odd = {b"digest": b"\x9c\xf0\x01", b"\xff": b"", b"plain": "é".encode()}
    inner = pa.field("x", pa.int8(), metadata=odd)
    table = pa.table([[{"x": 1}]], pa.schema([pa.field("s", pa.struct([inner]), metadata=odd)], odd))
    theirs, ours = tmp_path / "theirs", tmp_path / f"ours.{suffix}"
    with {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_file, "arrows": pa.ipc.new_stream}[suffix](
        theirs, table.schema
    ) as writer:
        writer.write_table(table)
    write(ours, table)
    for found in (loaded(theirs, out), READERS[suffix](ours), loaded(io.BytesIO(ours.read_bytes()), out)):
        assert found.equals(table, check_metadata=True)
    assert suffix != "parquet" or odd.items() <= pq.read_metadata(ours).metadata.items()


@pytest.mark.parametrize("suffix", READERS)
def test_a_pandas_frame_makes_the_round_trip(suffix, file, through):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "id": pd.array([2**53 + 1, None, 3] * 1000),
            "text": ["é", None, ""] * 1000,
            "x": [np.nan, -0.0, np.inf] * 1000,
            "size": pd.Categorical(["hi", None, "lo"] * 1000, ["lo", "unused", "hi"], ordered=True),
            "kind": pd.Categorical(["b", "a", "b"] * 1000, ["z", "b", "a"]),
            "at": pd.date_range("2020", periods=3000, tz="Europe/Paris"),
            "wait": pd.to_timedelta(range(3000), "ms"),
        },
        index=pd.Index([f"k{n}" for n in range(3000)], name="key"),
    )
    frame.to_parquet(file, row_group_size=700)
    pd.testing.assert_frame_equal(READERS[suffix](through(file, suffix)).to_pandas(), pd.read_parquet(file))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_polars_frame_makes_the_round_trip(suffix, file, through):
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(
        {
            "e": pl.Series(["hi", None, "lo", "hi"], dtype=pl.Enum(["lo", "unused", "hi"])),
            "c": pl.Series(list("baab"), dtype=pl.Categorical),
            "l": [["a"], None, [], [None, "b"]],
            "s": [{"x": 1.5}, None, {"x": None}, {"x": 0.0}],
            "d": [Decimal("1.50")] * 4,
            "a": pl.Series([[1, 2], None, [3, 4], [5, 6]], dtype=pl.Array(pl.Int8, 2)),
            "none": [None] * 4,
            "day": [date(9999, 1, 1)] * 4,
        }
    )
    frame.write_parquet(file, row_group_size=2)
    back = (pl.read_parquet if suffix == "parquet" else pl.read_ipc)(through(file, suffix))
    assert back.schema == frame.schema and back.equals(frame)


def test_a_duckdb_table_makes_the_round_trip(file, through, out):
    duckdb = pytest.importorskip("duckdb")
    columns = """uuid() u, '{"a": 1}'::json j, interval '14 months 2 days 3 seconds' i, '12:00:00+00'::timetz z, '12:00'::time t,
        'infinity'::timestamp far, 1.5::decimal(38, 10) d, 200::utinyint b, map {'k': [1, null]} m, {'x': [interval 1 day]} s,
        {'a': 1}::variant v, 'POINT(1 2)'::geometry g, '2020-01-01'::timestamp_ns n"""
    duckdb.sql(f"copy (select {columns}) to '{file}' (geoparquet_version 'V2')")

    def shown(path):
        return duckdb.sql(f"select typeof(columns(*)), columns(*)::varchar from '{path}'").fetchall()

    assert shown(through(file)) == shown(file)
    assert loaded(file, out)["i"].to_pylist() == [(14, 2, 3 * 10**9)]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_categories_keep_their_order_through_many_pages_and_inside_lists(codec, file, write, out):
    levels = pa.array([f"level {n}" for n in range(999, 0, -1)])
    keys = pa.array(
        np.random.default_rng(0).integers(0, 900, 50_000), pa.int16(), mask=np.arange(50_000) % 9 == 0
    )
    column = pa.DictionaryArray.from_arrays(keys, levels, ordered=True)
    table = pa.table({"c": column, "l": pa.ListArray.from_arrays(np.arange(50_001) // 2 * 2, column)})
    write(file, pa.Table.from_batches(table.to_batches(7000)), compression=codec)
    for found in (pq.read_table(file), loaded(file, out)):
        assert found["c"].chunk(0) == column and found["l"].chunk(0).values == column
    statistics = pq.read_metadata(file).row_group(0).column(0).statistics
    assert (statistics.min, statistics.max, statistics.null_count) == (
        "level 100",
        "level 999",
        keys.null_count,
    )


@pytest.mark.parametrize("suffix", READERS)
def test_batches_with_other_dictionaries_share_a_file(suffix, tmp_path, write):
    chunks = [
        pa.DictionaryArray.from_arrays([1, 0, None], values)
        for values in (["a", "b"], ["c", None], ["b", "b"])
    ]
    table = pa.table({"c": pa.chunked_array(chunks)})
    write(tmp_path / f"t.{suffix}", table)
    assert rows_of(READERS[suffix](tmp_path / f"t.{suffix}")) == rows_of(table)


def test_a_large_batch_is_cut_into_row_groups_and_a_dictionary_is_not_repeated_for_small_ones(file, write):
    rows = 2_500_000
    write(file, pa.table({"n": np.arange(rows)}))
    assert pq.read_metadata(file).num_row_groups == 3 and pq.read_table(file)["n"] == pa.chunked_array(
        [np.arange(rows)]
    )
    names = pa.array(np.arange(100_000)).cast("string")
    write(file, pa.Table.from_batches(pa.table({"d": names.dictionary_encode()}).to_batches(500)))
    assert file.stat().st_size < 2 * names.nbytes


@pytest.mark.parametrize("suffix", READERS)
def test_no_rows_and_file_objects(suffix, write, out):
    empty, sink = pq.read_table(FLIGHTS).slice(0, 0), io.BytesIO()
    assert write(sink, empty, format=suffix) == 0
    assert READERS[suffix](io.BytesIO(sink.getvalue())) == loaded(io.BytesIO(sink.getvalue()), out) == empty


def test_a_file_is_replaced_only_when_all_batches_have_come(file, out):
    def batches():
        yield cuarrow.record_batch(pa.table({"n": [1]}), out=out)
        raise KeyError("no more")

    file.write_bytes(b"old")
    with pytest.raises(KeyError):
        cuarrow.io.write(file, batches())
    assert file.read_bytes() == b"old" and os.listdir(file.parent) == [file.name]


def test_a_file_keeps_its_owner_group_and_mode_behind_a_link(tmp_path, write):
    table, real = pa.table({"n": [1]}), tmp_path / "real"
    (tmp_path / "link.parquet").symlink_to("real")
    write(tmp_path / "link.parquet", table)
    groups = [group for group in os.getgroups() if group != os.getegid()]
    owners = (4321, 4321) if os.geteuid() == 0 else (os.geteuid(), (groups or [os.getegid()])[0])
    os.chown(real, *owners)
    real.chmod(0o640)
    write(tmp_path / "link.parquet", pa.concat_tables([table] * 2))
    found = real.stat()
    assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (*owners, 0o640)
    assert (tmp_path / "link.parquet").is_symlink() and len(pq.read_table(real)) == 2


@pytest.mark.parametrize("suffix", READERS)
def test_a_named_pipe_is_written_into(suffix, tmp_path, write):
    table = pa.table({"n": [1]})
    os.mkfifo(pipe := tmp_path / f"pipe.{suffix}")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reading:
        write(pipe, table)
        assert pipe.is_fifo() and READERS[suffix](io.BytesIO(reading.read())) == table


@pytest.fixture
def command(serve_flights, device, path):
    """Runs the command against a server, and gives its output."""
    serve_flights(device).list()

    def command(name, *arguments, **options):
        place = ["--device", str(device)] if name == "demo" else [path]
        return subprocess.check_output(
            [os.environ["CUARROW_COMMAND"], name, *place, *arguments], timeout=100, **options
        )

    return command


@pytest.mark.parametrize("suffix", READERS)
def test_the_command_reads_standard_input_and_writes_standard_output(suffix, command):
    flights = pq.read_table(FLIGHTS)
    printed = command("get", FLIGHTS.stem, "-o", "-", "--format", suffix)
    assert READERS[suffix](io.BytesIO(printed)) == flights
    for name in ("-", "/dev/stdin"):
        command("put", name, "--batch-rows", "9000", input=printed)
        back = pa.ipc.open_stream(command("get", "stdin", "-o", "-")).read_all()
        assert back == flights and len(back.to_batches()[0]) == 9000
    assert b'"verified":true' in command("demo", "-", "--json", input=printed)


def test_the_command_prints_a_time_that_no_calendar_shows_as_its_number(command, file):
    pq.write_table(pa.table({"c": pa.array([2**63 - 1, 0], pa.timestamp("us"))}), file)
    command("put", file)
    assert command("get", "t").split() == [b"c", b"9223372036854775807", b"1970-01-01T00:00:00"]


def test_what_lies_under_a_null_is_not_refused(file, write):
    hidden, mask = pa.array([5, 0], pa.date64()), pa.array([True, False])
    inner = pa.StructArray.from_arrays([hidden], ["d"])
    table = pa.table(
        {
            "s": pa.StructArray.from_arrays([inner], ["x"], mask=mask),
            "l": pa.ListArray.from_arrays([0, 1, 2], hidden, mask=mask),
        }
    )
    write(file, table)
    assert rows_of(pq.read_table(file)) == rows_of(table)


def test_a_file_object_that_takes_nothing_is_an_error(write):
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with open(reading, "rb"), open(writing, "wb", 0) as sink, pytest.raises(BlockingIOError):
        write(sink, pa.table({"n": np.arange(10**6)}), format="arrows")

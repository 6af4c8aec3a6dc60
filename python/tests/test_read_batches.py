"""How a read is cut into batches and shards, and what it shows and holds while it runs."""

import os
import pty
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, loaded, scanned, start

import cuarrow

slow = pytest.mark.skipif("CUARROW_SLOW_TESTS" not in os.environ, reason="needs CUARROW_SLOW_TESTS")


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


def test_shards_of_tiny_arrow_batches_are_even(tmp_path, out):
    with pa.ipc.new_stream(tmp_path / "s", pa.schema([("n", pa.int64())])) as writer:
        writer.write_table(pa.table({"n": range(100)}), 1)
    assert [len(loaded(tmp_path / "s", out, shard=(index, 4))) for index in range(4)] == [25] * 4

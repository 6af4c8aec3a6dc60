"""Reading folders, lists of files, file objects and pipes."""

import io
import os
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import loaded, run, scanned

import cuarrow
from cuarrow import col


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

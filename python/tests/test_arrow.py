"""Arrow's PyCapsule interface, against pyarrow, nanoarrow and Arrow C++."""

import copy
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import SAMPLE, on_host, run, values

import cuarrow
from cuarrow import compute

GOLD = Path(os.environ.get("ARROW_TEST_DATA", "/nonexistent")) / "arrow-ipc-stream/integration"
GOLD_FILES = sorted(path for path in GOLD.glob("*/*.stream") if "bigendian" not in path.parent.name)
gold = pytest.mark.parametrize("file", GOLD_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")


def gold_batches(file):
    """Each whole, and as a slice."""
    reader = pa.ipc.open_stream(file)
    batches = list(reader) or [pa.RecordBatch.from_pylist([], reader.schema)]
    return batches + [batch.slice(len(batch) // 3, len(batch) // 2) for batch in batches]


def assert_equal(found, expected):
    assert found.equals(expected) and found.schema.equals(expected.schema, check_metadata=True)


@gold
def test_gold_batches_come_back_equal(file, out):
    for batch in gold_batches(file):
        uploaded = cuarrow.record_batch(batch, out=out)
        assert_equal(on_host(uploaded), batch)
        assert_equal(on_host(uploaded.slice(1, 5)), batch.slice(1, 5))


@pytest.mark.skipif("CUARROW_ARROW_PEER" not in os.environ or not GOLD_FILES, reason="needs Arrow C++")
def test_gold_batches_pass_to_and_from_arrow_cpp_on_a_gpu(cuda):
    # Arrow C++ says that a batch with no buffers is on the CPU.
    files = [file for file in GOLD_FILES if "null_trivial" not in file.name]
    libraries = f"{os.environ['CUARROW_C_PREFIX']}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
    command = [os.environ["CUARROW_ARROW_PEER"], "device", *files]
    said = subprocess.check_output(command, env={**os.environ, "LD_LIBRARY_PATH": libraries}, text=True)
    assert said.splitlines() == [f"{file} {way} Arrow: OK" for file in files for way in ("to", "from")]


@gold
def test_gold_batches_pass_through_nanoarrows_device_arrays(file, out):
    nanoarrow = pytest.importorskip("nanoarrow.device")
    if out.device.cuda_ordinal is not None and not hasattr(nanoarrow, "cuda"):
        pytest.skip("this nanoarrow has no CUDA")
    if "binary_view" in file.name:
        pytest.skip(
            "nanoarrow 0.9 corrupts its heap when it passes on views with several buffers, pyarrow's too"
        )
    for batch in gold_batches(file):
        theirs = nanoarrow.c_device_array(cuarrow.record_batch(batch, out=out).slice(1))
        assert len(theirs.array) == max(len(batch) - 1, 0)
        assert_equal(on_host(cuarrow.record_batch(theirs, out=out)), batch.slice(1))


@gold
def test_pyarrow_reads_gold_batches_where_they_lie(file):
    for batch in gold_batches(file):
        read = pa.record_batch(cuarrow.record_batch(batch, out=cuarrow.Pool(cuarrow.Device.host())).slice(1))
        assert_equal(read, batch.slice(1))


def test_an_export_with_no_buffers_is_on_the_cpu_whatever_the_default_device():
    source = """
        host = cuarrow.ExecContext(cuarrow.Device.host())
        batch = cuarrow.record_batch({"n": pa.nulls(3)}, ctx=host)
        [streamed] = cuarrow.record_batches(batch, ctx=host)
        print(len(pa.array(batch["n"])), len(pa.record_batch(batch)), len(streamed))
    """
    assert run(source, device="cuda:99") == "3 3 3"


def test_an_export_states_its_null_count_and_keeps_its_memory():
    out = cuarrow.Statistics(cuarrow.Pool(cuarrow.Device.host()))
    nanoarrow = pytest.importorskip("nanoarrow.device")
    theirs = nanoarrow.c_device_array(cuarrow.array(pa.array([None, 1, None, 2, None]), out=out).slice(1, 3))
    assert (theirs.array.null_count, theirs.array.offset, out.usage().current_count) == (1, 1, 2)
    del theirs
    assert out.usage().current_bytes == 0


def test_a_filtered_out_list_has_one_offset():
    host = cuarrow.Pool(cuarrow.Device.host())
    empty = compute.filter(cuarrow.array(pa.array([[1], [2]]), out=host), pa.array([False, False]))
    assert pa.array(empty).buffers()[1].to_pybytes()[:4] == bytes(4)


def test_streams_are_concatenated_or_read_in_turn(out):
    table = pa.Table.from_batches([SAMPLE, SAMPLE.slice(1)])
    assert pa.table(cuarrow.record_batch(table, out=out).to_host()) == table
    assert values(cuarrow.array(table["s"], out=out)) == table["s"].to_pylist()
    assert [on_host(batch) for batch in cuarrow.record_batches(table, out=out)] == table.to_batches()
    assert on_host(cuarrow.record_batch(pa.Table.from_batches([], SAMPLE.schema), out=out)) == SAMPLE.slice(3)
    assert [on_host(batch) for batch in cuarrow.record_batches(cuarrow.record_batch(SAMPLE, out=out))] == [
        SAMPLE
    ]


@pytest.mark.parametrize("chunks", [0, 1, 2])
def test_a_table_needs_no_temporary(out, chunks):
    ctx = cuarrow.ExecContext(temp=out)
    batch = cuarrow.record_batch(pa.Table.from_batches([SAMPLE] * chunks, SAMPLE.schema), ctx=ctx)
    assert (len(batch), out.usage().peak_bytes) == (3 * chunks, 0)
    assert {ctx.temp, ctx.stream, batch["n"].type} == {out, ctx.stream, batch["n"].type}


def test_a_streams_error_is_raised(out):
    def batches():
        yield SAMPLE
        raise ValueError("the source broke")

    with pytest.raises(cuarrow.Error, match="the source broke"):
        cuarrow.record_batch(pa.RecordBatchReader.from_batches(SAMPLE.schema, batches()), out=out)
    assert out.usage().current_bytes == 0


def test_a_slice_uploads_only_its_rows(out):
    cuarrow.array(pa.array(["word"] * 100_000).slice(99_990), out=out)
    assert out.usage().peak_bytes == 11 * 4 + 10 * 4


def test_a_dict_may_mix_arrays_and_tensors(out):
    own = cuarrow.array(pa.array(["x", None]), out=out)
    batch = cuarrow.record_batch({"own": own, "arrow": pa.array([1, 2]), "tensor": np.array([0.5, 1.5])})
    assert on_host(batch) == pa.record_batch({"own": ["x", None], "arrow": [1, 2], "tensor": [0.5, 1.5]})
    assert batch.device == out.device


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: {1, 2}, TypeError, "set has neither"),
        (lambda: [1, 2], ValueError, "a batch is a struct"),
        (lambda: {"a": [1, "b"]}, ValueError, "Could not convert 'b'"),
        (lambda: pa.array([1]), ValueError, "a batch is a struct"),
        (lambda: pa.array([{"a": 1}, None]), ValueError, "null rows"),
        (lambda: {"a": pa.array([1]), "b": pa.array([1, 2])}, ValueError, 'column "b": it has 2 rows'),
        (lambda: {"a": pa.array([b"\xff"]).view(pa.string())}, ValueError, "malformed"),
    ],
)
def test_what_is_not_a_batch_is_refused(out, make, error, words):
    with pytest.raises(error, match=words):
        cuarrow.record_batch(make(), out=out)


def test_lists_of_python_values_become_the_columns_that_pyarrow_makes(out):
    columns = {"n": [1, None, 3], "x": (0.5, 2, None), "s": ["a", "é", None], "l": [[1], [], None]}
    batch = cuarrow.record_batch(columns, out=out)
    assert batch.to_pyarrow() == pa.record_batch(columns)
    assert cuarrow.compute.take(batch, [2, 0]).to_pyarrow() == pa.record_batch(columns).take([2, 0])


def test_accessors_read_no_values(out):
    batch = cuarrow.record_batch(SAMPLE, out=out)
    column = batch["s"]
    assert (len(batch), batch.num_columns, batch.schema.names, len(column)) == (3, 2, ["n", "s"], 3)
    assert pa.schema(batch.schema) == SAMPLE.schema and pa.field(column.type).type == pa.string()
    assert batch[-1].type == column.type != batch.columns[0].type
    assert on_host(batch.project(["s", 0]).slice(1, 99)) == SAMPLE.select([1, 0]).slice(1)
    for read in (list, np.asarray):
        for data in (batch, column):
            with pytest.raises(TypeError):
                read(data)
    for key, error in (("x", KeyError), (2, IndexError), (-3, IndexError)):
        with pytest.raises(error):
            batch[key]
    with pytest.raises(NotImplementedError, match="later="):
        batch.__arrow_c_device_array__(later=1, unset=None)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_points_to_tickets(out, duplicate):
    for data in (cuarrow.record_batch(SAMPLE, out=out), cuarrow.array(SAMPLE["n"], out=out)):
        with pytest.raises(TypeError, match="ticket"):
            duplicate(data)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_table_of_many_steps_goes_up_whole(is_lazy, out):
    rows = 1_000_003
    text = pa.array(np.arange(rows) * 10**9, mask=np.arange(rows) % 7 == 0).cast("string")
    part = pa.record_batch(
        {
            "n": np.arange(rows),
            "s": text,
            "v": text.cast("string_view"),
            "d": text[:9].dictionary_encode().take(np.arange(rows) % 9),
        }
    )
    table = pa.Table.from_batches([part.slice(start) for start in range(14)])
    batch = cuarrow.record_batch(table.to_reader() if is_lazy else table, out=out)
    assert pa.table(batch.to_host()).equals(table)


def test_slices_of_text_with_rubbish_under_nulls_cost_their_own_rows(out):
    text = pa.array([b"\xff", b"ok"] * 500)
    valid = pa.array([False, True] * 500).buffers()[1]
    text = pa.Array.from_buffers(pa.string(), 1000, [valid, *text.buffers()[1:]])
    column = cuarrow.array(
        pa.chunked_array([text[start : start + 10] for start in range(0, 1000, 10)]), out=out
    )
    assert values(column) == [None, "ok"] * 500

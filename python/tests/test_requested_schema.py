"""A consumer of Arrow's PyCapsule interface asks for another type."""

from datetime import datetime
from types import SimpleNamespace

import pyarrow as pa
import pytest
from support import SAMPLE, on_host, pair, run

import cuarrow

CASTS = [
    (pa.array([0, 1, None, 3]), pa.int8()),
    (pa.array([0.1, 0.2, float("inf")]), pa.float32()),
    (pa.array(["x", "a", None]), pa.large_string()),
    (pa.array(["x", "a", None]), pa.string_view()),
    (pa.array(["x", "a", None, "a"]).dictionary_encode(), pa.string()),
    (pa.array([[0], [1, 2], None]), pa.large_list(pa.int16())),
    (pa.array([None, datetime.fromisoformat("2013-01-01 05:17")]), pa.timestamp("s", "America/New_York")),
    (pa.array([b"0" * 16] * 2, pa.uuid()), pa.binary(16)),
    (pa.array([0, 1]), pa.int64()),
]
WANTED = pa.schema({"n": pa.int16(), "s": pa.large_string()})


def on_device(data, method, wanted):
    """What `data` gives a consumer of the device interface that asks for `wanted`."""
    return SimpleNamespace(**{method: lambda *_: getattr(data, method)(wanted.__arrow_c_schema__())})


@pytest.mark.parametrize(("given", "wanted"), CASTS, ids=[str(wanted) for _, wanted in CASTS])
def test_an_array_comes_as_the_requested_type(out, given, wanted):
    column, expected = cuarrow.array(given, out=out).slice(1), given[1:].cast(wanted)
    assert pa.array(column.to_host(), type=wanted) == expected
    ctx = cuarrow.ExecContext(out.device)
    cast = cuarrow.array(on_device(column, "__arrow_c_device_array__", wanted), ctx=ctx)
    assert pa.array(cast.to_host()) == expected


def test_a_batch_comes_with_the_requested_schema(out):
    batch, expected = cuarrow.record_batch(SAMPLE, out=out), SAMPLE.cast(WANTED)
    assert pa.RecordBatchReader.from_stream(batch.to_host(), schema=WANTED).read_next_batch() == expected
    assert pa.record_batch(on_device(batch.to_host(), "__arrow_c_array__", WANTED)) == expected
    for method in ("__arrow_c_device_array__", "__arrow_c_device_stream__"):
        assert on_host(cuarrow.record_batch(on_device(batch, method, WANTED), out=out)) == expected


def test_asking_for_the_datas_own_schema_copies_nothing(cuda):
    batch = cuarrow.record_batch(SAMPLE, out=cuarrow.Pool(cuda))
    again = on_device(batch, "__arrow_c_device_array__", SAMPLE.schema)
    address = batch["n"].slice(2).__cuda_array_interface__["data"]
    assert cuarrow.record_batch(again)["n"].slice(2).__cuda_array_interface__["data"] == address


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([300], pa.int8()),
        ([1.5], pa.int64()),
        ([[1]], pa.bool_()),
        ([{"a": 1}], pa.struct({"x": pa.int64()})),
        ([[{"a": 1, "b": 2}]], pa.list_(pa.struct({"a": pa.int64()}))),
    ],
)
def test_a_cast_that_would_lose_values_is_refused(out, given, wanted):
    with pytest.raises(cuarrow.Error, match="cannot give the requested schema"):
        pa.array(cuarrow.array(pa.array(given), out=out).to_host(), type=wanted)


def test_a_schema_with_other_fields_is_refused(out, path):
    batch, fewer = cuarrow.record_batch(SAMPLE, out=out), WANTED.remove(0)
    sender, receiver = pair(path, out)
    with sender, receiver:
        exports = (
            batch.to_host().__arrow_c_stream__,
            batch.__arrow_c_device_array__,
            receiver.__arrow_c_device_stream__,
        )
        for export in exports:
            with pytest.raises(ValueError, match="has 1 fields, but the data has 2"):
                export(fewer.__arrow_c_schema__())
        sender.send(batch)
        assert on_host(next(receiver)) == SAMPLE


def test_without_pyarrow_the_request_is_declined():
    source = """
        host, wanted = cuarrow.array(pa.array([1])).to_host(), pa.int8().__arrow_c_schema__()
        sys.modules["pyarrow"] = None
        print(pa.Array._import_from_c_capsule(*host.__arrow_c_array__(wanted)).type)
    """
    assert run(source) == "int64"

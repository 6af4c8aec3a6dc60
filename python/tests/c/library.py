"""The C library through ctypes, as a language with a foreign function interface sees it."""

import ctypes as ct
import os
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pyarrow as pa
import pytest

PEOPLE = pa.record_batch(
    {
        "age": pa.array([41, None, 7, 41, 19, None, 7, 63, 30, 30, 2], pa.int32()),
        "name": ["Ada", "", None, "Zoë", "Bo", "Cy", "日本", None, "Di", "Di", "Ed"],
        "town": pa.array(["x", "y", None, "x", "z", "y", "x", "z", None, "y", "x"]).dictionary_encode(),
        "note": pa.array([f"more than twelve bytes {row}" for row in range(11)], pa.string_view()),
        "tags": [[1], None, [], [2, None], [3], [4], None, [5, 6], [], [7], [8]],
    }
)
POINTER, SIZE, INT, TEXT = ct.c_void_p, ct.c_size_t, ct.c_int, ct.c_char_p
RELEASE = ct.CFUNCTYPE(None, POINTER)
OPERATION = ct.CFUNCTYPE(INT, POINTER, POINTER, POINTER, POINTER)


def fields(type, names):
    return [(name, type) for name in names.split()]


class Released(ct.Structure):
    def close(self):
        if self.release:
            RELEASE(self.release)(ct.addressof(self))


class Schema(Released):
    _fields_ = [("_head", POINTER * 7), *fields(POINTER, "release private_data")]


class Array(Released):
    """An ArrowDeviceArray, which starts with an ArrowArray."""

    _fields_ = [
        *fields(ct.c_int64, "length null_count offset n_buffers n_children"),
        ("buffers", ct.POINTER(POINTER)),
        *fields(POINTER, "children dictionary release private_data"),
        *[("device_id", ct.c_int64), ("device_type", ct.c_int32), ("_rest", POINTER * 4)],
    ]


class Stream(Released):
    _fields_ = [
        ("device_type", ct.c_int32),
        *fields(ct.CFUNCTYPE(INT, POINTER, POINTER), "get_schema get_next"),
        *fields(POINTER, "get_last_error release private_data"),
    ]


class Usage(ct.Structure):
    _fields_ = [*fields(SIZE, "current_bytes peak_bytes total_bytes current_count"), ("_rest", SIZE * 6)]


class Report(ct.Structure):
    _fields_ = [
        *[("broken_rule", INT), ("text", POINTER), ("allocations", SIZE)],
        *[("out", Usage), ("temp", Usage), ("reserved", SIZE * 4)],
    ]


class SortKey(ct.Structure):
    _fields_ = [("column", TEXT), *fields(INT, "descending nulls_last")]


class Operand(ct.Structure):
    _fields_ = [*fields(POINTER, "schema array"), ("is_scalar", INT)]


class TableInfo(ct.Structure):
    _fields_ = [
        *[("name", POINTER), ("name_size", SIZE), ("ticket", TEXT)],
        *fields(SIZE, "rows columns batches bytes"),
    ]


class ReadOptions(ct.Structure):
    _fields_ = [
        ("columns", ct.POINTER(TEXT)),
        *fields(SIZE, "shard shards start_row stop_row"),
        *fields(INT, "has_stop_row copy"),
        ("reserved", SIZE * 4),
    ]


class ServerOptions(ct.Structure):
    _fields_ = [("allow_changes", INT), ("reserved", SIZE * 8)]


class Failure(Exception):
    """Its text is the status's name and the message."""

    def __init__(self, status, message):
        super().__init__(f"{statuses()[status]}: {message}")
        self.status = status


@cache
def header():
    return (Path(os.environ["CUARROW_C_PREFIX"]) / "include/cuarrow.h").read_text()


@cache
def statuses():
    return {int(number): name for name, number in re.findall(r"CUARROW_(\w+) = (\d+),", header())}


@cache
def prototypes():
    """The return type and the parameters of each function, by its name without the prefix."""
    found = re.findall(r"(?m)^(\w[\w ]*[ *])cuarrow_(\w+)\(([^;]*)\);", header())
    return {name: (returns.strip(), re.split(r",\s+", rest)) for returns, name, rest in found}


@cache
def shared_object():
    return ct.CDLL(f"{os.environ['CUARROW_C_PREFIX']}/lib/libcuarrow_c.so")


def call(name, *arguments):
    """Passes structs by address, and raises Failure for a status that is not CUARROW_OK."""
    function, (returns, parameters) = getattr(shared_object(), f"cuarrow_{name}"), prototypes()[name]
    assert len(arguments) == len(parameters) or parameters == ["void"]
    function.restype = POINTER if "*" in returns else INT if "Status" in returns else ct.c_int64

    def convert(value):
        if isinstance(value, str | Path):
            return str(value).encode()
        if isinstance(value, ct.Structure):
            return ct.byref(value)
        return ct.c_int64(value) if isinstance(value, int) else value

    returned = function(*map(convert, arguments))
    if "Status" in returns and returned != 0:
        raise Failure(returned, ct.string_at(call("last_error")).decode())
    return returned


def pointer_from(name, *arguments):
    result = POINTER()
    call(name, *arguments, ct.byref(result))
    return result.value


def array_from(name, *arguments):
    result = Array()
    call(name, *arguments, result)
    return result


def owned_text(pointer):
    text = ct.string_at(pointer).decode()
    call("string_free", pointer)
    return text


def names(columns):
    return None if columns is None else (TEXT * (len(columns) + 1))(*(name.encode() for name in columns))


def list_of(type, items):
    return (type * len(items))(*items)


def type_of(data):
    return data.schema if isinstance(data, pa.RecordBatch) else pa.field("", data.type)


def fails(pattern):
    return pytest.raises(Failure, match=pattern)


def elementwise(c, inputs, source, output):
    return c.new("elementwise_new", "elementwise_free", c.schema(pa.schema(inputs)), source, c.schema(output))


def operands(*arrays, scalars=()):
    return list_of(Operand, [(*map(ct.addressof, pair), at in scalars) for at, pair in enumerate(arrays)])


class Session(ExitStack):
    """A context, and resources that count. It frees what it has made when it closes."""

    def __init__(self, device):
        super().__init__()
        self.device = self.new("device_open", "device_free", str(device))
        self.ordinal = call("device_cuda_ordinal", self.device)
        self.pool = self.new("pool_new", "resource_free", self.device, 0)
        self.inputs, self.out, self.temp = (
            self.new("statistics_new", "resource_free", self.pool) for _ in range(3)
        )
        self.ctx = self.new("context_new", "context_free", self.device, self.temp)
        self.arrays = []

    def new(self, make, free, *arguments):
        handle = pointer_from(make, *arguments)
        self.callback(call, free, handle)
        return handle

    def keep(self, array):
        self.arrays.append(array)
        return array

    def release_all(self):
        while self.arrays:
            self.arrays.pop().close()

    def usage(self, resource):
        call("statistics_usage", resource, usage := Usage())
        return usage

    def schema(self, type):
        type._export_to_c(ct.addressof(schema := Schema()))
        self.callback(schema.close)
        return schema

    def upload(self, data, skip=0):
        """The schema of a pyarrow array or batch, and its rows from `skip` on as a slice on the device."""
        schema, on_cpu = self.schema(type_of(data)), Array()
        data._export_to_c(ct.addressof(on_cpu))
        array = self.keep(array_from("upload", schema, on_cpu, self.ctx, self.inputs))
        if skip:
            array.offset, array.length, array.null_count = array.offset + skip, array.length - skip, -1
        return schema, array

    def adopt(self, data):
        """As `upload`, for the export of another library, which is on the device already."""
        get = ct.PYFUNCTYPE(POINTER, ct.py_object, TEXT)(("PyCapsule_GetPointer", ct.pythonapi))
        schema_capsule, capsule = data.__arrow_c_device_array__()
        moved = []
        for theirs in (
            Schema.from_address(get(schema_capsule, b"arrow_schema")),
            Array.from_address(get(capsule, b"arrow_device_array")),
        ):
            moved.append(type(theirs).from_buffer_copy(theirs))
            theirs.release = None
        self.callback(moved[0].close)
        return moved[0], self.keep(moved[1])

    def download(self, type, array):
        on_cpu = array_from("download", self.schema(type), array, self.ctx)
        if isinstance(type, pa.Schema):
            data = pa.RecordBatch._import_from_c(ct.addressof(on_cpu), type)
        else:
            data = pa.Array._import_from_c(ct.addressof(on_cpu), getattr(type, "type", type))
        data.validate(full=True)
        return data

    def batches(self, stream):
        """The schema of a stream, and its batches on the device. The stream is released."""
        schema, batches = Schema(), []
        assert stream.get_schema(ct.addressof(stream), ct.addressof(schema)) == 0
        while True:
            batch = Array()
            assert stream.get_next(ct.addressof(stream), ct.addressof(batch)) == 0
            if not batch.release:
                stream.close()
                return pa.Schema._import_from_c(ct.addressof(schema)), batches
            batches.append(self.keep(batch))

    def table(self, stream):
        schema, batches = self.batches(stream)
        return pa.Table.from_batches([self.download(schema, batch) for batch in batches], schema)

    def write(self, address, data, ctx=None):
        """Does what a user's kernel would: on a GPU, it queues the write on the context's stream."""
        data = bytes(data)
        if self.ordinal < 0:
            ct.memmove(address, data, len(data))
        elif data:
            driver, primary = ct.CDLL("libcuda.so.1"), POINTER()
            assert driver.cuDevicePrimaryCtxRetain(ct.byref(primary), self.ordinal) == 0
            assert driver.cuCtxPushCurrent_v2(primary) == 0
            stream = POINTER(call("context_stream", ctx or self.ctx))
            assert driver.cuMemcpyHtoDAsync_v2(POINTER(address), data, SIZE(len(data)), stream) == 0
            assert driver.cuCtxPopCurrent_v2(ct.byref(primary)) == 0

    def check(self, schema, operation, count=1):
        """The contract check of `operation(ctx, out, results)`, with the report's text as `words`."""
        unexpected = []

        def callback(state, ctx, out, results):
            try:
                assert state == 77
                return operation(ctx, out, results) or 0
            except Failure as failure:
                return failure.status
            except Exception as error:  # noqa: BLE001
                unexpected.append(error)
                return 1

        report = Report()
        try:
            call(
                "check_resource_contract", self.device, "mine", OPERATION(callback), 77, schema, count, report
            )
        finally:
            assert not unexpected
        report.words = owned_text(report.text)
        return report

    def run(self, type, name, *arguments):
        """Checks that an operation keeps the contract, and downloads its result."""
        report = self.check(self.schema(type), lambda *rest: call(name, *arguments, *rest))
        assert report.broken_rule == 0, report.words
        return self.download(type, array_from(name, *arguments, self.ctx, self.out))

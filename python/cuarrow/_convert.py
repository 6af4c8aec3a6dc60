"""Making arrays and batches of other libraries' objects."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from types import SimpleNamespace
from typing import Any

from . import _native
from ._errors import error, releases_memory_on_error
from ._export import import_pyarrow
from ._libraries import check_not_capturing, without_cudf_offsets
from ._native import Array, Device, ExecContext, HostArray, HostBatch, Receiver, RecordBatch, Resource

_DLPACK_GPU_TYPES = (2, 13)


@releases_memory_on_error
def array(
    obj: Any, *, copy: bool = True, ctx: ExecContext | None = None, out: Resource | None = None
) -> Array:
    """Makes a column of anything with Arrow's PyCapsule interface, DLPack or the CUDA array interface.

    Arrow data in CPU memory is validated and uploaded to `out`. Arrow data on a GPU never changes, so it is
    used where it lies, unless `out` is given and is elsewhere. The chunks of a stream become one array.

    A tensor is copied to `out`. With `copy=False`, one that is on the device is treated as Arrow data is, and
    writing to it would then change the column. An `(n, d)` tensor becomes a fixed-size list, and one of more
    dimensions a `fixed_shape_tensor`.

    A list or a tuple of Python values is converted by `pyarrow.array`, which infers its type. So is a NumPy
    array of text, objects or times.
    """
    if isinstance(obj, Array):
        return obj if out is None else obj.ensure_on(ctx=ctx, out=out)
    if isinstance(obj, RecordBatch | Receiver):
        return record_batch(obj, ctx=ctx, out=out)._to_struct()
    if isinstance(obj, list | tuple) or _is_numpy_array_of_non_numbers(obj):
        obj = import_pyarrow().array(obj)
    for name in ("__arrow_c_device_array__", "__arrow_c_array__"):
        if hasattr(obj, name):
            schema, values = getattr(without_cudf_offsets(obj), name)()
            return _native.import_array(schema, values, ctx, out)
    if (stream := _stream(obj)) is not None:
        return _concatenate(stream.read_all(isinstance(obj, Sized), ctx, out), ctx, out)
    if isinstance(obj, _native.Scan):
        raise TypeError("a scan gives its batches one by one: for one batch, use cuarrow.io.read")
    if is_tensor(obj):
        return from_tensor(obj, True if copy is None else copy, ctx, out)
    raise TypeError(
        f"{type(obj).__name__} has neither Arrow's PyCapsule interface, DLPack nor the CUDA array interface: "
        "pass it through pyarrow or NumPy first"
    )


@releases_memory_on_error
def record_batch(
    obj: Any, *, copy: bool = True, ctx: ExecContext | None = None, out: Resource | None = None
) -> RecordBatch:
    """Makes a batch of anything with Arrow's PyCapsule interface, or of a dict of what `array` takes.

    A `Receiver` is read to its end. If that fails, as with a timeout, it keeps the batches that had come.
    """
    if isinstance(obj, RecordBatch):
        return obj if out is None else obj.ensure_on(ctx=ctx, out=out)
    if isinstance(obj, Receiver):
        return obj._consume(lambda parts: _concatenate_received(obj, parts, ctx, out), True)
    if isinstance(obj, Mapping):
        if ctx is None and out is None:
            devices = (column.device for column in obj.values() if isinstance(column, Array))
            ctx = next((ExecContext.for_thread(device) for device in devices if device), None)
        if not all(isinstance(name, str) for name in obj):
            raise TypeError("the names of a batch's columns must be strings")
        columns = [(name, array(obj[name], copy=copy, ctx=ctx, out=out)) for name in obj]
        return RecordBatch._from_columns(columns)
    return RecordBatch._from_struct(array(obj, ctx=ctx, out=out), ctx)


def record_batches(
    obj: Any, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Iterator[RecordBatch]:
    """Returns an iterator that makes one batch at a time of a table, a reader or any other Arrow stream.

    After a timeout, Ctrl-C or a lack of memory, the iterator goes on from the batch that it failed to give.
    """
    if isinstance(obj, Receiver):
        return _Batches(
            lambda: obj._consume(lambda one: record_batch(one[0], ctx=ctx, out=out) if one else None, False),
            lambda: obj.schema,
        )
    if (stream := _stream(obj)) is None:
        raise TypeError(f"{type(obj).__name__} is not an Arrow stream")

    def read() -> RecordBatch | None:
        chunk = stream.read(ctx, out)
        return None if chunk is None else RecordBatch._from_struct(chunk, ctx)

    return _Batches(read, stream.data_type)


class _Batches(Iterator[RecordBatch]):
    """An iterator that can be read again after a timeout, which would end a generator."""

    def __init__(self, read: Callable[[], RecordBatch | None], get_schema: Callable[[], Any]) -> None:
        self._read, self._get_schema = read, get_schema

    @property
    def schema(self) -> Any:
        """The columns, as something with `__arrow_c_schema__`. They are known even if there is no batch."""
        return self._get_schema()

    def __repr__(self) -> str:
        return "<iterator of cuarrow.RecordBatch>"

    @releases_memory_on_error
    def __next__(self) -> RecordBatch:
        if (batch := self._read()) is None:
            raise StopIteration
        return batch


def read_all(receiver: Receiver, ctx: ExecContext | None, out: Resource | None) -> RecordBatch:
    """For the native module, which cannot pass keywords."""
    return record_batch(receiver, ctx=ctx, out=out)


def items_of(obj: Any) -> list[Any] | None:
    """For the native module, which takes iterables of batches. None if `obj` is not one."""
    # Another library's table iterates over its columns.
    if hasattr(obj, "__arrow_c_stream__"):
        return None
    try:
        items = iter(obj)
    except TypeError:
        return None
    return list(items)


def as_requested(data: Array | RecordBatch | HostArray | HostBatch, schema: object) -> Any:
    """For the native module: `data` cast to the type in a schema's capsule.

    pyarrow does the cast, so that it follows Arrow's own rules. Without pyarrow this gives None, and the
    request is declined, as the interface allows.
    """
    try:
        import pyarrow as pa
    except ImportError:
        return None
    if isinstance(data, Array | RecordBatch):
        cast, ctx = as_requested(data.to_host(), schema), ExecContext.for_thread(data.device)
        return array(cast, ctx=ctx) if isinstance(data, Array) else record_batch(cast, ctx=ctx)
    wanted = SimpleNamespace(__arrow_c_schema__=lambda: schema)
    try:
        if isinstance(data, HostArray):
            given, target = pa.array(data), pa.field(wanted).type
            _check_same_fields(given.type, target)
            return given.cast(target)
        batch, target = pa.record_batch(data), pa.schema(wanted)
        _check_same_fields(pa.struct(batch.schema), pa.struct(target))
        return batch.cast(target)
    except (ValueError, TypeError, NotImplementedError) as cause:
        raise error("InvalidArgument", f"cannot give the requested schema: {cause}") from cause


def _check_same_fields(own: Any, wanted: Any) -> None:
    """pyarrow's cast of a struct would drop the fields that are not wanted, and fill new ones with nulls."""
    is_struct = sys.modules["pyarrow"].types.is_struct
    if is_struct(own) and is_struct(wanted):
        if sorted(field.name for field in own) != sorted(field.name for field in wanted):
            raise ValueError(f"{own} and {wanted} have different fields")
        for field in own:
            if (index := wanted.get_field_index(field.name)) >= 0:
                _check_same_fields(field.type, wanted.field(index).type)
    for child in ("value_type", "key_type", "item_type"):
        if hasattr(own, child) and hasattr(wanted, child):
            _check_same_fields(getattr(own, child), getattr(wanted, child))


def _stream(obj: Any) -> _native.ArrayStream | None:
    for name in ("__arrow_c_device_stream__", "__arrow_c_stream__"):
        if hasattr(obj, name):
            return _native.ArrayStream(getattr(obj, name)())
    return None


def _concatenate(chunks: list[Array], ctx: ExecContext | None, out: Resource | None) -> Array:
    if len(chunks) == 1:
        return chunks[0]
    return _native.concat_chunks(chunks, _native.context_for(chunks[0].device, ctx, out), out)


def _concatenate_received(
    receiver: Receiver, parts: list[RecordBatch], ctx: ExecContext | None, out: Resource | None
) -> RecordBatch:
    if len(parts) == 1:
        return record_batch(parts[0], ctx=ctx, out=out)
    ctx = _native.context_for(receiver.device, ctx, out)
    if parts:
        whole = _native.concat_chunks([part._to_struct() for part in parts], ctx, out)
    else:
        [whole] = _native.ArrayStream(receiver.__arrow_c_device_stream__()).read_all(False, ctx, out)
    return RecordBatch._from_struct(whole, ctx)


def _is_numpy_array_of_non_numbers(obj: Any) -> bool:
    """Whether it is a NumPy array of text, objects or times, for which DLPack has no dtype."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(obj, numpy.ndarray) and obj.dtype.kind in "MmOSUT"


def is_tensor(obj: Any) -> bool:
    return hasattr(obj, "__dlpack__") or getattr(obj, "__cuda_array_interface__", None) is not None


def from_tensor(obj: Any, copy: bool | None, ctx: ExecContext | None, out: Resource | None) -> Array:
    """With `copy=None`, a tensor that is on the device stays where it is, even if `out` is elsewhere."""
    if isinstance(obj, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise error("Unsupported", "DLPack would drop the array's mask: pass it through pyarrow.array first")
    if hasattr(obj, "__dlpack__"):
        return _from_dlpack(obj, copy, ctx, out)
    interface = {"strides": None, "stream": None, **obj.__cuda_array_interface__}
    if interface.get("mask") is not None:
        raise error("Unsupported", "the CUDA array interface's masks are not supported")
    return _native.import_interface(interface, obj, copy, _native.context_for(None, ctx, out), out)


def gpu_of(obj: Any) -> Device | None:
    """The GPU that an object with DLPack is on."""
    kind, ordinal = obj.__dlpack_device__()
    return Device.cuda(ordinal) if kind in _DLPACK_GPU_TYPES else None


def _from_dlpack(obj: Any, copy: bool | None, ctx: ExecContext | None, out: Resource | None) -> Array:
    gpu = gpu_of(obj)
    ctx = _native.context_for(gpu, ctx, out)
    if gpu:
        # The producer is about to make the context's stream wait for its own, which a capture forbids.
        check_not_capturing(obj)
        ctx.stream._check_not_capturing()
    # PyTorch negates some views lazily, and its DLPack leaves that out.
    if hasattr(obj, "resolve_neg"):
        obj = obj.resolve_neg()
    stream = ctx.stream.raw if gpu == ctx.device else None
    try:
        capsule = obj.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = obj.__dlpack__(stream=stream)
    return _native.import_dlpack(capsule, copy, ctx, out)

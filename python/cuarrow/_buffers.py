"""Making buffers of what `Array.from_buffers` is given."""

from collections.abc import Iterator, Sequence
from typing import Any

from . import _native
from ._convert import from_tensor, gpu_of, is_tensor
from ._errors import Error, error, releases_memory_on_error
from ._native import Array, Buffer, Device, ExecContext, Resource, WritableArray


@releases_memory_on_error
def to_buffers(
    objects: Sequence[Any], children: Sequence[Array], ctx: ExecContext | None, out: Resource | None
) -> tuple[list[tuple[Buffer | None, int]], Device]:
    """For the native module: what `_to_buffer` gives for each object, and the device that they are on."""
    ctx = _native.context_for(next(_devices([*objects, *children]), None), ctx, out)
    for name, parts in (("buffers", objects), ("children", children)):
        for index, part in enumerate(parts):
            if isinstance(part, Array | Buffer | WritableArray) and _device(part) not in (None, ctx.device):
                message = (
                    f"{name}[{index}] is on {_device(part)}, but the array is being made on {ctx.device}"
                )
                raise error("DeviceMismatch", message)
    buffers = []
    for index, obj in enumerate(objects):
        try:
            buffers.append(_to_buffer(obj, ctx, out))
        except Error as cause:
            cause.args = (f"buffers[{index}]: {cause}",)
            raise
    return buffers, ctx.device


def _devices(objects: Sequence[Any]) -> Iterator[Device]:
    return (device for device in map(_device, objects) if device)


def _device(obj: Any) -> Device | None:
    """None for another library's CPU memory, which can be uploaded to any device."""
    if isinstance(obj, Array | Buffer):
        return obj.device
    if isinstance(obj, WritableArray):
        return gpu_of(obj) or Device.host()
    return gpu_of(obj) if hasattr(obj, "__dlpack_device__") else None


def _to_buffer(obj: Any, ctx: ExecContext, out: Resource | None) -> tuple[Buffer | None, int]:
    """The buffer, and the width in bytes of the numbers that it was given as."""
    if obj is None or isinstance(obj, Buffer):
        return obj, 1
    if isinstance(obj, WritableArray):
        return Buffer._from_values(obj.freeze(), ctx)
    if isinstance(obj, Array):
        return Buffer._from_values(obj, ctx)
    if is_tensor(obj):
        return Buffer._from_values(from_tensor(obj, None, ctx, out), ctx)
    try:
        data = memoryview(obj)
    except TypeError:
        raise TypeError(
            f"a {type(obj).__name__} is not a buffer: pass a cuarrow Buffer or Array, None, bytes, "
            "or an object with DLPack or the CUDA array interface"
        ) from None
    return Buffer._from_bytes(data.tobytes(), ctx, out), data.itemsize

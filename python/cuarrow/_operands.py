"""How the operations of `cuarrow.compute` take their arguments."""

from collections.abc import Sequence, Sized
from typing import Any

from . import _native
from ._convert import array, is_tensor
from ._errors import LostBatch, error
from ._native import Array, ExecContext, Expr, RecordBatch, Resource, lit


def context(data: Array | RecordBatch, ctx: ExecContext | None, out: Resource | None) -> ExecContext:
    """The context for an operation on `data`, which must be on a device."""
    if not isinstance(data, Array | RecordBatch):
        if isinstance(data, LostBatch):
            data.fail()
        if isinstance(data, Expr):
            raise TypeError(
                "this takes data, not an expression: use evaluate, or aggregate with a method such as .sum()"
            )
        raise TypeError(
            f"{type(data).__name__} is not on a device: use cuarrow.array or cuarrow.record_batch"
        )
    return ctx or _native.context_for(data.device, None, out)


def as_array(obj: Any, ctx: ExecContext) -> Array:
    """An array as it is. Another library's column is uploaded to `ctx.temp`."""
    return obj if isinstance(obj, Array) else array(obj, ctx=ctx, out=ctx.temp)


def is_column(obj: Any) -> bool:
    """Whether it has rows, as opposed to being one value."""
    is_arrow = any(hasattr(obj, f"__arrow_c_{form}__") for form in ("array", "device_array", "stream"))
    return is_arrow or (is_tensor(obj) and getattr(obj, "ndim", 1) > 0)


def operand(value: Any, ctx: ExecContext) -> Array | Expr:
    """An expression as it is, a column as an array, and a single value as a literal."""
    if isinstance(value, Expr):
        return value
    return as_array(value, ctx) if is_column(value) else lit(value)


def for_each_key(name: str, option: bool | Sequence[bool], keys: int) -> Sequence[bool]:
    """An option that is given for all keys, or for each."""
    each = option if isinstance(option, Sized) else [option] * keys
    if len(each) != keys:
        raise error(
            "InvalidArgument",
            f"{name} takes one bool, or a list with one for each key, of which there are {keys}",
        )
    return each

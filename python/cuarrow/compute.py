"""Operations on arrays and batches. Each gives the same result on both devices, and puts its result on `out`.

A mask, indices or keys may be anything that `cuarrow.array` takes.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from . import _native
from ._convert import array
from ._errors import error, holding_no_memory
from ._native import Array, ExecContext, Expr, Receiver, RecordBatch, Resource, col, if_else, lit

__all__ = [
    "Expr",
    "col",
    "compact",
    "concat",
    "count",
    "evaluate",
    "filter",
    "hash_partition",
    "if_else",
    "lit",
    "max",
    "min",
    "null_count",
    "sort_indices",
    "sum",
    "sum_checked",
    "take",
    "validate",
]

_T = TypeVar("_T", Array, RecordBatch)


def _context(data: Array | RecordBatch, ctx: ExecContext | None, out: Resource | None) -> ExecContext:
    if not isinstance(data, Array | RecordBatch):
        raise TypeError(
            f"{type(data).__name__} is not on a device: use cuarrow.array or cuarrow.record_batch"
        )
    return ctx or _native.context_for(data.device, None, out)


def _temporary(obj: Any, ctx: ExecContext) -> Array:
    return obj if isinstance(obj, Array) else array(obj, ctx=ctx, out=ctx.temp)


@holding_no_memory
def filter(data: _T, mask: Any, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows at which a boolean `mask`, of the same length, is true."""
    ctx = _context(data, ctx, out)
    return _native.select(data, _temporary(mask, ctx), True, ctx, out)


@holding_no_memory
def take(data: _T, indices: Any, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows at these integer `indices`, which are checked. A null index gives a null row."""
    ctx = _context(data, ctx, out)
    return _native.select(data, _temporary(indices, ctx), False, ctx, out)


@holding_no_memory
def compact(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The same rows in buffers of their own, which lets go of the rest of a slice, or of a received batch."""
    return _native.select(data, None, False, _context(data, ctx, out), out)


@holding_no_memory
def concat(parts: Iterable[_T], *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows of arrays of one type, or of batches whose columns match by name, in order."""
    if isinstance(parts, Receiver):
        return parts._convert(lambda batches: concat(batches, ctx=ctx, out=out), True)
    parts = list(parts)
    ctx = _context(parts[0], ctx, out) if parts else _native.context_for(None, ctx, out)
    return _native.concat(parts, ctx, out)


@holding_no_memory
def evaluate(
    expr: Expr, batch: RecordBatch, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Array:
    """An expression's value in each row, from one fused kernel."""
    return _native.evaluate(expr, batch, _context(batch, ctx, out), out)


@holding_no_memory
def sum(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The total of each column, as one row. Integers widen to 64 bits, and overflow is an error."""
    return _native.reduce("sum", data, _context(data, ctx, out), out)


@holding_no_memory
def sum_checked(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """As `sum`, but the total has the column's own type, and must fit it."""
    return _native.reduce("sum_checked", data, _context(data, ctx, out), out)


@holding_no_memory
def min(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The least value of each column, as one row. It is NaN only if there is no number."""
    return _native.reduce("min", data, _context(data, ctx, out), out)


@holding_no_memory
def max(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The greatest value of each column, as one row. It is NaN only if there is no number."""
    return _native.reduce("max", data, _context(data, ctx, out), out)


@holding_no_memory
def count(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows of each column that are not null, as one row."""
    return _native.reduce("count", data, _context(data, ctx, out), out)


@holding_no_memory
def sort_indices(
    keys: Array | RecordBatch,
    *,
    descending: bool | Sequence[bool] = False,
    nulls_first: bool | Sequence[bool] = True,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> Array:
    """The indices that put rows in order, for `take`. The sort is stable. Options are for all keys, or each."""
    ctx = _context(keys, ctx, out)
    width = keys.num_columns if isinstance(keys, RecordBatch) else 1
    each = [[option] * width if isinstance(option, bool) else option for option in (descending, nulls_first)]
    if any(len(options) != width for options in each):
        raise error(
            "InvalidArgument", f"descending and nulls_first each take one bool, or {width}: one for each key"
        )
    return _native.sort_indices(keys, list(zip(each[0], each[1], strict=True)), ctx, out)


@holding_no_memory
def hash_partition(
    data: _T, keys: Any, partitions: int, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> list[_T]:
    """Splits the rows so that equal keys are in the same part, whatever the device or process.

    `keys` is an array, a batch, or a list of the names of `data`'s columns.
    """
    ctx = _context(data, ctx, out)
    if isinstance(data, RecordBatch) and isinstance(keys, str | list | tuple):
        keys = data.project([keys] if isinstance(keys, str) else keys)
    keys = keys if isinstance(keys, RecordBatch) else _temporary(keys, ctx)
    return _native.hash_partition(data, keys, partitions, ctx, out)


@holding_no_memory
def null_count(data: Array, *, ctx: ExecContext | None = None) -> int:
    """The number of null rows."""
    return _native.null_count(data, _context(data, ctx, None))


@holding_no_memory
def validate(data: Array | RecordBatch, *, ctx: ExecContext | None = None) -> None:
    """Checks offsets, keys and text now. Otherwise, the first operation that depends on them does."""
    _native.validate(data, _context(data, ctx, None))

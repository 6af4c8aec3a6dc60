"""Operations on arrays and batches. Each gives the same result on both devices, and puts its result on `out`.

The order of groups and of joined rows is not fixed, and neither are the last digits of floating aggregates.

A mask, indices or keys may be anything that `cuarrow.array` takes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from . import _native
from ._errors import releases_memory_on_error
from ._keyed import JoinTable, aggregate, distinct, encode, join, sort, top_k
from ._native import (
    Aggregate,
    Array,
    Buffer,
    ExecContext,
    Expr,
    Receiver,
    RecordBatch,
    Resource,
    col,
    count_rows,
    if_else,
    lit,
)
from ._operands import as_array, context, for_each_key, is_column, operand

__all__ = [
    "Aggregate",
    "Elementwise",
    "Expr",
    "JoinTable",
    "aggregate",
    "col",
    "compact",
    "concat",
    "count",
    "count_rows",
    "cumulative_sum",
    "distinct",
    "encode",
    "evaluate",
    "filter",
    "hash_partition",
    "if_else",
    "join",
    "lit",
    "max",
    "min",
    "null_count",
    "offsets",
    "select",
    "sort",
    "sort_indices",
    "sum",
    "sum_checked",
    "take",
    "top_k",
    "validate",
    "validity",
    "with_columns",
]

_T = TypeVar("_T", Array, RecordBatch)


@releases_memory_on_error
def filter(data: _T, mask: Any, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Returns the rows at which a boolean `mask`, of the same length, is true. For a batch, it may be an expression."""
    ctx = context(data, ctx, out)
    if isinstance(mask, Expr):
        if not isinstance(data, RecordBatch):
            raise TypeError("only a batch can be filtered by an expression")
        mask = _native.evaluate(mask, data, ctx, ctx.temp)
    return _native.filter(data, as_array(mask, ctx), ctx, out)


@releases_memory_on_error
def take(data: _T, indices: Any, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Returns the rows at these integer `indices`, which are checked. A null index gives a null row."""
    ctx = context(data, ctx, out)
    return _native.take(data, as_array(indices, ctx), ctx, out)


@releases_memory_on_error
def compact(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Copies the rows into buffers of their own, so that the rest of a slice or of a received batch can be freed."""
    return _native.compact(data, context(data, ctx, out), out)


@releases_memory_on_error
def concat(parts: Iterable[_T], *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Joins arrays of one type, or batches whose columns match by name, end to end."""
    if isinstance(parts, Receiver):
        return parts._consume(lambda batches: concat(batches, ctx=ctx, out=out), True)
    parts = list(parts)
    ctx = context(parts[0], ctx, out) if parts else _native.context_for(None, ctx, out)
    return _native.concat(parts, ctx, out)


@releases_memory_on_error
def evaluate(
    expr: Expr, batch: RecordBatch, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Array:
    """Calculates an expression in each row of the batch, with one kernel."""
    return _native.evaluate(expr, batch, context(batch, ctx, out), out)


def _move_uploads_to_out(
    result: RecordBatch, columns: list[tuple[str, Any]], ctx: ExecContext, out: Resource | None
) -> RecordBatch:
    """Other libraries' columns were uploaded to `ctx.temp`, and the result may share their buffers."""
    uploaded = [name for name, value in columns if is_column(value) and not isinstance(value, Array)]
    moved = [(name, result[name].ensure_on(ctx=ctx, out=out)) for name in uploaded]
    return _native.with_columns(result, moved, ctx, out) if moved else result


def _named_columns(columns: Mapping[str, Any] | Iterable[str]) -> list[tuple[str, Any]]:
    if isinstance(columns, Mapping):
        if not all(isinstance(name, str) for name in columns):
            raise TypeError("the names of a batch's columns must be strings")
        return list(columns.items())
    names = [columns] if isinstance(columns, str) else list(columns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("columns must be names, or a dict that gives each expression a name")
    return [(name, col(name)) for name in names]


@releases_memory_on_error
def select(
    batch: RecordBatch,
    columns: Mapping[str, Any] | Iterable[str],
    *,
    where: Any = None,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Returns a batch of named expressions, or of the columns with these names, in the rows at which `where` is true.

    Expressions are calculated only in those rows, so an arithmetic error counts only there. An array as long as
    the batch may take the place of an expression, or of `where`.
    """
    named, ctx = _named_columns(columns), context(batch, ctx, out)
    operands = [(name, operand(value, ctx)) for name, value in named]
    result = _native.select(batch, operands, None if where is None else operand(where, ctx), ctx, out)
    return _move_uploads_to_out(result, named, ctx, out)


@releases_memory_on_error
def with_columns(
    batch: RecordBatch,
    columns: Mapping[str, Any],
    *,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Returns the batch with these expressions or arrays as columns, in place of any that have the same names.

    The other columns are shared, not copied.
    """
    named, ctx = _named_columns(columns), context(batch, ctx, out)
    result = _native.with_columns(batch, [(name, operand(value, ctx)) for name, value in named], ctx, out)
    return _move_uploads_to_out(result, named, ctx, out)


@releases_memory_on_error
def offsets(
    lengths: Any, *, large: bool = False, ctx: ExecContext | None = None, out: Resource | None = None
) -> Array:
    """Returns Arrow's offsets for rows of these lengths, as `int32` or, if `large`, `int64`. The last is their total.

    A null length counts as zero. A negative one is an error, and so is a total that does not fit.
    """
    ctx = context(lengths, ctx, out) if isinstance(lengths, Array) else _native.context_for(None, ctx, out)
    return _native.offsets(as_array(lengths, ctx), large, ctx, out)


@releases_memory_on_error
def cumulative_sum(data: Array, *, ctx: ExecContext | None = None, out: Resource | None = None) -> Array:
    """Returns the total of each row and those before it, in the type that `sum` gives. A null row stays null."""
    if isinstance(data, RecordBatch):
        raise TypeError("cumulative_sum takes one column, not a batch")
    return _native.cumulative_sum(data, context(data, ctx, out), out)


@releases_memory_on_error
def validity(
    arrays: Array | Iterable[Array], *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Buffer | None:
    """Returns a bitmap, from bit 0, of the rows in which none of the arrays is null.

    The result is None if the arrays are known to have no nulls.
    """
    arrays = [arrays] if isinstance(arrays, Array) else list(arrays)
    ctx = context(arrays[0], ctx, out) if arrays else _native.context_for(None, ctx, out)
    return _native.validity(arrays, ctx, out)


@releases_memory_on_error
def sum(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Returns the total of each column, as one row. Integers widen to 64 bits, and overflow is an error."""
    return _native.reduce("sum", data, context(data, ctx, out), out)


@releases_memory_on_error
def sum_checked(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Does the same as `sum`, but the total has the column's own type, and must fit it."""
    return _native.reduce("sum_checked", data, context(data, ctx, out), out)


@releases_memory_on_error
def min(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Returns the least value of each column, as one row. It is NaN only if there is no number."""
    return _native.reduce("min", data, context(data, ctx, out), out)


@releases_memory_on_error
def max(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Returns the greatest value of each column, as one row. It is NaN only if there is no number."""
    return _native.reduce("max", data, context(data, ctx, out), out)


@releases_memory_on_error
def count(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """Counts the rows of each column that are not null, as one row."""
    return _native.reduce("count", data, context(data, ctx, out), out)


@releases_memory_on_error
def sort_indices(
    keys: Array | RecordBatch,
    *,
    descending: bool | Sequence[bool] = False,
    nulls_first: bool | Sequence[bool] = True,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> Array:
    """Returns the indices that put the rows in order, for `take`. The sort is stable.

    `descending` and `nulls_first` each take one bool for all keys, or a list with one for each key.
    """
    ctx = context(keys, ctx, out)
    width = keys.num_columns if isinstance(keys, RecordBatch) else 1
    each = for_each_key("descending", descending, width), for_each_key("nulls_first", nulls_first, width)
    return _native.sort_indices(keys, list(zip(*each, strict=True)), ctx, out)


@releases_memory_on_error
def hash_partition(
    data: _T, keys: Any, partitions: int, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> list[_T]:
    """Splits the rows so that equal keys are in the same part, whatever the device or process.

    `keys` is an array, a batch, or a list of the names of `data`'s columns.
    """
    ctx = context(data, ctx, out)
    if isinstance(data, RecordBatch) and isinstance(keys, str | list | tuple):
        keys = data.project([keys] if isinstance(keys, str) else keys)
    keys = keys if isinstance(keys, RecordBatch) else as_array(keys, ctx)
    return _native.hash_partition(data, keys, partitions, ctx, out)


@releases_memory_on_error
def null_count(data: Array, *, ctx: ExecContext | None = None) -> int:
    """Returns the number of rows that are null."""
    return _native.null_count(data, context(data, ctx, None))


@releases_memory_on_error
def validate(data: Array | RecordBatch, *, ctx: ExecContext | None = None) -> None:
    """Checks offsets, keys and text now. Otherwise, the first operation that depends on them does."""
    _native.validate(data, context(data, ctx, None))


class Elementwise:
    """A function of one row, written in CUDA C++. The same source runs on a GPU and on the host device.

    `inputs` gives each input's name and type. For a number or a boolean, `source` is an expression, or statements
    that `return` it. For text, binary or a list, it is statements that call `out.push`. A row is null if any input is,
    or if the source returns `null_row()`.

    The source is trusted as any C++ is. It must read strings and lists only below their `len`, and must not overflow a
    signed integer or divide an integer by zero. On the host device, such a division ends the process.
    """

    def __init__(self, inputs: Mapping[str, Any], source: str, output: Any) -> None:
        if not isinstance(inputs, Mapping):
            raise TypeError('inputs must give each name a type, as in {"x": "float64"}')
        self._definition = (dict(inputs), source, output)
        self._function = _native.Elementwise(list(inputs.items()), source, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return Elementwise, self._definition

    def __repr__(self) -> str:
        return f"Elementwise({', '.join(map(repr, self._definition))})"

    def check(self, architecture: int) -> None:
        """Checks that the source compiles for a compute capability, such as 90. This needs NVRTC, but no GPU."""
        if not isinstance(architecture, int):
            raise TypeError(f"a compute capability is a number, such as 90, not {architecture!r}")
        self._function.check(architecture)

    @releases_memory_on_error
    def __call__(self, *inputs: Any, ctx: ExecContext | None = None, out: Resource | None = None) -> Array:
        """Runs the function on arrays of one length, and uploads those of other libraries.

        A single value, or an array of one row, is used in every row.
        """
        if any(isinstance(given, ExecContext | Resource) for given in inputs):
            raise TypeError("pass a context as ctx=, and a resource as out=")
        device = next((given.device for given in inputs if isinstance(given, Array)), None)
        ctx = ctx or _native.context_for(device, None, out)
        operands = [as_array(given, ctx) if is_column(given) else given for given in inputs]
        return self._function.call(operands, ctx, out)

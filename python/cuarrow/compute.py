"""Operations on arrays and batches. Each gives the same result on both devices, and puts its result on `out`.

The order of groups and of joined rows is not fixed, and neither are the last digits of floating aggregates.

A mask, indices or keys may be anything that `cuarrow.array` takes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from . import _native
from ._errors import holding_no_memory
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
from ._operands import context, for_each_key, is_column, operand, temporary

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


@holding_no_memory
def filter(data: _T, mask: Any, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows at which a boolean `mask`, of the same length, is true. For a batch, it may be an expression."""
    ctx = context(data, ctx, out)
    if isinstance(mask, Expr):
        if not isinstance(data, RecordBatch):
            raise TypeError("only a batch can be filtered by an expression")
        mask = _native.evaluate(mask, data, ctx, ctx.temp)
    return _native.pick_rows(data, temporary(mask, ctx), True, ctx, out)


@holding_no_memory
def take(data: _T, indices: Any, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows at these integer `indices`, which are checked. A null index gives a null row."""
    ctx = context(data, ctx, out)
    return _native.pick_rows(data, temporary(indices, ctx), False, ctx, out)


@holding_no_memory
def compact(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The same rows in buffers of their own, which lets go of the rest of a slice, or of a received batch."""
    return _native.pick_rows(data, None, False, context(data, ctx, out), out)


@holding_no_memory
def concat(parts: Iterable[_T], *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows of arrays of one type, or of batches whose columns match by name, in order."""
    if isinstance(parts, Receiver):
        return parts._convert(lambda batches: concat(batches, ctx=ctx, out=out), True)
    parts = list(parts)
    ctx = context(parts[0], ctx, out) if parts else _native.context_for(None, ctx, out)
    return _native.concat(parts, ctx, out)


@holding_no_memory
def evaluate(
    expr: Expr, batch: RecordBatch, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Array:
    """An expression's value in each row, from one fused kernel."""
    return _native.evaluate(expr, batch, context(batch, ctx, out), out)


def _calculate(
    batch: RecordBatch,
    columns: list[tuple[str, Any]],
    where: Any,
    keeps_others: bool,
    ctx: ExecContext,
    out: Resource | None,
) -> RecordBatch:
    operands = [(name, operand(value, ctx)) for name, value in columns]
    mask = None if where is None else operand(where, ctx)
    result = _native.calculate(batch, operands, mask, keeps_others, ctx, out)
    # Other libraries' columns were uploaded to `ctx.temp`, and the result may share their buffers.
    uploaded = [name for name, value in columns if is_column(value) and not isinstance(value, Array)]
    if not uploaded:
        return result
    moved: list[tuple[str, Array | Expr]] = [
        (name, result[name].ensure_on(ctx=ctx, out=out)) for name in uploaded
    ]
    return _native.calculate(result, moved, None, True, ctx, out)


def _named(columns: Mapping[str, Any] | Iterable[str]) -> list[tuple[str, Any]]:
    if isinstance(columns, Mapping):
        return list(columns.items())
    names = [columns] if isinstance(columns, str) else list(columns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("columns must be names, or a dict that gives each expression a name")
    return [(name, col(name)) for name in names]


@holding_no_memory
def select(
    batch: RecordBatch,
    columns: Mapping[str, Any] | Iterable[str],
    *,
    where: Any = None,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """A batch of named expressions, or of the columns with these names, in the rows at which `where` is true.

    Expressions are calculated only in those rows, so an arithmetic error counts only there. An array as long as
    the batch may take the place of an expression, or of `where`.
    """
    return _calculate(batch, _named(columns), where, False, context(batch, ctx, out), out)


@holding_no_memory
def with_columns(
    batch: RecordBatch,
    columns: Mapping[str, Any],
    *,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """The batch with these expressions or arrays as columns, which replace any of the same names. It shares the others."""
    return _calculate(batch, _named(columns), None, True, context(batch, ctx, out), out)


@holding_no_memory
def offsets(
    lengths: Any, *, large: bool = False, ctx: ExecContext | None = None, out: Resource | None = None
) -> Array:
    """Arrow's offsets for rows of these lengths, as `int32` or, if `large`, `int64`. The last is their total.

    A null length counts as zero. A negative one is an error, and so is a total that does not fit.
    """
    ctx = context(lengths, ctx, out) if isinstance(lengths, Array) else _native.context_for(None, ctx, out)
    return _native.offsets(temporary(lengths, ctx), large, ctx, out)


@holding_no_memory
def cumulative_sum(data: Array, *, ctx: ExecContext | None = None, out: Resource | None = None) -> Array:
    """The total of each row and those before it, in the type that `sum` gives. A null row stays null."""
    if isinstance(data, RecordBatch):
        raise TypeError("cumulative_sum takes one column, not a batch")
    return _native.cumulative_sum(data, context(data, ctx, out), out)


@holding_no_memory
def validity(
    arrays: Array | Iterable[Array], *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Buffer | None:
    """A bitmap of the rows in which none of the arrays is null, from bit 0. `None` if they are known to have no nulls."""
    arrays = [arrays] if isinstance(arrays, Array) else list(arrays)
    ctx = context(arrays[0], ctx, out) if arrays else _native.context_for(None, ctx, out)
    return _native.validity(arrays, ctx, out)


@holding_no_memory
def sum(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The total of each column, as one row. Integers widen to 64 bits, and overflow is an error."""
    return _native.reduce("sum", data, context(data, ctx, out), out)


@holding_no_memory
def sum_checked(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """As `sum`, but the total has the column's own type, and must fit it."""
    return _native.reduce("sum_checked", data, context(data, ctx, out), out)


@holding_no_memory
def min(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The least value of each column, as one row. It is NaN only if there is no number."""
    return _native.reduce("min", data, context(data, ctx, out), out)


@holding_no_memory
def max(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The greatest value of each column, as one row. It is NaN only if there is no number."""
    return _native.reduce("max", data, context(data, ctx, out), out)


@holding_no_memory
def count(data: _T, *, ctx: ExecContext | None = None, out: Resource | None = None) -> _T:
    """The rows of each column that are not null, as one row."""
    return _native.reduce("count", data, context(data, ctx, out), out)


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
    ctx = context(keys, ctx, out)
    width = keys.num_columns if isinstance(keys, RecordBatch) else 1
    each = for_each_key("descending", descending, width), for_each_key("nulls_first", nulls_first, width)
    return _native.sort_indices(keys, list(zip(*each, strict=True)), ctx, out)


@holding_no_memory
def hash_partition(
    data: _T, keys: Any, partitions: int, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> list[_T]:
    """Splits the rows so that equal keys are in the same part, whatever the device or process.

    `keys` is an array, a batch, or a list of the names of `data`'s columns.
    """
    ctx = context(data, ctx, out)
    if isinstance(data, RecordBatch) and isinstance(keys, str | list | tuple):
        keys = data.project([keys] if isinstance(keys, str) else keys)
    keys = keys if isinstance(keys, RecordBatch) else temporary(keys, ctx)
    return _native.hash_partition(data, keys, partitions, ctx, out)


@holding_no_memory
def null_count(data: Array, *, ctx: ExecContext | None = None) -> int:
    """The number of null rows."""
    return _native.null_count(data, context(data, ctx, None))


@holding_no_memory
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

    @holding_no_memory
    def __call__(self, *inputs: Any, ctx: ExecContext | None = None, out: Resource | None = None) -> Array:
        """Runs the function on arrays of one length, and uploads those of other libraries.

        A single value, or an array of one row, is used in every row.
        """
        if any(isinstance(given, ExecContext | Resource) for given in inputs):
            raise TypeError("pass a context as ctx=, and a resource as out=")
        device = next((given.device for given in inputs if isinstance(given, Array)), None)
        ctx = ctx or _native.context_for(device, None, out)
        operands = [temporary(given, ctx) if is_column(given) else given for given in inputs]
        return self._function.call(operands, ctx, out)

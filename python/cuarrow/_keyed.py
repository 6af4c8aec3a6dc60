"""The operations of `cuarrow.compute` that group, pair or order rows by their keys."""

import operator
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeGuard, cast

from . import _native
from ._errors import LostBatch, error, releases_memory_on_error
from ._native import Aggregate, Array, Device, ExecContext, Expr, RecordBatch, Resource
from ._operands import context, for_each_key, operand

Names = str | Iterable[str]
How = Literal["inner", "left", "right", "full", "semi", "anti"]


def _names(argument: str, names: Names) -> list[str]:
    if isinstance(names, Mapping):
        raise TypeError(f"{argument} takes the names of columns, not a dict: pass directions as descending=")
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        if not isinstance(name, str):
            advice = ": add a calculated key with with_columns first" if isinstance(name, Expr) else ""
            raise TypeError(f"{argument} takes the names of columns, not {type(name).__name__}{advice}")
    return listed


def _batch_context(batch: RecordBatch, ctx: ExecContext | None, out: Resource | None) -> ExecContext:
    if isinstance(batch, Array):
        raise TypeError('this takes a batch, not one column: use cuarrow.record_batch({"name": column})')
    if isinstance(batch, _native.Scan | _native.Receiver):
        raise TypeError(
            f"this takes one batch, not a {type(batch).__name__}: use compute.concat, or go batch by batch"
        )
    return context(batch, ctx, out)


def _named_aggregates(aggregates: Mapping[str, Aggregate]) -> list[tuple[str, Aggregate]]:
    example = '{"total": col("x").sum()}'
    if not isinstance(aggregates, Mapping) or not all(isinstance(name, str) for name in aggregates):
        raise TypeError(f"aggregates must be a dict that gives each a name, as in {example}")
    for name, each in aggregates.items():
        if not isinstance(each, Aggregate):
            raise TypeError(f"{name!r} is {type(each).__name__}, not an aggregate as in {example}")
    return list(aggregates.items())


def _is_many(source: Any) -> TypeGuard[Iterable[RecordBatch]]:
    """Whether the source of `aggregate` is an iterable of batches. Paths and other libraries' tables are refused."""
    if isinstance(source, str | os.PathLike):
        raise TypeError("aggregate takes batches, not a path: use cuarrow.io.scan")
    if isinstance(source, RecordBatch | Array | Mapping | LostBatch):
        return False
    if hasattr(source, "__arrow_c_stream__"):
        raise TypeError(
            f"{type(source).__name__} is not on a device: use cuarrow.record_batch, or record_batches for one batch at a time"
        )
    return isinstance(source, Iterable)


def _join_options(how: How, left_on: Names | None, suffix: str) -> tuple[str, list[str] | None, str]:
    for argument, value in (("how", how), ("suffix", suffix)):
        if not isinstance(value, str):
            raise TypeError(f"{argument} must be a str, not {type(value).__name__}")
    return how, None if left_on is None else _names("left_on", left_on), suffix


@releases_memory_on_error
def aggregate(
    source: RecordBatch | Iterable[RecordBatch],
    aggregates: Mapping[str, Aggregate],
    by: Names | None = (),
    *,
    where: Any = None,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Returns one row for each distinct value of the columns `by`, in no fixed order: the keys, and then the aggregates.

    With no keys, there is one row. A null is a key of its own. Only the rows at which `where` is true count.

    `source` is a batch, or an iterable of batches, such as `io.scan` or a receiver. An iterable is consumed one batch
    at a time, and only the groups are kept. If the call fails, the batches that it had taken are lost. For a batch,
    `where` may also be an array of the same length.
    """
    named, keys = _named_aggregates(aggregates), _names("by", () if by is None else by)
    if not _is_many(source):
        batch = cast(RecordBatch, source)
        ctx = _batch_context(batch, ctx, out)
        return _native.aggregate(batch, named, keys, None if where is None else operand(where, ctx), ctx, out)

    if not isinstance(where, Expr | None):
        raise TypeError("with many batches, where must be an expression")
    aggregator, is_empty = _native.Aggregator(named, keys, where), True
    for batch in source:
        ctx, is_empty = _batch_context(batch, ctx, out), False
        aggregator.push(batch, ctx)
        # Otherwise it would be held while the next is read.
        del batch
    device = getattr(source, "device", None)
    ctx = ctx or _native.context_for(device if isinstance(device, Device) else None, None, out)
    if is_empty and (schema := getattr(source, "schema", None)) is not None:
        aggregator.push_schema(schema, ctx)
    return aggregator.finish(ctx, out)


@releases_memory_on_error
def join(
    left: RecordBatch,
    right: RecordBatch,
    on: Names | None = None,
    how: How = "inner",
    *,
    left_on: Names | None = None,
    right_on: Names | None = None,
    suffix: str = "_right",
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Pairs the rows of two batches whose keys are equal, in no fixed order. A null key matches nothing.

    `on` names the keys, or `left_on` and `right_on` do. A `left`, `right` or `full` join also keeps the rows of those
    sides that have no match. `semi` gives the left rows that have a match, and `anti` those that have none.

    The result has the left's columns and then the right's, with each key once. A right column whose name is taken
    gets `suffix`.
    """
    if on is not None and left_on is None and right_on is None:
        left_on = right_on = _names("on", on)
    elif on is not None or left_on is None or right_on is None:
        raise TypeError("name the keys with on, or with both left_on and right_on")
    if isinstance(right, JoinTable):
        raise TypeError("to join with a JoinTable, call its join method")
    ctx = _batch_context(right, _batch_context(left, ctx, out), out)
    options = _join_options(how, left_on, suffix)
    return _native.join(left, right, _names("right_on", right_on), options, ctx, out)


class JoinTable:
    """The right side of a join with its hash table, which is built once for any number of left sides.

    It keeps the batch, and on a GPU its table lies on `out`. Many threads can join with it at once.
    """

    @releases_memory_on_error
    def __init__(
        self, right: RecordBatch, on: Names, *, ctx: ExecContext | None = None, out: Resource | None = None
    ) -> None:
        self._table = _native.JoinTable(right, _names("on", on), _batch_context(right, ctx, out), out)

    def __repr__(self) -> str:
        return repr(self._table)

    @releases_memory_on_error
    def join(
        self,
        left: RecordBatch,
        how: How = "inner",
        *,
        left_on: Names | None = None,
        suffix: str = "_right",
        ctx: ExecContext | None = None,
        out: Resource | None = None,
    ) -> RecordBatch:
        """Returns what `compute.join` gives for `left` and this table's batch.

        `left_on` names the left's keys, if they are not named as the table's are.
        """
        options = _join_options(how, left_on, suffix)
        return self._table.join(left, options, _batch_context(left, ctx, out), out)


@releases_memory_on_error
def sort(
    batch: RecordBatch,
    by: Names,
    *,
    descending: bool | Sequence[bool] = False,
    nulls_first: bool | Sequence[bool] = True,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Returns the batch in order of the columns `by`. The sort is stable, and puts nulls first by default.

    `descending` and `nulls_first` each take one bool for all keys, or a list with one for each key.
    """
    names = _names("by", by)
    directions = for_each_key("descending", descending, len(names))
    keys = list(zip(names, directions, for_each_key("nulls_first", nulls_first, len(names)), strict=True))
    return _native.sort(batch, keys, _batch_context(batch, ctx, out), out)


@releases_memory_on_error
def top_k(
    batch: RecordBatch,
    k: int,
    by: Names,
    *,
    descending: bool | Sequence[bool] = True,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Returns the first `k` rows in order of the columns `by`, the greatest first, without sorting the others.

    In both directions, NaN comes after the numbers, and then the nulls. Equal rows keep their order.
    """
    if not hasattr(k, "__index__"):
        raise TypeError(f"k is the number of rows, and cannot be {type(k).__name__}")
    if (k := operator.index(k)) < 0:
        raise error("InvalidArgument", f"k cannot be negative, and it is {k}")
    names = _names("by", by)
    keys = list(zip(names, for_each_key("descending", descending, len(names)), strict=True))
    return _native.top_k(batch, min(k, sys.maxsize), keys, _batch_context(batch, ctx, out), out)


@releases_memory_on_error
def distinct(
    batch: RecordBatch,
    on: Names | None = None,
    *,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Returns the first row of each distinct value of the columns `on`, or of all columns, in the batch's order."""
    names = [] if on is None else _names("on", on)
    if on is not None and not names:
        raise error("InvalidArgument", "there must be at least one key")
    return _native.distinct(batch, names, _batch_context(batch, ctx, out), out)


@releases_memory_on_error
def encode(data: Array, *, ctx: ExecContext | None = None, out: Resource | None = None) -> Array:
    """Returns the array as a dictionary with `int32` keys, and its values in the order in which they first appear."""
    if isinstance(data, RecordBatch):
        raise TypeError("encode takes one column, not a batch")
    return _native.encode(data, context(data, ctx, out), out)

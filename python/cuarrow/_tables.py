"""Turning what users give `put` into batches on a device."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _native
from ._convert import record_batch, record_batches
from ._errors import error, releases_memory_on_error
from ._native import ExecContext, Receiver, RecordBatch, Resource


class _BatchesWithSchema(list[RecordBatch]):
    """Keeps the schema of the iterable that the batches came from. An empty table needs it."""

    schema: Any


class _LazyBatches:
    """Batches that are read and uploaded as they are asked for, with their source's schema if it has one."""

    def __init__(self, batches: Iterator[Any], source: Any = None) -> None:
        self.batches, self._source = batches, source

    @property
    def schema(self) -> Any:
        return self._source.schema

    @releases_memory_on_error
    def next_batch(self) -> tuple[Any, ...] | None:
        """The item comes in a tuple, so that one that is wrongly None cannot pass for the end."""
        return tuple(itertools.islice(self.batches, 1)) or None


@releases_memory_on_error
def upload_all(obj: Any, batch_rows: int | None, ctx: ExecContext | None, out: Resource | None) -> Any:
    """For the native module: a batch, a receiver or a list of batches. A table on the host gets `batch_rows` in each."""
    data = upload_lazily(obj, batch_rows, ctx, out)
    if not isinstance(data, _LazyBatches):
        return data
    batches = _BatchesWithSchema(data.batches)
    if hasattr(data, "schema"):
        batches.schema = data.schema
    return batches


@releases_memory_on_error
def upload_lazily(obj: Any, batch_rows: int | None, ctx: ExecContext | None, out: Resource | None) -> Any:
    """As `upload_all`, with an `_LazyBatches` in place of the list."""
    if isinstance(obj, RecordBatch | Receiver):
        return obj
    if isinstance(obj, str | os.PathLike):
        raise TypeError("a path is not a table: read the file with cuarrow.io.scan or cuarrow.io.read")
    if hasattr(obj, "__arrow_c_device_stream__"):
        return _LazyBatches(record_batches(obj, ctx=ctx, out=out))
    if hasattr(obj, "__arrow_c_stream__"):
        parts = _native.ArrayStream(obj.__arrow_c_stream__()).split(batch_rows, ctx, out)
        return _LazyBatches(RecordBatch._from_struct(part, ctx) for part in parts)
    if isinstance(obj, Mapping) or _is_one_batch(obj):
        return record_batch(obj, ctx=ctx, out=out)
    if not isinstance(obj, Iterable):
        return obj
    items = iter(obj)
    first = list(itertools.islice(items, 1))
    items, pyarrow = itertools.chain(first, items), sys.modules.get("pyarrow")
    if first and pyarrow and isinstance(first[0], pyarrow.RecordBatch | pyarrow.Table):
        schema = first[0].schema
        return upload_lazily(
            pyarrow.RecordBatchReader.from_batches(schema, _chunks(items, schema)), batch_rows, ctx, out
        )
    return _LazyBatches((_on_device(item, ctx, out) for item in items), obj)


def _on_device(item: Any, ctx: ExecContext | None, out: Resource | None) -> Any:
    is_foreign = _is_one_batch(item) or hasattr(item, "__arrow_c_stream__")
    return record_batch(item, ctx=ctx, out=out) if is_foreign and not isinstance(item, RecordBatch) else item


def _is_one_batch(obj: Any) -> bool:
    return hasattr(obj, "__arrow_c_array__") or hasattr(obj, "__arrow_c_device_array__")


def _chunks(items: Iterable[Any], schema: Any) -> Iterator[Any]:
    """The batches of pyarrow's tables and batches, with their columns in the order of `schema`."""
    for index, item in enumerate(items):
        table = sys.modules["pyarrow"].table(item)
        if table.schema.names != schema.names and sorted(table.schema.names) == sorted(schema.names):
            table = table.select(schema.names)
        if table.schema != schema:
            raise error("InvalidArgument", f"item {index} has other columns or types than the first")
        yield from table.to_batches()

"""Turning what users give `put` into batches on a device."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _native
from ._convert import record_batch, record_batches
from ._errors import error, holding_no_memory
from ._native import ExecContext, Receiver, RecordBatch, Resource


class _BatchesWithSchema(list[RecordBatch]):
    """Keeps the schema of the iterable that the batches came from. An empty table needs it."""

    schema: Any


@holding_no_memory
def uploaded(obj: Any, batch_rows: int | None, ctx: ExecContext | None, out: Resource | None) -> Any:
    """For the native module: a batch, a receiver or a list of batches. A table on the host gets `batch_rows` in each."""
    if isinstance(obj, RecordBatch | Receiver):
        return obj
    if isinstance(obj, str | os.PathLike):
        raise TypeError("a path is not a table: read the file with cuarrow.io.scan or cuarrow.io.read")
    if hasattr(obj, "__arrow_c_device_stream__"):
        return list(record_batches(obj, ctx=ctx, out=out))
    if hasattr(obj, "__arrow_c_stream__"):
        parts = _native.ArrayStream(obj.__arrow_c_stream__()).read_split(batch_rows, ctx, out)
        return [RecordBatch._from_struct(part, ctx) for part in parts]
    if isinstance(obj, Mapping) or _is_one_batch(obj):
        return record_batch(obj, ctx=ctx, out=out)
    if not isinstance(obj, Iterable):
        return obj
    items = iter(obj)
    first = list(itertools.islice(items, 1))
    items, pyarrow = itertools.chain(first, items), sys.modules.get("pyarrow")
    if first and pyarrow and isinstance(first[0], pyarrow.RecordBatch | pyarrow.Table):
        schema = first[0].schema
        return uploaded(
            pyarrow.RecordBatchReader.from_batches(schema, _chunks(items, schema)), batch_rows, ctx, out
        )
    batches = _BatchesWithSchema()
    for item in items:
        is_foreign = _is_one_batch(item) or hasattr(item, "__arrow_c_stream__")
        batches.append(
            record_batch(item, ctx=ctx, out=out) if is_foreign and not isinstance(item, RecordBatch) else item
        )
    if hasattr(obj, "schema"):
        batches.schema = obj.schema
    return batches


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

"""Parquet and Arrow files, read onto a device and written from it.

A source is a path, a folder, a list of paths, or a binary file object. Its format is told by its content.
"""

import itertools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from io import TextIOBase
from typing import IO, Any

from . import _native
from ._errors import error, releases_memory_on_error
from ._native import ExecContext, Expr, RecordBatch, Resource, Scan

__all__ = ["Scan", "read", "scan", "write"]

_Path = str | os.PathLike[str]
_Source = _Path | Iterable[_Path] | IO[bytes]


@releases_memory_on_error
def read(
    source: _Source,
    *,
    columns: Sequence[str] | None = None,
    filter: Expr | None = None,
    shard: tuple[int, int] | None = None,
    progress: bool = True,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> RecordBatch:
    """Reads the whole source as one batch: all its columns or those named, in the rows where `filter` is true.

    `shard=(index, count)` reads one of `count` even shares of the rows. A column that outgrows its type gets a
    wider one, such as `large_string` for over 2 GiB of `string`. A long load shows its progress on a terminal.
    """
    return _native.read_file(_read_arguments(source, columns, filter, None, shard, progress), ctx, out)


@releases_memory_on_error
def scan(
    source: _Source,
    *,
    columns: Sequence[str] | None = None,
    filter: Expr | None = None,
    batch_rows: int | None = None,
    shard: tuple[int, int] | None = None,
    progress: bool = False,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> Scan:
    """Returns an iterator of the source's batches, with the options of `read`.

    The iterator has a `schema` and a `device`. It reads ahead, in bounded memory.
    A batch has at most `batch_rows` rows. By default, Parquet gives batches of about 16 MiB, and Arrow gives
    those in the file.
    """
    return _native.scan_file(_read_arguments(source, columns, filter, batch_rows, shard, progress), ctx, out)


@releases_memory_on_error
def write(
    path: _Path | IO[bytes],
    batches: RecordBatch | Iterable[RecordBatch],
    *,
    compression: str | None = None,
    format: str | None = None,
    schema: Any = None,
    ctx: ExecContext | None = None,
) -> int:
    """Writes a batch, or an iterable of them, and returns the number of rows.

    The format is the path's extension: `parquet`, `arrow`, `feather`, or `arrows` for a stream. A file object
    needs `format`. An existing file is replaced only when the new one is complete.

    `compression` is `none`, `snappy`, `gzip`, `brotli`, `lz4` or `zstd`. The default is `snappy` for Parquet, and
    `none` for Arrow, which takes only `lz4` and `zstd`. `schema` is needed only if there may be no batches.
    """
    if not isinstance(path, str | os.PathLike):
        if not hasattr(path, "write"):
            raise TypeError(f"{type(path).__name__} is neither a path nor a file object")
        if format is None:
            raise error("InvalidArgument", "a file object needs format=, which is parquet, arrow or arrows")
    if hasattr(batches, "__arrow_c_stream__") or isinstance(batches, Mapping):
        raise TypeError(f"{type(batches).__name__} is not on a device: use cuarrow.record_batch")
    rest = map(_as_batch, [batches] if isinstance(batches, RecordBatch) else batches)
    first = list(itertools.islice(rest, 1))
    if schema is None:
        schema = getattr(batches, "schema", first[0].schema if first else None)
    if schema is None:
        raise error("InvalidArgument", "with no batches, schema= is needed")
    ctx = ctx or _native.context_for(first[0].device if first else None, None, None)
    return _native.write_file(
        path, schema, lambda: first.pop() if first else next(rest, None), format, compression, ctx
    )


def _as_batch(batch: Any) -> RecordBatch:
    if not isinstance(batch, RecordBatch):
        raise TypeError(f"{type(batch).__name__} is not a cuarrow.RecordBatch: use cuarrow.record_batch")
    return batch


def _read_arguments(
    source: Any,
    columns: Sequence[str] | None,
    filter: Expr | None,
    batch_rows: int | None,
    shard: tuple[int, int] | None,
    progress: bool,
) -> tuple[Any, ...]:
    """The arguments that the native module takes."""
    names = None if columns is None else list(columns)
    if isinstance(columns, str) or not all(isinstance(name, str) for name in names or ()):
        raise TypeError("columns must be a list of names")
    if isinstance(source, TextIOBase):
        raise TypeError("the file must be open in binary mode")
    if not isinstance(filter, Expr | None):
        raise TypeError(f"a filter is made with cuarrow.col, and is not {type(filter).__name__}")
    if shard is not None and len(shard) != 2:
        raise TypeError("a shard is an index and a count")
    if min(map(operator.index, [batch_rows or 0, *(shard or ())])) < 0:
        raise error("InvalidArgument", "batch_rows and shard cannot be negative")
    origin: Any
    if isinstance(source, str | os.PathLike):
        origin = os.fsdecode(source)
    elif hasattr(source, "read"):
        origin = (source, ascii(source.name) if hasattr(source, "name") else "the file object")
    elif isinstance(source, Iterable) and not isinstance(source, bytes | bytearray | memoryview):
        origin = [os.fsdecode(path) for path in source]
    else:
        raise TypeError(f"{type(source).__name__} is not a path, a list of paths or a file object")
    return origin, names, filter, batch_rows, shard and tuple(shard), bool(progress)

"""Arrow IPC bytes behind a CUDA IPC handle, as `pyarrow.cuda` and GPU databases exchange tables.

A handle has no leases, so its exporter must know by other means when its readers have finished. Between
cuarrow's own processes, a channel is safer and copies nothing.
"""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._native import ExecContext, Export, RecordBatch, Resource

__all__ = ["Export", "export", "export_batch", "open"]


def export(
    batches: RecordBatch | Iterable[RecordBatch],
    *,
    schema: Any = None,
    ctx: ExecContext | None = None,
    out: Resource | None = None,
) -> Export:
    """Copies batches, as an Arrow IPC stream, into one allocation from `out`, and returns its handle.

    `out` must be a `Direct`, or an adaptor over one.
    """
    return _native.export_handle(batches, schema, False, ctx, out)


def export_batch(
    batch: RecordBatch, *, ctx: ExecContext | None = None, out: Resource | None = None
) -> Export:
    """Does the same as `export`, for one batch with no schema, as `pyarrow.cuda.read_record_batch` expects."""
    return _native.export_handle(batch, None, True, ctx, out)


def open(
    handle: bytes, *, schema: Any = None, ctx: ExecContext | None = None, out: Resource | None = None
) -> list[RecordBatch]:
    """Returns the batches behind a handle, with no copy. `schema` is for bytes that have none.

    The exporter must keep the bytes, unchanged, until these batches have gone. Nothing can check that.
    """
    return _native.open_handle(handle, schema, ctx, out)

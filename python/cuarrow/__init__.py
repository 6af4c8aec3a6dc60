"""Apache Arrow tables in GPU memory, shared between processes without a copy.

Every call that makes device data takes `ctx` and `out`. By default they are this thread's context and the
device's default pool. Importing the package does not start CUDA.
"""

import atexit as _atexit

from . import _buffers, _libraries, _native, _processes, _tables, compute, handle, io, testing  # noqa: F401
from ._allocators import use_for_cupy, use_for_rmm, use_for_torch
from ._convert import array, record_batch, record_batches
from ._errors import Error
from ._native import (
    Array,
    Buffer,
    Client,
    ContractReport,
    DataType,
    Device,
    Direct,
    ExecContext,
    HostArray,
    HostBatch,
    HostStream,
    Limit,
    Listener,
    LiveAllocation,
    MemoryReport,
    Pool,
    ReaderInfo,
    Receiver,
    RecordBatch,
    Request,
    Resource,
    Schema,
    Sender,
    SendReport,
    Server,
    ServerStatus,
    Statistics,
    Stream,
    TableInfo,
    Ticket,
    Tracking,
    Usage,
    WritableArray,
    connect,
    listen,
)
from .compute import col, lit

__version__ = _native.VERSION

__all__ = [
    "Array",
    "Buffer",
    "Client",
    "ContractReport",
    "DataType",
    "Device",
    "Direct",
    "Error",
    "ExecContext",
    "HostArray",
    "HostBatch",
    "HostStream",
    "Limit",
    "Listener",
    "LiveAllocation",
    "MemoryReport",
    "Pool",
    "ReaderInfo",
    "Receiver",
    "RecordBatch",
    "Request",
    "Resource",
    "Schema",
    "SendReport",
    "Sender",
    "Server",
    "ServerStatus",
    "Statistics",
    "Stream",
    "TableInfo",
    "Ticket",
    "Tracking",
    "Usage",
    "WritableArray",
    "array",
    "col",
    "compute",
    "connect",
    "handle",
    "io",
    "listen",
    "lit",
    "record_batch",
    "record_batches",
    "testing",
    "use_for_cupy",
    "use_for_rmm",
    "use_for_torch",
]

_native.look_for_nvrtc_in(_libraries.nvrtc_folders())
_processes.register()
_atexit.register(_native.stop_releasing)

"""Turning host copies into objects of pyarrow, pandas and NumPy, for the methods of the native classes."""

from typing import Any

from ._native import DataType, HostArray, HostBatch, Schema


def import_pyarrow(advice: str = "") -> Any:
    try:
        import pyarrow
    except ImportError as cause:
        message = f"this needs pyarrow, which cuarrow does not install: pip install pyarrow{advice}"
        raise ImportError(message, name="pyarrow") from cause
    return pyarrow


def to_pyarrow(data: HostArray | HostBatch | DataType | Schema) -> Any:
    pyarrow = import_pyarrow()
    if isinstance(data, DataType):
        return pyarrow.field(data).type
    if isinstance(data, Schema):
        return pyarrow.schema(data)
    return pyarrow.array(data) if isinstance(data, HostArray) else pyarrow.record_batch(data)


def to_scalar(row: HostArray) -> Any:
    return import_pyarrow(", or use array[i : i + 1].as_py()").array(row)[0]


def as_py(row: HostArray) -> Any:
    return to_pyarrow(row)[0].as_py()


def to_pandas(data: HostArray | HostBatch, options: dict[str, Any] | None) -> Any:
    converted = to_pyarrow(data).to_pandas(**(options or {}))
    if isinstance(data, HostArray):
        converted.name = data._name or None
    return converted


def array_to_numpy(array: HostArray, zero_copy_only: bool, writable: bool) -> Any:
    column = import_pyarrow(", or use numpy.from_dlpack(array, device='cpu')").array(array)
    return column.to_numpy(zero_copy_only=zero_copy_only, writable=writable)


def batch_to_numpy(batch: HostBatch) -> Any:
    import numpy

    columns = [column.to_numpy() for column in batch.columns]
    if not columns:
        return numpy.empty((len(batch), 0))
    try:
        return numpy.stack(columns, axis=1)
    except TypeError:
        dtypes = ", ".join(sorted({str(column.dtype) for column in columns}))
        raise TypeError(
            f"NumPy has no one dtype for columns of {dtypes}: choose some columns, or use to_pandas()"
        ) from None


def as_ndarray(data: HostArray | HostBatch, dtype: Any, copy: bool | None) -> Any:
    """NumPy's `__array__`, in which `copy=False` forbids a copy and `copy=True` asks for one."""
    if isinstance(data, HostArray):
        values = data.to_numpy(zero_copy_only=copy is False, writable=bool(copy))
    elif copy is False:
        raise ValueError("a batch cannot become a NumPy array without a copy")
    else:
        values = data.to_numpy()
    if copy is False and dtype is not None and values.dtype != dtype:
        raise ValueError(f"{values.dtype} cannot become {dtype} without a copy")
    return values if dtype is None else values.astype(dtype, copy=False)

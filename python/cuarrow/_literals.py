"""Literals that the native module cannot convert itself."""

import copy
import datetime
import decimal
import sys
from typing import Any

from ._errors import error
from ._native import Aggregate, Array


def capsules_of_literal(value: Any) -> tuple[object, object]:
    """A one-row array of the value."""
    if isinstance(value, Aggregate):
        raise TypeError("an aggregate is not an expression: pass it to compute.aggregate, and use the result")
    import pyarrow

    try:
        exact, type = _exactly(value, pyarrow)
        schema, values = pyarrow.array([exact], type).__arrow_c_array__()
    except (pyarrow.ArrowException, TypeError, ValueError) as cause:
        raise error("InvalidArgument", f"{value!r} cannot be a literal: {cause}") from None
    return schema, values


def snapshot_of(value: Any) -> Any:
    """The value, or a copy of it if it is mutable, such as a `bytearray` or a NumPy array."""
    if isinstance(value, memoryview):
        return bytes(value)
    return copy.deepcopy(value) if hasattr(value, "__setitem__") else value


def members_of(values: Any) -> list[Any]:
    """The values that `is_in` looks for, one by one."""
    if isinstance(values, str | bytes):
        raise TypeError(f"is_in takes a collection of values: write [{values!r}]")
    if isinstance(values, Array):
        values = values.to_host()
    if not hasattr(values, "__arrow_c_array__") and not hasattr(values, "__arrow_c_stream__"):
        return list(map(snapshot_of, values))
    import pyarrow

    column = pyarrow.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else pyarrow.array(values)
    # Python's own values are quicker to convert, but would lose the unit of a time.
    return list(column) if pyarrow.types.is_temporal(column.type) else list(column.to_pylist())


def _exactly(value: Any, pyarrow: Any) -> tuple[Any, Any]:
    """The value and its type, where pyarrow by itself would change the value or refuse it."""
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None, None
    if numpy and isinstance(value, numpy.datetime64 | numpy.timedelta64):
        # Arrow has neither coarser units nor multiples of a unit, such as "15s".
        unit = numpy.datetime_data(value.dtype)[0]
        unit = "s" if unit in ("Y", "M", "W", "D", "h", "m", "generic") else unit
        return value.astype(f"{value.dtype.char}8[{unit}]", casting="safe"), None
    if getattr(value, "nanosecond", 0) > 0:
        return value, pyarrow.timestamp("ns", value.tzinfo)
    if getattr(value, "nanoseconds", 0) > 0:
        return value, pyarrow.duration("ns")
    if isinstance(value, datetime.time) and value.tzinfo is not None:
        raise ValueError("Arrow's times of day have no time zone")
    if isinstance(value, decimal.Decimal) and not value.is_finite():
        return float(value), None
    return decimal.Decimal(value) if isinstance(value, int) else value, None

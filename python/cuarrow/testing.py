"""Proving where an operation's bytes went, and that a resource keeps its promises."""

from collections.abc import Callable, Iterator, Mapping

from . import _native
from ._native import Array, Buffer, ContractReport, Device, ExecContext, RecordBatch, Resource

__all__ = ["assert_resource_conforms", "assert_resource_contract"]


def assert_resource_conforms(make: Callable[[], Resource]) -> None:
    """Checks that a resource, such as a `Callback`, keeps the promises that every resource makes.

    Those are alignment, no overlap, stream order, threads, failing cleanly, reusing freed memory, and outliving
    its last handle. A broken promise raises `AssertionError`, which names it.

    `make()` is called for each check. Its resource must serve blocks of up to 64 KiB, and 32 MiB of them at
    once. A resource that frees too early can fault a GPU, so try the host device first.
    """
    __tracebackhide__ = True
    _native.check_resource_conforms(make)


def assert_resource_contract(
    operation: Callable[[ExecContext, Resource], object], device: Device | None = None
) -> ContractReport:
    """Checks that `operation(ctx, out)` puts its result on `out`, and nothing where it should not be.

    1. Every temporary has been freed when it returns.
    2. Every allocation taken from `out` is held by the result.
    3. Every buffer of the result lies on `out`, or existed before the call.
    4. It made no buffer on any other of cuarrow's resources.
    5. With each allocation failing in turn, it raises a `MemoryError` or succeeds, and leaks nothing.
    6. Every call that it gives `out` is given `ctx` too.

    The result is arrays, batches, buffers, numbers or strings, in any nesting of lists, tuples and dicts. The
    operation is called once, and once more for each allocation. A broken rule raises `AssertionError`, which
    starts with your file and line.
    """
    __tracebackhide__ = True
    return _native.check_resource_contract(lambda ctx, out: list(_arrays(operation(ctx, out))), device)


def _arrays(result: object) -> Iterator[Array]:
    if isinstance(result, Array):
        yield result
    elif isinstance(result, Buffer):
        yield result.view("uint8")
    elif isinstance(result, RecordBatch):
        yield from result.columns
    elif isinstance(result, Mapping | list | tuple):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _arrays(item)
    elif not isinstance(result, int | float | str | bytes | None):
        raise TypeError(
            f"the buffers of a {type(result).__name__} cannot be listed: return arrays, batches or buffers"
        )

"""Making PyTorch, CuPy and RMM allocate from a resource."""

import functools
import logging
import sys
import threading
from typing import Any

from . import _native
from ._errors import Error, error
from ._native import Device, Loan, Resource, Stream

# The handles up to this one name the legacy default stream.
_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2

_cupy_resources: dict[int, Resource] = {}
_cupy_thread = threading.local()
# C++ may still call an RMM resource that has been replaced, and holds no reference to its functions.
_rmm_resources: list[object] = []


def use_for_torch(resource: Resource) -> None:
    """Makes PyTorch take its memory from `resource`, on that resource's GPU. If the resource is over a pool,
    a column that is made of a tensor with `copy=False` is sent with no copy.

    PyTorch keeps its caching allocator, so CUDA graphs, memory statistics and `torch.OutOfMemoryError` work
    as usual. The resource counts the whole cache, and `torch.cuda.empty_cache()` gives the unused part back.
    Tensors that already exist stay where they are.

    Only a pool's own GPU can reach its memory, and `torch.multiprocessing` cannot share it. For either, use
    `Direct`. PyTorch's allocator cannot run Python code, so a `Callback` fails there, and a `Retry` does not
    call its hook.
    """
    _ordinal(resource)
    import torch

    torch.cuda.init()
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise error("Unsupported", f"use_for_torch needs PyTorch's native allocator, not {backend!r}")
    _native.supply_torch(resource)
    _watch_torch_running_out()
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if settings["expandable_segments"]:
        # Those segments come straight from the driver. Each call sets every option, so repeat the others.
        others = settings["PYTORCH_CUDA_ALLOC_CONF"]
        torch._C._accelerator_setAllocatorSettings(f"{others},expandable_segments:False")
    # Otherwise new tensors would be cut from the segments that PyTorch already has.
    torch.cuda.empty_cache()


@functools.cache
def _watch_torch_running_out() -> None:
    """PyTorch's error describes the GPU, which may be nearly empty. So the resource's reason is logged."""

    def log(*_figures: int) -> None:
        if refusal := _native.take_torch_refusal():
            logging.getLogger("cuarrow").warning("PyTorch was refused memory: %s", refusal)

    sys.modules["torch"]._C._cuda_attach_out_of_memory_observer(log)


def use_for_cupy(resource: Resource) -> None:
    """Makes CuPy allocate each array from `resource`, on that resource's GPU. Other GPUs keep CuPy's pool.

    Running out raises CuPy's `OutOfMemoryError`. A graph could not own what CuPy allocates while it is being
    captured, so that raises an error: make the arrays first, and pass them as `out=`.
    """
    ordinal = _ordinal(resource)
    import cupy

    _cupy_resources[ordinal] = resource
    cupy.cuda.set_allocator(_allocate_for_cupy)


def _allocate_for_cupy(size: int) -> Any:
    cupy = sys.modules["cupy"]
    ordinal, stream = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream()
    resource = _cupy_resources.get(ordinal)
    if resource is None or size == 0:
        return cupy.get_default_memory_pool().malloc(size)
    if getattr(_cupy_thread, "key", None) != (ordinal, stream.ptr):
        _cupy_thread.stream = _borrow(stream.ptr, stream, resource.device)
        _cupy_thread.key = (ordinal, stream.ptr)
    try:
        loan = Loan(size, _cupy_thread.stream, resource)
    except Error as cause:
        if cause.kind == "OutOfMemory":
            report = resource.report()
            raise cupy.cuda.memory.OutOfMemoryError(
                size, report.live_bytes, report.limit_bytes or 0
            ) from cause
        if cause.kind == "Capturing":
            message = "CuPy cannot allocate from cuarrow while a CUDA graph is being captured"
            raise error("Capturing", f"{message}: make the arrays first, and pass them as out=") from cause
        raise
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(loan.address, size, loan, ordinal), 0)


def use_for_rmm(resource: Resource) -> None:
    """Makes RMM, and so cuDF, allocate from `resource`, on that resource's GPU. If the resource is over a
    pool, a batch that is made of cuDF's results is sent with no copy.

    Running out raises `MemoryError`. Allocating on a stream that is being captured into a graph is an error.
    """
    ordinal, device = _ordinal(resource), resource.device
    import rmm

    loans: dict[int, Loan] = {}

    @functools.lru_cache(maxsize=64)
    def stand_in(raw: int) -> Stream:
        """The resource remembers each stream that it has served, but RMM's may be destroyed at any time. So
        each has a stream of cuarrow's that allocates and frees for it."""
        return _borrow(raw, None, device) if raw <= _LEGACY_STREAM else Stream(device)

    def allocate(size: int, stream: Any) -> int:
        if size == 0:
            return 0
        _, raw = stream.__cuda_stream__()
        ours = stand_in(raw)
        loan = Loan(size, ours, resource)
        if raw > _LEGACY_STREAM:
            _borrow(raw, None, device).wait(ours)
        loans[loan.address] = loan
        return loan.address

    def deallocate(address: int, _size: int, stream: Any) -> None:
        if (loan := loans.pop(address, None)) is not None:
            _, raw = stream.__cuda_stream__()
            loan.keep_for(stand_in(raw) if raw <= _LEGACY_STREAM else _borrow(raw, None, device))

    _rmm_resources.append(rmm.mr.CallbackMemoryResource(allocate, deallocate))
    rmm.mr.set_per_device_resource(ordinal, _rmm_resources[-1])


def _borrow(raw: int, owner: object, device: Device) -> Stream:
    # The per-thread default stream and the legacy one wait for each other.
    return Stream.from_raw(0 if raw <= _PER_THREAD_STREAM else raw, owner, device)


def _ordinal(resource: Resource) -> int:
    if not isinstance(resource, Resource):
        raise TypeError(f"expected a resource, such as cuarrow.Pool(), not {type(resource).__name__}")
    if (ordinal := resource.device.cuda_ordinal) is None:
        raise error("Unsupported", "only a resource on a CUDA device can stand in for a CUDA allocator")
    return ordinal

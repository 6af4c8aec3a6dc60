"""What is particular to PyTorch, CuPy, Numba and NVIDIA's wheels."""

import ctypes
import os
import sys
import threading
from typing import Any

from . import _native
from ._errors import error
from ._native import ExecContext, Resource, Stream

_cupy_resources: dict[int, Resource] = {}
_cupy_thread = threading.local()
_is_torch_switched = False


def use_for_torch(resource: Resource) -> None:
    """Makes PyTorch allocate from `resource` on its card, so that its tensors are counted there. If it is over
    a pool, a column that is made of one with `copy=False` is sent with no copy.

    Call it before PyTorch first uses CUDA, and once for each card that it will use. PyTorch's own memory
    statistics and CUDA graphs then do not work. A card cannot reach another's pool, so with several cards
    use `Direct`. Another library's stream that PyTorch allocates on must never be destroyed.
    """
    global _is_torch_switched
    import torch

    _ordinal(resource)
    if not _is_torch_switched:
        path = _native.__file__
        memory = torch.cuda.memory
        allocator = memory.CUDAPluggableAllocator(path, "cuarrow_torch_allocate", "cuarrow_torch_free")
        record_stream = ctypes.cast(ctypes.CDLL(path).cuarrow_torch_record_stream, ctypes.c_void_p)
        allocator.allocator().set_record_stream_fn(record_stream.value)
        memory.change_current_allocator(allocator)
        _is_torch_switched = True
    _native.use_for_torch(resource)


def use_for_cupy(resource: Resource) -> None:
    """As `use_for_torch`, for CuPy, at any time. Other cards keep CuPy's default pool."""
    import cupy

    _cupy_resources[_ordinal(resource)] = resource
    cupy.cuda.set_allocator(_allocate_for_cupy)


def _ordinal(resource: Resource) -> int:
    if (ordinal := resource.device.cuda_ordinal) is None:
        raise error("Unsupported", "only a resource on a CUDA device can stand in for a CUDA allocator")
    return ordinal


def _allocate_for_cupy(size: int) -> Any:
    cupy = sys.modules["cupy"]
    ordinal, stream = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream()
    resource = _cupy_resources.get(ordinal)
    if resource is None or size == 0:
        return cupy.get_default_memory_pool().malloc(size)
    # The per-thread default stream and the legacy one wait for each other.
    key = (ordinal, 0 if stream.ptr <= 2 else stream.ptr)
    if getattr(_cupy_thread, "key", None) != key:
        _cupy_thread.ctx = ExecContext(stream=Stream.from_raw(key[1], stream, resource.device))
        _cupy_thread.key = key
    loan = _native.Loan(size, _cupy_thread.ctx, resource)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(loan.address, size, loan, ordinal), 0)


def owner_of_stream(raw: int) -> object:
    """What keeps a DLPack consumer's stream alive. CuPy destroys its streams; PyTorch and JAX do not."""
    cupy = sys.modules.get("cupy")
    stream = cupy.cuda.get_current_stream() if cupy else None
    return stream if stream and stream.ptr == raw else None


def is_numba_calling() -> bool:
    """Whether the native method that asks was called by Numba, which DLPack gives no way to say."""
    caller = sys._getframe().f_back
    return caller is not None and caller.f_globals.get("__name__", "").split(".")[0] in (
        "numba",
        "numba_cuda",
    )


def nvrtc_folders() -> list[str]:
    """Where NVIDIA's wheels for CUDA 13 and 12 have put NVRTC."""
    folders = (
        os.path.join(root, "nvidia", name, "lib") for root in sys.path for name in ("cu13", "cuda_nvrtc")
    )
    return [os.path.abspath(folder) for folder in folders if os.path.isdir(folder)]

"""What is particular to pyarrow, PyTorch, CuPy, cuDF, Numba and NVIDIA's wheels."""

import os
import sys
from typing import Any

from ._errors import error


def check_not_capturing(tensor: object) -> None:
    """Refuses a tensor whose library is capturing on this thread. Asking for it through DLPack would pull
    cuarrow's stream into the graph, and the capture could then not end."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(tensor, torch.Tensor):
        is_capturing = torch.cuda.is_current_stream_capturing()
    elif cupy and isinstance(tensor, cupy.ndarray):
        is_capturing = cupy.cuda.get_current_stream().is_capturing()
    else:
        return
    if is_capturing:
        raise error(
            "Capturing",
            "the tensor's stream is being captured into a CUDA graph: make the column before or after the capture",
        )


def without_cudf_offsets(obj: Any) -> Any:
    """pylibcudf exports a slice as if its validity and offsets began at row 0, which gives other rows' values.
    So its sliced columns are copied first. Any other object is returned as it is."""
    plc = sys.modules.get("pylibcudf")
    if plc and isinstance(obj, plc.Column) and _has_offset(obj):
        return obj.copy()
    if plc and isinstance(obj, plc.Table) and any(map(_has_offset, obj.columns())):
        return plc.Table([without_cudf_offsets(column) for column in obj.columns()])
    return obj


def _has_offset(column: Any) -> bool:
    return bool(column.offset()) or any(map(_has_offset, column.children()))


def is_pyarrows(class_name: str, obj: object) -> bool:
    """Whether `obj` is of the pyarrow class with this name. This does not import pyarrow."""
    return isinstance(obj, getattr(sys.modules.get("pyarrow"), class_name, ()))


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

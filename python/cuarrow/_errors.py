"""cuarrow's exceptions. Each is also the built-in exception that is nearest to its kind."""

import errno
import functools
import traceback
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Error(Exception):
    """The base class of cuarrow's errors. Most are also a `MemoryError`, `TimeoutError`, `ValueError` or the like.

    `kind` names what went wrong, such as "OutOfMemory", "Forked" or "Rejected". If a resource ran out of memory,
    `requested_bytes` is the size of the request.
    """

    __module__ = "cuarrow"

    kind: str = "Unknown"
    requested_bytes: int | None = None


class InvalidError(Error, ValueError):
    pass


class CalculationError(Error, ArithmeticError):
    pass


class OutOfMemoryError(Error, MemoryError):
    pass


class UnsupportedError(Error, NotImplementedError):
    pass


class TimedOutError(Error, TimeoutError):
    pass


class DisconnectedError(Error, ConnectionError):
    pass


class BusyError(Error, ConnectionRefusedError):
    pass


class NotFoundError(Error, LookupError):
    pass


class IoError(Error, OSError):
    pass


class MissingFileError(IoError, FileNotFoundError):
    pass


class ForbiddenError(IoError, PermissionError):
    pass


_OS_CLASSES: dict[int | None, type[Error]] = {errno.ENOENT: MissingFileError, errno.EACCES: ForbiddenError}
_CLASSES = {
    "InvalidArgument": InvalidError,
    "InvalidData": InvalidError,
    "DeviceMismatch": InvalidError,
    "Arithmetic": CalculationError,
    "OutOfMemory": OutOfMemoryError,
    "Unsupported": UnsupportedError,
    "TimedOut": TimedOutError,
    "Disconnected": DisconnectedError,
    "Busy": BusyError,
    "NotFound": NotFoundError,
    "Io": IoError,
}


def error(kind: str, message: str, os_error: int | None = None, requested_bytes: int | None = None) -> Error:
    made = (_OS_CLASSES.get(os_error, IoError) if kind == "Io" else _CLASSES.get(kind, Error))(message)
    made.kind, made.requested_bytes = kind, requested_bytes
    return made


class LostBatch:
    """Stands for a batch that a pool of processes could not receive, and raises the reason when it is used.

    An exception while unpickling would end the pool's worker or its thread, and the task would then never finish.
    """

    def __init__(self, kind: str, message: str) -> None:
        self._kind, self._message = kind, message

    def fail(self, *_arguments: object) -> NoReturn:
        raise error(self._kind, self._message)

    __getattr__ = __getitem__ = __len__ = __iter__ = fail

    def __reduce__(self) -> tuple[type["LostBatch"], tuple[str, str]]:
        return LostBatch, (self._kind, self._message)

    def __repr__(self) -> str:
        return f"<cuarrow batch that was lost: {self._message}>"


def releases_memory_on_error(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Clears a failed call's variables, which its traceback would keep along with their device memory."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return function(*arguments, **keywords)
        except BaseException as failure:
            del arguments, keywords
            traceback.clear_frames(failure.__traceback__)
            raise

    return call

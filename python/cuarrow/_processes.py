"""Batches and arrays in the queues, pipes and pools of `multiprocessing`, and in what is built on those.

Its pickler gets only an offer: a note of where the batch waits in this process. Unpickling the offer maps the batch.
"""

import contextlib
import os
import pickle
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from io import BytesIO
from multiprocessing import parent_process, reduction, util
from operator import getitem
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from . import _carriers, _native
from ._errors import Error, LostBatch, error, releases_memory_on_error
from ._native import Array, RecordBatch

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

# An exit waits until this many seconds have passed in which no batch was taken.
_EXIT_WAIT = 30.0
# After the finalizer that has a queue's thread pickle what is left, whose priority is -5.
_EXIT_PRIORITY = -100
# The modules that send a pool's tasks and results.
_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
# A child of a plain fork has no parent process either, but it has another ID.
_FIRST_PROCESS = os.getpid()
# The modules whose frames lie between a sender and its pickler.
_PIPES = (__name__, "multiprocessing.connection", "multiprocessing.queues")


def register() -> None:
    for kind in (RecordBatch, Array):
        reduction.register(kind, _reduce)
    # A finalizer that is added during the exit does not run, so the first offer could be too late. A new process forgets
    # those that it has.
    _add_finalizer()
    os.register_at_fork(after_in_child=_add_finalizer)
    util.register_after_fork(_add_finalizer, lambda add: add())


def _add_finalizer() -> None:
    util.Finalize(None, _wait_at_exit, exitpriority=_EXIT_PRIORITY)


@releases_memory_on_error
def _reduce(data: RecordBatch | Array) -> _Reduced:
    pickling = sys._getframe(2)
    try:
        if isinstance(data, Array):
            return _reduce_array(data, pickling)
        return getitem, (_Offered(data, pickling, _take_batch), 0)
    except Error as failure:
        # A queue's thread would only print the error, and its reader would wait for ever.
        if not _carriers.is_a_queues_thread(pickling.f_back):
            raise
        return _lost, (failure.kind, str(failure))


def _reduce_array(array: Array, pickling: FrameType) -> _Reduced:
    """The arrays of one length in one pickle are taken as one batch, which saves a round trip for each."""
    key = (id(pickling), len(array))
    group = _groups.get(key)
    if group is not None and _native.add_to_offer(group.offer, array):
        group.columns += 1
    else:
        group = _Offered(RecordBatch._from_array(array), pickling, _take_arrays)
        if group.output is not None:
            _groups[key] = group
    return getitem, (group, group.columns - 1)


class _Offered:
    """An offer that is being pickled. The pickler keeps this until it has finished, or has failed.

    Unpickling it calls `take`, whose result is indexed to get the batch, or one of the arrays.
    """

    output: BytesIO | None = None

    def __init__(self, batch: RecordBatch, pickling: FrameType, take: Callable[..., object]) -> None:
        self.offer, self.columns, self.take = _native.offer(batch), batch.num_columns, take
        _carriers.note(self.offer, pickling.f_back)
        # Each function of that module has a pickler of its own.
        if pickling.f_globals is vars(reduction):
            outputs = (pickling.f_locals.get(name) for name in ("buf", "file"))
            self.output = next((output for output in outputs if isinstance(output, BytesIO)), None)
            self.start = self.output.tell() if self.output else 0

    def __reduce__(self) -> _Reduced:
        return self.take, (self.offer,)

    def __del__(self) -> None:
        """A pickle that has no end failed on some other object, and will never be sent."""
        if self.output is None or self.output.closed:
            return
        if self.output.tell() == self.start or not self.output.getvalue().endswith(pickle.STOP):
            _native.withdraw_offer(self.offer)


# By the frame that is pickling, and the length.
_groups: WeakValueDictionary[tuple[int, int], _Offered] = WeakValueDictionary()


def _take_batch(offer: _carriers.Offer) -> list[RecordBatch | LostBatch]:
    try:
        return [_native.take_offer(offer)]
    except Error as failure:
        return [_lost(failure.kind, str(failure))]


def _take_arrays(offer: _carriers.Offer) -> list[Array] | dict[int, LostBatch]:
    try:
        return _native.take_offered_arrays(offer)
    except Error as failure:
        lost = _lost(failure.kind, str(failure))
        return defaultdict(lambda: lost)


def _lost(kind: str, message: str) -> LostBatch:
    if not _is_for_a_pool(sys._getframe()):
        raise error(kind, message) from None
    return LostBatch(kind, message)


def _is_for_a_pool(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") in _PIPES:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") in _POOLS


def _is_a_loaders_worker() -> bool:
    """PyTorch ends a worker only when it wants no more of its batches."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _exit_wait() -> float:
    text = os.environ.get("CUARROW_EXIT_WAIT") or _EXIT_WAIT
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    warnings.warn(
        f"CUARROW_EXIT_WAIT is ignored: {text!r} is not a number of seconds", RuntimeWarning, stacklevel=1
    )
    return _EXIT_WAIT


def _wait_at_exit() -> None:
    if _is_a_loaders_worker():
        return
    # By now the main process has joined its children, so only a stranger can still take a batch.
    is_main = parent_process() is None and os.getpid() == _FIRST_PROCESS
    lost, last_count, deadline, pause = 0, -1, 0.0, 0.0002
    while True:
        lost += _carriers.withdraw_abandoned(family_is_gone=is_main)
        count = _carriers.count_waiting()
        if count == 0 and not _native.are_offers_leaving():
            break
        if count != last_count:
            last_count, deadline = count, time.monotonic() + _exit_wait()
        if time.monotonic() >= deadline:
            lost += max(count, 1)
            break
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    if lost:
        message = (
            f"process {os.getpid()} is exiting, and no other took {lost} of the cuarrow batches that it sent"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)

"""The waits of a channel, for asyncio. The native classes' asynchronous methods return these coroutines."""

import asyncio
import os
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

from ._native import Receiver, RecordBatch, Sender, SendReport

_R = TypeVar("_R")


async def _when_ready(end: Receiver | Sender, attempt: Callable[[], _R], timeout: float | None) -> _R:
    """Repeats `attempt`, which never waits, each time that the channel is ready. Cancelling this changes nothing."""
    loop = asyncio.get_running_loop()
    deadline = None if timeout is None else loop.time() + timeout
    # Other tasks get a turn even if the channel is always ready.
    await asyncio.sleep(0)
    while True:
        try:
            return attempt()
        except TimeoutError:
            if deadline is not None and loop.time() >= deadline:
                raise
        # Each waiter has its own copy of the descriptor, since a loop has one callback for each.
        descriptor, woken = end._duplicate_poll_fd(), asyncio.Event()
        timer = None if deadline is None else loop.call_at(deadline, woken.set)
        try:
            loop.add_reader(descriptor, woken.set)
            await woken.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
            if timer:
                timer.cancel()


async def receive(receiver: Receiver, timeout: float | None) -> RecordBatch | None:
    return await _when_ready(receiver, lambda: receiver.recv(timeout=0), timeout)


async def next_batch(receiver: Receiver, timeout: float | None) -> RecordBatch:
    if (batch := await receive(receiver, timeout)) is None:
        raise StopAsyncIteration
    return batch


async def send(
    sender: Sender, batch: RecordBatch, metadata: bytes | None, timeout: float | None
) -> SendReport:
    return await _when_ready(sender, lambda: sender.send(batch, metadata=metadata, timeout=0), timeout)


async def enter(end: _R) -> _R:
    return end


async def leave(
    end: Receiver | Sender, kind: object, exception: BaseException | None, traceback: TracebackType | None
) -> None:
    """Only finishing a stream can wait, for the device to write its last batches."""
    if isinstance(end, Sender) and kind is None:
        await asyncio.to_thread(end.__exit__, None, None, None)
    else:
        end.__exit__(kind, exception, traceback)

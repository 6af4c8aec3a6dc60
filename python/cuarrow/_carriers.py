"""Letting go of offered batches whose pipe no process can read any more.

An offer travels as bytes, which tell nobody when they are lost. So this notes the connection that carries each, and a
thread checks the connections of those that are not taken soon.
"""

import contextlib
import os
import select
import socket
import stat
import threading
import time
import weakref
from types import FrameType
from typing import Any

from . import _native

# A process, the offer's number, and the two halves of a device's UUID.
Offer = tuple[int, int, int, int]

# In seconds.
_CHECK_INTERVAL = 0.5


class _Carrier:
    """The offers that went into one connection, or into none that is known."""

    def __init__(self, connection: Any, belongs_to_a_queue: bool) -> None:
        self.offers: list[Offer] = []
        self.connection = weakref.ref(connection) if connection is not None else lambda: None
        # It names a pipe, and keeps neither of its ends open.
        self.pipe: int | None = None
        # Whether only this process's family can be at the other end.
        self.is_private = connection is None or belongs_to_a_queue
        if connection is None:
            return
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.fstat(connection.fileno()).st_mode):
                self.pipe = os.open(f"/proc/self/fd/{connection.fileno()}", os.O_PATH)
            else:
                with socket.socket(fileno=os.dup(connection.fileno())) as end:
                    self.is_private = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) == os.getpid()

    def has_no_reader(self) -> bool:
        with contextlib.suppress(OSError):
            if self.pipe is not None:
                with open(os.open(f"/proc/self/fd/{self.pipe}", os.O_WRONLY | os.O_NONBLOCK), "wb") as end:
                    return _is_broken(end.fileno())
            if (connection := self.connection()) is not None:
                return _is_broken(connection.fileno())
        return False

    def close(self) -> None:
        if self.pipe is not None:
            os.close(self.pipe)


def _is_broken(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


_lock = threading.RLock()
_carriers: list[_Carrier] = []
_by_connection: weakref.WeakKeyDictionary[Any, _Carrier] = weakref.WeakKeyDictionary()
_is_checking = False


def _forget_all() -> None:
    global _lock, _is_checking
    for carrier in _carriers:
        carrier.close()
    _carriers.clear()
    _by_connection.clear()
    _lock, _is_checking = threading.RLock(), False


# A check briefly opens a writing end of the pipe, which a child must not inherit.
os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_forget_all
)


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def is_a_queues_thread(sender: FrameType | None) -> bool:
    """Takes the frame that called the pickler."""
    return sender is not None and _name_of(sender) == "multiprocessing.queues._feed"


def _connection_of(sender: FrameType) -> Any:
    match _name_of(sender):
        case "multiprocessing.connection.send":
            return sender.f_locals["self"]
        case "multiprocessing.queues.put":
            return sender.f_locals["self"]._writer
        case _ if is_a_queues_thread(sender):
            variables = sender.f_locals
            connection = variables["send_bytes"].__self__
            # Before Python 3.13 these are a copy, which would keep the batch for as long as the queue's thread runs.
            if isinstance(variables, dict):
                variables.clear()
            return connection
    return None


def note(offer: Offer, sender: FrameType | None) -> None:
    global _is_checking
    connection = _connection_of(sender) if sender else None
    # Offers with no known connection share a carrier.
    key = _Carrier if connection is None else connection
    with _lock:
        if (carrier := _by_connection.get(key)) is None:
            carrier = _by_connection[key] = _Carrier(
                connection, sender is not None and "queues" in _name_of(sender)
            )
            _carriers.append(carrier)
        carrier.offers.append(offer)
        if not _is_checking:
            # An interpreter that is exiting starts no thread, and its wait does the checks.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=_check_while_any_wait, name="cuarrow-offers", daemon=True).start()
                _is_checking = True


def count_waiting() -> int:
    """Forgets the offers that have been taken, and counts the rest."""
    with _lock:
        for carrier in _carriers:
            carrier.offers = _native.still_waiting(carrier.offers)
        for key, carrier in list(_by_connection.items()):
            if not carrier.offers:
                del _by_connection[key]
        finished = [carrier for carrier in _carriers if not carrier.offers]
        _carriers[:] = [carrier for carrier in _carriers if carrier.offers]
        for carrier in finished:
            carrier.close()
        return sum(len(carrier.offers) for carrier in _carriers)


def withdraw_abandoned(*, family_is_gone: bool = False) -> int:
    """Frees the batches that nobody can take, and counts them."""
    with _lock:
        count_waiting()
        offers = [
            offer
            for carrier in _carriers
            if (family_is_gone and carrier.is_private) or carrier.has_no_reader()
            for offer in carrier.offers
        ]
    return sum(map(_native.withdraw_offer, offers))


def _check_while_any_wait() -> None:
    global _is_checking
    while True:
        time.sleep(_CHECK_INTERVAL)
        withdraw_abandoned()
        with _lock:
            if count_waiting() == 0:
                _is_checking = False
                return

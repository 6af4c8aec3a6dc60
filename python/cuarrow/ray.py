"""Passing batches between Ray's actors.

Call `register()` before making the actors, and mark each method that returns batches with
`@ray.method(tensor_transport="cuarrow")`. On one node and device a batch goes by ticket, with no copy. Otherwise
it goes through the object store, and lands where `receive_on` says. Its memory is freed when Ray drops the
reference and its readers let go.

A transfer that Ray aborts, or that outlasts most of Ray's time limit for transfers, fails with an error. The
actors live on, and later transfers go ahead.
"""

import atexit
import contextlib
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.ray_constants import RDT_FETCH_FAIL_TIMEOUT_SECONDS
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from . import _native
from ._errors import error, releases_memory_on_error
from ._native import Device, ExecContext, RecordBatch, Resource, Server, Ticket

__all__ = ["receive_on", "register"]

_NAME = "CUARROW"
# Ray runs `recv_multiple_tensors` on an actor's "_ray_system" thread. Two actors that asked each other for
# bytes there would wait for ever, so they ask on Ray's other thread.
_FREE_THREAD = "_ray_system_error"
# In seconds. A transfer fails before the task that waits for it gives up, so that the task gets the real cause.
_TIME_LIMIT = 0.9 * RDT_FETCH_FAIL_TIMEOUT_SECONDS
# An actor receives one object at a time, so others queue behind a stalled one. A transfer gets only this many
# more seconds if its source has just timed out, or if Ray aborts it. Ray also aborts healthy transfers that were queued.
_GRACE = 2.0
_ABORT_CHECK_INTERVAL = 0.1

_lock = threading.Lock()
_is_registered = False
_place: tuple[ExecContext | None, Resource | None] = (None, None)
_servers: dict[Device, Server] = {}
# By Ray's id for the object that holds them.
_offered: dict[str, list[RecordBatch]] = {}
# The ids of the transfers that Ray aborted most recently.
_aborted: deque[str] = deque(maxlen=4096)
# When each worker last let a transfer time out, unless it has delivered something since.
_stalled: dict[str, float] = {}


def register() -> None:
    """Registers the transport "cuarrow". Call it in the process that will make the actors."""
    global _is_registered
    with _lock:
        if not _is_registered:
            register_tensor_transport(_NAME, ["cuda", "cpu"], _Transport, RecordBatch)
            _is_registered = True


def receive_on(*, ctx: ExecContext | None = None, out: Resource | None = None) -> None:
    """Sets where this process puts the batches that must be copied to it, which also chooses its device."""
    global _place
    _place = (ctx, out)


@dataclass
class _Offer(TensorTransportMetadata):
    node: str = ""
    worker: str = ""
    # None for the driver.
    actor: Any = None
    # For each batch, its device's UUID and its ticket.
    tickets: list[tuple[bytes, Ticket]] = field(default_factory=list)


@dataclass
class _Attempt(CommunicatorMetadata):
    """Names one transfer. An object may be sent to an actor again after an abort."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)


# Receives an object's batches, by a deadline on the monotonic clock.
_Receive = Callable[[float], list[RecordBatch]]


class _Fetch(FetchRequest):
    """Receives on a thread of its own, so that a caller can stop waiting. That thread ends soon after the time limit,
    and drops whatever nobody is waiting for any more."""

    def __init__(self, obj_id: str, source: str, attempt: _Attempt, receive: _Receive) -> None:
        super().__init__(obj_id, [])
        self._source, self._attempt, self._deadline = source, attempt, time.monotonic() + _TIME_LIMIT
        self._outcome: Future[list[RecordBatch]] = Future()

        # The thread outlasts its caller, so that every timeout is reported in the same words.
        arguments = (self._outcome, receive, self._deadline + _GRACE)
        threading.Thread(target=_run, args=arguments, name="cuarrow-ray", daemon=True).start()

    def result(self, timeout: float | None) -> list[RecordBatch]:
        start, is_aborted = time.monotonic(), False
        is_stalled = timeout is None and start < _stalled.get(self._source, -math.inf) + _TIME_LIMIT
        time_allowed = _GRACE if is_stalled else math.inf if timeout is None else timeout
        deadline = min(self._deadline, start + time_allowed)
        while wait([self._outcome], min(_ABORT_CHECK_INTERVAL, _left(deadline))).not_done:
            if not is_aborted and _is_aborted(self._attempt):
                is_aborted, deadline = True, min(deadline, time.monotonic() + _GRACE)
            if _left(deadline) == 0 and self._outcome.cancel():
                if is_stalled or deadline == self._deadline:
                    _stalled[self._source] = time.monotonic()
                waited = f"after {time.monotonic() - start:.1f} s without object {self.obj_id} from worker {self._source}"
                if is_aborted:
                    raise error("Aborted", f"Ray aborted the transfer {waited}")
                raise error("TimedOut", f"the transfer timed out {waited}")
        return self._outcome.result()


def _run(outcome: Future[list[RecordBatch]], receive: _Receive, deadline: float) -> None:
    # The outcome is cancelled if the caller has stopped waiting.
    with contextlib.suppress(InvalidStateError):
        try:
            outcome.set_result(releases_memory_on_error(receive)(deadline))
        except Exception as failure:  # noqa: BLE001
            outcome.set_exception(failure)


def _is_aborted(attempt: _Attempt) -> bool:
    with _lock:
        return attempt.id in _aborted


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _device_of(batch: RecordBatch) -> Device:
    return batch.device or _native.context_for(None, *_place).device


def _server(device: Device) -> Server:
    with _lock:
        if device not in _servers:
            context = ray.get_runtime_context()
            # Ray's own folder, since a killed actor cannot remove its socket.
            folder = os.path.join(context.get_temp_dir(), context.get_session_name(), "sockets")
            os.makedirs(folder, exist_ok=True)
            path = os.path.join(
                folder, f"cuarrow-{context.get_worker_id()[:16]}-{os.getpid()}-{len(_servers)}"
            )
            _servers[device] = Server(path, ctx=ExecContext(device))
            atexit.register(_servers[device].close)
        return _servers[device]


def _serialise(_actor: object, obj_id: str, index: int) -> bytes:
    return _native.write_ipc(_offered[obj_id][index])


class _Transport(TensorTransportManager):
    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        assert isinstance(communicator_metadata, _Attempt)
        with _lock:
            _aborted.append(communicator_metadata.id)

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return _Attempt()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Offer:
        context = ray.get_runtime_context()
        _offered[obj_id] = rdt_object
        devices = [_device_of(batch) for batch in rdt_object]
        return _Offer(
            tensor_meta=[None] * len(rdt_object),  # type: ignore[list-item]
            tensor_device="cpu" if all(device.cuda_ordinal is None for device in devices) else "cuda",
            node=context.get_node_id(),
            worker=context.get_worker_id(),
            actor=context.current_actor if context.get_actor_id() else None,
            tickets=[
                (device.uuid, _server(device).put(f"{obj_id}/{index}", rdt_object[index]))
                for index, device in enumerate(devices)
            ],
        )

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        fetch = self.fetch_multiple_tensors(obj_id, tensor_transport_metadata, communicator_metadata)
        return fetch.result(None)

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        offer, out, ctx = tensor_transport_metadata, _place[1], _native.context_for(None, *_place)
        assert isinstance(offer, _Offer) and isinstance(communicator_metadata, _Attempt)
        context = ray.get_runtime_context()
        here, label = (context.get_node_id(), ctx.device.uuid), f"ray worker {context.get_worker_id()}"

        def receive(deadline: float) -> list[RecordBatch]:
            batches: list[RecordBatch] = []
            for index, (device, ticket) in enumerate(offer.tickets):
                if (offer.node, device) == here:
                    batches += ticket.open(label=label, timeout=_left(deadline))
                elif offer.actor is None:
                    raise error("Unsupported", "a batch that the driver put stays on its node and device")
                else:
                    call = offer.actor.__ray_call__.options(concurrency_group=_FREE_THREAD)
                    data = ray.get(call.remote(_serialise, obj_id, index), timeout=_left(deadline))
                    batches += _native.read_ipc(data, ctx, out)
            _stalled.pop(offer.worker, None)
            return batches

        return _Fetch(obj_id, offer.worker, communicator_metadata, receive)

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        assert isinstance(fetch_request, _Fetch)
        return fetch_request.result(None if timeout < 0 else timeout)

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("the receiver of a one-sided transport does all the work")

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        for index, batch in enumerate(_offered.pop(obj_id, [])):
            with contextlib.suppress(LookupError):
                _server(_device_of(batch)).remove(f"{obj_id}/{index}")

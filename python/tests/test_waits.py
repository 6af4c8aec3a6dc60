"""Timeouts, Ctrl-C, signal handlers, finalizers and the interpreter's exit, around calls that wait."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from support import SAMPLE, eventually, on_host, pair, run

import cuarrow

CHANNEL = """
        import os, signal, threading
        from concurrent.futures import ThreadPoolExecutor
        batch, listener = cuarrow.record_batch({"n": pa.array([1])}), cuarrow.listen(sys.argv[1])
        receiver = ThreadPoolExecutor().submit(cuarrow.connect, listener.path)
        sender, receiver = listener.accept().reply(batch.schema), receiver.result()
"""

WAITS = {
    "accept": "listener.accept()",
    "connect": "cuarrow.connect(listener.path)",
    "patience": "cuarrow.connect(sys.argv[1] + '-', wait_for_listener=True)",
    "client": "cuarrow.Client(listener.path).list()",
    "recv": "next(receiver)",
    "record_batch": "cuarrow.record_batch(receiver)",
    "record_batches": "list(cuarrow.record_batches(receiver))",
    "send": "[sender.send(batch) for _ in range(99)]",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_while_other_threads_run(path, wait, device):
    source = f"""{CHANNEL}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {WAITS[wait]}
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(source, path, device=device) == "interrupted"


def test_a_signal_handler_may_abort_a_send_that_waits(path, device):
    source = f"""{CHANNEL}
        signal.signal(signal.SIGALRM, lambda *_: sender.abort("shutting down", timeout=1))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        for use in (lambda: [sender.send(batch) for _ in range(99)], lambda: list(receiver)):
            try:
                use()
            except cuarrow.Error as error:
                print(error)
    """
    sent, received = run(source, path, device=device).splitlines()
    assert "closed" in sent and "shutting down" in received


def test_a_finalizer_may_send_on_the_channel_whose_lease_ran_it(path, device):
    source = f"""{CHANNEL}
        import weakref
        import numpy
        class Tensor:
            def __init__(self, column):
                self.column, self.__cuda_array_interface__ = column, column.__cuda_array_interface__
        is_host = batch.device == cuarrow.Device.host()
        tensor = (numpy.from_dlpack if is_host else Tensor)(cuarrow.WritableArray("int64", 3))
        weakref.finalize(tensor, sender.send, batch)
        assert sender.send(cuarrow.record_batch({{"n": tensor}}, copy=False)).bytes_copied == 0
        del tensor
        print(len(receiver.recv()), len(receiver.recv(timeout=20)))
    """
    assert run(source, path, device=device) == "3 1"


def test_closing_ends_a_wait_from_another_thread_or_a_signal(path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: listener.close())
    for by_signal in (False, True):
        listener = cuarrow.listen(path)
        threading.Timer(
            0.1, *((os.kill, (os.getpid(), signal.SIGUSR1)) if by_signal else (listener.close,))
        ).start()
        with pytest.raises(ValueError, match="the listener is closed"):
            listener.accept(timeout=20)
        assert not path.exists()
    signal.signal(signal.SIGUSR1, previous)


def test_a_timeout_holds_while_another_thread_waits(path, out):
    (sender, receiver), batch = pair(path, out, window=1), cuarrow.record_batch(SAMPLE, out=out)
    with cuarrow.listen(path) as listener, ThreadPoolExecutor() as threads:
        for wait, release in (
            (receiver.recv, lambda: [sender.send(batch) for _ in range(2)]),
            (lambda timeout: sender.send(batch, timeout=timeout), receiver.recv),
            (listener.accept, listener.close),
        ):
            other = threads.submit(wait, timeout=60)
            for _ in range(3):
                with pytest.raises(TimeoutError):
                    wait(timeout=0.02)
            assert not other.done()
            release()
            other.exception()


def test_many_waiting_threads_starve_no_other(path, out):
    (sender, receiver), batch = pair(path, out, window=1), cuarrow.record_batch(SAMPLE, out=out)
    with ThreadPoolExecutor(12) as threads:
        takers = [threads.submit(next, cuarrow.record_batches(receiver)) for _ in range(12)]
        eventually(lambda: all(taker.running() for taker in takers))
        sender.send(batch, metadata=b"first")
        eventually(lambda: any(taker.done() for taker in takers))
        assert receiver.metadata == b"first"

        for _ in range(12):
            sender.send(batch)
        senders = [threads.submit(sender.send, batch) for _ in range(12)]
        eventually(lambda: all(waiting.running() for waiting in senders))
        sender.abort("enough", timeout=20)
        assert all("closed" in str(waiting.exception()) for waiting in senders)


@pytest.mark.parametrize("reader", ["record_batches", "record_batch", "concat", "put"])
def test_no_batch_is_lost_after_a_timeout(path, out, reader):
    sender, receiver = pair(path, out, timeout=1)
    batches, found, server = cuarrow.record_batches(receiver), [], cuarrow.Server(path, out=out)
    readers = {
        "record_batches": lambda: batches,
        "record_batch": lambda: [cuarrow.record_batch(receiver)],
        "concat": lambda: [cuarrow.compute.concat(receiver)],
        "put": lambda: server.put("t", receiver).open(),
    }

    def read():
        for batch in readers[reader]():
            found.append(on_host(batch))

    with sender:
        sender.send(cuarrow.record_batch(SAMPLE.slice(0, 1), out=out))
        with pytest.raises(TimeoutError):
            read()
        sender.send(cuarrow.record_batch(SAMPLE.slice(1), out=out))
    read()
    assert pa.concat_batches(found) == SAMPLE


def test_a_process_exits_cleanly_with_everything_open(path, device):
    source = """
        import numpy, threading, time
        server = cuarrow.Server(sys.argv[1])
        held = list(server.put("t", cuarrow.record_batch({"n": numpy.arange(9)})).open())
        capsules = held[0]["n"].__dlpack__(), held[0].__arrow_c_device_array__()
        def endless(batch):
            while True:
                time.sleep(0.001)
                yield batch
        for wait in (cuarrow.listen(sys.argv[1] + "2").accept, lambda: server.put("u", endless(held[0]))):
            threading.Thread(target=wait, daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert [run(source, path, device=device) for _ in range(3)] == ["done"] * 3

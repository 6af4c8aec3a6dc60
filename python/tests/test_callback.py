"""A resource made of Python functions."""

import ctypes
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from support import SAMPLE, STALL, eventually, on_host, run, start, values

import cuarrow
from cuarrow import col, compute
from cuarrow.testing import assert_resource_conforms


class Allocator:
    """Takes blocks from a pool, so that it works on either device."""

    def __init__(self, device, limit=None):
        self.pool, self.blocks, self.freed = cuarrow.Pool(device, limit=limit), {}, []

    def allocate(self, size, stream):
        block = cuarrow._native.Loan(size, stream, self.pool)
        self.blocks[block.address] = block
        return block.address

    def deallocate(self, address, size, stream):
        del self.blocks[address]
        self.freed.append((size, threading.get_ident()))

    def resource(self, allocate=None, deallocate=None):
        return cuarrow.Callback(allocate or self.allocate, deallocate or self.deallocate, self.pool.device)


@pytest.fixture
def allocator(device):
    return Allocator(device)


def three(out):
    return cuarrow.array(np.arange(3), out=out)


def test_results_and_temporaries_come_from_the_functions_and_go_back(allocator):
    out = allocator.resource()
    ctx = cuarrow.ExecContext(temp=out)
    batch = compute.filter(cuarrow.record_batch(SAMPLE, out=out), col("n") > 1, ctx=ctx, out=out)
    assert on_host(batch) == SAMPLE.slice(2) and batch["n"].buffers()[1].address in allocator.blocks
    del batch
    eventually(lambda: not allocator.blocks)
    assert out.report().live_count == 0


def test_a_callback_conforms(device):
    assert_resource_conforms(lambda: Allocator(device).resource())


def test_a_callback_over_the_c_library_conforms():
    libc = ctypes.CDLL(None)
    libc.memalign.restype, libc.memalign.argtypes = ctypes.c_void_p, [ctypes.c_size_t] * 2
    libc.free.argtypes = [ctypes.c_void_p]
    assert_resource_conforms(
        lambda: cuarrow.Callback(
            lambda size, _: libc.memalign(256, size),
            lambda address, *_: libc.free(address),
            cuarrow.Device.host(),
        )
    )


def test_a_callback_over_cupy_conforms(cuda, cupy):
    runtime = cupy.cuda.runtime
    assert_resource_conforms(
        lambda: cuarrow.Callback(
            lambda size, _: runtime.malloc(size), lambda address, *_: runtime.free(address), cuda
        )
    )


def test_the_suite_names_the_promise_that_a_callback_breaks(device):
    with pytest.raises(AssertionError, match="Callback on .* does not conform: freed memory is used again"):
        assert_resource_conforms(lambda: Allocator(device, "64MiB").resource(deallocate=lambda *_: None))


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (None, MemoryError, "24 B from Callback.*returned no memory"),
        (0, MemoryError, "returned no memory"),
        (MemoryError("full\n\x1b"), MemoryError, r"from Callback.*raised MemoryError: full\\n\\u\{1b\}"),
        (KeyError("mine"), KeyError, "mine"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
        ("0x100", ValueError, "type str that is not an address"),
        (-256, ValueError, "not an address"),
        ((1 << 64) - 1, ValueError, "not an address"),
    ],
    ids=ascii,
)
def test_a_failed_allocation_is_an_error_and_the_next_one_works(answer, kind, words, allocator):
    answers = [answer]

    def allocate(size, stream):
        if not answers:
            return allocator.allocate(size, stream)
        if isinstance(answers[0], BaseException):
            raise answers.pop().with_traceback(None)
        return answers.pop()

    out = allocator.resource(allocate)
    with pytest.raises(kind, match=words):
        three(out)
    assert values(three(out)) == [0, 1, 2]


def test_a_deallocate_that_calls_cuarrow_does_not_take_the_callers_exception(allocator):
    def allocate(size, stream):
        return 1 // 0 if allocator.blocks else allocator.allocate(size, stream)

    def deallocate(address, size, stream):
        stream.synchronize()
        allocator.deallocate(address, size, stream)

    with pytest.raises(ZeroDivisionError):
        cuarrow.record_batch(SAMPLE, out=allocator.resource(allocate, deallocate))
    eventually(lambda: len(allocator.freed) == 1)


def test_a_misaligned_block_is_refused_and_given_back(allocator):
    out = allocator.resource(
        lambda size, stream: allocator.allocate(size + 8, stream) + 8,
        lambda address, size, stream: allocator.deallocate(address - 8, size, stream),
    )
    with pytest.raises(ValueError, match="not aligned: return a multiple of 256"):
        three(out)
    eventually(lambda: allocator.freed and not allocator.blocks)


def test_a_block_that_is_in_use_is_refused_and_not_given_back(allocator):
    out = allocator.resource(
        lambda size, stream: next(iter(allocator.blocks), 0) or allocator.allocate(size, stream)
    )
    first = three(out)
    with pytest.raises(ValueError, match="overlap the 24 bytes in use"):
        cuarrow.array(np.arange(7, 10), out=out)
    assert (values(first), allocator.freed) == ([0, 1, 2], [])


def test_host_memory_is_refused_for_a_gpu(cuda):
    memory = np.zeros(512, np.uint8)
    out = cuarrow.Callback(lambda *_: (memory.ctypes.data + 255) // 256 * 256, lambda *_: None, cuda)
    with pytest.raises(ValueError, match="is not CUDA memory"):
        three(out)


def test_an_exception_from_deallocate_is_unraisable(allocator, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    three(allocator.resource(deallocate=lambda *_: 1 // 0))
    eventually(lambda: seen == [ZeroDivisionError])


def test_a_free_while_an_exception_passes_keeps_the_exception(allocator):
    out = allocator.resource()
    with pytest.raises(ZeroDivisionError):
        len([three(out), 1 // 0])
    eventually(lambda: len(allocator.freed) == 1)


def test_a_block_goes_back_after_its_stream_and_a_full_allocator_waits_for_it(cuda, torch):
    allocator, ctx = Allocator(cuda), cuarrow.ExecContext(cuda)
    out = allocator.resource(
        lambda size, stream: None if allocator.blocks else allocator.allocate(size, stream)
    )
    column = cuarrow.array(np.arange(3), ctx=ctx, out=out)
    with torch.cuda.stream(torch.cuda.ExternalStream(ctx.stream.raw)):
        torch.cuda._sleep(20 * STALL)
    del column
    assert not allocator.freed
    second = three(out)
    [(size, thread)] = allocator.freed
    assert (size, values(second)) == (24, [0, 1, 2]) and thread != threading.get_ident()


def test_an_exception_on_a_thread_of_cuarrows_is_passed_on_as_text(allocator):
    caller = threading.get_ident()

    def allocate(size, stream):
        if threading.get_ident() != caller:
            raise KeyError("another thread")
        return allocator.allocate(size, stream)

    with pytest.raises(AssertionError, match="threads may share.*allocate raised KeyError: 'another thread'"):
        assert_resource_conforms(lambda: allocator.resource(allocate))


@pytest.mark.parametrize("hold", [three, cuarrow.Statistics, lambda out: cuarrow.ExecContext(temp=out).temp])
def test_a_cycle_is_collected_only_when_nothing_else_can_call_the_functions(hold, device):
    allocator = Allocator(device)
    allocator.out = allocator.resource()
    holder, reference = hold(allocator.out), weakref.ref(allocator)
    del allocator
    gc.collect()
    assert values(three(reference().out)) == [0, 1, 2]
    del holder

    def is_collected():
        gc.collect()
        return reference() is None

    eventually(is_collected)


def test_python_exits_cleanly_while_threads_are_in_the_functions(device):
    source = """
        import threading, time
        pool, blocks, started = cuarrow.Pool(), {}, threading.Semaphore(0)
        def allocate(size, stream):
            time.sleep(0.001)
            block = cuarrow._native.Loan(size, stream, pool)
            blocks[block.address] = block
            return block.address
        def deallocate(address, size, stream):
            time.sleep(0.001)
            del blocks[address]
            started.release()
        out = cuarrow.Callback(allocate, deallocate)
        kept = cuarrow.WritableArray("int8", 8, out=out)
        def churn():
            while True:
                cuarrow.WritableArray("int8", 8, out=out)
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        for _ in range(20):
            started.acquire()
    """
    with start(source, device=device, stderr=subprocess.STDOUT) as process:
        assert (process.communicate(timeout=120)[0], process.returncode) == ("", 0)


def test_pytorchs_allocator_refuses_a_callback_and_says_why(cuda, torch):
    source = """
        import logging, torch
        logging.basicConfig(stream=sys.stdout)
        cuarrow.use_for_torch(cuarrow.Callback(lambda *_: print("called"), print))
        try:
            torch.zeros(8, device="cuda")
        except torch.OutOfMemoryError:
            print("refused")
    """
    printed = run(source, device=cuda)
    assert "cannot run inside PyTorch's allocator" in printed and printed.endswith("refused")
    assert "called" not in printed

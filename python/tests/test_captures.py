"""PyTorch and CuPy capture CUDA graphs while cuarrow is at work. The memory crate's tests have each resource."""

import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import eventually, start, values

import cuarrow
from cuarrow import col, compute


@pytest.fixture
def out(cuda):
    return cuarrow.Statistics(cuarrow.Pool(cuda))


@contextlib.contextmanager
def capturing(cupy, stream):
    """Captures in the global mode, as PyTorch does. The graph must still work afterwards."""
    with stream:
        count = cupy.zeros(1, "i8")
        count += 1
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            count += 1
            yield
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        assert count.tolist() == [2]


@pytest.mark.parametrize("thread", ["capturing", "other"])
@pytest.mark.parametrize("non_blocking", [True, False])
def test_no_call_ends_a_capture(out, cupy, path, thread, non_blocking):
    device, side, large = out.device, cupy.cuda.Stream(non_blocking=True), np.arange(8 << 20)

    def work():
        ctx = cuarrow.ExecContext(device)
        batch = cuarrow.record_batch({"a": large}, ctx=ctx, out=out)
        # A literal of a new type makes a new kernel, which is loaded during the capture.
        mask = compute.evaluate(
            col("a").cast("int32" if non_blocking else "uint32") < 3, batch, ctx=ctx, out=out
        )
        with cuarrow.Server(path, out=out) as server:
            [received] = server.put("t", compute.filter(batch, mask, ctx=ctx, out=out)).open(timeout=20)
        for resource in (cuarrow.Pool(device), cuarrow.Direct(device)):
            assert values(received["a"].ensure_on(ctx=ctx, out=resource)) == [0, 1, 2]
        assert (np.from_dlpack(batch["a"], device="cpu") == large).all()
        assert batch["a"].__dlpack__(stream=side.ptr) and batch["a"].__cuda_array_interface__
        assert batch.__arrow_c_device_array__()
        ctx.synchronize()

    with capturing(cupy, cupy.cuda.Stream(non_blocking=non_blocking)), ThreadPoolExecutor() as threads:
        work() if thread == "capturing" else threads.submit(work).result()
    eventually(lambda: out.usage().current_bytes == 0)


@pytest.mark.parametrize("non_blocking", [True, False])
@pytest.mark.parametrize("reader", ["default stream", "captured stream"])
def test_a_reader_in_another_process_may_let_go_during_a_capture(out, cupy, path, non_blocking, reader):
    stream = cupy.cuda.Stream(non_blocking=non_blocking)
    source = """
        held = list(cuarrow.Ticket(sys.argv[1]).open(timeout=20))
        print("held")
        sys.stdin.read()
    """
    with cuarrow.Server(path, out=out) as server:
        batch = cuarrow.record_batch({"a": np.arange(4096)}, out=out)
        if reader == "default stream":
            cupy.from_dlpack(batch["a"], copy=False)
        else:
            batch["a"].use_on(cuarrow.Stream.from_raw(stream.ptr, stream, out.device))
        with start(source, server.put("t", batch), device=out.device, stdin=subprocess.PIPE) as process:
            assert process.stdout.readline() == "held\n"
            server.remove("t")
            del batch
            with capturing(cupy, stream):
                assert out.usage().current_bytes > 0
                process.communicate(timeout=20)
                eventually(lambda: server.status().leased_bytes == 0)
                time.sleep(0.05)
        eventually(lambda: out.usage().current_bytes == 0)


def test_a_table_is_served_while_the_stream_that_wrote_it_is_captured(out, cupy, path):
    stream = cupy.cuda.Stream(non_blocking=True)
    ctx = cuarrow.ExecContext(stream=cuarrow.Stream.from_raw(stream.ptr, stream, out.device))
    with cuarrow.Server(path, out=out) as server:
        ticket = server.put("t", cuarrow.record_batch({"a": np.arange(3)}, ctx=ctx, out=out))
        with capturing(cupy, stream):
            [batch] = ticket.open(timeout=20)
            assert values(batch["a"]) == [0, 1, 2]


def test_using_the_captured_stream_is_an_error_that_leaves_the_capture_whole(out, torch, cupy):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    ctx = cuarrow.ExecContext(stream=cuarrow.Stream.from_raw(stream.cuda_stream, stream, out.device))
    tensor, array = torch.zeros(4, device="cuda"), cupy.zeros(4)
    column, writable = (
        cuarrow.array(np.arange(4), ctx=ctx, out=out),
        cuarrow.WritableArray("int8", 1, out=out),
    )
    calls = [
        ctx.synchronize,
        lambda: column.to_host(ctx=ctx),
        lambda: compute.sum(column, ctx=ctx, out=out),
        lambda: cuarrow.array(np.arange(4), ctx=ctx, out=out),
        lambda: cuarrow.array(tensor, out=out),
        lambda: cuarrow.array(array, out=out),
        lambda: torch.from_dlpack(column, copy=False),
        lambda: torch.from_dlpack(writable),
    ]
    with torch.cuda.graph(graph, stream=stream), cupy.cuda.Stream.from_external(stream):
        tensor += 1
        for call in calls:
            with pytest.raises(cuarrow.Error, match="being captured into a CUDA graph") as raised:
                call()
            assert raised.value.kind == "Capturing"
        # On another thread, PyTorch's current stream is not the captured one.
        with ThreadPoolExecutor() as threads:
            assert threads.submit(cuarrow.array, tensor, ctx=ctx).exception().kind == "Capturing"
    graph.replay()
    assert tensor.tolist() == [1] * 4 and values(compute.sum(column, ctx=ctx, out=out)) == [6]


def test_a_graph_reads_a_column_that_was_exported_before_the_capture(out, torch):
    graph, column = torch.cuda.CUDAGraph(), cuarrow.array(np.arange(4), out=out)
    tensor, dropped = (
        torch.from_dlpack(each, copy=False) for each in (column, cuarrow.array(np.arange(9), out=out))
    )
    with torch.cuda.graph(graph):
        total = tensor.sum()
        del column, dropped
    graph.replay()
    assert int(total) == 6
    eventually(lambda: out.usage().current_bytes == 4 * 8)

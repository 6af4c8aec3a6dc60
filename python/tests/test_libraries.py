"""Tensors of PyTorch, CuPy, JAX and Numba, on a GPU."""

import ctypes
import gc
import inspect
import itertools
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, STALL, eventually, run, values

import cuarrow
from cuarrow import compute
from cuarrow.testing import assert_resource_contract


@pytest.fixture
def out(cuda):
    return cuarrow.Statistics(cuarrow.Pool(cuda))


class InterfaceOf:
    def __init__(self, tensor, is_writable=False):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__
        # PyTorch refuses read-only memory.
        if is_writable:
            self.__cuda_array_interface__["data"] = (address(tensor), False)


def address(column):
    return column.__cuda_array_interface__["data"][0]


def test_each_library_reads_rusts_flights_where_they_lie(serve_flights, cuda, torch, cupy, numba):
    @numba.jit
    def add_up(given, total):
        if numba.grid(1) < len(given):
            numba.atomic.add(total, 0, given[numba.grid(1)])

    client, totals = serve_flights(cuda), np.zeros(3, np.int64)
    for batch in client.read(FLIGHTS.stem):
        column, total = batch["distance"], numba.to_device(np.zeros(1, np.int64))
        tensor, array = torch.from_dlpack(column, copy=False), cupy.from_dlpack(column, copy=False)
        assert tensor.data_ptr() == array.data.ptr == address(column) != torch.from_dlpack(column).data_ptr()
        add_up.forall(len(column))(column, total)
        totals += [int(tensor.sum()), int(array.sum()), total.copy_to_host()[0]]
    assert set(totals) == {pc.sum(pq.read_table(FLIGHTS)["distance"]).as_py()}
    del batch, column, tensor, array
    eventually(lambda: gc.collect() >= 0 and client.status().leased_bytes == 0)


def test_numba_reads_two_received_columns_with_no_copy(out, numba, path):
    @numba.jit
    def add(first, second, result):
        result[numba.grid(1)] = first[numba.grid(1)] + second[numba.grid(1)]

    with cuarrow.Server(path, out=out) as server:
        [batch] = server.put(
            "t", cuarrow.record_batch({"a": np.ones(32), "b": np.full(32, 2.0)}, out=out)
        ).open()

    def operation(ctx, out):
        result = cuarrow.WritableArray("float64", 32, ctx=ctx, out=out)
        add[1, 32](batch["a"], batch["b"], result)
        return result.freeze()

    assert values(operation(None, out)) == [3] * 32
    # A copy would be a buffer on another resource.
    assert_resource_contract(operation, out.device)


def test_writing_to_a_tensor_never_changes_a_column(out, torch, cupy):
    for library, tensor in ((torch, torch.ones(9, device="cuda")), (cupy, cupy.ones(9))):
        columns = [
            cuarrow.array(tensor),
            cuarrow.array(InterfaceOf(tensor)),
            cuarrow.record_batch({"t": tensor})["t"],
        ]
        for written in (tensor, *map(library.from_dlpack, columns)):
            written += 1
            assert written.tolist() == [2] * 9
        assert [values(column) for column in columns] == [[1] * 9] * 3
        assert columns[0].__cuda_array_interface__["data"][1] is True
    scratch = cupy.from_dlpack(cuarrow.WritableArray("int64", 2, out=out))
    column = cuarrow.array(scratch, out=out)
    scratch += 1
    assert values(column) == [0, 0]


def test_a_tensor_goes_to_rust(serve_flights, cuda, torch):
    client, tensor = serve_flights(cuda), torch.arange(12, device="cuda").reshape(4, 3)
    batch = cuarrow.record_batch({"t": tensor[1:], "mask": tensor[1:, 0] > 3}, copy=False)
    assert address(batch["t"]) == tensor[1:].data_ptr()
    [back] = client.put("t", batch).open()
    assert values(compute.filter(back["t"], back["mask"])) == tensor[2:].tolist()


@pytest.mark.parametrize("order", [*itertools.permutations(["column", "tensor", "ctx", "out"])])
def test_owners_go_in_any_order_while_pytorch_still_reads(cuda, torch, order):
    pool, side = cuarrow.Pool(cuda), torch.cuda.Stream()
    held = {"ctx": cuarrow.ExecContext(cuda), "out": cuarrow.Statistics(pool)}
    held["column"] = cuarrow.array(np.full(4096, 7), ctx=held["ctx"], out=held["out"])
    with torch.cuda.stream(side):
        held["tensor"] = torch.from_dlpack(held["column"], copy=False)
        held["tensor"].sum()
        torch.cuda._sleep(STALL)
        total = held["tensor"].sum()
    for name in order:
        del held[name]
    assert pool.report().live_bytes == 0
    cuarrow.WritableArray("int64", 4096, out=pool).freeze().to_host()
    side.synchronize()
    assert int(total) == 7 * 4096


def test_a_tensor_is_waited_for_and_kept_while_it_is_read(out, torch):
    before, side = torch.cuda.memory_allocated(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(STALL)
        total = compute.sum(cuarrow.array(torch.full((4096,), 7, device="cuda"), copy=False), out=out)
        torch.zeros(4096, dtype=torch.int64, device="cuda")
    assert values(total) == [7 * 4096]
    eventually(lambda: torch.cuda.memory_allocated() == before)


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_a_tensor_that_was_copied_may_be_written_at_once(out, torch, dtype):
    ctx, tensor = cuarrow.ExecContext(out.device), torch.ones(64, dtype=getattr(torch, dtype), device="cuda")
    # The first call compiles, which would outlast the stall.
    cuarrow.array(tensor, ctx=ctx, out=out)
    with torch.cuda.stream(torch.cuda.ExternalStream(ctx.stream.raw)):
        torch.cuda._sleep(STALL)
    column = cuarrow.array(tensor, ctx=ctx, out=out)
    tensor.zero_()
    assert values(column) == [1] * 64


@pytest.mark.parametrize("how", ["dlpack", "use_on"])
def test_a_lease_lasts_while_pytorch_still_reads(out, torch, path, how):
    side = torch.cuda.Stream()
    with cuarrow.Server(path, out=out) as server, torch.cuda.stream(side):
        [batch] = server.put("t", cuarrow.record_batch({"a": np.full(4096, 7)}, out=out)).open()
        if how == "use_on":
            batch["a"].use_on(cuarrow.Stream.from_raw(side.cuda_stream, side, out.device))
            tensor = torch.as_tensor(InterfaceOf(batch["a"].slice(0), is_writable=True), device="cuda")
        else:
            tensor = torch.from_dlpack(batch["a"], copy=False)
        tensor.sum()
        torch.cuda._sleep(10 * STALL)
        total = tensor.sum()
        del batch, tensor
        time.sleep(0.05)
        assert server.status().leased_bytes > 0 or side.query()
        eventually(lambda: server.status().leased_bytes == 0)
        assert side.query() and int(total) == 7 * 4096


def test_a_contexts_stream_may_go_before_the_tensors_made_on_it(cuda, torch):
    source = f"""
        import torch
        pool = cuarrow.Pool()
        cuarrow.use_for_torch(pool)
        for _ in range(3):
            ctx, side = cuarrow.ExecContext(), torch.cuda.Stream()
            with torch.cuda.stream(torch.cuda.ExternalStream(ctx.stream.raw)):
                tensor = torch.from_dlpack(cuarrow.array(pa.array([3, 4]), ctx=ctx, out=pool)) + 1
                side.wait_stream(torch.cuda.current_stream())
            tensor.record_stream(side)
            with torch.cuda.stream(side):
                tensor.sum()
                torch.cuda._sleep({STALL})
                total = tensor.sum()
            del tensor
            zeros = [cuarrow.WritableArray("int64", 2, ctx=ctx, out=pool) for _ in range(8)]
            del ctx, zeros
            pool.trim()
            side.synchronize()
            print(int(total))
    """
    assert run(source, device=cuda).split() == ["9"] * 3


def test_cupys_stream_may_go_before_its_array(out, cupy):
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.from_dlpack(cuarrow.array(np.arange(100), out=out), copy=False)
        assert int(array.sum()) == 4950
    gc.collect()
    del array
    assert out.usage().current_bytes == 0


def test_the_cuda_array_interface_goes_both_ways(out, torch, cupy, numba):
    cube = np.arange(24, dtype="f4").reshape(4, 3, 2)
    for tensor in (cupy.asarray(cube), torch.from_numpy(cube).cuda(), numba.to_device(cube)):
        column = cuarrow.array(InterfaceOf(tensor), copy=False)
        assert address(column) == address(tensor)
        np.testing.assert_array_equal(cupy.asarray(InterfaceOf(column.slice(1))).get(), cube[1:], strict=True)
    lying = InterfaceOf(tensor)
    lying.__cuda_array_interface__ = {**lying.__cuda_array_interface__, "data": (cube.ctypes.data, False)}
    with pytest.raises(ValueError, match="not CUDA memory"):
        cuarrow.array(lying)


def test_an_operation_in_numba_keeps_the_contract(out, numba):
    column = cuarrow.array(np.arange(1000.0), out=out)

    @numba.jit
    def square(given, result):
        if numba.grid(1) < len(given):
            result[numba.grid(1)] = given[numba.grid(1)] ** 2

    def operation(ctx, out):
        result = cuarrow.WritableArray("float64", len(column), ctx=ctx, out=out)
        column.use_on(ctx.stream)
        square.forall(len(column), stream=numba.external_stream(ctx.stream.raw))(column, result)
        return result.freeze()

    assert values(operation(cuarrow.ExecContext(out.device), out)) == [n * n for n in range(1000)]
    assert assert_resource_contract(operation, out.device).out.current_bytes == 8000


def test_ctrl_c_ends_a_wait_for_the_gpu(cuda, torch):
    source = f"""
        import os, signal, threading, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tensor = torch.ones(9, device="cuda")
        torch.cuda._sleep(40 * {STALL})
        column = cuarrow.array(tensor, copy=False)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            column.to_host()
        except KeyboardInterrupt:
            print(torch.cuda.current_stream().query())
    """
    assert run(source, device=cuda) == "False"


def stalled_column(torch, out):
    """A column of 7s whose write is held up for a second, and the stream that will write it."""
    ctx = cuarrow.ExecContext(out.device)
    writable, stream = (
        cuarrow.WritableArray("int64", 64, ctx=ctx, out=out),
        torch.cuda.ExternalStream(ctx.stream.raw),
    )
    with torch.cuda.stream(stream):
        tensor = torch.from_dlpack(writable).fill_(1)
        torch.cuda._sleep(20 * STALL)
        tensor.fill_(7)
    return writable, writable.freeze(), stream


def test_a_consumer_that_names_no_stream_makes_nothing_wait(out, torch):
    _, column, writer = stalled_column(torch, out)
    fresh = cuarrow.WritableArray(
        "int64", 1, ctx=cuarrow.ExecContext(stream=cuarrow.Stream.from_raw(writer.cuda_stream, None))
    )
    shared, _ = column.__dlpack__(stream=-1), fresh.__dlpack__(stream=-1)
    assert torch.cuda.default_stream().query() and not writer.query()
    assert torch.from_dlpack(shared).data_ptr() == address(column)


def test_a_copy_for_a_consumer_that_names_no_stream_is_complete(out, torch):
    _, column, _ = stalled_column(torch, out)
    assert torch.from_dlpack(column.__dlpack__(stream=-1, copy=True)).tolist() == [7] * 64


def test_a_numba_kernel_waits_for_its_arguments_write(out, torch, numba):
    @numba.jit
    def copy(given, result):
        result[numba.grid(1)] = given[numba.grid(1)]

    result = numba.device_array(64, np.int64)
    copy[1, 64](cuarrow.array(np.zeros(64, np.int64), out=out), result)
    copy[1, 64](stalled_column(torch, out)[1], result)
    assert result.copy_to_host().tolist() == [7] * 64


def test_freezing_follows_a_writer_that_named_no_stream(out, torch):
    ctx = cuarrow.ExecContext(out.device)
    writable = cuarrow.WritableArray("int64", 64, ctx=ctx, out=out)
    ctx.synchronize()
    tensor = torch.from_dlpack(writable.__dlpack__(stream=-1)).fill_(1)
    torch.cuda._sleep(4 * STALL)
    tensor.fill_(7)
    assert values(writable.freeze()) == [7] * 64


def test_dl_device_copies_between_the_cpu_and_the_gpu(out, torch):
    cube = np.arange(24, dtype="f4").reshape(4, 3, 2)
    on_gpu, on_cpu = (
        cuarrow.array(cube, out=out).slice(1) for out in (out, cuarrow.Pool(cuarrow.Device.host()))
    )
    down, up = np.from_dlpack(on_gpu, device="cpu"), torch.from_dlpack(on_cpu.__dlpack__(dl_device=(2, 0)))
    assert up.is_cuda and down.tolist() == up.tolist() == cube[1:].tolist()
    down += 1
    assert torch.from_dlpack(on_gpu, device="cpu").tolist() == cube[1:].tolist()
    assert np.from_dlpack(on_gpu.slice(3), device="cpu").shape == (0, 3, 2)
    assert np.from_dlpack(stalled_column(torch, out)[1], device="cpu").tolist() == [7] * 64
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(on_gpu, device="cpu", copy=False)
    with pytest.raises(BufferError, match="would not fill it"):
        np.from_dlpack(cuarrow.WritableArray("int8", 1, out=out), device="cpu")


@pytest.mark.parametrize("data", [[1, None], ["a"], [True], [[1], [2, 3]]])
def test_a_column_that_is_no_tensor_has_no_cuda_array_interface(out, cupy, data):
    column = cuarrow.array(pa.array(data), out=out)
    assert not hasattr(column, "__cuda_array_interface__")
    assert "to_host" in dict(inspect.getmembers(column))
    with pytest.raises(AttributeError, match="a tensor cannot hold|into bits"):
        _ = column.__cuda_array_interface__
    with pytest.raises(TypeError, match="a tensor cannot hold|into bits"):
        cupy.asarray(column)


def test_a_frozen_writable_array_has_no_cuda_array_interface(out):
    writable = cuarrow.WritableArray("int8", 1, out=out)
    assert hasattr(writable, "__cuda_array_interface__")
    writable.freeze()
    assert not hasattr(writable, "__cuda_array_interface__")


@pytest.mark.parametrize("copy", [True, False])
def test_a_lazily_negated_tensor_gives_its_true_values(out, torch, copy):
    imaginary = torch.tensor([5 + 7j], device="cuda").conj().imag
    negated = torch._neg_view(torch.tensor([1.5, 2.5], device="cuda"))
    assert imaginary.is_neg() and negated.is_neg()
    assert [values(cuarrow.array(each, copy=copy, out=out)) for each in (imaginary, negated)] == [
        [-7],
        [-1.5, -2.5],
    ]


def test_jax_reads_a_slice_at_any_offset(cuda):
    pytest.importorskip("jax")
    source = """
        import jax, jax.numpy as jnp, numpy as np
        for dtype in ("i1", "f2", "f4"):
            column = cuarrow.array(np.arange(64, dtype=dtype))
            for offset in range(17):
                for copy in (None, False):
                    assert int(jnp.from_dlpack(column.slice(offset, 3), copy=copy).sum()) == 3 * offset + 3
        assert pa.array(cuarrow.array(jnp.arange(9)[3:]).to_host()).to_pylist() == [3, 4, 5, 6, 7, 8]
        wide = cuarrow.array(np.array([1 << 40]))
        print(jnp.from_dlpack(wide).dtype)
        jax.config.update("jax_enable_x64", True)
        print(jnp.from_dlpack(wide)[0])
    """
    printed = run(source, device=cuda, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert printed.split() == ["int32", str(1 << 40)]


def new_handle(create, *arguments):
    handle = ctypes.c_void_p()
    assert create(ctypes.byref(handle), *arguments) == 0
    return handle


def test_a_green_contexts_stream_is_as_good_as_any(out, torch):
    driver, (whole, part) = ctypes.CDLL("libcuda.so.1"), (ctypes.create_string_buffer(4096) for _ in range(2))
    _, column, _ = stalled_column(torch, out)
    assert driver.cuDeviceGetDevResource(0, whole, 1) == 0
    assert driver.cuDevSmResourceSplitByCount(part, ctypes.byref(ctypes.c_uint(1)), whole, None, 0, 16) == 0
    green = new_handle(driver.cuGreenCtxCreate, new_handle(driver.cuDevResourceGenerateDesc, part, 1), 0, 1)
    raw = new_handle(driver.cuGreenCtxStreamCreate, green, 1, 0).value
    with torch.cuda.stream(torch.cuda.ExternalStream(raw)):
        assert int(torch.from_dlpack(column, copy=False).sum()) == 7 * 64
    stream, graph, count = (
        torch.cuda.ExternalStream(raw),
        torch.cuda.CUDAGraph(),
        torch.zeros(1, device="cuda"),
    )
    with torch.cuda.graph(graph, stream=stream), pytest.raises(cuarrow.Error, match="being captured"):
        count += 1
        torch.from_dlpack(column, copy=False)
    ctx = cuarrow.ExecContext(stream=cuarrow.Stream.from_raw(raw, None, out.device))
    assert values(compute.sum(column, ctx=ctx, out=out)) == [7 * 64]


def test_a_stream_of_an_unrelated_context_is_refused(cuda):
    source = """
        import ctypes
        device, driver = cuarrow.Device(), ctypes.CDLL("libcuda.so.1")
        context, stream = ctypes.c_void_p(), ctypes.c_void_p()
        assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
        try:
            cuarrow.Stream.from_raw(stream.value, None)
        except cuarrow.Error as error:
            print(error.kind)
    """
    assert run(source, device=cuda) == "DeviceMismatch"

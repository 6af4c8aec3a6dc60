"""String and nullable columns, read and built by kernels of CuPy and Numba on a GPU."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import STALL, values

import cuarrow
from cuarrow import Array, WritableArray, compute
from cuarrow.testing import assert_resource_contract

WORDS = pa.array(["a", None, "", "More than twelve bytes", "é"] * 40)
NUMBERS = pa.array([7, None, -3, 0, 12] * 40)

SOURCE = r"""
typedef unsigned char u8;

extern "C" __global__ void upper(const u8* bits, const int* offsets, const u8* text, int first, int rows,
                                 unsigned* new_bits, int* new_offsets, u8* new_text) {
    int row = blockIdx.x * blockDim.x + threadIdx.x, at = first + row;
    if (row >= rows) return;
    if (bits[at / 8] >> at % 8 & 1) atomicOr(new_bits + row / 32, 1u << row % 32);
    new_offsets[row + 1] = offsets[at + 1] - offsets[first];
    for (int i = offsets[at]; i < offsets[at + 1]; i++)
        new_text[i - offsets[first]] = text[i] >= 'a' && text[i] <= 'z' ? text[i] - 32 : text[i];
}

extern "C" __global__ void double_positives(const u8* bits, const long long* given, int first, int rows,
                                            unsigned* new_bits, long long* result) {
    int row = blockIdx.x * blockDim.x + threadIdx.x, at = first + row;
    if (row >= rows || !(bits[at / 8] >> at % 8 & 1) || given[at] <= 0) return;
    atomicOr(new_bits + row / 32, 1u << row % 32);
    result[row] = 2 * given[at];
}
"""


@pytest.fixture
def out(cuda):
    return cuarrow.Statistics(cuarrow.Pool(cuda))


def numba_kernels(cuda):
    """The kernels of SOURCE."""

    @cuda.jit
    def upper(bits, offsets, text, first, rows, new_bits, new_offsets, new_text):
        row = cuda.grid(1)
        at = first + row
        if row < rows:
            if bits[at // 8] >> at % 8 & 1:
                cuda.atomic.or_(new_bits, row // 32, np.uint32(1 << row % 32))
            new_offsets[row + 1] = offsets[at + 1] - offsets[first]
            for i in range(offsets[at], offsets[at + 1]):
                new_text[i - offsets[first]] = np.uint8(
                    text[i] & 0xDF if 97 <= text[i] <= 122 else text[i] & 0xFF
                )

    @cuda.jit
    def double_positives(bits, given, first, rows, new_bits, result):
        row = cuda.grid(1)
        at = first + row
        if row < rows and bits[at // 8] >> at % 8 & 1 and given[at] > 0:
            cuda.atomic.or_(new_bits, row // 32, np.uint32(1 << row % 32))
            result[row] = 2 * given[at]

    return {"upper": upper, "double_positives": double_positives}


@pytest.fixture(params=["cupy", "numba"])
def launch(request):
    """Runs a kernel on a context's stream, with one block of 256 threads."""
    library = request.getfixturevalue(request.param)
    if request.param == "numba":
        kernels = numba_kernels(library)
        return lambda name, ctx, *arguments: kernels[name][1, 256, library.external_stream(ctx.stream.raw)](
            *arguments
        )

    def launch_with_cupy(name, ctx, *arguments):
        with library.cuda.ExternalStream(ctx.stream.raw):
            arguments = [
                np.int32(each) if isinstance(each, int) else library.from_dlpack(each, copy=False)
                for each in arguments
            ]
            library.RawKernel(SOURCE, name)((1,), (256,), tuple(arguments))

    return launch_with_cupy


def test_a_kernel_reads_and_builds_a_string_column(out, launch):
    words = cuarrow.array(WORDS, out=out).slice(3)

    def upper(ctx, out):
        (bits, offsets, text), rows = words.buffers(), len(words)
        sizes = {"uint32": (rows + 31) // 32, "int32": rows + 1, "uint8": text.size}
        buffers = [WritableArray(type, size, ctx=ctx, out=out) for type, size in sizes.items()]
        words.use_on(ctx.stream)
        launch("upper", ctx, bits, offsets.view("int32"), text, words.offset, rows, *buffers)
        return Array.from_buffers(pa.string(), rows, buffers)

    result = upper(cuarrow.ExecContext(out.device), out)
    compute.validate(result)
    assert pa.array(result.to_host()) == pc.ascii_upper(WORDS[3:])
    assert assert_resource_contract(upper, out.device).out.current_count == 3


def test_a_kernel_reads_and_builds_a_nullable_column(out, launch):
    numbers = cuarrow.array(NUMBERS, out=out).slice(3)

    def double_positives(ctx, out):
        (bits, given), rows = numbers.buffers(), len(numbers)
        sizes = {"uint32": (rows + 31) // 32, "int64": rows}
        buffers = [WritableArray(type, size, ctx=ctx, out=out) for type, size in sizes.items()]
        numbers.use_on(ctx.stream)
        launch("double_positives", ctx, bits, given.view("int64"), numbers.offset, rows, *buffers)
        return Array.from_buffers("int64", rows, buffers)

    expected = [2 * number if number and number > 0 else None for number in NUMBERS[3:].to_pylist()]
    result = double_positives(cuarrow.ExecContext(out.device), out)
    assert values(result) == expected and compute.null_count(result) == expected.count(None)
    assert assert_resource_contract(double_positives, out.device).out.current_count == 2


def test_other_libraries_memory_becomes_buffers_and_back_with_no_copy(out, cupy, numba):
    offsets, text = cupy.asarray([0, 1, 1, 3], "i4"), numba.to_device(np.frombuffer(b"abc", "u1").copy())
    made = Array.from_buffers(pa.string(), 3, [offsets[1:] > offsets[:-1], offsets, text], out=out)
    assert values(made) == ["a", None, "bc"] and out.usage().current_count == 1
    for buffer, given in zip(made.buffers()[1:], (offsets, text), strict=True):
        address = given.__cuda_array_interface__["data"][0]
        assert buffer.__cuda_array_interface__["data"] == (address, True)
        assert cupy.asarray(buffer).data.ptr == cupy.from_dlpack(buffer, copy=False).data.ptr == address


def test_a_buffers_reader_waits_for_its_writer(out, cupy):
    stall = cupy.RawKernel(
        'extern "C" __global__ void stall(long long n) { for (auto t = clock64(); clock64() - t < n;); }',
        "stall",
    )
    ctx = cuarrow.ExecContext(out.device)
    writable = WritableArray("uint8", 64, ctx=ctx, out=out)
    with cupy.cuda.ExternalStream(ctx.stream.raw):
        tensor = cupy.from_dlpack(writable)
        # The first call compiles, which would outlast the stall.
        tensor.fill(1)
        stall((1,), (1,), (np.int64(10 * STALL),))
        tensor.fill(7)
    _, buffer = Array.from_buffers("uint8", 64, [None, writable]).buffers()
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.from_dlpack(buffer, copy=False).tolist() == [7] * 64

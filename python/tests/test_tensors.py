"""DLPack on the host device, against NumPy. `test_libraries.py` has the GPU."""

import ctypes
import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest
from support import eventually, on_host, values

import cuarrow
from cuarrow import _native, col, compute

HOST = cuarrow.Device.host()


@pytest.fixture
def pool():
    return cuarrow.Statistics(cuarrow.Pool(HOST))


class Unversioned:
    """A producer from before DLPack 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Unversioned])
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(12,), (6, 2), (2, 3, 2), (0,), (0, 4), (3, 0)])
def test_tensors_go_in_and_out_with_offsets_folded(pool, wrap, dtype, shape):
    tensor = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    column = cuarrow.array(wrap(tensor), out=pool)
    np.testing.assert_array_equal(np.from_dlpack(wrap(column.slice(1))), tensor[1:], strict=True)


def test_dimensions_become_arrows_types(out):
    cube = np.arange(24.0).reshape(4, 3, 2)
    assert pa.array(cuarrow.array(cube, out=out).to_host()) == pa.FixedShapeTensorArray.from_numpy_ndarray(
        cube
    )
    assert values(cuarrow.array(cube[0], out=out)) == cube[0].tolist()
    assert values(cuarrow.array(cube[0] > 2, out=out)) == (cube[0] > 2).tolist()


def test_a_tensor_type_survives_operations_and_is_permuted(pool):
    cube = np.arange(48.0).reshape(2, 2, 3, 4)
    storage = pa.FixedSizeListArray.from_arrays(cube.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1]), storage
    )
    taken = compute.take(cuarrow.record_batch({"t": tensors}, out=pool)["t"], np.array([1]))
    np.testing.assert_array_equal(np.from_dlpack(taken), cube[1:].transpose(0, 3, 1, 2), strict=True)


def test_tensors_of_different_shapes_are_not_concatenated(out):
    with pytest.raises(ValueError, match="fixed_shape_tensor"):
        compute.concat(cuarrow.array(np.zeros(shape), out=out) for shape in [(1, 2, 3), (1, 3, 2)])


def test_a_column_is_copied_unless_it_is_shared_until_its_last_tensor_goes(pool):
    column = cuarrow.array(np.arange(10), out=pool)
    first, later, copied = (
        np.from_dlpack(column, copy=False),
        np.from_dlpack(column.slice(3), copy=False),
        np.from_dlpack(column),
    )
    assert later.ctypes.data == first.ctypes.data + 24 != copied.ctypes.data + 24
    assert (first.flags.writeable, copied.flags.writeable) == (False, True)
    copied[:] = 0
    column.__dlpack__(copy=False), column.__dlpack__(max_version=(1, 0), copy=False)
    del column, first, copied
    assert pool.usage().current_bytes == 80 and later.tolist() == [*range(3, 10)]
    del later
    assert pool.usage().current_bytes == 0


def test_a_received_column_is_copied_unless_that_is_forbidden(pool, path):
    with cuarrow.Server(path, out=pool) as server:
        [batch] = server.put("t", cuarrow.record_batch({"n": np.arange(5)}, out=pool)).open()
    copied, shared, again = (np.from_dlpack(batch["n"], copy=copy) for copy in (None, False, False))
    copied += 1
    as_numba = eval("read(column)", {"__name__": "numba.cuda", "read": np.from_dlpack, "column": batch["n"]})
    assert as_numba.ctypes.data == shared.ctypes.data
    assert shared.ctypes.data == again.ctypes.data and not shared.flags.writeable
    assert (copied.tolist(), shared.tolist()) == ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (pa.array([1, None]), "fill_null"),
        (pa.array([[1, None]], pa.list_(pa.int8(), 2)), "fill_null"),
        (pa.array([True]), "byte mask"),
        (pa.array(["a"]), "cannot hold Utf8"),
        (pa.array([1], pa.date32()), "cast it to an integer"),
    ],
)
def test_what_a_tensor_cannot_hold_is_refused(out, array, words):
    with pytest.raises(BufferError, match=words):
        cuarrow.array(array, out=out).__dlpack__()


def test_the_remedies_work(pool):
    batch = cuarrow.record_batch({"n": pa.array([1, None, 3])}, out=pool)
    assert np.from_dlpack(compute.evaluate(col("n").fill_null(0), batch)).tolist() == [1, 0, 3]
    assert np.from_dlpack(compute.evaluate(col("n").is_null().cast("uint8"), batch)).tolist() == [0, 1, 0]
    assert np.from_dlpack(batch["n"].slice(2)).tolist() == [3]
    assert not hasattr(batch["n"], "__cuda_array_interface__")
    with pytest.raises(BufferError, match="neither the CPU nor a CUDA device"):
        batch["n"].slice(2).__dlpack__(dl_device=(8, 0))
    with pytest.raises(BufferError, match="without a copy"):
        batch["n"].slice(2).__dlpack__(dl_device=(2, 0), copy=False)
    with pytest.raises(ValueError, match="-2 is not a stream"):
        batch["n"].slice(2).__dlpack__(stream=-2)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: np.arange(6)[::2], "not contiguous"),
        (lambda: np.arange(6).reshape(2, 3).T, "not contiguous"),
        (lambda: np.array(1), "needs a dimension"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: np.array([1j]), "complex"),
    ],
)
def test_what_a_column_cannot_hold_is_refused_and_let_go(out, make, words):
    tensor = make()
    held = weakref.ref(tensor)
    with pytest.raises(cuarrow.Error, match=words):
        cuarrow.array(tensor, out=out)
    del tensor
    gc.collect()
    assert held() is None


def test_cpu_memory_is_copied_and_let_go(out):
    tensor = np.arange(3)
    held, column = weakref.ref(tensor), cuarrow.array(tensor, out=out)
    tensor[0] = 9
    del tensor
    assert values(column) == [0, 1, 2] and held() is None


def test_a_view_of_a_writable_column_is_copied(pool):
    scratch, columns = np.from_dlpack(cuarrow.WritableArray("int64", 2, out=pool)), []
    for step in range(3):
        scratch[:] = step
        columns.append(cuarrow.array(scratch, out=pool))
    assert [values(column) for column in columns] == [[0, 0], [1, 1], [2, 2]]


def test_a_writable_column_is_filled_and_frozen(pool):
    writable = cuarrow.WritableArray("float32", (2, 3), out=pool)
    np.from_dlpack(writable)[1] = 7
    assert values(writable.freeze()) == [[0, 0, 0], [7, 7, 7]]
    assert pool.usage().total_bytes == 24
    with pytest.raises(BufferError, match="frozen"):
        np.from_dlpack(writable)
    with pytest.raises(cuarrow.Error, match="not a type's name"):
        cuarrow.WritableArray("text", 1, out=pool)
    with pytest.raises(MemoryError):
        cuarrow.WritableArray(pa.int64(), 1 << 62, out=pool)


def test_a_tensor_in_lent_memory_is_sent_with_no_copy(pool, path):
    loan = _native.Loan(800, cuarrow.ExecContext(HOST).stream, pool)
    tensor = np.ctypeslib.as_array((ctypes.c_int64 * 100).from_address(loan.address))
    tensor[:] = range(100)
    batch = cuarrow.record_batch({"n": tensor[90:]}, copy=False, ctx=cuarrow.ExecContext(HOST))
    del loan, tensor
    with cuarrow.Server(path, out=pool) as server:
        [received] = server.put("t", batch).open()
    assert on_host(received)["n"].to_pylist() == [*range(90, 100)]
    assert (pool.usage().total_bytes, pool.report().leased_bytes) == (800, 1024)
    del batch, received
    eventually(lambda: pool.usage().current_bytes == 0)

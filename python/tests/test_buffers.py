"""Taking columns apart and putting them together, against pyarrow."""

import gc
import pickle
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from generated import FLAT, any_type, column, shown
from support import SAMPLE, values

import cuarrow
from cuarrow import Array, compute
from cuarrow.testing import assert_resource_contract

IDS = pa.array([0, 1, 1, 0, 1] * 4, pa.int8())
WORDS = pa.array(["a", None, "", "more than twelve bytes", "é"] * 4)
SPECIAL = [
    pa.UnionArray.from_sparse(IDS, [pa.array(range(20)), WORDS]),
    pa.UnionArray.from_dense(
        IDS,
        pa.array([IDS[:row].to_pylist().count(IDS[row].as_py()) for row in range(20)], pa.int32()),
        [pa.array(range(8)), WORDS[:12]],
    ),
    pc.run_end_encode(pa.array(["a"] * 7 + [None] * 2 + ["bc"] * 11)),
    pc.run_end_encode(IDS, run_end_type=pa.int16()),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((20, 2, 3))),
    pa.DictionaryArray.from_arrays(IDS, ["b", "a"], ordered=True),
]


def samples():
    random = Random(0)
    types = [*FLAT, pa.null(), pa.string_view(), *(any_type(random) for _ in range(100))]
    return [*SPECIAL, *(column(random, type, 20).combine_chunks() for type in types)]


def slices(out):
    """Each sample on the device and in pyarrow, with the same buffers, whole and in slices."""
    for sample in samples():
        ours = cuarrow.array(sample, out=out)
        # An upload drops what the rows do not need, so pyarrow is given the same layout.
        theirs = pa.array(ours.to_host())
        for offset, length in ((0, 20), (3, 9), (8, 8), (19, 1), (5, 0), (20, 0)):
            yield ours.slice(offset, length), theirs.slice(offset, length)


def own_buffers(array):
    inherited = sum(len(child.buffers()) for child in array.children)
    is_dictionary = pa.types.is_dictionary(pa.field(array.type).type)
    return array.buffers()[: None if is_dictionary or not inherited else -inherited]


def test_nbytes_is_pyarrows(out):
    for ours, theirs in slices(out):
        # pyarrow may count a byte of validity bits for a dense union's child that no row uses.
        is_dense_union = getattr(theirs.type, "mode", None) == "dense"
        slack = 1 if is_dense_union and len(set(IDS[theirs.offset :][: len(theirs)].to_pylist())) < 2 else 0
        assert 0 <= theirs.nbytes - ours.nbytes <= slack, (theirs.type, theirs.offset, len(theirs))
    batch = cuarrow.record_batch(SAMPLE, out=out)
    assert (batch.nbytes, batch.slice(1).nbytes) == (SAMPLE.nbytes, SAMPLE.slice(1).nbytes)


def test_nbytes_counts_the_rows_of_a_child_that_is_a_slice(out):
    child = cuarrow.array(WORDS, out=out).slice(3)
    lists = Array.from_buffers(pa.list_(pa.string()), 1, [None, np.array([0, 2], "i4")], children=[child])
    assert lists.nbytes == 4 + WORDS[3:5].nbytes


def test_buffers_and_offset_are_pyarrows(out):
    for ours, theirs in slices(out):
        found = [buffer if buffer is None else buffer.to_pybytes() for buffer in ours.buffers()]
        expected = [buffer if buffer is None else buffer.to_pybytes() for buffer in theirs.buffers()]
        assert (ours.offset, found) == (theirs.offset, expected), theirs.type


def test_an_array_is_rebuilt_from_its_parts_with_no_copy(out):
    for ours, theirs in slices(out):
        before = out.usage().total_bytes
        rebuilt = Array.from_buffers(
            ours.type, len(ours), own_buffers(ours), offset=ours.offset, children=ours.children, out=out
        )
        assert out.usage().total_bytes == before and rebuilt.type == ours.type
        assert shown(rebuilt) == shown(theirs), theirs.type


def test_pyarrows_buffers_are_uploaded(out):
    for given in (
        WORDS[3:],
        WORDS.cast(pa.string_view())[1:],
        pa.array([True, None, False])[1:],
        pa.nulls(2),
    ):
        made = Array.from_buffers(
            given.type, len(given), given.buffers(), given.null_count, given.offset, out=out
        )
        assert pa.array(made.to_host()) == given and compute.null_count(made) == given.null_count


def test_children_have_their_fields_types(out):
    tensors, ordered = SPECIAL[-2:]
    struct = cuarrow.array(pa.StructArray.from_arrays([tensors, ordered], ["t", "o"]), out=out).slice(2)
    assert [pa.array(child.to_host()) for child in struct.children] == [tensors, ordered]
    assert [values(child) for child in struct.children[1].children] == [["b", "a"]]


def test_arrays_tensors_and_bytes_serve_as_buffers(out):
    offsets = cuarrow.array(np.array([9, 0, 1, 1, 3], "i4"), out=out).slice(1)
    mask = np.array([True, False, True])
    for validity in (mask, cuarrow.array(mask, out=out), np.array([0b101], "u1"), b"\x05"):
        made = Array.from_buffers(pa.string(), 3, [validity, offsets, b"abc"], out=out)
        assert values(made) == ["a", None, "bc"]
        assert made.buffers()[1].address == offsets.buffers()[1].address + 4
    assert values(Array.from_buffers("int8", 4, [None, np.eye(2, dtype="i1")], out=out)) == [1, 0, 0, 1]
    assert values(Array.from_buffers(pa.string(), 1, [None, bytes(8), None], out=out)) == [""]
    # A slice with no nulls in it, whose count is not known.
    rest = cuarrow.array(pa.array([None, 1, 2]), out=out).slice(1)
    assert values(Array.from_buffers("int64", 2, [None, rest])) == [1, 2]


def test_bits_that_are_said_to_hold_no_nulls_are_not_given_out(out):
    made = Array.from_buffers("int8", 2, [b"\x00", b"\x01\x02"], null_count=0, out=out)
    assert values(made) == [1, 2] and made.buffers()[0] is None


def test_numpy_shares_memory_with_buffers_on_the_host_device():
    out, text = cuarrow.Statistics(cuarrow.Pool(cuarrow.Device.host())), np.frombuffer(b"abc", "u1").copy()
    made = Array.from_buffers(pa.string(), 2, [None, np.array([0, 1, 3], "i4"), text], out=out)
    _, offsets, data = made.buffers()
    shared, mine = np.from_dlpack(data, copy=False), np.from_dlpack(data)
    assert shared.ctypes.data == data.address == text.ctypes.data and out.usage().total_bytes == 0
    assert shared.dtype == np.uint8 and not shared.flags.writeable
    mine += 1
    assert values(made) == ["a", "bc"] and np.from_dlpack(offsets.view("int32")).tolist() == [0, 1, 3]
    assert not hasattr(data, "__cuda_array_interface__")


def test_a_buffer_and_its_tensor_keep_only_that_buffer(out):
    buffer = cuarrow.array(pa.array(["ab", "cde"]), out=out).buffers()[2]
    assert (out.usage().current_bytes, buffer.size, len(buffer), buffer.device) == (5, 5, 5, out.device)
    assert np.from_dlpack(buffer.slice(1, 3), device="cpu").tobytes() == b"bcd"
    assert buffer.slice(9).to_pybytes() == b"" and len(buffer.view("int16")) == 2
    capsule = buffer.__dlpack__(copy=False)
    del buffer
    assert out.usage().current_bytes == 5
    del capsule
    gc.collect()
    assert out.usage().current_bytes == 0


def test_a_buffer_refuses_what_it_cannot_be(out):
    buffer = cuarrow.array(np.arange(4), out=out).buffers()[1]
    for type in (pa.string(), pa.binary(0)):
        with pytest.raises(ValueError, match="values of a fixed width, not as"):
            buffer.view(type)
    with pytest.raises(ValueError, match="not aligned to 4 bytes"):
        buffer.slice(1).view("int32")
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(buffer)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(buffer)


def test_bad_parts_get_an_error_that_names_them(out):
    nulls, words, flags = (cuarrow.array(pa.array(data), out=out) for data in ([1, None], ["a"], [True] * 9))
    for arguments, message in (
        (("int8", -1, [None, b""]), "length cannot be -1"),
        (("int8", 1, [None, b"a"], -2), "null_count cannot be -2"),
        (("int8", 1, [None, b"a"], -1, -1), "offset cannot be -1"),
        (("int8", 1, [b"\0", b"a"], 2), "2 nulls in 1 rows"),
        (("int8", 1, [None, b"a"], 1), "no validity bits"),
        (("int8", 1, []), "a list of 2 buffers, .* not of 0"),
        ((pa.string(), 1, [bytes(8), b"a"]), "a list of 3 buffers, .* not of 2"),
        ((pa.string(), 2, [None, bytes(8), b""]), r"buffers\[1\]: it has 8 bytes, and 2 rows need 12"),
        (("int8", 1, [None, None]), r"buffers\[1\]: it has 0 bytes"),
        (("int8", 1, [None, b"a"], -1, 1), "2 rows need 2"),
        ((pa.string(), 2**63 - 1, [None, bytes(8), b""], -1, 2**63 - 1), "rows need"),
        (("int8", 9, [b"\0", bytes(9)]), "validity bits: it has 1 bytes"),
        (("int64", 2, [None, nulls]), r"buffers\[1\]: an array with nulls"),
        (("int8", 1, [None, words]), r"buffers\[1\]: an array of Utf8 is not one buffer"),
        (("int8", 1, [flags.slice(3), b"a"]), r"buffers\[0\]: these booleans start at bit 3"),
        (("int8", 2, [None, np.arange(4, dtype="i1")[::2]]), r"buffers\[1\]: the tensor is not contiguous"),
        ((pa.list_(pa.int8()), 1, [None, bytes(8)]), "has 1 children, not 0"),
        ((pa.list_(pa.int8()), 1, [None, bytes(8)], -1, 0, [words]), "child 0 is Utf8, not Int8"),
        ((pa.null(), 1, [b"\0"]), "Null has no validity bits"),
    ):
        with pytest.raises(cuarrow.Error, match=message):
            Array.from_buffers(*arguments, out=out)
    with pytest.raises(TypeError, match="a list is not a buffer"):
        Array.from_buffers("int8", 1, [None, [1]], out=out)


def test_parts_on_two_devices_are_refused(cuda):
    on_host = cuarrow.array(np.arange(2), out=cuarrow.Pool(cuarrow.Device.host()))
    with pytest.raises(ValueError, match=r"buffers\[1\] is on host, but the array is being made on cuda:0"):
        Array.from_buffers("int64", 2, [None, on_host], out=cuarrow.Pool(cuda))


@pytest.mark.parametrize(("offsets", "text"), [([0, 9], b"ab"), ([2, 1], b"ab"), ([0, 2], b"\xff\xfe")])
def test_bad_contents_are_found_before_they_are_used(out, offsets, text):
    made = Array.from_buffers(pa.string(), 1, [None, np.array(offsets, "i4"), text], out=out)
    for use in (Array.to_host, compute.validate, lambda array: compute.take(array, np.array([0]))):
        with pytest.raises(ValueError, match="(?i)offset|utf-?8") as failure:
            use(made)
        assert failure.value.kind == "InvalidData"


def test_a_string_column_with_nulls_is_built_on_the_host_and_keeps_the_contract():
    host = cuarrow.Device.host()
    words = cuarrow.array(WORDS, out=cuarrow.Pool(host)).slice(3)

    def upper(ctx, out):
        bits, offsets, text = (np.from_dlpack(buffer, copy=False) for buffer in words.buffers())
        rows = slice(words.offset, words.offset + len(words))
        offsets = offsets.view("i4")[rows.start : rows.stop + 1]
        text = text[offsets[0] : offsets[-1]]
        parts = [
            np.packbits(np.unpackbits(bits, bitorder="little")[rows], bitorder="little"),
            offsets - offsets[0],
            np.where((text >= ord("a")) & (text <= ord("z")), text - 32, text),
        ]
        buffers = [cuarrow.WritableArray(part.dtype.name, len(part), ctx=ctx, out=out) for part in parts]
        for buffer, part in zip(buffers, parts, strict=True):
            np.from_dlpack(buffer)[:] = part
        return Array.from_buffers(pa.string(), len(words), buffers)

    assert pa.array(upper(cuarrow.ExecContext(host), None).to_host()) == pc.ascii_upper(WORDS[3:])
    assert assert_resource_contract(upper, host).allocations == 3


def test_what_is_uploaded_or_packed_lies_on_out(device):
    def operation(ctx, out):
        return Array.from_buffers("int8", 3, [np.array([True, False, True]), b"abc"], ctx=ctx, out=out)

    assert assert_resource_contract(operation, device).out.current_count == 2


def test_a_writable_array_is_frozen_by_becoming_a_buffer(out):
    writable = cuarrow.WritableArray("int8", 2, out=out)
    assert values(Array.from_buffers("int8", 2, [None, writable])) == [0, 0]
    with pytest.raises(BufferError, match="frozen"):
        writable.__dlpack__()


def test_numbers_of_the_wrong_width_are_refused(out):
    with pytest.raises(cuarrow.Error, match=r"buffers\[1\] has 64-bit numbers, and Utf8 needs 32-bit"):
        cuarrow.Array.from_buffers(pa.string(), 2, [None, np.array([0, 1, 2]), b"ab"], out=out)

"""Damaged files, which must give an error that names the cause."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import loaded, scanned

import cuarrow


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("claims", "claims to hold"),
        ("ends", "ends early"),
        ("checksum", "checksum"),
        ("key", "cannot be decoded"),
    ],
)
def test_a_damaged_page_is_an_error_that_names_the_file_and_the_column(damage, words, file, out):
    table = pa.table({"good": [1] * 96, "bad": ["a", "b", "c"] * 32})
    codec, has_checksums = ("snappy" if damage == "claims" else "none"), damage == "checksum"
    pq.write_table(table, file, compression=codec, write_page_checksum=has_checksums, write_statistics=False)
    chunk, data = pq.read_metadata(file).row_group(0).column(1), bytearray(file.read_bytes())
    header, end = chunk.data_page_offset, chunk.dictionary_page_offset + chunk.total_compressed_size
    if damage in ("claims", "ends"):
        # A header starts with three integers: the page's type, its size, and its compressed size.
        at = header + (3 if damage == "claims" else 5)
        data[at:end] = (varint(2 * (2**31 - 1)) + data[at + 1 : end])[: end - at]
        if damage == "claims":
            data[at + 6] -= 8
    else:
        data[end - 1] = 0xFF
    file.write_bytes(data)
    for read in (loaded, scanned):
        with pytest.raises(cuarrow.Error, match=f't.parquet.*column "bad".*{words}'):
            read(file, out)
    assert loaded(file, out, columns=["good"]) == table.select(["good"])
    assert out.usage().current_bytes == 0


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "empty"), (b"a,b\n1,2\n", "formats"), (b"PAR1" + bytes(99), "cut short")]
)
def test_what_is_no_table_is_refused(content, words, file, out):
    file.write_bytes(content)
    with pytest.raises(cuarrow.Error, match=f"t.parquet.*{words}"):
        loaded(file, out)


def test_a_scan_repeats_its_error(file, out):
    pq.write_table(pa.table({"n": range(20)}), file, row_group_size=10)
    with file.open("r+b") as damaged:
        damaged.seek(pq.read_metadata(file).row_group(1).column(0).dictionary_page_offset)
        damaged.write(b"\xff" * 20)
    scan = cuarrow.io.scan(file, batch_rows=10, out=out)
    assert len(next(scan)) == 10
    for _ in range(2):
        with pytest.raises(cuarrow.Error, match='column "n"'):
            next(scan)


@pytest.mark.parametrize("encoding", ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_delta_strings_are_read_unless_they_claim_too_many_lengths(encoding, version, file, out):
    table = pa.table({"s": [None if row % 9 == 0 else "ab" * (row % 13) for row in range(300)]})
    pq.write_table(
        table,
        file,
        use_dictionary=False,
        column_encoding=encoding,
        compression="none",
        data_page_version=version,
    )
    assert loaded(file, out) == table
    # A run of lengths starts with the size of a block, its number of parts, and the count.
    header = varint(128) + varint(4) + varint(266)
    data = file.read_bytes()
    at = data.rindex(header) + 3
    file.write_bytes(data[:at] + varint(2**42 - 1) + data[at + 6 :])
    with pytest.raises(cuarrow.Error, match='column "s".*damaged'):
        loaded(file, out)


@pytest.mark.parametrize("start", [b"\x15\x02\x11", b"\x18\xff\xff\x7f\x19"], ids=["boolean", "string"])
def test_a_deep_schema_cannot_hide_behind_a_wrong_type(start, file, out):
    depth = 200_000
    elements = (
        b"\xfc"
        + varint(depth + 1)
        + b"\x35\x00\x18\x01x\x15\x02\x00" * depth
        + b"\x15\x02\x25\x00\x18\x01x\x00"
    )
    footer = (start + elements).ljust(2**21 + 8, b"\0")
    file.write_bytes(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(cuarrow.Error, match="footer is damaged"):
        loaded(file, out)

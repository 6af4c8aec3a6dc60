"""Resources, adaptors, sizes and defaults."""

import numpy as np
import pytest

import cuarrow

MIB = 1 << 20


def test_a_size_may_be_a_number_or_text(device):
    pool = cuarrow.Pool(device, limit="64MiB", initial_size="4 MiB")
    assert (pool.report().limit_bytes, pool.report().reserved_bytes) == (64 * MIB, 4 * MIB)
    for size, expected in [
        ("2GiB", 2 << 30),
        ("1.5 kB", 1500),
        ("50%", device.total_memory // 2),
        (np.int32(7), 7),
        (0, 0),
    ]:
        assert cuarrow.Limit(pool, size).report().limit_bytes == expected


@pytest.mark.parametrize(
    ("size", "kind", "words"),
    [
        ("lots", ValueError, '"lots" is not an amount of memory: use'),
        ("101%", ValueError, "up to 100%"),
        ("0.5", ValueError, "ambiguous"),
        ("\x1b[2J\ud800", ValueError, r"u\{1b\}"),
        (-1, ValueError, "not -1"),
        (1 << 64, ValueError, "must be from 0"),
        (0.5, TypeError, '"70%", not float'),
        (b"2GiB", TypeError, "not bytes"),
    ],
    ids=ascii,
)
def test_a_bad_size_is_explained(size, kind, words):
    with pytest.raises(kind, match=words):
        cuarrow.Pool(cuarrow.Device.host(), limit=size)

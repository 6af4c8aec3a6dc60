"""`Pool.reserve`, and idle memory."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from support import eventually

import cuarrow

MIB = 1 << 20


def test_sixteen_workers_serve_every_request_on_a_pool_that_fits_seven(device):
    pool = cuarrow.Pool(device, limit="32MiB")

    def serve(request):
        with pool.reserve("4.5MiB", timeout=60) as room:
            ctx = cuarrow.ExecContext(device, temp=room)
            numbers = cuarrow.array(np.arange(MIB // 8) + request, ctx=ctx, out=room)
            twice = cuarrow.compute.concat([numbers, numbers], ctx=ctx, out=room)
            return cuarrow.compute.sum(twice, ctx=ctx, out=room)

    with ThreadPoolExecutor(16) as workers:
        totals = list(workers.map(serve, range(32)))
    expected = [2 * int((np.arange(MIB // 8) + request).sum()) for request in range(32)]
    assert [pa.array(total.to_host())[0].as_py() for total in totals] == expected
    assert pool.report().set_aside_bytes == 0


def test_reserved_room_is_kept_from_others_until_the_block_ends(device):
    pool = cuarrow.Pool(device, limit="8MiB")
    with pool.reserve("75%") as room:
        assert room.size == pool.report().set_aside_bytes == 6 * MIB
        with pytest.raises(MemoryError, match="6 MiB more set aside"):
            cuarrow.array(np.zeros(3 * MIB, np.uint8), out=pool)
        with pytest.raises(TimeoutError, match="gave up waiting to reserve 3 MiB"):
            pool.reserve("3MiB", timeout=0.01)
        kept = cuarrow.array(np.ones(MIB, np.uint8), out=room)
        assert (room.report().live_bytes, room.report().set_aside_bytes) == (MIB, 5 * MIB)
    assert pool.reserve("7MiB", timeout=0).size == 7 * MIB
    assert pa.array(kept.to_host()) == pa.array(np.ones(MIB, np.uint8))


def test_bad_requests_fail_at_once(device):
    pool = cuarrow.Pool(device, limit="8MiB")
    with pytest.raises(MemoryError, match="cannot be larger than the limit"):
        pool.reserve("9MiB")
    with pytest.raises(ValueError, match="timeout"):
        pool.reserve(1, timeout=-1)


def test_a_signal_ends_the_wait_and_the_request_leaves_the_queue(device):
    pool = cuarrow.Pool(device, limit="8MiB")
    with pool.reserve("6MiB"):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            pool.reserve("6MiB", timeout=60)
        assert pool.reserve("2MiB", timeout=0).size == 2 * MIB


def test_a_reservation_conforms(device):
    cuarrow.testing.assert_resource_conforms(lambda: cuarrow.Pool(device, limit="32MiB").reserve("100%"))


def test_a_server_with_no_tables_gives_its_memory_back(device, tmp_path):
    pool = cuarrow.Pool(device, idle_time=0.1)
    with cuarrow.Server(tmp_path / "s.sock", out=pool) as server:
        ticket = server.put("numbers", pa.table({"n": np.arange(MIB)}))
        assert sum(batch.num_rows for batch in ticket.open()) == MIB
        assert pool.report().reserved_bytes > 0
        server.remove("numbers")
        eventually(lambda: pool.report().reserved_bytes == 0)

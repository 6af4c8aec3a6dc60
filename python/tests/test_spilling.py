"""The spill store, and a server that uses one, against pyarrow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import generated
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, decoded, eventually, on_host, rows_of, run

import cuarrow

MIB = 1 << 20


@pytest.fixture
def pool(device):
    return cuarrow.Pool(device, limit="4MiB")


@pytest.fixture
def store(pool, tmp_path):
    return cuarrow.SpillStore(pool, host_limit="2MiB", folder=tmp_path)


def numbers(seed, size=MIB):
    return pa.record_batch({"n": pa.arange(seed << 32, (seed << 32) + size // 8)})


@pytest.mark.parametrize(("host_limit", "tier"), [("1%", "host"), (0, "file")])
def test_any_table_comes_back_as_pyarrow_has_it(pool, tmp_path, host_limit, tier):
    store, random = cuarrow.SpillStore(pool, host_limit=host_limit, folder=tmp_path), Random(1)
    for _ in range(30):
        types = [pa.int64(), *(generated.any_type(random) for _ in range(3))]
        expected, batch = generated.table(random, types, pool)
        stored = store.put(batch)
        del batch
        store.spill()
        assert pool.report().live_bytes == 0 and (stored.tier == tier or expected.num_rows == 0)
        assert (pa.schema(stored.schema), stored.num_rows) == (expected.schema, expected.num_rows)
        assert rows_of(on_host(stored.get(columns=["c2", "c0"]))) == rows_of(expected.select(["c2", "c0"]))
        back = on_host(stored.get())
        back.validate(full=True)
        assert rows_of(back) == rows_of(expected)


def test_a_full_pool_spills_what_is_not_held(pool, store):
    held = cuarrow.record_batch(numbers(0), out=pool)
    stored = [store.put(held), *(store.put(cuarrow.record_batch(numbers(n), out=pool)) for n in range(1, 7))]
    assert [each.tier for each in stored] == ["device", "file", "host", "host", "device", "device", "device"]
    report = store.report()
    assert (report.device_bytes, report.host_bytes, report.file_batches) == (4 * MIB, 2 * MIB, 1)
    assert (store.spill("1MiB"), store.host_limit, store.pool) == (MIB, 2 * MIB, pool)
    assert all(on_host(each.get()) == numbers(n) for n, each in enumerate(stored))
    del stored
    assert (store.trim(), store.report().file_reserved_bytes) == (2 * MIB, 0)


def test_out_says_who_keeps_the_copy(device, pool, store, out):
    stored = store.put(cuarrow.record_batch(numbers(1), out=pool))
    store.spill()
    own = stored.get(out=out)
    assert (stored.tier, out.usage().current_bytes, on_host(own)) == ("host", MIB, numbers(1))
    cuarrow.testing.assert_resource_contract(lambda ctx, out: stored.get(ctx=ctx, out=out), device=device)
    stored.get(out=pool)
    assert stored.tier == "device"


def test_mistakes_say_what_to_do(pool, store, tmp_path):
    with pytest.raises(TypeError, match="use cuarrow.record_batch"):
        store.put(numbers(0))
    with pytest.raises(TypeError, match="Pool"):
        cuarrow.SpillStore(cuarrow.Statistics(pool))
    with pytest.raises(FileNotFoundError, match="cannot make a spill file in .*missing"):
        cuarrow.SpillStore(pool, folder=tmp_path / "missing")
    with pytest.raises(KeyError, match="nope"):
        store.put(cuarrow.record_batch(numbers(0), out=pool)).get(columns=["nope"])
    small = cuarrow.SpillStore(pool, host_limit="1MiB")
    stored = [small.put(cuarrow.record_batch(numbers(n), out=pool)) for n in range(5)]
    with pytest.raises(MemoryError, match="raise the limit, or give the store a folder"):
        cuarrow.record_batch(numbers(5), out=pool)
    assert on_host(stored[4].get()) == numbers(4)


def test_threads_share_a_store(pool, store):
    stored = [store.put(cuarrow.record_batch(numbers(n, MIB // 4), out=pool)) for n in range(40)]
    picks = Random(2).choices(range(40), k=200)
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda n: on_host(stored[n].get()) == numbers(n, MIB // 4), picks))


def test_other_threads_run_during_a_get(device, tmp_path):
    """With this switch interval, the other thread runs only if the call lets go of the GIL."""
    source = """
        import threading
        pool = cuarrow.Pool()
        store = cuarrow.SpillStore(pool, host_limit=0, folder=sys.argv[1])
        stored = store.put(cuarrow.record_batch({"n": pa.arange(0, 1 << 22)}, out=pool))
        sys.setswitchinterval(1000)
        for call in store.spill, stored.get:
            go, ran = threading.Event(), []
            other = threading.Thread(target=lambda: go.wait() and ran.append(True))
            other.start()
            go.set()
            call()
            print(ran, stored.tier)
            other.join()
    """
    assert run(source, tmp_path, device=device) == "[True] file\n[True] device"


SOURCES = {
    "table": lambda table, pool: table,
    "reader": lambda table, pool: table.to_reader(),
    "host batches": lambda table, pool: iter(table.to_batches()),
    "device batches": lambda table, pool: (cuarrow.record_batch(one, out=pool) for one in table.to_batches()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_server_takes_and_serves_more_than_fits(pool, store, path, source):
    table = pa.Table.from_batches(numbers(n) for n in range(10))
    with cuarrow.Server(path, spill=store) as server:
        ticket = server.put("t", SOURCES[source](table, pool), batch_rows=1 << 16)
        (info,), spill = cuarrow.Client(path).list(), cuarrow.Client(path).status().spill
        assert (info.batches, info.bytes, info.host_batches) == (20, 10 * MIB, spill.host_batches)
        assert info.file_batches == spill.file_batches >= 8
        assert pa.Table.from_batches(map(on_host, ticket.open(timeout=20))) == table


def test_another_process_reads_a_scan_that_does_not_fit(device, path, tmp_path):
    pool = cuarrow.Pool(device, limit="2MiB")
    with cuarrow.Server(path, spill=cuarrow.SpillStore(pool, host_limit=0, folder=tmp_path)) as server:
        ticket = server.put("flights", cuarrow.io.scan(FLIGHTS, batch_rows=1000, out=pool))
        assert server.list()[0].file_batches > 0
        source = "cuarrow.io.write(sys.argv[2], cuarrow.Ticket(sys.argv[1]).open())"
        run(source, ticket, tmp_path / "back.parquet", device=device)
    assert decoded(pq.read_table(tmp_path / "back.parquet")) == decoded(pq.read_table(FLIGHTS))


def test_a_put_that_fails_midway_leaves_nothing(pool, store, path):
    def batches(last):
        yield from (cuarrow.record_batch(numbers(n), out=pool) for n in range(8))
        yield last()

    with cuarrow.Server(path, spill=store) as server:
        with pytest.raises(ZeroDivisionError):
            server.put("t", batches(lambda: 1 / 0))
        with pytest.raises(TypeError, match="not a cuarrow.RecordBatch"):
            server.put("t", batches(lambda: None))
        with pytest.raises(ValueError, match="schema= is needed"):
            server.put("t", iter([]))
        assert (server.list(), pool.report().live_bytes, store.report().file_reserved_bytes) == ([], 0, 0)
        assert list(server.put("empty", [], schema=numbers(0).schema).open()) == []
        assert [one.num_rows for one in server.put("one", numbers(0, 80), batch_rows=6).open()] == [6, 4]


def test_keeping_every_batch_fails_and_copies_do_not(pool, store, path, out):
    table = pa.Table.from_batches(numbers(n) for n in range(6))
    with cuarrow.Server(path, spill=store, spill_timeout=0.1) as server:
        ticket = server.put("t", table)
        with pytest.raises(cuarrow.Error, match="read copies"):
            list(ticket.open(timeout=20))
        eventually(lambda: pool.report().leased_bytes == 0)
    with cuarrow.Server(path, spill=store, spill_timeout=None) as server:
        whole = server.put("t", table).open(copy=True, out=out, timeout=20).read_all(out=out)
        assert pa.table(on_host(whole)) == table


def test_a_batch_from_another_pool_is_refused_by_a_store_and_copied_by_a_server(
    device, pool, store, tmp_path
):
    other = cuarrow.Pool(device)
    with pytest.raises(ValueError, match="1 MiB of the batch's 1 MiB are not in the store's pool"):
        store.put(cuarrow.record_batch(numbers(0), out=other))
    with cuarrow.Server(tmp_path / "s.sock", spill=store) as server:
        ticket = server.put("t", (cuarrow.record_batch(numbers(seed), out=other) for seed in range(12)))
        assert other.report().live_bytes == 0 and store.report().file_batches > 0
        assert [on_host(batch) for batch in ticket.open()] == [numbers(seed) for seed in range(12)]


def test_a_host_limit_of_nothing_may_be_text(pool):
    assert [cuarrow.SpillStore(pool, host_limit=text).host_limit for text in ("0", "0B", "0%")] == [0, 0, 0]


def test_a_spiller_that_is_held_up_in_a_users_resource_hangs_nobody(device, pool, store):
    lock, is_freeing, blocks = threading.RLock(), threading.Event(), {}

    def allocate(size, stream):
        block = cuarrow.array(np.zeros(size, np.uint8), out=other)
        block.to_host()
        blocks[block.buffers()[-1].address] = block
        return block.buffers()[-1].address

    def deallocate(address, size, stream):
        is_freeing.set()
        with lock:
            del blocks[address]

    other, own = cuarrow.Pool(device), cuarrow.Callback(allocate, deallocate, device)
    a, b = cuarrow.array(np.zeros(MIB // 8), out=pool), cuarrow.array(np.zeros(MIB // 8, np.uint8), out=own)
    stored = store.put(cuarrow.record_batch({"a": a, "b": b}))
    del a, b
    held = cuarrow.array(np.zeros(MIB // 8), out=pool)
    with ThreadPoolExecutor(1) as spiller, lock:
        spiller.submit(store.spill)
        assert is_freeing.wait(60)
        with pytest.raises(MemoryError):
            cuarrow.array(np.zeros(7 * MIB // 16), out=pool)
    assert stored.tier == "host" and len(held) == MIB // 8


def test_a_table_with_categories_that_does_not_fit_is_written_to_an_arrow_file(store, tmp_path):
    kinds = pa.array(["a", "b"] * (MIB // 16)).dictionary_encode()
    table = pa.Table.from_batches([numbers(seed).append_column("kind", kinds) for seed in range(12)])
    with cuarrow.Server(tmp_path / "s.sock", spill=store, spill_timeout=5) as server:
        cuarrow.io.write(tmp_path / "t.arrow", server.put("t", table, batch_rows=MIB // 32).open())
    assert pa.ipc.open_file(tmp_path / "t.arrow").read_all() == table


def test_a_full_pool_says_that_the_stores_batches_are_held(pool, store):
    held = [store.put(cuarrow.record_batch(numbers(seed), out=pool)) for seed in range(8)]
    with pytest.raises(MemoryError, match="still held"):
        held = [stored.get() for stored in held]

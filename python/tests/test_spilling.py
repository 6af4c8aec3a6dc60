"""The spill store, and a server that uses one, against pyarrow."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import generated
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

"""Channels, tickets and handles, between real processes."""

import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, SAMPLE, decoded, eventually, on_host, pair, run, start

import cuarrow


def test_a_rust_process_sends_flights(serve_flights, device):
    client = serve_flights(device)
    batches = list(client.read(FLIGHTS.stem))
    assert decoded(pa.Table.from_batches(map(on_host, batches))) == decoded(pq.read_table(FLIGHTS))
    status, [table] = client.status(), client.list()
    assert status.readers[0].bytes_held == table.bytes and batches[0].device == device
    del batches
    eventually(lambda: client.status().leased_bytes == 0)


def test_a_stream_carries_batches_and_metadata_and_ends_as_its_block_does(path, out):
    sender, receiver = pair(path, out, window=1)
    batch = cuarrow.record_batch(SAMPLE, out=out)
    with pytest.raises(TimeoutError):
        receiver.recv(timeout=0.01)
    with pytest.raises(KeyError), sender:
        assert sender.send(batch, metadata=b"first").bytes_copied == 0
        with pytest.raises(TimeoutError):
            sender.send(batch, timeout=0)
        raise KeyError("why")
    assert (on_host(receiver.recv()), receiver.metadata) == (SAMPLE, b"first")
    with pytest.raises(cuarrow.Error, match="KeyError.*why"):
        receiver.recv()

    sender, receiver = pair(path, out, forbid_copies=True)
    with sender:
        sender.send(batch)
        with pytest.raises(ValueError, match="copies are forbidden"):
            sender.send(cuarrow.record_batch(SAMPLE, out=cuarrow.Direct(out.device)))
    assert [on_host(batch) for batch in cuarrow.record_batches(receiver)] == [SAMPLE]
    with pytest.raises(ValueError, match="the sender is closed"):
        sender.send(batch)


def read_in_child(ticket):
    return [on_host(batch) for batch in ticket.open(columns=["s"], shard=(1, 2))]


def test_a_ticket_pickles_to_a_spawned_process(path, out):
    with cuarrow.Server(path, out=out) as server, multiprocessing.get_context("spawn").Pool(1) as children:
        ticket = server.put("t", (cuarrow.record_batch(SAMPLE.slice(row), out=out) for row in range(3)))
        assert children.apply(read_in_child, (ticket,)) == [SAMPLE.select(["s"]).slice(1)]
        assert {pickle.loads(pickle.dumps(ticket)), cuarrow.Ticket(str(ticket))} == {server.list()[0].ticket}
        server.remove("t")
        with pytest.raises(LookupError, match="removed") as raised:
            children.apply(read_in_child, (ticket,))
        assert raised.value.kind == "NotFound"


def test_a_client_puts_a_table_and_exits(path, out):
    with cuarrow.Server(path, allow_changes=True, out=out) as server:
        put = "print(cuarrow.Client(sys.argv[1]).put('t', cuarrow.record_batch({'n': pa.array([4, 5])})))"
        ticket = cuarrow.Ticket(run(put, path, device=out.device))
        assert [on_host(batch).to_pydict() for batch in cuarrow.Client(path).read(ticket)] == [{"n": [4, 5]}]
        assert server.put("none", [], schema=SAMPLE.schema).open().schema.names == ["n", "s"]
        with pytest.raises(TypeError, match="cuarrow.record_batch"):
            server.put("host", [1])
        cuarrow.Client(path).remove("t")
        assert [table.name for table in server.list()] == ["none"]


def test_columns_are_matched_by_name(path, out):
    batches = [cuarrow.record_batch(batch, out=out) for batch in (SAMPLE, SAMPLE.select(["s", "n"]))]
    with cuarrow.Server(path, allow_changes=True, out=out) as server:
        for put in (server.put, cuarrow.Client(path).put):
            assert [on_host(batch) for batch in put("t", batches).open()] == [SAMPLE, SAMPLE]


def test_memory_returns_when_the_receiver_is_killed(path, out):
    with cuarrow.Server(path, out=out) as server:
        ticket = server.put("t", cuarrow.record_batch(SAMPLE, out=out))
        hold = "held = list(cuarrow.Ticket(sys.argv[1]).open()); print(); import time; time.sleep(60)"
        with start(hold, ticket) as reader:
            reader.stdout.readline()
            server.remove("t")
            assert out.report().leased_bytes > 0
            reader.kill()
        eventually(lambda: out.usage().current_bytes == 0)


def test_after_fork_inherited_objects_raise_and_new_ones_work(path, device):
    source = """
        import os, warnings
        warnings.simplefilter("ignore")
        batch = cuarrow.record_batch({"n": pa.array([1, 2])})
        pool, server = cuarrow.Pool(), cuarrow.Server(sys.argv[1])
        ticket = server.put("t", batch)
        receiver = ticket.open()
        if os.fork() == 0:
            upload = lambda: cuarrow.array(pa.array([1]), out=pool)
            for use in (batch.to_host, batch["n"].__dlpack__, upload, server.list, receiver.recv):
                try:
                    use()
                except cuarrow.Error as error:
                    print(error.kind)
            del batch, pool, server, receiver
            fresh = cuarrow.array(pa.array([3]), out=cuarrow.Pool(cuarrow.Device.host()))
            print(pa.array(fresh.to_host())[0])
            sys.exit()
        assert os.wait()[1] == 0
        print(len(receiver.recv()), len(ticket.open().recv()))
    """
    assert run(source, path, device=device).split() == ["Forked"] * 5 + ["3", "2", "2"]


def test_threads_share_a_sender(path, out):
    sender, receiver = pair(path, out, window=2)
    batch = cuarrow.record_batch(SAMPLE, out=out)
    with ThreadPoolExecutor(4) as threads:
        sent = threads.map(sender.send, [batch] * 40)
        time.sleep(0.05)
        assert [len(receiver.recv()) for _ in range(40)] == [3] * len(list(sent))


def test_a_handle_opens_in_another_process(out):
    batch = cuarrow.record_batch(SAMPLE, out=out)
    if out.device.cuda_ordinal is None:
        with pytest.raises(NotImplementedError, match="channel"):
            cuarrow.handle.export(batch)
        return
    read = "print([pa.record_batch(b.to_host()).to_pydict() for b in cuarrow.handle.open(bytes.fromhex(sys.argv[1]))])"
    with cuarrow.handle.export([batch, batch]) as export:
        assert run(read, export.handle.hex(), device=out.device) == str([SAMPLE.to_pydict()] * 2)
    with cuarrow.handle.export_batch(batch) as export:
        assert [on_host(opened) for opened in cuarrow.handle.open(export.handle, schema=SAMPLE.schema)] == [
            SAMPLE
        ]

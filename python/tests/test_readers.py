"""Every kind of reader of a table or a channel."""

import asyncio

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, SAMPLE, decoded, eventually, on_host, pair, run

import cuarrow


@pytest.fixture
def server(path, out):
    with cuarrow.Server(path, allow_changes=True, out=out) as server:
        yield server


@pytest.fixture(scope="module")
def flights():
    table = pq.read_table(FLIGHTS)
    return pa.concat_tables([table[:7], table[7:7], table[7:20_001], table[20_001:]])


def test_a_table_on_the_host_is_split_into_even_shards(server, flights, out):
    client = cuarrow.Client(server.path)
    for put in (server.put, lambda *given, **options: client.put(*given, out=out, **options)):
        ticket = put("t", flights, batch_rows=1000)
        whole, rest = divmod(len(flights), 1000)
        assert [len(batch) for batch in ticket.open()] == [1000] * whole + [rest]
        assert decoded(pa.table(ticket.open().to_host())) == decoded(flights)
        assert on_host(next(ticket.open(shard=(2, 4)))).to_pydict() == flights[2000:3000].to_pydict()
    with pytest.raises(ValueError, match="at least 1"):
        server.put("t", flights, batch_rows=0)


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars"])
def test_put_takes_what_users_have(server, library, out):
    table = pa.table({"n": [1, 2, 3]})
    forms = {
        "pyarrow": lambda _: [
            table.to_batches()[0],
            table.to_batches(1),
            iter(table.to_batches(1)),
            [table[:1], table[1:]],
            table.to_reader(),
            {"n": table["n"]},
            cuarrow.record_batch(table, out=out),
        ],
        "pandas": lambda _: [table.to_pandas()],
        "polars": lambda polars: [polars.DataFrame(table)],
    }
    for form in forms[library](pytest.importorskip(library)):
        assert [on_host(batch).to_pydict() for batch in server.put("t", form, batch_rows=2).open()] == [
            {"n": [1, 2]},
            {"n": [3]},
        ]
    assert pa.table(server.put("t", table[:0], batch_rows=2).open().to_host()) == table[:0]


def test_a_range_of_rows_is_read_as_one_batch(server, flights, out):
    ticket = server.put("t", flights, batch_rows=4096)
    for start, stop in [(5, 9), (4000, 12_289), (len(flights) - 1, 1 << 60), (7, 7)]:
        batch = ticket.open(rows=(start, stop), columns=["carrier", "dep_delay"]).read_all(out=out)
        assert on_host(batch).to_pydict() == flights[start:stop].select(["carrier", "dep_delay"]).to_pydict()


def test_copies_and_whole_reads_keep_the_resource_contract(server, device):
    ticket = server.put("t", pa.Table.from_batches([SAMPLE] * 3))
    cuarrow.testing.assert_resource_contract(
        lambda ctx, out: ticket.open().read_all(ctx=ctx, out=out), device
    )
    cuarrow.testing.assert_resource_contract(
        lambda ctx, out: list(ticket.open(copy=True, ctx=ctx, out=out)), device
    )


def test_mistakes_are_named(server):
    ticket = server.put("t", [SAMPLE, SAMPLE.select(["s", "n"])])
    assert on_host(ticket.open(rows=[2, None]).read_all()) == pa.concat_batches([SAMPLE[2:], SAMPLE])
    for call, words in [
        (lambda: ticket.open(rows=(-3, 10)), "0 or more"),
        (lambda: ticket.open(shard=(1, 2, 3)), "two numbers"),
        (lambda: ticket.open(columns="n"), "a list of names"),
        (lambda: server.put("t", SAMPLE, batch_rows=-1), "at least 1"),
        (lambda: server.put("t", "flights.parquet"), "cuarrow.io.scan"),
        (lambda: server.put("t", [SAMPLE, SAMPLE.select(["n"])]), "item 1 has other columns"),
    ]:
        with pytest.raises((TypeError, cuarrow.Error), match=words):
            call()
    assert server.list()[0].ticket == ticket


def test_a_copy_holds_nothing_of_the_servers(server, out):
    ticket, own = server.put("t", SAMPLE), cuarrow.Statistics(cuarrow.Pool(out.device))
    assert [ticket.open(copy=copy, out=own).transport for copy in (None, False, True)] == [
        "mapped",
        "mapped",
        "copied",
    ]
    [copy] = cuarrow.Client(server.path).read("t", copy=True, out=own)
    server.remove("t")
    eventually(lambda: out.usage().current_bytes == 0)
    assert on_host(copy) == SAMPLE and own.usage().current_bytes > 0


def test_a_reader_that_cannot_see_the_gpu_gets_a_copy(cuda, path, flights):
    source = """
        receiver = cuarrow.Ticket(sys.argv[1]).open()
        print(receiver.transport, receiver.device, sum(pa.table(receiver.to_host())["distance"].to_pylist()))
        try:
            cuarrow.Ticket(sys.argv[1]).open(copy=False)
        except ValueError as error:
            print(error.kind)
    """
    with cuarrow.Server(path, out=cuarrow.Pool(cuda)) as server:
        printed = run(
            source, server.put("t", flights, batch_rows=5000), device="", env={"CUDA_VISIBLE_DEVICES": ""}
        )
    assert printed.split() == ["copied", "host", str(pc.sum(flights["distance"])), "DeviceMismatch"]


@pytest.mark.parametrize("library", ["pyarrow", "polars", "duckdb"])
def test_other_libraries_read_the_stream_once(server, flights, library):
    module, stream = pytest.importorskip(library), server.put("t", flights, batch_rows=999).open().to_host()

    def total(stream):
        if library == "duckdb":
            return module.sql("select sum(distance) from stream").fetchall()[0][0]
        return sum(
            module.DataFrame(stream)["distance"]
            if library == "polars"
            else module.table(stream)["distance"].to_pylist()
        )

    assert total(stream) == pc.sum(flights["distance"]).as_py()
    with pytest.raises(Exception, match="only once"):
        total(stream)


def test_a_stream_that_is_cut_short_is_an_error_on_the_host(path, out):
    sender, receiver = pair(path, out)
    sender.send(cuarrow.record_batch(SAMPLE, out=out))
    sender.abort("why")
    reader = pa.RecordBatchReader.from_stream(receiver.to_host())
    assert reader.read_next_batch() == SAMPLE
    for _ in range(2):
        with pytest.raises(Exception, match="why"):
            reader.read_next_batch()


def test_a_busy_server_is_told_from_a_bad_request(path, out):
    with cuarrow.Server(path, max_readers=1, out=out) as server:
        ticket = server.put("t", SAMPLE)
        with pytest.raises(cuarrow.Error) as bad:
            ticket.open(columns=["none"])
        with ticket.open(), pytest.raises(ConnectionRefusedError) as busy:
            ticket.open()
    assert (bad.value.kind, busy.value.kind) == ("Rejected", "Busy")


def test_tasks_send_and_receive_on_one_thread(path, out):
    sender, receiver = pair(path, out, window=2)
    batch = cuarrow.record_batch(SAMPLE, out=out)

    async def send():
        async with sender:
            await asyncio.gather(*(sender.send_async(batch, metadata=b"%d" % index) for index in range(30)))

    async def receive():
        async with receiver:
            return [(on_host(batch), int(receiver.metadata)) async for batch in receiver]

    async def both():
        return (await asyncio.gather(send(), receive()))[1]

    assert sorted(asyncio.run(both()), key=lambda item: item[1]) == [(SAMPLE, index) for index in range(30)]


def test_a_task_that_stops_waiting_loses_nothing(path, out):
    sender, receiver = pair(path, out, window=1)
    batch = cuarrow.record_batch(SAMPLE, out=out)

    async def main():
        for wait in (receiver.recv_async(timeout=0.02), asyncio.wait_for(receiver.recv_async(), 0.02)):
            with pytest.raises((TimeoutError, asyncio.TimeoutError)):
                await wait
        await sender.send_async(batch)
        with pytest.raises(TimeoutError):
            await sender.send_async(batch, timeout=0.02)
        assert on_host(await receiver.recv_async()) == SAMPLE
        asyncio.get_running_loop().call_later(0.02, receiver.close)
        with pytest.raises(ValueError, match="closed"):
            await receiver.recv_async()

    asyncio.run(main())


def test_many_reads_are_awaited_at_once(server):
    ticket = server.put("t", pa.table({"n": range(100)}), batch_rows=2)

    async def rows(receiver):
        return sum([len(batch) async for batch in receiver])

    async def main():
        return await asyncio.gather(*(rows(ticket.open()) for _ in range(100)))

    assert asyncio.run(main()) == [100] * 100


def test_each_column_of_a_wide_batch_is_found_by_name(out):
    names = [f"c{index}" for index in range(200)] + ["twice"] * 2
    batch = cuarrow.record_batch(pa.record_batch([[index] for index in range(202)], names), out=out)
    assert on_host(batch.project(names[:200][::-1])).to_pylist() == [
        {f"c{index}": index for index in range(200)}
    ]
    for name, words in (("twice", "2 columns have it"), ("none", "no column")):
        with pytest.raises(KeyError, match=words):
            batch[name]


@pytest.mark.parametrize("join", [cuarrow.array, cuarrow.record_batch])
def test_joining_a_receivers_batches_keeps_the_resource_contract(path, out, join):
    words = pa.array([f"a long word in row {row}" for row in range(200)])
    table = pa.table(
        {"n": range(200), "view": words.cast(pa.string_view()), "kind": words.dictionary_encode()}
    )
    batch = cuarrow.record_batch(table, out=out)
    with cuarrow.Server(path, out=out) as server:
        ticket = server.put("t", [batch[3:90], batch[120:]])
        cuarrow.testing.assert_resource_contract(
            lambda ctx, out: join(ticket.open(timeout=20), ctx=ctx, out=out), out.device
        )
        joined = join(ticket.open(timeout=20), out=out).to_pyarrow()
    assert joined.to_pylist() == table[3:90].to_pylist() + table[120:].to_pylist()

"""Listing, reading, putting and removing tables from C."""

import ctypes as ct
import os
from contextlib import ExitStack

import library
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from library import (
    PEOPLE,
    Array,
    ReadOptions,
    Stream,
    call,
    fails,
    list_of,
    names,
    pointer_from,
)
from support import FLIGHTS, eventually, on_host, rows_of

import cuarrow

pytestmark = pytest.mark.skipif("CUARROW_C_PREFIX" not in os.environ, reason="needs CUARROW_C_PREFIX")


def client_of(c, path, timeout_ms=60_000, wait=1):
    return c.new("client_new", "client_free", path, "test", timeout_ms, wait)


def tables_of(client):
    tables, found = pointer_from("client_list", client), {}
    count = call("table_list_count", tables)
    for index in range(count):
        table = library.TableInfo.from_address(call("table_list_get", tables, index))
        name = ct.string_at(table.name, table.name_size + 1).decode().removesuffix("\0")
        found[name] = table.ticket.decode(), table.rows, table.columns, table.batches, table.bytes
    assert call("table_list_get", tables, count) is None
    call("table_list_free", tables)
    return found


def read(c, client, name, how="client_read", **options):
    call(how, client, name, ReadOptions(**options) if options else None, c.ctx, c.out, stream := Stream())
    return stream


def put(c, client, name, *batches):
    arrays = list_of(Array, [c.upload(batch)[1] for batch in batches])
    for moved in c.arrays[len(c.arrays) - len(batches) :]:
        moved.release = None
    ticket = pointer_from(
        "client_put", client, name, c.schema(PEOPLE.schema), arrays, len(arrays), c.ctx, c.out
    )
    assert not any(array.release for array in arrays)
    return library.owned_text(ticket)


def test_c_lists_and_reads_the_commands_tables(c, serve_flights, path, device):
    [theirs], flights, client = serve_flights(device).list(), pq.read_table(FLIGHTS), client_of(c, path)
    expected = str(theirs.ticket), len(flights), flights.num_columns, theirs.batches, theirs.bytes
    assert tables_of(client) == {FLIGHTS.stem: expected}
    assert rows_of(c.table(read(c, client, FLIGHTS.stem))) == rows_of(flights)
    columns = ["dest", "dep_delay"]
    some = read(c, client, FLIGHTS.stem, columns=names(columns), start_row=5, stop_row=900, has_stop_row=1)
    assert rows_of(c.table(some)) == rows_of(flights.select(columns)[5:900])


def test_c_puts_reads_and_removes_tables(c, serve_flights, path, device):
    theirs, client, rows = serve_flights(device), client_of(c, path), PEOPLE.to_pylist()
    ticket = put(c, client, "people", PEOPLE[:4], PEOPLE[4:8], PEOPLE[8:])
    assert [row for batch in theirs.read("people") for row in on_host(batch).to_pylist()] == rows
    assert tables_of(client)["people"][:4] == (ticket, 11, 5, 3)
    for options, expected in [
        ({"shards": 2}, rows[:4] + rows[8:]),
        ({"shard": 1, "shards": 2}, rows[4:8]),
        ({"start_row": 6}, rows[6:]),
        ({"start_row": 6, "shard": 1, "shards": 2}, rows[8:]),
        ({"stop_row": 99, "has_stop_row": 1}, rows),
        ({"has_stop_row": 1}, []),
    ]:
        assert c.table(read(c, client, "people", **options)).to_pylist() == expected
        assert c.table(read(c, client, ticket, "client_read_ticket", **options)).to_pylist() == expected
    for copy in (0, 2, 1):
        before = c.usage(c.out).total_bytes
        assert c.table(read(c, client, "people", copy=copy)).to_pylist() == rows
        assert (c.usage(c.out).total_bytes > before) == (copy == 1)
    for ctx, out in (None, None), (None, c.out), (c.ctx, None):
        if ctx or out or str(device) == str(cuarrow.Device.detect()):
            call("client_read", client, "people", ReadOptions(copy=1), ctx, out, stream := Stream())
            assert c.table(stream).to_pylist() == rows

    schema, [first, *_] = c.batches(read(c, client, "people"))
    put(c, client, "people")
    assert c.table(read(c, client, "people")) == PEOPLE.schema.empty_table()
    with fails("NOT_FOUND.*replaced or removed"):
        read(c, client, ticket, "client_read_ticket")
    call("client_remove", client, "people")
    assert list(tables_of(client)) == [FLIGHTS.stem]
    taken = c.run(schema, "take", c.schema(schema), first, *c.upload(pa.array([3, 0])))
    assert taken.to_pylist() == [rows[3], rows[0]]


def test_a_name_with_a_zero_byte_is_listed_whole(c, out, path):
    with cuarrow.Server(path, out=out) as server:
        server.put("a\0b", PEOPLE)
        [(name, (ticket, *_))] = tables_of(client := client_of(c, path)).items()
        assert name == "a\0b"
        assert c.table(read(c, client, ticket, "client_read_ticket")).to_pylist() == PEOPLE.to_pylist()
    eventually(lambda: out.usage().current_bytes == 0)


def test_a_c_server_allows_changes_only_if_asked(c, path):
    client = client_of(c, path)
    with ExitStack() as stack:
        stack.callback(call, "server_free", pointer_from("server_bind", path, c.ctx, c.out))
        assert tables_of(client) == {}
        with fails("REJECTED"):
            put(c, client, "people", PEOPLE)
    with ExitStack() as stack:
        options = library.ServerOptions(allow_changes=1)
        stack.callback(
            call, "server_free", pointer_from("server_bind_with_options", path, options, c.ctx, c.out)
        )
        put(c, client, "people", PEOPLE)
        for pattern, name, options in [
            ("NOT_FOUND", "absent", {}),
            ("absent", "people", {"columns": names(["absent"])}),
            ("shard", "people", {"shard": 1}),
            ("shard", "people", {"shard": 2, "shards": 2}),
            ("row", "people", {"start_row": 3, "stop_row": 2, "has_stop_row": 1}),
            ("`has_stop_row` is zero", "people", {"stop_row": 3}),
            ("`copy` is 3", "people", {"copy": 3}),
            ("`reserved` is not zeros", "people", {"reserved": (0, 0, 0, 1)}),
        ]:
            with fails(pattern):
                read(c, client, name, **options)
        with fails("NOT_FOUND"):
            call("client_remove", client, "absent")


def test_a_client_waits_for_its_server_only_if_asked(c, path):
    with fails("IO: .*socket"):
        tables_of(client_of(c, path, wait=0))
    with fails("TIMED_OUT"):
        tables_of(client_of(c, path, timeout_ms=10))

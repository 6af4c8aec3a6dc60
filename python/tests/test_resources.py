"""Resources, adaptors, sizes and defaults."""

import csv
import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest
from support import SAMPLE, eventually, on_host, run, values

import cuarrow
from cuarrow.testing import assert_resource_conforms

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


def zeros(size, out):
    return cuarrow.WritableArray("uint8", size, out=out).freeze()


def address_of(array):
    return array.buffers()[1].address


MAKERS = {
    "Pool": lambda pool: pool,
    "PinnedPool": lambda pool: cuarrow.PinnedPool(pool.device),
    "Direct": lambda pool: cuarrow.Direct(pool.device),
    "Managed": lambda pool: cuarrow.Managed(pool.device, prefetch=True),
    "DriverPool": lambda pool: cuarrow.DriverPool(pool.device),
    "Arena": lambda pool: cuarrow.Arena(pool, "1MiB"),
    "FixedSize": lambda pool: cuarrow.FixedSize(pool, "1KiB"),
    "BySize": lambda pool: cuarrow.BySize({8: cuarrow.FixedSize(pool, 8)}, pool),
    "Retry": lambda pool: cuarrow.Retry(pool, lambda error: False),
    "Logging": lambda pool: cuarrow.Logging(pool, "/dev/null"),
    "FailNth": lambda pool: cuarrow.FailNth(pool, 0),
    "Poison": cuarrow.Poison,
}


@pytest.mark.parametrize("name", MAKERS)
def test_each_resource_holds_a_batch(name, device):
    resource = MAKERS[name](cuarrow.Pool(device))
    kind = {"PinnedPool": "pinned", "Managed": "managed"}.get(name, "device")
    assert resource.kind == ("host" if device.cuda_ordinal is None else kind)
    assert type(resource) is getattr(cuarrow, name) and resource.device == device
    batch = cuarrow.record_batch(SAMPLE, out=resource)
    assert on_host(batch) == SAMPLE and resource.report().live_bytes > 0


def test_a_pool_has_a_name_and_a_limit(device):
    pool = cuarrow.Pool(device, limit="4MiB", name="scratch")
    with pytest.raises(MemoryError, match='5 MiB from Pool "scratch"') as failure:
        zeros(5 * MIB, pool)
    assert (pool.limit, failure.value.requested_bytes) == (4 * MIB, 5 * MIB)


def test_a_pool_gives_idle_memory_back_unless_told_not_to(device):
    keeping, usual = cuarrow.Pool(device, idle_time=None), cuarrow.Pool(device)
    quick = cuarrow.Pool(device, idle_time=0.01)
    for pool in (keeping, usual, quick):
        zeros(8, pool)
    eventually(lambda: quick.report().reserved_bytes == usual.report().reserved_bytes == 0)
    assert keeping.report().reserved_bytes > 0
    with pytest.raises(ValueError, match="idle_time: .* cannot be -1"):
        cuarrow.Pool(device, idle_time=-1)


def test_a_share_of_pinned_memory_is_a_share_of_the_host(device):
    limit = cuarrow.Limit(cuarrow.PinnedPool(device), "50%")
    assert limit.report().limit_bytes == cuarrow.Device.host().total_memory // 2


@pytest.mark.parametrize(
    ("placement", "name"), [("segregated", "Segregated"), ("best-fit", "BestFit"), ("bump", "Bump")]
)
def test_an_arena_places_blocks_as_it_is_asked(placement, name, out):
    arena = cuarrow.Arena(out, "3KiB", placement=placement)
    assert name in repr(arena) and out.usage().current_bytes == 3072
    blocks = [zeros(1024, arena) for _ in range(3)]
    hole = address_of(blocks.pop(1))
    if placement == "bump":
        with pytest.raises(MemoryError, match="Arena"):
            zeros(1024, arena)
    else:
        assert address_of(zeros(1024, arena)) == hole


def test_an_arena_divides_lent_memory_and_then_lets_its_owner_go(out):
    whole = zeros(4096, out).buffers()[1]
    cuarrow.ExecContext.synchronize_all(out.device)
    start, owner = whole.address, weakref.ref(whole)
    arena = cuarrow.Arena.from_raw(start, "4KiB", whole, out.device, placement="bump")
    column = cuarrow.array(np.arange(3), out=arena)
    del whole, arena
    assert (address_of(column), values(column)) == (start, [0, 1, 2]) and owner() is not None
    del column
    eventually(lambda: owner() is None)


def test_a_driver_pool_may_be_another_librarys(cuda, cupy):
    runtime = cupy.cuda.runtime
    pool = cuarrow.DriverPool.from_raw(runtime.deviceGetDefaultMemPool(0), None, cuda)
    column = cuarrow.array(np.arange(1000), out=pool)
    assert values(column) == list(range(1000)) and pool.report().reserved_bytes >= 8000


def test_requests_are_routed_by_size_to_fixed_blocks(out):
    blocks = cuarrow.FixedSize(out, "1KiB", 4)
    tiny, rest = cuarrow.Statistics(blocks), cuarrow.Statistics(out)
    router = cuarrow.BySize({"1KiB": blocks, 10: tiny}, rest)
    kept = [zeros(size, router) for size in (10, 11, 1024, 1025)]
    assert (tiny.usage().current_bytes, blocks.report().live_count, rest.usage().current_bytes) == (
        10,
        3,
        1025,
    )
    del kept
    assert (blocks.trim(), out.usage().current_bytes) == (4096, 0)


def test_a_context_stages_copies_where_it_is_told(device):
    pinned = cuarrow.PinnedPool(device)
    ctx = cuarrow.ExecContext(staging=pinned)
    assert (ctx.staging, ctx.device) == (pinned, device)
    zeros(100, pinned)
    assert (pinned.trim(), pinned.report().reserved_bytes) == (8 * MIB, 0)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (
            lambda pool: cuarrow.Arena(pool, "1MiB", placement="first"),
            ValueError,
            "use segregated, best-fit or bump",
        ),
        (lambda pool: cuarrow.Arena(pool, "5MiB"), MemoryError, "asked for 5 MiB"),
        (lambda pool: cuarrow.Arena(pool, (1 << 64) - 1), MemoryError, "no address space"),
        (lambda pool: cuarrow.Arena.from_raw(0, 4096, None, pool.device), ValueError, "4096 bytes at 0x0"),
        (lambda pool: cuarrow.Arena.from_raw(256, (1 << 64) - 1, None, pool.device), ValueError, "cannot be"),
        (lambda pool: cuarrow.DriverPool.from_raw(0, None, pool.device), ValueError, "cannot be null"),
        (lambda pool: cuarrow.FixedSize(pool, 0), ValueError, "must come to above 0"),
        (lambda pool: zeros(257, cuarrow.FixedSize(pool, 256)), ValueError, "larger than a block"),
        (lambda pool: cuarrow.BySize({1024: pool, "1KiB": pool}, pool), ValueError, "two routes for 1 KiB"),
        (lambda pool: cuarrow.BySize({1: "pool"}, pool), TypeError, "Resource"),
        (lambda pool: cuarrow.Retry(pool, True), TypeError, "hook must be a function, not bool"),
        (lambda pool: cuarrow.Logging(pool, "/nonexistent/log"), FileNotFoundError, "cannot create the log"),
        (lambda pool: cuarrow.Logging(pool, "/dev/full").flush(), OSError, "cannot write the log"),
        (lambda pool: assert_resource_conforms(lambda: 1), TypeError, "must return a resource, not int"),
        (lambda pool: cuarrow.set_defaults(resource=pool, pool_limit=1), ValueError, "resource= replaces"),
    ],
)
def test_bad_options_are_explained(make, kind, words, device):
    with pytest.raises(kind, match=words):
        make(cuarrow.Pool(device, limit="4MiB"))


def test_a_retry_hook_makes_room(out):
    limit, asked = cuarrow.Limit(out, 1000), []
    cache = [zeros(300, limit) for _ in range(3)]

    def evict(error):
        asked.append((error.kind, error.requested_bytes))
        return bool(cache) and cache.pop() is not None

    retry = cuarrow.Retry(limit, evict)
    kept = zeros(600, retry)
    assert (asked, len(cache)) == ([("OutOfMemory", 600)] * 2, 1)
    with pytest.raises(MemoryError, match="limit 1000 B"):
        zeros(len(kept), retry)


@pytest.mark.parametrize("exception", [KeyError, KeyboardInterrupt])
def test_a_retry_hooks_exception_reaches_the_caller(exception, out):
    def hook(error):
        raise exception("from the hook")

    retry = cuarrow.Retry(cuarrow.FailNth(out, 1), hook)
    with pytest.raises(exception, match="from the hook"):
        zeros(8, retry)
    assert len(zeros(8, retry)) == 8


def test_a_retry_hook_runs_on_a_servers_thread_where_its_exception_is_unraisable(out, path, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    retry = cuarrow.Retry(cuarrow.FailNth(out, 1), lambda error: 1 // 0)
    batch = cuarrow.record_batch(SAMPLE, out=out)
    with cuarrow.Server(path, allow_changes=True, out=retry):
        with pytest.raises(cuarrow.Error, match="fails on purpose"):
            cuarrow.Client(path, timeout=20).put("t", batch)
        assert seen == [ZeroDivisionError]


def test_an_object_whose_method_is_its_retry_hook_is_collected(out):
    class Cache:
        def __init__(self):
            self.out = cuarrow.Retry(out, self.evict)

        def evict(self, error):
            return False

    cache = weakref.ref(Cache())
    gc.collect()
    assert cache() is None


def test_the_log_has_each_allocation_failure_and_free(out, tmp_path):
    failing = cuarrow.FailNth(out, 2)
    logging = cuarrow.Logging(failing, tmp_path / "log.csv")
    column = zeros(100, logging)
    pointer = hex(address_of(column))
    assert not failing.has_failed()
    with pytest.raises(MemoryError, match="request 2 fails on purpose"):
        zeros(200, logging)
    del column
    logging.flush()
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [(row["Action"], row["Size"]) for row in rows] == [
        ("allocate", "100"),
        ("allocate failure", "200"),
        ("free", "100"),
    ]
    assert rows[0]["Pointer"] == rows[2]["Pointer"] == pointer and failing.has_failed()


def test_poison_finds_a_write_past_the_end(out):
    poison = cuarrow.Poison(out)
    zeros(256, poison)
    poison.check()
    column = zeros(256, poison)
    cuarrow.ExecContext.synchronize_all(out.device)
    # An arena over the guard bytes lets this test write them on either device.
    zeros(1, cuarrow.Arena.from_raw(address_of(column) + 256, 256, None, out.device))
    cuarrow.ExecContext.synchronize_all(out.device)
    del column
    with pytest.raises(ValueError, match="0 bytes past the end of the 256 bytes"):
        poison.check()


def test_poison_fills_freed_memory():
    pool = cuarrow.Pool(cuarrow.Device.host())
    address = address_of(zeros(4, cuarrow.Poison(pool)))
    assert ctypes.string_at(address, 4) == bytes([cuarrow.Poison.FREED] * 4)


def test_defaults_bound_the_pool_the_temporaries_and_the_streams(device):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        cuarrow.set_defaults(pool_limit="64MiB", pool_initial_size="2MiB", temp_limit="1MiB", thread_streams=3)
        report = cuarrow.default_resource().report()
        contexts = [ThreadPoolExecutor().submit(cuarrow.ExecContext.for_thread).result() for _ in range(8)]
        streams = {ctx.stream for ctx in contexts}
        column = cuarrow.array(pa.array([1, 2]))
        print(report.limit_bytes >> 20, report.reserved_bytes >> 20, contexts[0].temp.report().limit_bytes >> 20)
        print(len(streams), cuarrow.default_resource().report().live_count)
    """
    assert run(source, device=device).split() == ["64", "2", "1", "3", "1"]


@pytest.mark.parametrize("plugin", ["", "cuarrow._native.start_meter()"], ids=["alone", "metered"])
def test_the_default_resource_may_be_your_own_and_is_set_once(plugin, device):
    source = f"""
        {plugin}
        mine = cuarrow.Statistics(cuarrow.Pool())
        for options in ({{"thread_streams": 0}}, {{"resource": mine}}, {{}}):
            try:
                cuarrow.set_defaults(**options)
            except ValueError as error:
                print(error)
        column = cuarrow.array(pa.array([1, 2]))
        print(cuarrow.default_resource() is mine, cuarrow.ExecContext().temp == mine, mine.usage().current_bytes)
    """
    no_streams, too_late, result = run(source, device=device).splitlines()
    assert "from 1 to 1024, not 0" in no_streams and "already in use" in too_late and result == "True True 16"

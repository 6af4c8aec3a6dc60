"""The contract check, the pytest plugin, and the resources that they count."""

import inspect

import numpy as np
import pyarrow as pa
import pytest
from support import FLIGHTS, SAMPLE

import cuarrow
from cuarrow import col, compute
from cuarrow.testing import assert_resource_contract


class ArrowOf:
    def __init__(self, column):
        self.__arrow_c_device_array__ = column.__arrow_c_device_array__


def test_resources_count_and_limit(device):
    pool = cuarrow.Pool(device, limit=4 << 20)
    tracking = cuarrow.Tracking(pool)
    out = cuarrow.Statistics(cuarrow.Limit(tracking, 100))
    column = cuarrow.array(np.arange(10), out=out)
    with pytest.raises(MemoryError, match="limit 100 B"):
        cuarrow.array(np.arange(10), out=out)
    assert [live.size for live in tracking.live()] == [out.usage().current_bytes] == [80]
    assert "80" in tracking.leak_report() and "limit_bytes=4194304" in repr(pool.report())
    del column
    assert (tracking.leak_report(), pool.trim(), pool.report().reserved_bytes) == (None, 2 << 20, 0)


def test_the_packages_own_calls_keep_the_contract(device, path):
    batch = cuarrow.record_batch(SAMPLE, out=cuarrow.Pool(device))
    host = cuarrow.Pool(cuarrow.Device.host())
    with cuarrow.Server(path, out=host) as server:
        [received] = server.put("t", cuarrow.record_batch(SAMPLE, out=host)).open()
    for operation in (
        lambda ctx, out: compute.evaluate(col("s") == pa.scalar("a"), batch, ctx=ctx, out=out),
        lambda ctx, out: cuarrow.array(pa.array(["x" * 20], pa.string_view()), ctx=ctx, out=out),
        lambda ctx, out: cuarrow.array(ArrowOf(received["s"]), ctx=ctx, out=out),
        lambda ctx, out: compute.filter(batch, np.array([True, False, True]), ctx=ctx, out=out),
        lambda ctx, out: {"rows": 3, "sum": [compute.evaluate(col("n") + 1, batch, ctx=ctx, out=out)]},
        lambda ctx, out: cuarrow.record_batch(pa.Table.from_batches([SAMPLE] * 2), ctx=ctx, out=out),
        lambda ctx, out: cuarrow.record_batch(
            {"m": np.array([True]), "t": np.ones((1, 2))}, ctx=ctx, out=out
        ),
    ):
        assert assert_resource_contract(operation, device).out.current_bytes > 0


def test_an_operation_in_numba_keeps_the_contract_on_the_host():
    numba = pytest.importorskip("numba")
    host = cuarrow.Device.host()
    column = cuarrow.array(np.arange(100.0), out=cuarrow.Pool(host))

    @numba.njit
    def square(given, result):
        for row in range(len(given)):
            result[row] = given[row] ** 2

    def operation(ctx, out):
        result = cuarrow.WritableArray("float64", len(column), ctx=ctx, out=out)
        square(np.from_dlpack(column, copy=False), np.from_dlpack(result))
        return result.freeze()

    assert assert_resource_contract(operation, host).out.current_bytes == 800
    assert np.from_dlpack(operation(cuarrow.ExecContext(host), None)).tolist() == [n * n for n in range(100)]


def test_each_breach_is_named(device):
    kept = []

    def upload(ctx, out):
        return cuarrow.array(np.arange(4), ctx=ctx, out=out)

    def hides_the_cause(ctx, out):
        try:
            return upload(ctx, out)
        except MemoryError:
            raise RuntimeError("something else") from None

    for operation, rule in (
        (lambda ctx, out: kept.append(upload(ctx, ctx.temp)), "rule 1"),
        (lambda ctx, out: len(upload(ctx, out)), "rule 2"),
        (lambda ctx, out: upload(ctx, ctx.temp), "rule 3"),
        (lambda ctx, out: len(upload(ctx, None)), "rule 4"),
        (hides_the_cause, "rule 5.*something else"),
    ):
        with pytest.raises(AssertionError, match=rule):
            assert_resource_contract(operation, device)
    with pytest.raises(ZeroDivisionError):
        assert_resource_contract(lambda ctx, out: 1 // 0, device)
    with pytest.raises(TypeError, match="cannot be listed"):
        assert_resource_contract(lambda ctx, out: np.arange(1), device)


def failure_of(operation, device):
    with pytest.raises(AssertionError) as failure:
        assert_resource_contract(operation, device)
    return str(failure.value).splitlines()


def names(line, function, text):
    """Whether a line of a failure starts with the line of `function` that has `text`."""
    source, first = inspect.getsourcelines(function)
    [number] = [number for number, code in enumerate(source, first) if text in code]
    return line.split(": ")[0].endswith(f"test_testing.py:{number}")


def test_a_call_that_passes_on_out_and_ignores_ctx_is_named(device, out):
    batch = cuarrow.record_batch(SAMPLE, out=out)
    mask = cuarrow.array(np.array([True, False, True]), out=out)
    for call in (
        lambda out: compute.filter(batch, mask, out=out),
        lambda out: compute.evaluate(col("n") + 1, batch, out=out),
        lambda out: compute.sum(batch["n"], ctx=cuarrow.ExecContext(device), out=out),
        lambda out: cuarrow.array(SAMPLE["s"], out=out),
        lambda out: cuarrow.array(np.arange(3), out=out),
        lambda out: cuarrow.WritableArray("int8", 3, out=out).freeze(),
        lambda out: cuarrow.Array.from_buffers("int8", 3, [None, b"abc"], out=out),
        lambda out: batch.ensure_on(out=out),
    ):
        lines = failure_of(lambda ctx, out, call=call: call(out), device)
        assert names(lines[0], call, "out=out") and "rule 6" in lines[0] and "ignored `ctx`" in lines[0]
        assert len(lines) == 1 or device != cuarrow.Device.host()
        # The check has stopped watching this thread.
        assert assert_resource_contract(
            lambda ctx, out: batch.ensure_on(ctx=ctx, out=out), device
        ).allocations


def test_only_the_call_that_ignores_ctx_is_named(device):
    def operation(ctx, out):
        first = cuarrow.array(np.arange(3), ctx=ctx, out=out)
        second = [cuarrow.array(np.arange(4), out=out) for _ in range(5)]
        return first, second

    [line] = failure_of(operation, device)
    assert names(line, operation, "second = ")


def test_a_context_over_ctx_temp_and_calls_that_take_no_out_are_allowed(device, out):
    column = cuarrow.array(pa.array(["a", "bc"]), out=out)

    def operation(ctx, out):
        side = cuarrow.ExecContext(device, temp=cuarrow.Statistics(ctx.temp))
        return column.ensure_on(ctx=side, out=out), column.nbytes, len(column.to_host())

    assert assert_resource_contract(operation, device).out.current_bytes == 15


def test_a_failure_names_the_users_line_first_and_is_short(device):
    kept = []

    def upload(ctx, out):
        return cuarrow.array(np.arange(4), ctx=ctx, out=out)

    def hides_the_cause(ctx, out):
        try:
            return upload(ctx, out)
        except MemoryError:
            raise RuntimeError("many\nlines\n" * 20) from None

    for operation, rule in (
        (lambda ctx, out: kept.append(upload(ctx, ctx.temp)), "rule 1"),
        (lambda ctx, out: len(upload(ctx, out)), "rule 2"),
        (lambda ctx, out: upload(ctx, ctx.temp), "rule 3"),
        (lambda ctx, out: len(upload(ctx, None)), "rule 4"),
        (hides_the_cause, "rule 5"),
    ):
        first, caller, _ = failure_of(operation, device)
        assert names(first, upload, "cuarrow.array") and rule in first
        assert caller.startswith("  called from ") and names(caller, operation, "upload(")
    lines = failure_of(lambda ctx, out: [upload(ctx, ctx.temp) for _ in range(50)], device)
    assert len(lines) == 8 and "and 47 more" in lines


def test_memory_that_cuarrow_did_not_allocate_is_blamed_on_the_line_of_the_check():
    first, _ = failure_of(
        lambda ctx, out: cuarrow.array(np.arange(4), copy=False, ctx=ctx), cuarrow.Device.host()
    )
    assert names(first, failure_of, "assert_resource_contract") and "foreign memory" in first


def test_buffers_may_be_the_result(device):
    def buffers(ctx, out):
        return cuarrow.array(pa.array(["a", None]), ctx=ctx, out=out).buffers()

    assert assert_resource_contract(buffers, device).out.current_bytes == 1 + 12 + 1
    assert "rule 3" in failure_of(lambda ctx, out: buffers(ctx, ctx.temp)[1], device)[0]


def test_a_leak_report_has_one_entry_for_each_line_with_the_largest_first(out):
    tracking = cuarrow.Tracking(out, backtraces=True)

    def small():
        return cuarrow.array(np.arange(2), out=tracking)

    def leak():
        few = [cuarrow.array(np.arange(100), out=tracking) for _ in range(2)]
        return few, [small() for _ in range(500)]

    kept = leak()
    total, many, callers, few, _ = tracking.leak_report().splitlines()
    assert total == "9.4 KiB is live in 502 allocations"
    assert names(many, small, "cuarrow.array") and many.endswith(": 8,000 bytes in 500 allocations")
    assert names(callers.split(",")[0], leak, "small()") and "pytest" not in callers
    assert names(few, leak, "few = ") and few.endswith(": 1,600 bytes in 2 allocations")
    assert tracking.live()[0].lines[0] == few.split(": ")[0]
    del kept
    assert tracking.leak_report() is None


def test_each_kind_of_call_is_traced_to_its_line(out, path):
    tracking = cuarrow.Tracking(out, backtraces=True)
    batch = cuarrow.record_batch(SAMPLE, out=out)
    with cuarrow.Server(path, out=out) as server:
        ticket = server.put("t", batch)
        for call in (
            lambda: cuarrow.io.read(FLIGHTS, out=tracking),
            lambda: next(cuarrow.io.scan(FLIGHTS, out=tracking)),
            lambda: compute.filter(batch, col("n") > 1, out=tracking),
            lambda: next(ticket.open(copy=True, out=tracking)),
        ):
            made = max((live.number for live in tracking.live()), default=0)
            kept = call()
            new = [live for live in tracking.live() if live.number > made]
            assert len(kept) and new and all(names(live.lines[0], call, "out=tracking") for live in new)


def test_a_file_name_in_a_leak_report_stays_text(out):
    tracking = cuarrow.Tracking(out, backtraces=True)
    code = compile("cuarrow.array(np.arange(2), out=tracking)", "a\x1b[2J\n.py", "eval")
    _kept = eval(code, {"cuarrow": cuarrow, "np": np, "tracking": tracking})
    assert tracking.leak_report().splitlines()[1] == r"a\u{1b}[2J\n.py:1: 16 bytes in 1 allocation"


def test_the_plugin_adds_up_resources_and_counts_each_byte_once(pytester):
    pytester.makepyfile(
        test_stack="""
        import cuarrow, numpy, pytest
        KEPT = []

        @pytest.fixture(scope="module")
        def blocks():
            return cuarrow.FixedSize(cuarrow.Pool(), 1024)

        def test_stacked(blocks):
            resources = blocks, cuarrow.Arena(cuarrow.Pool(), "1MiB"), cuarrow.Managed()
            columns = [cuarrow.array(numpy.arange(100), out=out) for out in resources]

        def test_leaky(blocks):
            for _ in range(500):
                KEPT.append(cuarrow.array(numpy.arange(2), out=blocks))
    """
    )
    result = pytester.runpytest_subprocess("--cuarrow")
    result.assert_outcomes(passed=2, errors=1)
    leak = [
        "*leaked 8,000 bytes in 500 allocations",
        "test_stack.py:14: 8,000 bytes in 500 allocations",
        "=*",
    ]
    result.stdout.fnmatch_lines(leak, consecutive=True)
    result.stdout.fnmatch_lines(["* 2,400  *test_stacked"])


def test_the_plugin_reports_peaks_and_fails_leaks_only_when_asked(pytester):
    pytester.makepyfile("""
        import cuarrow, numpy, pytest
        KEPT = []

        @pytest.fixture(scope="module")
        def shared():
            return cuarrow.array(numpy.arange(5))

        @pytest.fixture
        def box():
            return []

        def test_tidy(shared, box):
            box.append(cuarrow.array(numpy.arange(1000)))

        def test_leaky():
            KEPT.append(cuarrow.array(numpy.arange(10), out=cuarrow.Pool()))
    """)
    unasked, asked = pytester.runpytest_subprocess(), pytester.runpytest_subprocess("--cuarrow")
    unasked.assert_outcomes(passed=2)
    unasked.stdout.no_fnmatch_line("*peak bytes*")
    asked.assert_outcomes(passed=2, errors=1)
    asked.stdout.fnmatch_lines(["*leaked 80 bytes in 1 alloc*", "* 8,000  *test_tidy", "* 80  *test_leaky"])

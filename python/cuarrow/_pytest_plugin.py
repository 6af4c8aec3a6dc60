"""`pytest --cuarrow` reports each test's peak, and fails a test whose memory outlives its fixtures.

A failure names the lines that allocated that memory.
"""

import gc
import time
from collections.abc import Generator
from typing import Any

import pytest

from . import _native

# Memory that a stream or a peer had comes back a moment after it is dropped.
_WAIT_FOR_FREES = 2.0
_PEAK = "cuarrow_peak_bytes"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--cuarrow", action="store_true", help="report each test's device memory, and fail leaks"
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--cuarrow"):
        # Resources that are made from now on are counted, those of fixtures and imports included.
        _native.start_meter()
        config.pluginmanager.register(_Meter())


class _Meter:
    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        self.passed: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        _native.start_meter()
        try:
            yield
        finally:
            _native.stop_meter()
            item.user_properties.append((_PEAK, _native.read_meter().peak_bytes))
        # A failed test's traceback holds its variables.
        self.passed = item

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        if self.passed is not item:
            return
        getattr(item, "funcargs", {}).clear()
        deadline = time.monotonic() + _WAIT_FOR_FREES
        while _native.read_meter().current_count and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.005)
        left = _native.read_meter()
        if count := left.current_count:
            total = f"{left.current_bytes:,} bytes in {count:,} allocation{'s' if count > 1 else ''}"
            pytest.fail(
                f"cuarrow: the test leaked {total}\n{_native.describe_metered_leaks()}", pytrace=False
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if isinstance(peak := dict(report.user_properties).get(_PEAK), int):
            self.peaks[report.nodeid] = peak

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("cuarrow: peak bytes")
        for name, peak in sorted(self.peaks.items(), key=lambda entry: -entry[1]):
            terminalreporter.line(f"{peak:>15,}  {name}")

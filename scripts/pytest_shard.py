"""A pytest plugin that runs one share of the tests, so that scripts/run-bundle can run the shares in parallel."""

import inspect
import re
from functools import cache
from pathlib import Path

import pytest

# A test whose source matches this races against a stalled stream or a short timeout, or reads the whole GPU's free memory.
NEEDS_THE_GPU_ALONE = re.compile(r"STALL|stalled|does_not_wait|spill_timeout|free_memory")
HOST, CUDA = (re.compile(rf"(?<=[\[-]){device}(?=[\]-])") for device in ("host", "cuda"))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shards", type=int, default=1, help="how many shares run in parallel")
    parser.addoption(
        "--shard", default="0", help="a share's number, or `alone` for the tests that are in no share"
    )
    parser.addoption(
        "--all-devices", action="store_true", help="run a test on the host even if it runs on CUDA"
    )
    parser.addoption("--outcomes", type=Path, help="a file to append each test's outcome to")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.outcomes:
        config.pluginmanager.register(Outcomes(config.option.outcomes))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.option.all_devices:
        names = {item.nodeid for item in items}
        items[:] = [item for item in items if not also_runs_on_cuda(item.nodeid, names)]
    # Dealing the tests out in turn spreads the cases of a slow test over all the shares.
    turns = {name: turn for turn, name in enumerate(sorted(set(map(group_of, items))))}
    source_of = cache(inspect.getsource)

    def share_of(item: pytest.Item) -> str:
        if isinstance(item, pytest.Function) and NEEDS_THE_GPU_ALONE.search(source_of(item.function)):
            return "alone"
        return str(turns[group_of(item)] % config.option.shards)

    items[:] = [item for item in items if share_of(item) == config.option.shard]


def group_of(item: pytest.Item) -> str:
    """The tests of a group share slow work, so they go to one share: Ray's cluster, or the run of a page of the manual."""
    if item.path.name == "test_ray.py":
        return item.path.name
    block = getattr(item, "callspec", None) and item.callspec.params.get("block")  # type: ignore[attr-defined]
    return str(getattr(block, "page", item.nodeid))


def also_runs_on_cuda(name: str, names: set[str]) -> bool:
    on_cuda = (f"{name[: host.start()]}cuda{name[host.end() :]}" for host in HOST.finditer(name))
    return not CUDA.search(name) and not names.isdisjoint(on_cuda)


class Outcomes:
    """Writes `passed`, `failed` or `ignored`, and the test's name, on a line for each test."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outcome = "passed"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write("failed" if report.failed else "ignored", report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup":
            self.outcome = "passed"
        if not report.passed:
            self.outcome = "failed" if report.failed else "ignored"
        if report.when == "teardown":
            self.write(self.outcome, report.nodeid)

    def write(self, outcome: str, name: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{outcome} {name}\n")

"""`benches/run` turns results into the tables and the chart of docs/performance.md.

Each test works on its own copy of the benchmarks and the page. Shell scripts stand in for the programs that need a GPU.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
from xml.etree import ElementTree

import pytest
from support import ROOT

PAGE, CHART, SHOWN = "docs/performance.md", "docs/performance.svg", "benches/results.jsonl"
SOCKET = "a bare socket's round trip"


def result(*fields):
    return dict(zip(("benchmark", "case", "who", "value", "unit"), fields, strict=True))


TICKETS = [
    result("tickets", "warm", "cuarrow", 2.5, "µs"),
    result("tickets", "warm", SOCKET, 25.0, "µs"),
    result("tickets", "a < b | c", "cuarrow", 12345.6, "µs"),
    result("tickets", "a < b | c", SOCKET, 1234.56, "µs"),
    result("idle readers", "idle", "cuarrow", 0.5, "% of a core"),
]
SPILLING = [
    result("spilling", "big", who, rate, "GB/s") for who, rate in (("cuarrow", 30.0), ("the driver", 40.0))
]


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "benches", folder / "benches")
        (folder / "docs").mkdir()
        for name in (PAGE, CHART):
            shutil.copy(ROOT / name, folder / name)

    def run(self, *arguments):
        env = os.environ | {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}"}
        command = [sys.executable, "benches/run", *arguments]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, check=False)

    def render(self, **groups):
        lines = [
            line
            for group, results in groups.items()
            for line in [{"group": group, "gpu": "NVIDIA X1", "driver": "1.2"}, *results]
        ]
        (self.folder / "run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return self.run("--render", "run.jsonl")

    def written(self):
        return [(self.folder / name).read_text() for name in (PAGE, CHART, SHOWN)]

    def block(self, name):
        return self.written()[0].split(f"<!-- figures: {name} -->\n")[1].split("\n\n")[0].splitlines()

    def bar(self, case):
        """The attributes of the case's bar, and the text beside it."""
        shapes = list(ElementTree.parse(self.folder / CHART).getroot())
        [index] = [index for index, shape in enumerate(shapes) if shape.text == case]
        return shapes[index + 1].attrib, shapes[index + 2].text

    def tick(self, label):
        return next(
            float(each.get("x"))
            for each in ElementTree.parse(self.folder / CHART).iter()
            if each.text == label
        )

    def script(self, name, results=(), then=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = "".join(json.dumps(each) + "\n" for each in results)
        path.write_text(f"#!/bin/sh\ncat <<'END'\n{lines}END\n{then}\n")
        path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_the_page_and_the_chart_show_the_saved_results(checkout):
    before = checkout.written()
    assert checkout.run("--render").returncode == 0
    assert checkout.written() == before


def test_a_run_fills_its_tables_and_leaves_the_others(checkout):
    others = checkout.block("queries")
    assert checkout.render(tickets=TICKETS, spilling=SPILLING).returncode == 0
    assert checkout.block("tickets") == [
        f"| opening a ticket | cuarrow, µs | {SOCKET}, µs |",
        "| --- | ---: | ---: |",
        "| warm | **2.50** | 25.0 |",
        r"| a < b \| c | **12,346** | 1,235 |",
    ]
    assert checkout.block("spilling")[2:] == ["| big | **30.0** | 75 |"]
    assert checkout.block("queries") == others
    assert "- On one NVIDIA X1, with driver 1.2: `tickets`, `spilling`." in checkout.block("machines")


def test_a_later_run_of_another_group_keeps_an_earlier_one(checkout):
    checkout.render(tickets=TICKETS)
    checkout.render(spilling=SPILLING)
    assert checkout.block("idle readers")[2:] == ["| idle | 0.50 |"]
    assert checkout.bar("warm")[1] == f"10.0× {SOCKET}"


def test_wins_go_right_and_losses_go_left_on_a_logarithmic_axis(checkout):
    checkout.render(tickets=TICKETS, spilling=SPILLING)
    even, decade = checkout.tick("1×"), checkout.tick("10×") - checkout.tick("1×")
    for case, kind, figure, start, end in [
        ("warm", "win", f"10.0× {SOCKET}", 0, 1),
        ("a < b | c", "loss", f"0.10× {SOCKET}", -1, 0),
        ("big", "loss", "0.75× the driver", math.log10(0.75), 0),
    ]:
        bar, text = checkout.bar(case)
        left, right = float(bar["x"]), float(bar["x"]) + float(bar["width"])
        assert (bar["class"], text) == (kind, figure)
        assert (left, right) == pytest.approx((even + start * decade, even + end * decade), abs=1.5)


def test_a_bar_is_against_the_fastest_peer(checkout):
    times = {"1 MiB": (10, 40, 20), "1 GiB": (10, 5, 20)}
    results = [
        result("handover", case, who, time, "µs")
        for case, row in times.items()
        for who, time in zip(("cuarrow", "Arrow C++", "PyTorch"), row, strict=True)
    ]
    checkout.render(handover=results)
    assert [checkout.bar(case)[1] for case in times] == ["2.00× PyTorch", "0.50× Arrow C++"]


@pytest.mark.parametrize(
    "results, words",
    [
        (TICKETS[1:], "no result for the row 'warm' and the column 'cuarrow, µs'"),
        (TICKETS[:4], "'idle readers' has no result"),
        ([*TICKETS, TICKETS[0]], "2 results for the row 'warm'"),
        ([*TICKETS, result("tikets", "warm", "cuarrow", 1, "µs")], "no table 'tikets'"),
        ([TICKETS[0] | {"value": 0}, *TICKETS[1:]], "must be above zero"),
    ],
)
def test_an_incomplete_run_is_named_and_changes_none_of_its_tables(checkout, results, words):
    before = checkout.block("tickets"), checkout.block("idle readers")
    done = checkout.render(tickets=results, spilling=SPILLING)
    assert done.returncode == 1 and words in done.stderr
    assert (checkout.block("tickets"), checkout.block("idle readers")) == before
    assert checkout.block("spilling")[2:] == ["| big | **30.0** | 75 |"]


def test_a_missing_peer_is_named_when_it_would_be_a_row(checkout):
    results = [
        result("handover", case, who, 1, "µs")
        for case in ("1 MiB", "1 GiB")
        for who in ("cuarrow", "PyTorch")
    ]
    done = checkout.render(handover=results)
    assert done.returncode == 1 and "no result of 'Arrow C++'" in done.stderr


@pytest.mark.parametrize(
    "line", [{"case": "warm"}, TICKETS[0] | {"value": None}, TICKETS[0] | {"value": math.nan}, 7]
)
def test_a_damaged_file_is_an_error_that_gives_the_line(checkout, line):
    before = checkout.written()
    done = checkout.render(spilling=SPILLING, tickets=[line])
    assert done.returncode == 2 and "run.jsonl, line 5" in done.stderr
    assert checkout.written() == before


def test_groups_go_on_after_one_fails_and_their_results_are_saved(checkout):
    folder, before = checkout.folder, checkout.block("spilling")
    checkout.script("bin/nvidia-smi", then="echo NVIDIA X2, 3.4")
    checkout.script("stage/benches/spill", SPILLING, then="exit 3")
    checkout.script("stage/benches/tickets", TICKETS, then="echo a warning")
    (folder / "stage/data").mkdir()
    (folder / "dist/bundle").mkdir(parents=True)
    with tarfile.open(folder / "dist/bundle/bundle.tar.xz", "w:xz") as bundle:
        bundle.add(folder / "stage", ".")

    done = checkout.run("spilling", "allocation", "scans", "tickets")
    assert done.returncode == 1 and "a warning" in done.stdout
    for words in ("spill exited with status 3", "dist/peers/run", "load needs flights.parquet"):
        assert words in done.stderr
    assert checkout.block("spilling") == before
    assert checkout.block("idle readers")[2:] == ["| idle | 0.50 |"]

    [saved] = (folder / "dist/results").iterdir()
    lines = [json.loads(line) for line in saved.read_text().splitlines()]
    assert [line for line in lines if "group" not in line] == SPILLING + TICKETS
    assert {(line["gpu"], line["driver"]) for line in lines if "group" in line} == {("NVIDIA X2", "3.4")}
    elsewhere = Checkout(folder / "elsewhere")
    assert elsewhere.run("--render", saved).returncode == 1
    assert elsewhere.written() == checkout.written()


def test_an_unknown_group_is_refused_with_the_known_ones(checkout):
    done = checkout.run("ticket")
    assert done.returncode == 2 and "no group 'ticket'" in done.stderr and "tickets" in done.stderr


def test_every_name_that_a_table_asks_for_is_in_a_program_of_its_group(monkeypatch):
    """Most of the programs need a GPU, so this looks for the names in their source."""
    monkeypatch.syspath_prepend(ROOT / "benches")
    from figures.groups import GROUPS

    patterns = {"rust": ["{}.rs"], "python": ["{}"], "peer": ["peers/{}.cu", "peers/{}_cuda.cpp"]}
    for group in GROUPS.values():
        paths = [ROOT / "benches" / each.format(p.name) for p in group.programs for each in patterns[p.kind]]
        sources = [path.read_text() for path in paths if path.exists()]
        assert len(sources) == len(group.programs)
        for table in group.tables:
            parts = [*table.columns, *table.comparisons]
            names = {
                getattr(part, field, None) for part in parts for field in ("unit", "who", "case", "ours")
            }
            names |= {table.benchmark, *(peer for each in table.comparisons for peer in each.peers)}
            assert [name for name in names - {None} if f'"{name}"' not in "".join(sources)] == []

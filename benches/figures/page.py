"""Rewrites the tables of docs/performance.md, and its chart, from the latest complete run of each group."""

import re
from pathlib import Path

from . import chart
from .groups import GROUPS
from .results import FigureError, Run, read_runs

ROOT = Path(__file__).parents[2]
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
# The runs that the page shows. They let the chart be drawn again after only some groups have run.
SHOWN_RUNS = ROOT / "benches/results.jsonl"


def problems_of(run: Run) -> list[str]:
    """The reasons why a run cannot replace its group's tables. There are none if the run is complete."""
    if run.errors:
        return run.errors
    if run.group not in GROUPS:
        return ["there is no such group"]
    tables = GROUPS[run.group].tables
    unknown = {result.benchmark for result in run.results} - {table.benchmark for table in tables}
    problems = [f"the group has no table {name!r}" for name in sorted(unknown)]
    for table in tables:
        try:
            table.to_markdown(run.results)
            for comparison in table.comparisons:
                chart.bars(table, comparison, run.results)
        except FigureError as error:
            problems.append(str(error))
    return problems


def update(complete_runs: list[Run]) -> None:
    """Each run replaces all the tables of its group. The other groups keep their figures."""
    latest = {run.group: run for run in [*read_runs(SHOWN_RUNS), *complete_runs]}
    runs = [latest[name] for name in GROUPS if name in latest]
    page = _replace(PAGE.read_text("utf-8"), "machines", _machines(runs))
    sections: dict[str, list[chart.Bar]] = {}
    for run in runs:
        for table in GROUPS[run.group].tables:
            page = _replace(page, table.benchmark, table.to_markdown(run.results))
            for comparison in table.comparisons:
                sections.setdefault(comparison.title, []).extend(chart.bars(table, comparison, run.results))
    CHART.write_text(chart.draw(list(sections.items())), "utf-8")
    PAGE.write_text(page, "utf-8")
    SHOWN_RUNS.write_text("".join(run.to_lines() for run in runs), "utf-8")


def _replace(page: str, name: str, text: str) -> str:
    """Replaces the lines from the comment `<!-- figures: NAME -->` to the next empty line."""
    marker = f"<!-- figures: {name} -->\n"
    page, count = re.subn(re.escape(marker) + r"(?:.+\n)*", lambda _: f"{marker}{text}\n", page)
    if count != 1:
        raise FigureError(f"{PAGE} must have the line {marker.strip()} once, and has it {count} times")
    return page


def _machines(runs: list[Run]) -> str:
    groups: dict[str, list[str]] = {}
    for run in runs:
        groups.setdefault(f"one {run.gpu}, with driver {run.driver}", []).append(f"`{run.group}`")
    if len(groups) == 1:
        return f"Every group of benchmarks ran on {next(iter(groups))}."
    return "\n".join(f"- On {machine}: {', '.join(names)}." for machine, names in groups.items())

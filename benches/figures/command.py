"""The command line of `benches/run`."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from . import page
from .groups import GROUPS
from .results import FigureError, Run, read_runs
from .runner import Runner


def main() -> int:
    arguments = _parse_arguments()
    try:
        if arguments.render is None:
            runs = _measure(arguments.groups or list(GROUPS), arguments.dist.resolve(), arguments.out)
        else:
            runs = [run for path in arguments.render for run in read_runs(path)]
        checked = [(run, page.problems_of(run)) for run in runs]
        page.update([run for run, problems in checked if not problems])
    except (FigureError, OSError) as error:
        print(f"benches/run: {error}", file=sys.stderr)
        return 2
    incomplete = [(run, problems) for run, problems in checked if problems]
    print(f"Wrote {page.PAGE} and its chart, with {len(runs) - len(incomplete)} of {len(runs)} new runs.")
    for run, problems in incomplete:
        print(
            f"{run.group} failed, so this run changed none of its tables:",
            *problems,
            sep="\n  ",
            file=sys.stderr,
        )
    return 1 if incomplete else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Runs the benchmarks beside their peers on a GPU, saves their results as JSON, and rewrites the "
        "tables and the chart of docs/performance.md. A group that fails keeps its old tables.",
        epilog=f"The groups are {', '.join(GROUPS)}.",
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="the groups to run (default: all)")
    parser.add_argument(
        "--dist",
        type=Path,
        default=page.ROOT / "dist",
        metavar="DIR",
        help="the folder with bundle/, bindings/ and peers/ (default: dist)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=page.ROOT / "dist/results",
        metavar="DIR",
        help="the folder for the file of results (default: dist/results)",
    )
    parser.add_argument(
        "--render",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="run nothing, and take the results from these files, oldest first; this needs no GPU",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}. {parser.epilog}")
    if arguments.groups and arguments.render is not None:
        parser.error("--render takes every group in its files, so name no groups with it")
    return arguments


def _measure(groups: list[str], dist: Path, out: Path) -> list[Run]:
    """Saves each group's results as soon as it ends, so that an interrupted run loses only one group."""
    runs, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as work:
        runner = Runner(dist, Path(work))
        out.mkdir(parents=True, exist_ok=True)
        path = out / time.strftime("run-%Y%m%d-%H%M%S.jsonl", time.gmtime())
        print(f"On one {runner.gpu}, with driver {runner.driver}. The results go to {path}.", flush=True)
        runner.prepare(groups)
        print(f"{'unpacking':12} {time.monotonic() - start:4.0f} s", flush=True)
        for group in groups:
            group_start = time.monotonic()
            runs.append(run := runner.run(group))
            with path.open("a", encoding="utf-8") as file:
                file.write(run.to_lines())
            outcome = "; ".join(page.problems_of(run)) or f"{len(run.results)} results"
            print(f"{group:12} {time.monotonic() - group_start:4.0f} s  {outcome}", flush=True)
    print(f"{'in all':12} {time.monotonic() - start:4.0f} s", flush=True)
    return runs

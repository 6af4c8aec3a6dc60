"""Runs groups of programs on a GPU machine, and collects the results that they print."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .groups import FLIGHTS, GROUPS, TPCH, Program
from .results import FigureError, Result, Run

BENCHES = Path(__file__).parents[1]
# A program that takes more seconds than this has hung.
TIME_LIMIT = 180


class Runner:
    """Runs what is packed in `dist`. It unpacks into the empty folder `work`."""

    def __init__(self, dist: Path, work: Path) -> None:
        self.gpu, self.driver = _gpu_and_driver()
        self.work, self.data = work, work / "data"
        self.bundle, self.bindings = dist / "bundle/bundle.tar.xz", dist / "bindings/bindings.tar.xz"
        self.peers = dist / "peers/run"
        search_path = [str(work / "site"), str(BENCHES), os.environ.get("PYTHONPATH", "")]
        self.environment = {
            "CUARROW_DEVICE": "cuda:0",
            "CUARROW_CACHE_DIR": str(work / "kernels"),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        }

    def prepare(self, groups: list[str]) -> None:
        """Unpacks the programs and generates the data, side by side, and waits for all of it."""
        self.data.mkdir()
        commands: list[list[str | Path]] = [
            ["tar", "-C", self.work, "-xf", archive, *folders]
            for archive, folders in ((self.bundle, ["./benches", "./data"]), (self.bindings, ["./site"]))
            if archive.exists()
        ]
        needs_tpch = any(TPCH in program.data for name in groups for program in GROUPS[name].programs)
        if needs_tpch and shutil.which("tpchgen-cli"):
            tables = ["--scale-factor=10", "--tables=lineitem,orders,customer"]
            commands.append(["tpchgen-cli", "parquet", *tables, f"--output-dir={self.data / TPCH}"])
        with tempfile.TemporaryFile() as log:
            processes = [subprocess.Popen(command, stdout=log, stderr=log) for command in commands]
            if failed := [str(command[0]) for command, each in zip(commands, processes) if each.wait()]:
                log.seek(0)
                raise FigureError(f"{' and '.join(failed)} failed: {log.read().decode(errors='replace')}")

    def run(self, group: str) -> Run:
        """Runs none of the group's programs if one of them lacks something."""
        programs, run = GROUPS[group].programs, Run(group, self.gpu, self.driver)
        run.errors = [f"{program.name} needs {what}" for program in programs for what in self._lacks(program)]
        if not run.errors:
            for program in programs:
                self._collect(program, run)
        return run

    def _lacks(self, program: Program) -> list[str]:
        built = {"rust": self.bundle, "python": self.bindings, "peer": self.peers}[program.kind]
        sources = {FLIGHTS: f"{FLIGHTS} in the bundle", TPCH: "tpchgen-cli on the PATH"}
        return [
            *([] if built.exists() else [str(built)]),
            *(sources[name] for name in program.data if not (self.data / name).exists()),
            *(
                f"the Python package {name}"
                for name in program.packages
                if not importlib.util.find_spec(name)
            ),
        ]

    def _collect(self, program: Program, run: Run) -> None:
        commands: dict[str, list[str | Path]] = {
            "rust": [self.work / "benches" / program.name],
            "python": [sys.executable, BENCHES / program.name, *program.data],
            "peer": [self.peers, program.name],
        }
        # With a pipe, a child that outlived the program would keep the output open.
        with tempfile.TemporaryFile() as output:
            if error := self._execute(commands[program.kind], output.fileno()):
                run.errors.append(f"{program.name} {error}")
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
        for line in lines:
            if not line.startswith("{"):
                print(line)
                continue
            try:
                run.results.append(Result(**json.loads(line)))
            except (TypeError, ValueError) as reason:
                run.errors.append(f"{program.name} printed {line!r}, which is not a result: {reason}")

    def _execute(self, command: list[str | Path], output: int) -> str | None:
        """Says what went wrong, if anything did."""
        try:
            process = subprocess.Popen(
                command,
                cwd=self.data,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                start_new_session=True,
            )
        except OSError as error:
            return f"did not start: {error}"
        try:
            status = process.wait(TIME_LIMIT)
        except subprocess.TimeoutExpired:
            return f"did not finish in {TIME_LIMIT} seconds"
        finally:
            # Children that the program left behind would share the GPU with the next program.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"exited with status {status}" if status else None


def _gpu_and_driver() -> tuple[str, str]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    try:
        gpu, _, driver = subprocess.check_output(query, text=True).strip().rpartition(", ")
    except (OSError, subprocess.CalledProcessError) as error:
        raise FigureError(f"found no GPU ({error}); without one, only --render works") from error
    return gpu, driver

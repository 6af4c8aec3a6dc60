"""Finds the code in the README and the manual, and runs it. docs/development.md has the rules for writing it."""

import ast
import contextlib
import importlib.util
import os
import re
import select
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass

from support import FIX_NUMBA, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A fenced block, and the block of text directly after it, if there is one.
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$(?:\s*^```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
# A script prints this after each of its blocks.
SEPARATOR = "\x1e"
TIMEOUT = 180


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str
    output: str | None

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        """The name in a first line such as "# serve.py"."""
        named = re.match(r"# (\w+\.py)\n", self.code)
        return named and named[1]

    @property
    def is_in_script(self):
        return self.language == "python" and not self.file

    @property
    def commands(self):
        lines = (line.strip() for line in self.code.replace("\\\n", "").splitlines())
        return [re.sub(r"\s+#.*", "", line) for line in lines if line and not line.startswith("#")]


@dataclass(frozen=True)
class Result:
    printed: str = ""
    failure: str | None = None
    skipped_for: str | None = None


def blocks_of(page):
    """The page's Python, and those of its shell blocks that can run without a checkout or a network."""
    text, name = page.read_text(), str(page.relative_to(ROOT))
    blocks = [
        Block(name, text.count("\n", 0, found.start()) + 1, *found.groups()) for found in BLOCK.finditer(text)
    ]
    files = {block.file for block in blocks if block.language == "python"}
    return [
        block
        for block in blocks
        if block.language == "python"
        or (block.language == "sh" and all(can_run(command, files) for command in block.commands))
    ]


def can_run(command, files):
    words = re.sub(r"^(\w+=\S+ )+", "", command).split()
    if words[0] in ("python", "pytest"):
        return words[1:3] == ["-m", "cuarrow"] or not files.isdisjoint(words)
    return words[0] in ("cuarrow", "./my-program")


def matches(shown, printed, device):
    """In what a page shows, "..." stands for any text, and "cuda:0" for the device."""
    shown, printed = (re.sub(r" +$", "", text, flags=re.MULTILINE).strip() for text in (shown, printed))
    pattern = ".*".join(map(re.escape, shown.replace("cuda:0", device).split("...")))
    return re.fullmatch(pattern, printed, re.DOTALL) is not None


def unmet_needs(blocks, device):
    """What this machine lacks, for each block that starts with "# Needs" and cannot run."""
    unmet, undefined = {}, {}
    for block in blocks:
        nodes = list(ast.walk(ast.parse(block.code))) if block.language == "python" else []
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        defined = {alias.asname or alias.name for node in imports for alias in node.names}
        defined |= {name.id for name in names if isinstance(name.ctx, ast.Store)}

        lacks = []
        if block.code.startswith("# Needs"):
            if "GPU" in block.code.splitlines()[0] and device == "host":
                lacks.append("a GPU")
            modules = [getattr(node, "module", alias.name) for node in imports for alias in node.names]
            lacks += [module for module in modules if not importlib.util.find_spec(module.split(".")[0])]
            # A block cannot run without an earlier block whose names it uses.
            lacks += [undefined[name.id] for name in names if name.id in undefined.keys() - defined]
        if lacks:
            unmet[block] = lacks[0]
            undefined |= dict.fromkeys(defined, lacks[0])
    return unmet


class Terminal:
    """An empty folder, with the commands and the data that the pages take for granted."""

    def __init__(self, folder, device):
        self.folder, self.job = folder, None
        (folder / "trips").mkdir()
        # The pages show January's figures.
        for name in ("flights.parquet", "fares.parquet", "trips/january.parquet"):
            (folder / name).symlink_to(ROOT / "testdata/flights-january.parquet")

        python = shlex.quote(sys.executable)
        (folder / "bin").mkdir()
        for name, command in {
            "bin/python": python,
            "bin/pytest": f"{python} -m pytest",
            "bin/cuarrow": f"{python} -m cuarrow",
            "my-program": f"{python} -c 'import cuarrow; cuarrow.io.read(\"flights.parquet\")'",
        }.items():
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)

        self.env = os.environ | {
            "CUARROW_DEVICE": device,
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            # A page may rewrite a module within a second.
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def start(self, command, stderr=subprocess.STDOUT):
        return subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )

    def run(self, command, stderr=subprocess.STDOUT):
        process = self.start(command, stderr)
        try:
            printed, errors = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            return Result(stop(process), f"`{command}` did not end")
        failure = f"`{command}` ended with status {process.returncode}\n{errors or ''}"
        return Result(printed, failure if process.returncode else None)

    def run_in_background(self, command):
        """Replaces the previous job, and waits for the line with which this one says that it is ready."""
        self.close()
        self.job = self.start(command, stderr=None)
        has_printed = select.select([self.job.stdout], [], [], TIMEOUT)[0]
        line = self.job.stdout.readline() if has_printed else ""
        return Result(line, None if line else f"`{command}` printed nothing")

    def close(self):
        if self.job:
            stop(self.job)
            self.job = None


def stop(process):
    """Kills a process and its children, and gives what they had printed."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


def run_page(blocks, folder, device):
    """The result of each block. The page's script runs first, and then its files and commands in their order."""
    unmet = unmet_needs(blocks, device)
    results = {block: Result(skipped_for=need) for block, need in unmet.items()}
    blocks = [block for block in blocks if block not in unmet]
    with contextlib.closing(Terminal(folder, device)) as terminal:
        results |= run_script([block for block in blocks if block.is_in_script], terminal)
        for block in blocks:
            if block.language == "sh":
                results[block] = run_commands(block, terminal)
            elif block.file:
                (folder / block.file).write_text(block.code)
                results[block] = Result() if block.output is None else terminal.run(f"python {block.file}")
    return results


def run_script(blocks, terminal):
    if not blocks:
        return {}
    # If the output cites a line, as in "leaky.py:6", the script takes that name.
    cited = re.search(r"(\w+\.py):\d", "".join(block.output or "" for block in blocks))
    name = cited[1] if cited else "example.py"
    # Processes that the script spawns import it under another name.
    separator = f"if __name__ == '__main__': print(end={SEPARATOR!r})\n"
    codes = [f"{FIX_NUMBA}\n{block.code}" if "numba" in block.code else block.code for block in blocks]
    (terminal.folder / name).write_text("".join(code + separator for code in codes))

    script = terminal.run(f"python {name}", stderr=subprocess.PIPE)
    outputs = script.printed.split(SEPARATOR)
    # A failure belongs to the block that was running, or to the last one if the script failed as it exited.
    last = min(len(outputs), len(blocks)) - 1
    results = dict.fromkeys(blocks, Result(failure=f"the script ended in {blocks[last]}"))
    results |= dict(zip(blocks[:last], map(Result, outputs)))
    return results | {blocks[last]: Result("".join(outputs[last:]), script.failure)}


def run_commands(block, terminal):
    printed, shows_failure = "", re.search(r"\b(failed|error)\b", block.output or "")
    for command in block.commands:
        is_job = command.endswith("&")
        result = terminal.run_in_background(command[:-1]) if is_job else terminal.run(command)
        printed += result.printed
        if result.failure and not shows_failure:
            return Result(printed, result.failure)
    return Result(printed)

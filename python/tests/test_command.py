"""The `cuarrow` command in the wheel. The command's own crate tests what it does."""

import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import FLIGHTS, ROOT

import cuarrow

COMMAND = [sys.executable, "-m", "cuarrow"]


def finished(*arguments, command=COMMAND, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    ended = subprocess.run([*command, *arguments], text=True, timeout=300, check=False, **options)
    return ended.returncode, ended.stdout, ended.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--version"], 0, f"cuarrow {cuarrow.__version__}\n"),
        (["--help"], 0, "Usage: cuarrow "),
        ([], 2, "Usage: cuarrow "),
        (["no-such-command"], 2, "unrecognized subcommand"),
        (["ls", b"no-such-\xff"], 1, "cuarrow: "),
    ],
)
def test_it_ends_as_the_native_command_does(arguments, code, words, tmp_path):
    outcome = finished(*arguments, cwd=tmp_path)
    assert outcome[0] == code and words in outcome[2 if code else 1]
    if "CUARROW_COMMAND" in os.environ:
        assert outcome == finished(*arguments, command=[os.environ["CUARROW_COMMAND"]], cwd=tmp_path)


def test_a_closed_pipe_is_an_error_with_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    code, _, complaint = finished("completions", "bash", stdout=writing)
    os.close(writing)
    assert code == 1 and complaint.startswith("cuarrow: cannot print") and complaint.count("\n") == 1


def test_the_script_starts_the_same_package_again(device, tmp_path):
    """The script is the one that pip writes. The working directory has modules that must not be imported."""
    [entry] = importlib.metadata.distribution("cuarrow").entry_points.select(group="console_scripts")
    script = tmp_path / "bin" / entry.name
    script.parent.mkdir()
    script.write_text(f"from {entry.module} import {entry.attr}\n{entry.attr}()")
    for name in ("cuarrow.py", "signal.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    arguments = ["demo", "--device", str(device), ROOT / "testdata/flights-january.parquet"]
    code, printed, complaint = finished(*arguments, command=[sys.executable, script], cwd=tmp_path)
    assert (entry.name, code, complaint) == ("cuarrow", 0, "") and "27,004" in printed


def test_the_doctor_starts_a_second_process_and_finds_nvidias_wheel(device):
    if "/nvidia/cu13/lib/" not in os.environ.get("CUARROW_NVRTC", ""):
        pytest.skip("needs CUARROW_NVRTC to be in NVIDIA's wheel")
    library = Path(os.environ["CUARROW_NVRTC"])
    env = os.environ | {
        "CUARROW_NVRTC": "",
        "PYTHONPATH": f"{library.parents[3]}:{Path(cuarrow.__file__).parents[1]}",
    }
    code, printed, _ = finished("doctor", "--device", str(device), env=env)
    assert code == 0 and "a second process read what this one shared" in printed
    assert re.search(r"^NVRTC +yes ", printed, re.MULTILINE)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_server_cleanly(path, ending):
    arguments = ["serve", "--device", "host", "--json", path, FLIGHTS]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            assert json.loads(server.stdout.readline())["tables"] == len(cuarrow.Client(path).list()) == 1
            server.send_signal(ending)
            assert (server.wait(60), server.stderr.read(), path.exists()) == (0, b"", False)
        finally:
            server.kill()


def test_ctrl_c_ends_a_command_that_is_waiting(tmp_path):
    with cuarrow.listen(tmp_path / "silent") as listener:
        command = [*COMMAND, "ls", listener.path]
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore) as waiting:  # noqa: PLW1509
            try:
                request = listener.accept(timeout=60)
                waiting.send_signal(signal.SIGINT)
                assert (waiting.wait(60), waiting.stderr.read()) == (-signal.SIGINT, b"")
                assert request.process_id == waiting.pid
            finally:
                waiting.kill()

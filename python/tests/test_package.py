"""What the wheel promises."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

import cuarrow


def test_importing_loads_no_driver_and_no_other_package():
    source = """
        import sys, cuarrow
        print("libcuda" in open("/proc/self/maps").read(), {"numpy", "pyarrow", "ray", "torch"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", "if 1:" + source], text=True) == "False set()\n"


def test_nvidias_wheel_is_found():
    if "/nvidia/cu13/lib/" not in os.environ.get("CUARROW_NVRTC", ""):
        pytest.skip("needs CUARROW_NVRTC to be in NVIDIA's wheel")
    library = Path(os.environ["CUARROW_NVRTC"])
    source = "cuarrow._native.try_nvrtc(90); print(open('/proc/self/maps').read())"
    folders = f"{library.parents[3]}:{Path(cuarrow.__file__).parents[1]}"
    assert str(library) in run(source, env={"CUARROW_NVRTC": "", "PYTHONPATH": folders})


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "allowed").write_text("cuarrow._native.__all__\n")
    command = [
        sys.executable,
        "-m",
        "mypy.stubtest",
        "--concise",
        "--allowlist",
        "allowed",
        "cuarrow._native",
    ]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout


def test_an_empty_device_variable_means_auto():
    assert run("print(cuarrow.Pool().device == cuarrow.Device.detect())", device="") == "True"


def test_detecting_a_device_ignores_the_default():
    source = "print(cuarrow.Device.detect() == cuarrow.Device('auto'))"
    assert run(source, device="cuda:99") == "True"

"""What the wheel promises, and the examples in the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, MEND_NUMBA, ROOT, run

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


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/kernels.md", "docs/files.md", "docs/spilling.md"]
)
def test_the_examples_run(page, tmp_path, device):
    """A block that starts with "# Needs" runs only on a card."""
    blocks = [
        block
        for block in examples(page)
        if not block.startswith("# Needs") or device != cuarrow.Device.host()
    ]
    # The examples assert January's figures.
    (tmp_path / "flights.parquet").symlink_to(ROOT / "testdata/flights-january.parquet")
    source = "\n".join([MEND_NUMBA, *blocks, "print('ran')"])
    assert blocks and run(source, device=device, cwd=tmp_path).endswith("ran")


def test_the_leak_report_in_the_docs_is_what_its_example_prints(tmp_path, device):
    [example] = examples("docs/testing.md")
    (tmp_path / "leaky.py").write_text(example)
    printed = run("import runpy; runpy.run_path('leaky.py')", device=device, cwd=tmp_path)
    assert f"```text\n{printed}\n```" in (ROOT / "docs/testing.md").read_text()


def test_the_page_on_aggregates_shows_what_its_examples_print(tmp_path, device):
    page = "docs/aggregates.md"
    (tmp_path / "flights.parquet").symlink_to(ROOT / "testdata/flights-january.parquet")
    shown = re.findall(r"```text\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert run("\n".join(examples(page)), device=device, cwd=tmp_path) == "".join(shown).strip()


def test_the_examples_with_processes_run(tmp_path, device):
    (tmp_path / "flights.parquet").symlink_to(FLIGHTS)
    (tmp_path / "examples.py").write_text("\n".join(examples("docs/processes.md")))
    source = "import subprocess; subprocess.check_call([sys.executable, 'examples.py'])"
    delays = pq.read_table(FLIGHTS)["dep_delay"].drop_null().to_pylist()
    assert run(source, device=device, cwd=tmp_path) == str(sum(delay > 60 for delay in delays))


@pytest.mark.parametrize("library", ["torch", "pylibcudf"])
def test_the_examples_with_other_libraries_run(tmp_path, cuda, torch, library):
    pytest.importorskip(library)
    blocks = [
        block for block in examples("docs/libraries.md") if library == "pylibcudf" or "plc" not in block
    ]
    assert blocks and run("\n".join([*blocks, "print('ran')"]), device=cuda, cwd=tmp_path) == "ran"


def test_an_empty_device_variable_means_auto():
    assert run("print(cuarrow.Pool().device == cuarrow.Device.detect())", device="") == "True"


def test_detecting_a_device_ignores_the_default():
    source = "print(cuarrow.Device.detect() == cuarrow.Device('auto'))"
    assert run(source, device="cuda:99") == "True"

"""The C library, built against as its users would."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from c import library
from support import ROOT, eventually, on_host

import cuarrow

pytestmark = pytest.mark.skipif("CUARROW_C_PREFIX" not in os.environ, reason="needs CUARROW_C_PREFIX")
EXAMPLES, TESTS = ROOT / "crates/cuarrow-c/examples", Path(__file__).parent / "c"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The consumer is linked statically, if that library is there, and the others to the shared library."""
    folder, lib = tmp_path_factory.mktemp("c"), Path(os.environ["CUARROW_C_PREFIX"]) / "lib"
    for source in (*EXAMPLES.glob("*.c"), TESTS / "checks.c"):
        flags = [f"-I{lib}/../include", f"-L{lib}", "-lcuarrow_c"]
        if shutil.which("pkg-config"):
            flags = output(
                "pkg-config", "--cflags", "--libs", "--static", lib / "pkgconfig/cuarrow.pc"
            ).split()
        flags.append(f"-Wl,-rpath,{lib}")
        if source.stem == "consumer" and (lib / "libcuarrow_c.a").exists():
            flags = [*(flag.replace("-lcuarrow_c", "-l:libcuarrow_c.a") for flag in flags[:-1]), "-s"]
        strict = ["-std=c11" if source.stem == "checks" else "-std=c99", "-Wall", "-Wextra", "-Werror"]
        subprocess.run(["cc", *strict, source, "-o", folder / source.stem, *flags], check=True)
    return folder


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True, timeout=120).strip()


@pytest.mark.parametrize(
    "name",
    ["errors", "callbacks", "writable", "tickets", "handles", "borrowed_stream", "validation", "dead_sender"],
)
def test_checks(programs, name, device, tmp_path):
    assert output(programs / "checks", name, device, tmp_path) == "passed"


@pytest.mark.parametrize("reader", ["c", "python"])
def test_the_producer_sends_with_no_copy(programs, reader, device, path):
    with subprocess.Popen(
        [programs / "producer", path, str(device)], stdout=subprocess.PIPE, text=True
    ) as producer:
        assert producer.stdout.readline() == "listening\n"
        if reader == "c":
            assert output(programs / "consumer", path, device) == "499500"
        else:
            assert [on_host(batch).to_pydict() for batch in cuarrow.connect(path)] == [{"n": [*range(1000)]}]
        assert producer.stdout.read() == "copied 0 bytes\n"
    assert producer.returncode == 0


def test_the_consumer_reads_from_python(programs, out, path):
    with cuarrow.listen(path) as listener:
        consumer = subprocess.Popen([programs / "consumer", path, str(out.device)], stdout=subprocess.PIPE)
        batch = cuarrow.record_batch({"n": np.arange(100)}, out=out)
        with listener.accept(timeout=60).reply(batch.schema, out=out) as sender:
            sender.send(batch)
            sender.send(batch.slice(99))
    assert int(consumer.communicate(timeout=60)[0]) == 4950 + 99
    del batch
    eventually(lambda: out.usage().current_bytes == 0)


def test_the_header_is_strict_c99():
    command = ["cc", "-xc", "-std=c99", "-pedantic", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-"]
    assert subprocess.run(command, input=library.header(), text=True, check=False).returncode == 0


def test_the_header_is_cpp_too_and_gives_way_to_arrows():
    include = Path(os.environ["CUARROW_C_PREFIX"]) / "include"
    command = [
        "c++",
        "-xc++",
        "-fsyntax-only",
        "-Wall",
        "-Werror",
        f"-I{include}",
        f"-I{pa.get_include()}",
        "-",
    ]
    for first, second in (("cuarrow.h", "arrow/c/abi.h"), ("arrow/c/abi.h", "cuarrow.h")):
        source = f"#include <{first}>\n#include <{second}>\nstatic_assert(sizeof(ArrowDeviceArray) == 128);"
        assert subprocess.run(command, input=source, text=True, check=False).returncode == 0


# The manual and the examples


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs/c.md").read_text())


def test_the_manuals_code_is_in_the_examples():
    def lines(text):
        return "\n".join(line.strip() for line in text.strip().splitlines())

    examples = [lines(path.read_text()) for path in EXAMPLES.glob("*.[ch]")]
    assert len(blocks("c")) >= 3
    for block in blocks("c"):
        assert any(lines(block) in example for example in examples), block


def test_the_manual_names_every_function_and_no_other():
    named = set(re.findall(r"`cuarrow_(\w+)`", (ROOT / "docs/c.md").read_text()))
    assert named <= set(library.prototypes())
    assert {name for name in library.prototypes() if not name.endswith("_free")} <= named


def shows(printed, device):
    """Whether the manual has this output. A GPU's operations allocate other sizes."""

    def comparable(text):
        sizes = r"[\d.,]+ (bytes|B|KiB|MiB)"
        return text.strip() if str(device) == "host" else re.sub(sizes, "SIZE", text.strip())

    return comparable(printed) in map(comparable, blocks("text"))


def share_tables(program, path, device):
    serve = [program, "serve", path, str(device)]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout.readline() == "serving\n"
        printed = output(program, "read", path, device)
        [batch] = cuarrow.Client(path).read("flights")
        assert on_host(batch).to_pydict() == {
            "airport": ["iah", "mia", "atl", "ord"],
            "delay": [2, 75, -4, 120],
        }
    assert server.returncode == 0
    return printed


def run_example(folder, name, path, device):
    if name == "share_tables":
        return share_tables(folder / name, path, device)
    return output(folder / name, device)


JOBS = ["share_tables", "write_operation", "test_memory"]


@pytest.mark.parametrize("name", JOBS)
def test_each_job_prints_what_the_manual_shows(programs, name, path, device):
    printed = run_example(programs, name, path, device)
    assert shows(printed, device), printed


@pytest.mark.parametrize("name", JOBS)
def test_each_job_passes_the_address_sanitizer(name, tmp_path, path):
    prefix, sanitize = os.environ["CUARROW_C_PREFIX"], ["cc", "-fsanitize=address", "-o", tmp_path / name]
    probe = subprocess.run([*sanitize, "-xc", "-"], input=b"int main(void) {}", check=False)
    if probe.returncode or subprocess.run([tmp_path / name], check=False).returncode:
        pytest.skip("needs AddressSanitizer")
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lcuarrow_c"]
    subprocess.run([*sanitize, EXAMPLES / f"{name}.c", *flags], check=True)
    assert shows(run_example(tmp_path, name, path, "host"), "host")


def test_every_function_survives_null_pointers():
    assert len(library.prototypes()) == len(re.findall(r"(?m)^\w.*\bcuarrow_\w+\(", library.header()))
    for name, (returns, parameters) in library.prototypes().items():
        if name == "resource_from_callbacks":  # It takes a struct by value. checks.c calls it.
            continue
        nulls = [None] * len(parameters)
        if "Status" in returns:
            with library.fails("INVALID_ARGUMENT: `.*` is null"):
                library.call(name, *nulls)
        else:
            library.call(name, *nulls)

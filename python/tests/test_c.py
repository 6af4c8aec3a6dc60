"""The C library, built against as its users would."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, eventually, on_host

import cuarrow

pytestmark = pytest.mark.skipif("CUARROW_C_PREFIX" not in os.environ, reason="needs CUARROW_C_PREFIX")
EXAMPLES, TESTS = ROOT / "crates/cuarrow-c/examples", Path(__file__).parent / "c"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The consumer is linked statically, if that library is there, and the others to the shared library."""
    folder, lib = tmp_path_factory.mktemp("c"), Path(os.environ["CUARROW_C_PREFIX"]) / "lib"
    for source in (EXAMPLES / "producer.c", EXAMPLES / "consumer.c", TESTS / "checks.c"):
        flags = [f"-I{lib}/../include", f"-L{lib}", "-lcuarrow_c"]
        if shutil.which("pkg-config"):
            flags = output(
                "pkg-config", "--cflags", "--libs", "--static", lib / "pkgconfig/cuarrow.pc"
            ).split()
        flags.append(f"-Wl,-rpath,{lib}")
        if source.stem == "consumer" and (lib / "libcuarrow_c.a").exists():
            flags = [*(flag.replace("-lcuarrow_c", "-l:libcuarrow_c.a") for flag in flags[:-1]), "-s"]
        strict = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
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


def test_the_header_is_cpp_too_and_gives_way_to_arrows():
    import pyarrow

    include = Path(os.environ["CUARROW_C_PREFIX"]) / "include"
    command = [
        "c++",
        "-xc++",
        "-fsyntax-only",
        "-Wall",
        "-Werror",
        f"-I{include}",
        f"-I{pyarrow.get_include()}",
        "-",
    ]
    for first, second in (("cuarrow.h", "arrow/c/abi.h"), ("arrow/c/abi.h", "cuarrow.h")):
        source = f"#include <{first}>\n#include <{second}>\nstatic_assert(sizeof(ArrowDeviceArray) == 128);"
        assert subprocess.run(command, input=source, text=True, check=False).returncode == 0

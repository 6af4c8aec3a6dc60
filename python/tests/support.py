import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import cuarrow

ROOT = Path(__file__).parents[2]
FLIGHTS = Path(os.environ.get("CUARROW_FLIGHTS", ROOT / "testdata/flights-january.parquet"))
PARQUET_FILES = Path(os.environ.get("PARQUET_TEST_DATA", "/nonexistent"))
needs_parquet_files = pytest.mark.skipif(not PARQUET_FILES.exists(), reason="needs PARQUET_TEST_DATA")
SAMPLE = pa.record_batch({"n": [1, None, 3], "s": ["a", "bc", None]})
# Some 50 ms of a GPU's clock.
STALL = 100_000_000
# numba-cuda 0.30 uses this name, which NumPy 2.5 has dropped.
FIX_NUMBA = "import numpy; vars(numpy).setdefault('row_stack', numpy.vstack)"


def first_gpu():
    try:
        return cuarrow.Device.cuda(0)
    except cuarrow.Error as error:
        if os.environ.get("CUARROW_REQUIRE_GPU"):
            raise
        pytest.skip(f"needs a GPU: {error.kind}")


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.005)


def values(array):
    return pa.array(array.to_host()).to_pylist()


def on_host(batch):
    return pa.record_batch(batch.to_host())


def loaded(source, out, **options):
    table = pa.table(cuarrow.io.read(source, out=out, **options).to_host())
    table.validate(full=True)
    return table


def scanned(source, out, **options):
    scan = cuarrow.io.scan(source, out=out, **options)
    return pa.Table.from_batches(map(on_host, scan), pa.schema(scan.schema))


def rows_of(table):
    """The values as text, in which NaN equals NaN, and -0.0 differs from 0.0."""
    return repr(table.to_pydict())


def decoded(table):
    """Each reader of Parquet orders a dictionary in its own way, which pyarrow counts as a difference."""
    columns = [column.cast(getattr(column.type, "value_type", column.type)) for column in table.columns]
    return table.schema, columns


def pair(path, out, timeout=20, **options):
    """A sender of batches like SAMPLE, and its receiver."""
    with cuarrow.listen(path) as listener, ThreadPoolExecutor() as threads:
        receiver = threads.submit(cuarrow.connect, path, request=b"all", label="me", timeout=timeout)
        request = listener.accept(timeout=20)
        assert (request.body, request.label, request.process_id) == (b"all", "me", os.getpid())
        return request.reply(SAMPLE.schema, out=out, **options), receiver.result()


def start(source, *arguments, device="host", **options):
    """A new Python process that has imported cuarrow, pyarrow and sys."""
    source = "import cuarrow, pyarrow as pa, sys\n" + textwrap.dedent(source)
    env = os.environ | {"CUARROW_DEVICE": str(device)} | options.pop("env", {})
    command = [sys.executable, "-u", "-c", source, *map(str, arguments)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, **options)


def run(source, *arguments, **options):
    with start(source, *arguments, **options) as process:
        try:
            printed = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return printed.strip()

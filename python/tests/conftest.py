import os
import subprocess

import pytest
from support import FIX_NUMBA, FLIGHTS, first_gpu

import cuarrow


@pytest.fixture
def cuda():
    return first_gpu()


@pytest.fixture(params=["host", "cuda"])
def device(request):
    return first_gpu() if request.param == "cuda" else cuarrow.Device.host()


@pytest.fixture
def out(device):
    return cuarrow.Statistics(cuarrow.Pool(device))


@pytest.fixture
def torch(cuda):
    return pytest.importorskip("torch")


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.fixture
def numba(cuda):
    exec(FIX_NUMBA)  # noqa: S102
    return pytest.importorskip("numba.cuda")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "socket"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "t.parquet"


@pytest.fixture
def serve_flights(path):
    """Starts the Rust command on a device, and gives a client of it."""
    if "CUARROW_COMMAND" not in os.environ:
        pytest.skip("needs CUARROW_COMMAND")
    servers = []

    def serve(device):
        command = [os.environ["CUARROW_COMMAND"], "serve", "--device", str(device), path, FLIGHTS]
        servers.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        return cuarrow.Client(path, wait_for_listener=True, timeout=60)

    yield serve
    for server in servers:
        server.kill()
        server.wait()

"""A local cluster of two nodes. Tickets never cross between them."""

import contextlib
import os
import random
import secrets
import signal
import subprocess
import sys
import time
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, ROOT, decoded, eventually, first_gpu

import cuarrow

# Ray reads these as it is imported: stay on the loopback interface, report nothing, and write no token to the home folder.
os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_rdt_fetch_fail_timeout_milliseconds": "10000",
}
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module", params=["host", "cuda"])
def example(request):
    from ray.cluster_utils import Cluster

    device = first_gpu() if request.param == "cuda" else cuarrow.Device.host()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "python/examples")
        patch.setenv("PYTHONPATH", str(ROOT / "python/examples"), prepend=":")
        patch.setenv("CUARROW_DEVICE", str(device))
        # Both nodes use the one GPU, which Ray would hide from an actor that has not reserved it.
        patch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
        # Even with no dashboard and no usage statistics, this process would ask cloud metadata services where it runs.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        cluster = Cluster()
        for name in "ab":
            small = {"num_cpus": 2, "object_store_memory": 100 << 20, "include_dashboard": False}
            cluster.add_node(resources={name: 99}, node_ip_address="127.0.0.1", **small)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        import ray_shuffle

        yield ray_shuffle
        ray.shutdown()
        cluster.shutdown()


def workers(example, nodes):
    return [ray.remote(example.Worker).options(num_cpus=0, resources={node: 1}).remote() for node in nodes]


def ask(worker, question, *arguments):
    return ray.get(worker.__ray_call__.remote(question, *arguments), timeout=60)


def live(worker):
    return ask(worker, lambda self: self.out.usage().current_bytes)


def await_exit(process):
    eventually(lambda: not os.path.exists(f"/proc/{process}/fd/0"))


def keep(self, batch):
    """Returns the rows, and the bytes that it took to receive them."""
    self.kept = batch
    return pa.record_batch(batch.to_host()), self.out.usage().current_bytes


def skewed_flights():
    """One plane has over half the flights, and a fifth have no plane. Some planes have only null delays."""
    rng, rows = random.Random(0), 20_000
    planes = ["N1", None, "", "N1 ", "Ñ1", *(f"a long registration, number {n}" for n in range(2000))]
    weights = [20, 8, *(1 / rank for rank in range(1, len(planes) - 1))]
    return pa.table(
        {
            "tailnum": rng.choices(planes, weights, k=rows),
            "carrier": pa.array(rng.choices(["UA", "B6", "EV", None], k=rows)).dictionary_encode(),
            "dest": rng.choices(["ORD", "Zürich", None], k=rows),
            "distance": rng.choices([None, *range(100, 5000, 100)], k=rows),
            "dep_delay": rng.choices([None] * 10 + list(range(-10, 30)), k=rows),
        }
    )


@pytest.fixture(params=["real", "skewed", "fewer rows than actors"])
def flights(request, file):
    if request.param == "real":
        return str(FLIGHTS)
    table = skewed_flights()
    pq.write_table(table if request.param == "skewed" else table.drop_null()[:3], file, row_group_size=3000)
    return str(file)


def by_duckdb(path):
    with pytest.importorskip("duckdb").connect() as database:
        database.read_parquet(path).create_view("flights")
        database.sql("""
            create view planes as
            select tailnum, count(*) as flights, sum(distance)::bigint as miles, max(dep_delay) as worst_delay
            from flights group by tailnum
        """)
        worst = """
            select f.tailnum, carrier, dest, distance, dep_delay, p.flights, miles
            from flights f join planes p on f.tailnum = p.tailnum and dep_delay = worst_delay
        """
        return pa.table(database.sql("from planes")), pa.table(database.sql(worst))


def by_pyarrow(path):
    flights = pq.read_table(path, columns=["tailnum", "carrier", "dest", "distance", "dep_delay"])
    flights = flights.unify_dictionaries()
    planes = flights.group_by("tailnum").aggregate(
        [([], "count_all"), ("distance", "sum"), ("dep_delay", "max")]
    )
    planes = planes.rename_columns(
        {"count_all": "flights", "distance_sum": "miles", "dep_delay_max": "worst_delay"}
    )
    return planes, flights.join(planes, ["tailnum", "dep_delay"], ["tailnum", "worst_delay"], "inner")


def unordered(table):
    return Counter(frozenset(row.items()) for row in table.to_pylist())


@pytest.fixture(scope="module")
def actors(example):
    return workers(example, "aabb")


# A GPU machine may have no DuckDB.
@pytest.mark.parametrize("reference", [by_duckdb, by_pyarrow])
def test_the_aggregate_and_the_join_are_right_and_free_everything(example, actors, flights, reference):
    expected_planes, expected_worst = reference(flights)
    planes, worst = example.shuffle(actors, flights)
    assert unordered(planes) == unordered(expected_planes)
    assert unordered(worst) == unordered(expected_worst)
    assert len(worst) > 0
    eventually(lambda: not any(map(live, actors)))


def test_the_example_runs_as_a_script(example):
    """Ray then pickles the actor's class, with every global that it uses."""
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    printed = subprocess.check_output(
        [sys.executable, example.__file__, FLIGHTS], env=env, text=True, timeout=120
    )
    planes, worst = by_pyarrow(FLIGHTS)
    for table, name in ((planes, "miles"), (worst, "dep_delay")):
        [first] = table.sort_by([(name, "descending")])[:1].to_pylist()
        assert f"'tailnum': {first['tailnum']!r}" in printed and f"'{name}': {first[name]}," in printed


def test_a_batch_is_shared_on_a_node_and_copied_between_them_and_outlives_no_one(example):
    source, near, far = workers(example, "aab")
    ray.get(source.load.remote(str(FLIGHTS), 0, 1))
    part, expected = source.part.remote(0), pq.read_table(FLIGHTS, columns=example.COLUMNS)
    (shared, near_bytes), (copied, far_bytes) = ask(near, keep, part), ask(far, keep, part)
    assert decoded(pa.table(shared)) == decoded(pa.table(copied)) == decoded(expected)
    assert near_bytes == 0 < far_bytes

    del part
    eventually(lambda: ask(source, lambda self: not cuarrow.ray._offered))
    assert ask(source, lambda self: self.out.report().leased_bytes) >= live(source) > 0
    ray.kill(near)
    eventually(lambda: live(source) == 0)


@pytest.mark.parametrize("node", "ab")
def test_a_killed_source_fails_only_what_it_had_not_delivered(example, node):
    source, reader = workers(example, "a" + node)
    ray.get(source.load.remote(str(FLIGHTS), 0, 2))
    first, second = source.part.remote(0), source.part.remote(1)
    rows = len(ask(reader, keep, first)[0])
    ray.wait([second])
    process = ask(source, lambda self: os.getpid())
    ray.kill(source)
    await_exit(process)
    with pytest.raises(ray.exceptions.RayError):
        ask(reader, keep, second)
    assert ask(reader, lambda self: len(self.__dict__.pop("kept").to_host())) == rows > 0
    assert live(reader) == 0


@contextlib.contextmanager
def stopped(actor):
    process = ask(actor, lambda self: os.getpid())
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def loaded(example, nodes):
    """Actors that have each made one part, and the parts."""
    sources = workers(example, nodes)
    ray.get([source.load.remote(str(FLIGHTS), 0, 1) for source in sources])
    parts = [source.part.remote(0) for source in sources]
    ray.wait(parts, num_returns=len(parts))
    return sources, parts


# Ray's thread that aborts late transfers imports PyTorch, and dies where there is none.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("node", "ab")
def test_a_stopped_source_times_out_and_later_transfers_succeed(example, node):
    (stuck, _healthy), (late, good) = loaded(example, "aa")
    [reader] = workers(example, node)
    rows = pq.read_metadata(FLIGHTS).num_rows
    assert len(ask(reader, keep, good)[0]) == rows
    with stopped(stuck):
        first, second, queued = (reader.__ray_call__.remote(keep, part) for part in (late, late, good))
        # A source that has just timed out is not given the whole time again.
        for failing, seconds in ((first, "(9|1.)"), (second, "[2-7]")):
            with pytest.raises(
                ray.exceptions.RayError, match=rf"transfer .*after {seconds}\.. s without object"
            ):
                ray.get(failing, timeout=60)
        assert len(ray.get(queued, timeout=60)[0]) == len(ask(reader, keep, good)[0]) == rows
    assert len(ask(reader, keep, late)[0]) == rows
    # The transfers that were given up hold nothing, now that their source has answered.
    del late, first, second, failing
    ask(reader, lambda self: self.__dict__.pop("kept") and None)
    eventually(lambda: live(stuck) == live(reader) == 0)


@pytest.mark.parametrize("node", "ab")
def test_an_abort_ends_one_transfer_and_no_other(example, node, monkeypatch):
    from ray.experimental.rdt.rdt_store import __ray_abort_transport__

    ([source], [part]), [reader] = loaded(example, "a"), workers(example, node)
    attempt = cuarrow.ray._Attempt()
    with stopped(source), monkeypatch.context() as patch:
        patch.setattr(cuarrow.ray._Transport, "get_communicator_metadata", lambda *_: attempt)
        kept = reader.__ray_call__.remote(keep, part)
        abort = reader.__ray_call__.options(concurrency_group="_ray_system_error")
        ray.get(abort.remote(__ray_abort_transport__, part.hex(), attempt, "CUARROW"), timeout=60)
        with pytest.raises(ray.exceptions.RayError, match=r"Ray aborted the transfer after [2-7]\."):
            ray.get(kept, timeout=60)
    assert len(ask(reader, keep, part)[0]) == pq.read_metadata(FLIGHTS).num_rows


@pytest.mark.parametrize("node", "ab")
def test_get_keeps_its_timeout_while_the_source_is_stopped(example, node):
    [source], [part] = loaded(example, node)
    with stopped(source):
        start = time.monotonic()
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(part, timeout=0.5)
        # The transfer's own time limit is 9 seconds.
        assert time.monotonic() - start < 8
    assert len(ray.get(part, timeout=60)) == pq.read_metadata(FLIGHTS).num_rows


def test_an_actor_that_has_sent_batches_ends_with_its_handle(example):
    [source] = workers(example, "a")
    ray.get(source.load.remote(str(FLIGHTS), 0, 1))
    process = ask(source, lambda self: os.getpid())
    assert len(ray.get(source.part.remote(0))) == pq.read_metadata(FLIGHTS).num_rows
    del source
    await_exit(process)

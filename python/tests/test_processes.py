"""Batches and arrays in multiprocessing, concurrent.futures and PyTorch's DataLoader."""

import io
import multiprocessing
import operator
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, ROOT, SAMPLE, eventually, on_host, run, start, values

import cuarrow

SPAWN = multiprocessing.get_context("spawn")
CATEGORIES = pa.DictionaryArray.from_arrays([2, None, 0], ["low", "middle", "high"], ordered=True)
TENSORS = pa.ExtensionArray.from_storage(
    pa.fixed_shape_tensor(pa.int8(), [2]), pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2))
)
RICH = SAMPLE.append_column("c", CATEGORIES).append_column("t", TENSORS).replace_schema_metadata({"k": "v"})


@pytest.fixture(autouse=True)
def children_use_the_device(request, monkeypatch):
    if "device" in request.fixturenames:
        monkeypatch.setenv("CUARROW_DEVICE", str(request.getfixturevalue("device")))


def numbered(number):
    return cuarrow.record_batch({"n": pa.array([number] * 100)})


def number_of(batch):
    [number] = set(values(batch["n"]))
    return number


def echo(item):
    return item


def describe(batch, arrays):
    return (
        on_host(batch),
        [pa.array(array.to_host()) for array in arrays],
        cuarrow.ExecContext.for_thread().temp.report().live_bytes,
    )


def put_and_return(queue, count=3):
    for number in range(count):
        queue.put(numbered(number))


def put_and_stay(queue):
    queue.put(numbered(0))
    time.sleep(60)


def keep_the_last(pipe):
    arrays = pipe.recv()
    pipe.send([pa.array(array.to_host()) for array in arrays])
    del arrays[:-1]
    time.sleep(60)


def take_and_stay(pipe):
    held = pipe.recv()
    pipe.send(len(held))
    time.sleep(60)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pool_takes_and_returns_batches_and_arrays(method, out):
    batch = cuarrow.record_batch(RICH, out=out).slice(1)
    with multiprocessing.get_context(method).Pool(1) as pool:
        seen = pool.apply(describe, (batch, batch.columns))
        assert seen == (RICH.slice(1), RICH.slice(1).columns, 0) and seen[0].schema.metadata == {b"k": b"v"}
        returned = pool.apply(echo, ({"batch": batch},))["batch"]
    assert on_host(returned) == RICH.slice(1) and returned.device == out.device
    del batch
    eventually(lambda: out.usage().current_bytes == 0)


def test_arrays_of_any_lengths_cross_together_and_return_one_by_one(out):
    given = [pa.array(range(rows), kind) for rows in (3, 100, 3, 0) for kind in (pa.int64(), pa.float32())]
    arrays = [cuarrow.array(array, out=out) for array in given] + [cuarrow.array(pa.nulls(3))]
    ours, theirs = SPAWN.Pipe()
    child = SPAWN.Process(target=keep_the_last, args=(theirs,))
    child.start()
    ours.send(arrays[::-1])
    del arrays
    assert ours.recv() == [*given, pa.nulls(3)][::-1]
    eventually(lambda: out.usage().current_bytes == 3 * 8)
    child.kill()
    eventually(lambda: out.usage().current_bytes == 0)


def test_an_executor_gets_a_batch_that_is_on_no_pool(device):
    batch = cuarrow.record_batch(SAMPLE, out=cuarrow.Direct(device))
    with ProcessPoolExecutor(1, SPAWN) as executor:
        assert executor.submit(on_host, batch).result() == SAMPLE
        assert [number_of(batch) for batch in executor.map(numbered, range(50))] == list(range(50))


def test_a_child_that_returns_at_once_has_delivered_its_batches(device):
    queue = SPAWN.Queue()
    child = SPAWN.Process(target=put_and_return, args=(queue,))
    child.start()
    eventually(lambda: not queue.empty())
    time.sleep(0.3)
    batches = [queue.get(timeout=20) for _ in range(3)]
    child.join(10)
    assert child.exitcode == 0 and [number_of(batch) for batch in batches] == [0, 1, 2]


def test_workers_that_exit_after_each_task_leave_results_and_nothing_else(device):
    def footprint():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def results(count):
        with SPAWN.Pool(2, maxtasksperchild=1) as pool:
            return pool.map(numbered, range(count), chunksize=1)

    number_of(results(1)[0])
    before, kept = footprint(), results(6)
    assert [number_of(batch) for batch in kept] == list(range(6))
    eventually(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))


def test_memory_returns_when_the_taker_is_killed(out):
    ours, theirs = SPAWN.Pipe()
    child = SPAWN.Process(target=take_and_stay, args=(theirs,))
    child.start()
    ours.send(cuarrow.record_batch(SAMPLE, out=out))
    assert ours.recv() == 3 and out.report().leased_bytes > 0
    child.kill()
    eventually(lambda: out.usage().current_bytes == 0)


@pytest.mark.parametrize("carrier", ["Queue", "SimpleQueue", "Pipe", "one-way Pipe"])
def test_memory_returns_when_nobody_can_take_a_batch(carrier, out):
    if "Pipe" in carrier:
        reader, writer = SPAWN.Pipe(duplex=carrier == "Pipe")
        send = writer.send
    else:
        reader = getattr(SPAWN, carrier)()
        send = reader.put
    send(cuarrow.record_batch(SAMPLE, out=out))
    time.sleep(0.7)
    assert out.usage().current_bytes > 0
    reader.close()
    eventually(lambda: out.usage().current_bytes == 0)


def test_a_batch_whose_producer_was_killed_is_an_error(device):
    queue = SPAWN.Queue()
    child = SPAWN.Process(target=put_and_stay, args=(queue,))
    child.start()
    eventually(lambda: not queue.empty())
    child.kill()
    child.join()
    with pytest.raises(ConnectionError, match="has exited or was killed"):
        queue.get(timeout=20)


def test_a_producer_whose_batches_are_not_taken_exits_and_says_so(device, capfd, monkeypatch):
    monkeypatch.setenv("CUARROW_EXIT_WAIT", "0.3")
    queue = SPAWN.Queue()
    child = SPAWN.Process(target=put_and_return, args=(queue,))
    child.start()
    child.join(25)
    assert child.exitcode == 0 and "no other took 3 of the cuarrow batches" in capfd.readouterr().err


def test_a_main_process_with_no_consumer_left_exits_at_once(device):
    source = """
        import multiprocessing
        queue = multiprocessing.SimpleQueue()
        queue.put(cuarrow.array(pa.array([1])))
    """
    printed = run(source, device=device, env={"CUARROW_EXIT_WAIT": "1000"}, stderr=subprocess.STDOUT)
    assert "no other took 1 of" in printed


def test_a_program_that_was_given_a_connection_waits_for_its_batch_to_be_taken(device):
    ours, theirs = SPAWN.Pipe()
    source = """
        from multiprocessing.connection import Connection
        Connection(int(sys.argv[1])).send(cuarrow.array(pa.array([7])))
    """
    with start(source, theirs.fileno(), device=device, pass_fds=[theirs.fileno()]) as program:
        assert ours.poll(60)
        time.sleep(0.3)
        assert values(ours.recv()) == [7] and program.wait(20) == 0


def test_an_offer_is_taken_once_and_plain_pickle_refuses(out):
    batch = cuarrow.record_batch(SAMPLE, out=out)
    offer = ForkingPickler.dumps(batch)
    assert on_host(pickle.loads(offer)) == SAMPLE
    with pytest.raises(LookupError, match="taken already"):
        pickle.loads(offer)
    with pytest.raises(TypeError, match="would outlive it: multiprocessing"):
        pickle.dumps(batch)


@pytest.mark.parametrize("padding", [b"", bytes(1 << 20)], ids=["short", "long"])
def test_a_message_that_cannot_be_pickled_keeps_no_batch(out, padding):
    queue, batch = SPAWN.SimpleQueue(), cuarrow.record_batch(SAMPLE, out=out)
    with pytest.raises(TypeError, match="lock"):
        queue.put((batch, batch.columns, padding, threading.Lock()))
    del batch
    assert out.usage().current_bytes == 0


def test_two_picklers_keep_their_arrays_apart(out):
    files = [io.BytesIO(), io.BytesIO()]
    picklers = [ForkingPickler(file) for file in files]
    for number, pickler in enumerate(picklers):
        pickler.dump(cuarrow.array(pa.array([number]), out=out))
    assert [values(pickle.loads(file.getvalue())) for file in files] == [[0], [1]]


FORKED = """
    import multiprocessing, warnings
    warnings.simplefilter("ignore")
    def make(_):
        return cuarrow.record_batch({"n": pa.array([4, 5])})
    batch = make(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for task in (len, make):
            try:
                result = pool.apply_async(task, (batch if task is len else 0,)).get(30)
                print(result if task is len else len(result))
            except cuarrow.Error as error:
                print(error.kind, '"spawn"' in str(error))
"""


def test_a_forked_worker_works_on_the_host():
    assert run(FORKED, device="host").split() == ["2", "2"]


def test_a_batch_that_a_forked_child_inherited_is_an_error_for_the_taker(device):
    source = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore")
        context, batch = multiprocessing.get_context("fork"), cuarrow.record_batch({"n": pa.array([4, 5])})
        queue = context.Queue()
        context.Process(target=lambda: queue.put(batch.slice(1))).start()
        try:
            queue.get(timeout=20)
        except cuarrow.Error as error:
            print(error.kind, '"spawn"' in str(error))
    """
    assert run(source, device=device) == "Forked True"


def test_a_forked_worker_on_a_gpu_is_told_to_spawn(cuda):
    assert run(FORKED, device="").split() == ["Forked", "True"] * 2


def test_a_fork_after_pytorch_has_started_cuda_is_told_to_spawn(torch):
    source = FORKED.replace("batch = make(0)", "import torch; torch.zeros(1, device='cuda'); batch = [1]")
    assert run(source, device="").split() == ["1", "Forked", "True"]


def device_and_values(batch):
    return str(batch.device), on_host(batch)


def test_a_worker_that_cannot_see_the_gpu_gets_a_copy(cuda, monkeypatch):
    batch = cuarrow.record_batch(RICH, out=cuarrow.Pool(cuda))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("CUARROW_DEVICE", raising=False)
    with SPAWN.Pool(1) as pool:
        assert pool.apply(device_and_values, (batch,)) == ("host", RICH)


@pytest.mark.parametrize(("take", "position"), [("_take_batch", 0), ("_take_arrays", 1)])
def test_a_pool_whose_batch_is_lost_fails_the_task(out, take, position):
    class Taken:
        def __reduce__(self):
            return getattr(cuarrow._processes, take), (offer,)

    class Spent:
        def __reduce__(self):
            return operator.getitem, (Taken(), position)

    offer = cuarrow._native.offer(cuarrow.record_batch(SAMPLE, out=out))
    cuarrow._native.withdraw_offer(offer)
    with SPAWN.Pool(1) as pool:
        for task in (len, cuarrow.compute.compact):
            with pytest.raises(LookupError, match="taken already"):
                pool.apply_async(task, (Spent(),)).get(30)


class Numbers:
    """Batch `n` has its number, and the bytes that are live in the worker that made it."""

    def __len__(self):
        return 400

    def __getitem__(self, number):
        if not hasattr(self, "pool"):
            self.pool = cuarrow.Pool()
        column = cuarrow.array(pa.repeat(number, 10_000), out=self.pool)
        return cuarrow.record_batch({"n": column}), self.pool.report().live_bytes


def test_a_data_loader_delivers_each_batch_once_in_level_memory(device):
    data = pytest.importorskip("torch.utils.data")
    loader = data.DataLoader(Numbers(), batch_size=None, num_workers=4, multiprocessing_context="spawn")
    numbers, live = zip(*((number_of(batch), live) for batch, live in loader), strict=True)
    assert numbers == tuple(range(400)) and max(live) < 25 * 80_000
    # Workers whose batches are not wanted end by themselves.
    epoch = iter(loader)
    workers = epoch._workers
    next(epoch)
    del epoch
    assert [worker.exitcode for worker in workers] == [0] * 4


def test_the_example_trains_on_every_flight_that_landed(device):
    pytest.importorskip("torch")
    command = [sys.executable, ROOT / "python/examples/train_flights.py", FLIGHTS]
    epochs = re.findall(
        r"(\d+) flights, mean error (\S+)", subprocess.check_output(command, text=True, timeout=200)
    )
    delays = pq.read_table(FLIGHTS)["arr_delay"].drop_null()
    assert [int(rows) for rows, _ in epochs] == [len(delays)] * 3
    assert float(epochs[-1][1]) < 0.7 * pc.mean(pc.abs(delays)).as_py()

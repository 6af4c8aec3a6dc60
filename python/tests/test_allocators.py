"""PyTorch, CuPy and RMM allocate from a resource. That lasts for good, so each test has a process of its own."""

import subprocess
import sys
import textwrap

import pytest
from support import FLIGHTS, ROOT, STALL, run

import cuarrow


@pytest.fixture
def check(cuda):
    """Runs a program of assertions, in which `library` allocates from `pool`."""

    def check(library, source, *arguments, limit=4 << 30, **options):
        pytest.importorskip(library)
        start = f"""
            import {library}, numpy as np, pytest
            from support import eventually, values
            pool = cuarrow.Pool(limit={limit})
            live = lambda: pool.report().live_bytes
            cuarrow.use_for_{library}(pool)
        """
        env = {"PYTHONPATH": ":".join(sys.path)} | options.pop("env", {})
        run(textwrap.dedent(start) + textwrap.dedent(source), *arguments, device=cuda, env=env, **options)

    return check


@pytest.mark.parametrize("library", ["torch", "cupy", "rmm"])
def test_anything_but_a_resource_on_a_card_is_refused(library):
    with pytest.raises(cuarrow.Error, match="only a resource on a CUDA device"):
        getattr(cuarrow, f"use_for_{library}")(cuarrow.Pool(cuarrow.Device.host()))
    with pytest.raises(TypeError, match="expected a resource"):
        getattr(cuarrow, f"use_for_{library}")(None)


@pytest.mark.parametrize(
    ("library", "placed", "settings"),
    [
        ("cupy", "", ""),
        ("torch", ", device='cuda'", ""),
        ("torch", ", device='cuda'", "expandable_segments:True,max_split_size_mb:64"),
    ],
)
def test_a_tensor_is_sent_with_no_copy(check, path, library, placed, settings):
    source = f"""
        tensor = {library}.arange(1000{placed})
        with cuarrow.Server(sys.argv[1], out=cuarrow.Limit(pool, 0)) as server:
            [batch] = server.put("t", cuarrow.record_batch({{"n": tensor[990:]}}, copy=False)).open()
        del tensor
        others = [{library}.full((1000,), -1{placed}) for _ in range(9)]
        assert values(batch["n"]) == list(range(990, 1000))
        if {bool(settings)}:
            assert torch.cuda.memory_stats()["max_split_size"] == 64 << 20
    """
    check(library, source, path, env={"PYTORCH_CUDA_ALLOC_CONF": settings})


def test_pytorchs_graph_owns_its_memory_for_as_long_as_it_lives(check):
    source = """
        N, graph = 1 << 18, torch.cuda.CUDAGraph()
        x, y = torch.zeros(2, N, device="cuda")
        y.copy_((x + 41) + 1).zero_()
        torch.cuda.empty_cache()
        before = live()
        with torch.cuda.graph(graph):
            y.copy_((x + 41) + 1)
        torch.cuda.empty_cache()
        assert live() > before
        columns = [cuarrow.array(np.full(N, 7, "f4"), out=pool) for _ in range(40)]
        graph.replay()
        assert y.unique().tolist() == [42]
        assert all(set(values(column)) == {7} for column in columns)
        del graph, columns, x, y
        torch.cuda.empty_cache()
        assert live() == torch.cuda.memory_reserved() <= 2 << 20
    """
    check("torch", source)


def test_torch_compile_reduces_overhead(check):
    source = """
        from torch._dynamo.utils import counters
        from torch._inductor.cudagraph_trees import get_manager
        model, columns = torch.nn.Linear(256, 256).cuda(), []
        loss_of = lambda x: model(x).relu().sum()
        compiled = torch.compile(loss_of, mode="reduce-overhead")
        for step in range(6):
            x, gradients = torch.randn(512, 256, device="cuda"), []
            for function in (loss_of, compiled):
                model.zero_grad()
                function(x).backward()
                gradients.append(model.weight.grad.clone())
            torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)
            columns += [cuarrow.array(np.full(1 << 16, 7), out=pool) for _ in range(8)]
        assert not counters["inductor"]["cudagraph_skips"] and get_manager(0).new_graph_id().id > 1
        assert all(set(values(column)) == {7} for column in columns)
        del columns
        assert live() == torch.cuda.memory_reserved()
    """
    check("torch", source)


def test_running_out_is_pytorchs_error_and_a_smaller_batch_then_fits(check):
    source = """
        import logging
        logged = []
        logging.getLogger("cuarrow").addFilter(lambda record: logged.append(record.getMessage()))
        size = 4 << 30
        while True:
            try:
                tensors = [torch.ones(size, dtype=torch.uint8, device="cuda") for _ in range(3)]
                break
            except torch.OutOfMemoryError as error:
                assert "CUDA out of memory." in str(error) and "limit 256 MiB" in logged.pop()
                size //= 2
        assert size == 64 << 20
        del tensors
        # PyTorch has to give its cache back to make room for each of these.
        for mib in range(100, 257, 26):
            assert int(torch.ones(mib << 20, dtype=torch.uint8, device="cuda")[-1]) == 1
    """
    check("torch", source, limit=256 << 20)


def test_ordinary_pytorch_code_works(check):
    source = """
        import io
        for benchmark, side in ((False, 16), (True, 20), (True, 256)):
            torch.backends.cudnn.benchmark = benchmark
            layer, images = torch.nn.Conv2d(8, 8, 3), torch.randn(16, 8, side, side)
            expected, found = layer(images), layer.cuda()(images.cuda())
            found.sum().backward()
            torch.testing.assert_close(found.cpu(), expected, rtol=1e-2, atol=1e-2)

        none, some = torch.empty(0, device="cuda"), torch.arange(100, device="cuda")
        assert none.sort()[0].numel() == none.unique().numel() == none.nonzero().numel() == 0
        assert some.flip(0).unique().equal(some)
        assert torch.zeros(4, device="cuda").to_sparse().coalesce().values().numel() == 0
        for empty in [torch.cuda.caching_allocator_alloc(0) for _ in range(2)]:
            torch.cuda.caching_allocator_delete(empty)

        file = io.BytesIO()
        torch.save(some, file)
        file.seek(0)
        assert torch.load(file).equal(some)
    """
    check("torch", source, limit=512 << 20)


def test_pytorchs_statistics_agree_with_the_pools(check):
    source = """
        tensor = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == live() == 64 << 20
        del tensor
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 64 << 20)
        assert "Allocated memory" in torch.cuda.memory_summary()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == live() == 0
    """
    check("torch", source)


def test_record_stream_makes_no_stream_wait_and_leaks_nothing(check):
    source = f"""
        home, side = torch.cuda.Stream(), torch.cuda.Stream()
        for _ in range(100):
            torch.empty(20 << 20, dtype=torch.uint8, device="cuda").record_stream(side)
            side.synchronize()
        assert live() <= 40 << 20
        torch.ones(4, device="cuda").add_(1)
        with torch.cuda.stream(home):
            tensor = torch.ones(4, device="cuda")
            torch.cuda._sleep(20 * {STALL})
        tensor.record_stream(side)
        with torch.cuda.stream(side):
            torch.ones(4, device="cuda").add_(1)
        side.synchronize()
        assert not home.query()
    """
    check("torch", source)


def test_memory_changes_hands_only_after_its_kernels_have_run(check):
    source = f"""
        N, ctx, side = 32 << 20, cuarrow.ExecContext(), torch.cuda.Stream()
        other_segment = torch.ones(1, device="cuda")
        with torch.cuda.stream(side):
            tensor = torch.ones(N, dtype=torch.uint8, device="cuda")
            torch.cuda._sleep(4 * {STALL})
            tensor.fill_(41)
        address = tensor.data_ptr()
        del tensor
        torch.cuda.empty_cache()
        writable = cuarrow.WritableArray("uint8", N, ctx=ctx, out=pool)
        with torch.cuda.stream(torch.cuda.ExternalStream(ctx.stream.raw)):
            theirs = torch.from_dlpack(writable)
            side.synchronize()
            assert theirs.data_ptr() == address and not np.from_dlpack(cuarrow.array(theirs), device="cpu").any()
            torch.cuda._sleep(4 * {STALL})
            theirs.fill_(41)
        del writable, theirs
        tensor = torch.ones(N, dtype=torch.uint8, device="cuda")
        ctx.synchronize()
        assert tensor.data_ptr() == address and (tensor.cpu() == 1).all()
    """
    check("torch", source, limit=34 << 20)


def test_pytorch_may_be_switched_at_any_time_and_again(torch, cuda):
    source = """
        import torch
        first, second = cuarrow.Pool(), cuarrow.Statistics(cuarrow.Direct())
        tensors = [torch.ones(4 << 20, device="cuda")]
        for resource in (first, second):
            cuarrow.use_for_torch(resource)
            tensors.append(torch.ones(4 << 20, device="cuda"))
        held = lambda: print(first.report().live_bytes >> 20, second.usage().current_bytes >> 20)
        held()
        assert all((tensor.cpu() == 1).all() for tensor in tensors)
        tensors.clear()
        torch.cuda.empty_cache()
        held()
    """
    assert run(source, device=cuda).split() == ["16", "16", "0", "0"]


def test_another_backend_of_pytorchs_is_refused(torch, cuda):
    source = """
        import pytest
        with pytest.raises(cuarrow.Error, match="native allocator, not 'cudaMallocAsync'"):
            cuarrow.use_for_torch(cuarrow.Pool())
    """
    run(source, device=cuda, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})


def test_a_transformer_trains_as_it_does_without_cuarrow(torch):
    subprocess.run([sys.executable, ROOT / "benches/training.py", "10"], check=True, timeout=300)


def test_running_out_is_cupys_error(check):
    source = """
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as raised:
            cupy.empty(1 << 30, "u1")
        assert "limit 64 MiB" in str(raised.value.__cause__)
        assert cupy.empty(0).size == live() == 0 and int(cupy.ones(9).sum()) == 9
    """
    check("cupy", source, limit=64 << 20)


@pytest.mark.parametrize("non_blocking", [True, False])
def test_cupy_cannot_allocate_during_a_capture_and_can_free(check, non_blocking):
    source = f"""
        on_default = cupy.zeros(1 << 18)
        with cupy.cuda.Stream(non_blocking={non_blocking}) as stream:
            x, dropped = cupy.zeros(1 << 18), cupy.zeros(1 << 18)
            cupy.add(x, 1, out=x)
            stream.begin_capture()
            with pytest.raises(cuarrow.Error, match="pass them as out="):
                x + 41
            del dropped, on_default
            cupy.add(x, 1, out=x)
            graph = stream.end_capture()
            eventually(lambda: live() == x.nbytes)
            columns = [cuarrow.array(np.full(1 << 18, 7), out=pool) for _ in range(8)]
            graph.launch(stream)
            assert cupy.unique(x).tolist() == [2]
        assert all(set(values(column)) == {{7}} for column in columns)
    """
    check("cupy", source)


def test_tables_go_both_ways_with_cudf_and_its_results_are_sent_with_no_copy(check, path):
    pytest.importorskip("pylibcudf")
    source = """
        import pylibcudf as plc, pyarrow.parquet as pq
        from concurrent.futures import ThreadPoolExecutor
        from support import decoded
        flights = pq.read_table(sys.argv[1])
        flights = pa.table(decoded(flights)[1], names=flights.column_names)
        flights = flights.append_column("row", pa.array(range(len(flights), 0, -1))).slice(3)
        expected = flights.sort_by("row")

        given = plc.Table.from_arrow(cuarrow.record_batch(flights))
        assert live() == 0
        order = [plc.types.Order.ASCENDING], [plc.types.NullOrder.AFTER]
        result = plc.sorting.sort_by_key(given, plc.Table(given.columns()[-1:]), *order)
        assert live() >= flights.nbytes * 0.9

        batch = cuarrow.record_batch(result)
        del given, result
        with cuarrow.listen(sys.argv[2]) as listener, ThreadPoolExecutor() as threads:
            receiver = threads.submit(cuarrow.connect, sys.argv[2], timeout=20)
            with listener.accept(timeout=20).reply(batch.schema) as sender:
                assert sender.send(batch).bytes_copied == 0
            [received] = receiver.result()
        for found in (pa.table(received.to_host()), plc.Table.from_arrow(received).to_arrow()):
            # cuDF keeps neither names nor time zones.
            assert found.rename_columns(expected.column_names).cast(expected.schema).equals(expected)
        del batch, received, receiver
        eventually(lambda: live() == 0)
    """
    check("rmm", source, FLIGHTS, path)


@pytest.mark.parametrize("way", ["server", "channel"])
def test_cudfs_result_is_freed_when_a_reader_lets_go_last(check, path, way):
    pytest.importorskip("pylibcudf")
    source = """
        import pylibcudf as plc
        from support import SAMPLE, pair
        for _ in range(20):
            batch = cuarrow.record_batch(dict(zip("ns", plc.Table.from_arrow(pa.table(SAMPLE)).columns())))
            if sys.argv[2] == "server":
                with cuarrow.Server(sys.argv[1], out=pool) as server:
                    [received] = server.put("t", batch).open()
                    del batch
            else:
                sender, receiver = pair(sys.argv[1], pool)
                with sender:
                    assert sender.send(batch).bytes_copied == 0
                del batch
                [received] = receiver
            assert live() > 0 and values(received["s"]) == SAMPLE["s"].to_pylist()
            del received
            eventually(lambda: live() == 0)
    """
    # Python's debugging allocator aborts if it is called without the GIL.
    check("rmm", source, path, way, env={"PYTHONMALLOC": "debug"})


def test_cudfs_slices_give_their_own_rows(check):
    pytest.importorskip("pylibcudf")
    source = """
        import pylibcudf as plc
        numbers = [None if n % 3 == 1 else n for n in range(100)]
        table = pa.table({
            "int": numbers,
            "text": [n and str(n) for n in numbers[1:] + [None]],
            "bool": [n and n % 2 == 0 or None for n in numbers],
            "list": [None if n is None else [n] * (n % 4) for n in numbers],
        })
        for start, stop in ((0, 9), (2, 5), (37, 100), (64, 64)):
            [part] = plc.copying.slice(plc.Table.from_arrow(table), [start, stop])
            expected, batch = [column[start:stop].to_pylist() for column in table.columns], cuarrow.record_batch(part)
            assert [values(batch[index]) for index in range(4)] == expected
            assert [values(cuarrow.array(column)) for column in part.columns()] == expected
    """
    check("rmm", source)


def test_rmms_streams_are_ordered_and_may_be_destroyed(check):
    pytest.importorskip("torch")
    source = f"""
        import torch
        from rmm.pylibrmm.stream import DEFAULT_STREAM, PER_THREAD_DEFAULT_STREAM, CudaStreamFlags, Stream
        N = 32 << 20

        def filled(stream, value, stall):
            buffer = rmm.DeviceBuffer(size=N, stream=stream)
            raw = stream.__cuda_stream__()[1]
            with torch.cuda.stream(torch.cuda.ExternalStream(raw) if raw > 1 else torch.cuda.default_stream()):
                tensor = torch.as_tensor(buffer, device="cuda")
                torch.cuda._sleep(stall)
                tensor.fill_(value)
            return buffer

        fresh = lambda: Stream(flags=CudaStreamFlags.NON_BLOCKING)
        kinds = [fresh, lambda: DEFAULT_STREAM, lambda: PER_THREAD_DEFAULT_STREAM]
        for first in kinds:
            for second in kinds:
                # The pool has room for one buffer, so the second must wait for the first's kernels.
                filled(first(), 41, {STALL})
                buffer = filled(second(), 7, 1)
                torch.cuda.synchronize()
                assert (buffer.copy_to_host() == 7).all()
                del buffer
        assert rmm.DeviceBuffer(size=0).size == live() == 0
        with pytest.raises(MemoryError, match="limit 32 MiB"):
            rmm.DeviceBuffer(size=2 * N)

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        buffer, count = rmm.DeviceBuffer(size=256, stream=Stream(stream)), torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph, stream=stream):
            count += 1
            with pytest.raises(RuntimeError, match="being captured"):
                rmm.DeviceBuffer(size=256, stream=Stream(stream))
            del buffer
        cuarrow.ExecContext.synchronize_all()
        eventually(lambda: live() == 0)
    """
    check("rmm", source, limit=32 << 20)

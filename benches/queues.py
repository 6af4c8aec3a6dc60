"""16 tensors through a multiprocessing queue, as cuarrow's and as PyTorch's own: put, get, drop, and an acknowledgement
through shared memory."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from ctypes import c_long
from typing import Any

import torch
import torch.multiprocessing
from report import report

import cuarrow

ROWS = 8192


def consume(queue: Any, dropped: c_long) -> None:
    while (item := queue.get()) is not None:
        del item
        dropped.value += 1


def main() -> None:
    context, pool = multiprocessing.get_context("spawn"), cuarrow.Pool()
    queue, dropped = context.Queue(), context.RawValue(c_long)
    consumer = context.Process(target=consume, args=(queue, dropped))
    consumer.start()
    device = "cpu" if pool.device.cuda_ordinal is None else "cuda"

    def tensors() -> list[torch.Tensor]:
        return [torch.randint(1 << 40, (ROWS,), device=device) for _ in range(16)]

    def arrays() -> list[cuarrow.Array]:
        return [cuarrow.array(tensor, out=pool) for tensor in tensors()]

    cases: dict[str, Callable[[], object]] = {
        "a cuarrow batch": lambda: cuarrow.record_batch(
            {f"c{index}": array for index, array in enumerate(arrays())}
        ),
        "a list of cuarrow arrays": arrays,
        "a list of PyTorch tensors": tensors,
        # The queue's own time, after as long a pause.
        "a list of numbers": lambda: [len(array) for array in arrays()],
    }
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(5):
        for name, make in cases.items():
            for _ in range(40):
                item = make()
                cuarrow.ExecContext.for_thread().synchronize()
                if device == "cuda":
                    torch.cuda.synchronize()
                before, start = dropped.value, time.perf_counter()
                queue.put(item)
                while dropped.value == before:
                    # The queue's own thread needs the GIL.
                    os.sched_yield()
                    assert time.perf_counter() < start + 60
                samples[name].append(time.perf_counter() - start)
    del item
    queue.put(None)
    consumer.join()
    for name, times in samples.items():
        report("queues", "16 columns", name, statistics.median(times) * 1e6, "µs")


if __name__ == "__main__":
    main()

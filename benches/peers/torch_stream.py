"""PyTorch's CUDA tensor sharing as a pipeline, beside throughput.rs: 64 MiB batches of 16 columns, 16 in flight."""

import time
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as mp
from report import report

COLUMNS, ROWS, WINDOW = 16, 1 << 19, 16


def consume(pipe: Connection) -> None:
    total = torch.zeros((), dtype=torch.int64, device="cuda")
    while (columns := pipe.recv()) is not None:
        sums = [column.sum() for column in columns]
        total += sums[0]
        # The memory may be reused as soon as it is dropped.
        torch.cuda.synchronize()
        del columns
        pipe.send(True)


def batches_a_second(pipe: Connection, seconds: float) -> float:
    start, sent = time.perf_counter(), 0
    while sent < WINDOW or time.perf_counter() - start < seconds:
        pipe.send([torch.full((ROWS,), sent, device="cuda") for _ in range(COLUMNS)])
        sent += 1
        if sent > WINDOW:
            pipe.recv()
    for _ in range(WINDOW):
        pipe.recv()
    return sent / (time.perf_counter() - start)


if __name__ == "__main__":
    context = mp.get_context("spawn")
    ours, theirs = context.Pipe()
    consumer = context.Process(target=consume, args=(theirs,))
    consumer.start()
    batches_a_second(ours, 0)
    rate = batches_a_second(ours, 1)
    for value, unit in ((rate, "batches/s"), (rate * COLUMNS * ROWS * 8 / 1e9, "GB/s")):
        report("pipeline", "16 columns, 1 reader", "PyTorch", value, unit)
    ours.send(None)
    consumer.join()

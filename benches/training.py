"""A small transformer trains with cuDNN's benchmark mode and a CUDA graph, while another thread uses cuarrow.

It trains in three processes, one after another: with no cuarrow at all, on PyTorch's own memory, and on a pool.
The run fails unless all three have the same losses and every column keeps its values.

usage: training.py [STEPS]
"""

import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from report import report
from torch import nn

import cuarrow
from cuarrow import col, compute

ROWS, WIDTH, WARM_UP = 1 << 18, 512, 3
# Where PyTorch's memory comes from in each process.
MODES = {
    "alone": "PyTorch's own, with no cuarrow",
    "own": "PyTorch's own, beside a reading thread",
    "pool": "a `Pool`, beside a reading thread",
}


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        # cuDNN picks its algorithm by timing, and algorithms round differently. In Float64, the differences
        # vanish when the result is narrowed, so two runs can be compared exactly.
        self.patches = nn.Conv2d(3, WIDTH, 8, stride=8, device="cuda", dtype=torch.float64)
        layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
        self.body = nn.Sequential(nn.TransformerEncoder(layer, 6), nn.Linear(WIDTH, 1)).cuda().bfloat16()
        parameters = [*self.patches.parameters(), *self.body.parameters()]
        self.optimiser = torch.optim.SGD(parameters, lr=1e-3, momentum=0.9)
        self.images = torch.randn(32, 3, 128, 128, device="cuda", dtype=torch.float64)

    def step(self) -> Any:
        self.optimiser.zero_grad(set_to_none=True)
        # The fused kernels add up gradients in no fixed order.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            tokens = self.patches(self.images).flatten(2).transpose(1, 2).bfloat16()
            guesses = self.body(tokens).float().mean((1, 2))
        loss = nn.functional.mse_loss(guesses, self.images[:, 0, 0, 0].float())
        loss.backward()
        self.optimiser.step()
        return loss.detach()


def read_until(
    done: threading.Event, ticket: cuarrow.Ticket, pool: cuarrow.Pool, rounds: list[float]
) -> None:
    """Receives, filters, checks and drops batches, and notes when each round ends."""
    while not done.is_set():
        for batch in ticket.open(timeout=60):
            odd = compute.filter(batch, compute.evaluate(col("n") % 2 == 1, batch, out=pool), out=pool)
            total = pa.array(compute.sum(odd["n"], out=pool).to_host())
            assert total.to_pylist() == [(ROWS // 2) ** 2], "a filter gave wrong rows"
        rounds.append(time.perf_counter())
        done.wait(0.002)


def timed(step: Any, count: int, losses: list[float]) -> float:
    """The median time of a step, in milliseconds."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        losses.append(step().item())
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def train(steps: int, pool: cuarrow.Pool | None, rounds: list[float]) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True
    trainer, graph, side = Trainer(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    losses: list[float] = []
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        timed(trainer.step, WARM_UP, losses)
        eager = timed(trainer.step, steps, losses)
    with torch.cuda.graph(graph, stream=side):
        loss = trainer.step()
        # The reader must get through a whole round during the capture.
        seen, deadline = len(rounds), time.monotonic() + 60
        while pool and len(rounds) < seen + 2:
            assert time.monotonic() < deadline, "the reader stopped during the capture"
            time.sleep(0.001)
    # These would land on any memory that the graph uses and does not own.
    sevens = [cuarrow.array(np.full(ROWS, 7), out=pool) for _ in range(64 if pool else 0)]
    replayed = timed(lambda: graph.replay() or loss, steps, losses)
    for column in sevens:
        assert (np.from_dlpack(column, device="cpu") == 7).all(), "the graph changed a column"
    return {"eager_ms": eager, "graph_ms": replayed, "losses": losses}


def run(mode: str, steps: int, ticket: cuarrow.Ticket) -> dict[str, Any]:
    if mode == "alone":
        return train(steps, None, []) | {"held_mib": torch.cuda.memory_reserved() >> 20}
    pool, done = cuarrow.Pool(), threading.Event()
    rounds: list[float] = []
    if mode == "pool":
        cuarrow.use_for_torch(pool)
    with ThreadPoolExecutor() as threads:
        reader = threads.submit(read_until, done, ticket, pool, rounds)
        try:
            while not rounds and not reader.done():
                time.sleep(0.01)
            figures = train(steps, pool, rounds)
        finally:
            done.set()
            reader.result()
    pool.trim()
    usage, cached = pool.report(), torch.cuda.memory_reserved()
    assert usage.live_bytes == (cached if mode == "pool" else 0), (
        "the pool holds more or less than PyTorch's cache"
    )
    held = usage.reserved_bytes if mode == "pool" else cached
    return figures | {"held_mib": held >> 20}


def main() -> None:
    steps, results = int(sys.argv[1]) if len(sys.argv) > 1 else 200, {}
    with tempfile.TemporaryDirectory() as folder, cuarrow.Server(f"{folder}/socket") as server:
        ticket = server.put("t", [cuarrow.record_batch({"n": np.arange(ROWS)}) for _ in range(4)])
        for mode in MODES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[mode] = process.submit(run, mode, steps, ticket).result()
    alone, own, pool = (figures.pop("losses") for figures in results.values())
    assert alone == own == pool, "the losses differ"
    assert alone[-1] < alone[0], "the model did not learn"
    for mode, figures in results.items():
        report("training", "an eager step", MODES[mode], figures["eager_ms"], "ms")
        report("training", "a step as a CUDA graph", MODES[mode], figures["graph_ms"], "ms")
        report("training", "memory held", MODES[mode], figures["held_mib"], "MiB")


if __name__ == "__main__":
    main()

"""CuPy and PyTorch on the work of operations.rs: whole calls on 2^27 rows, allocation included."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy
import torch
from report import report

ROWS = 1 << 27


def median_us(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(16):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples[1:])


def main() -> None:
    tensors = [
        torch.randint(-(1 << 63), (1 << 63) - 1, (ROWS,), device="cuda"),
        torch.randint(0, 10**6, (ROWS,), device="cuda"),
        torch.randint(0, ROWS, (ROWS,), device="cuda", dtype=torch.int32),
        torch.rand(ROWS, device="cuda") < 0.5,
        *(torch.rand(ROWS, device="cuda", dtype=torch.float64) for _ in range(4)),
    ]
    measure("PyTorch", tensors, lambda keys: torch.argsort(keys, stable=True))
    measure("CuPy", [cupy.from_dlpack(tensor) for tensor in tensors], cupy.argsort)


def measure(library: str, arrays: list[Any], argsort: Callable[[Any], object]) -> None:
    values, small, indices, mask, a, b, c, d = arrays
    works = {
        "filter Int64, half kept": lambda: values[mask],
        "sum": values.sum,
        "random take": lambda: values[indices],
        "sort, full-range keys": lambda: argsort(values),
        "sort, keys under 10^6": lambda: argsort(small),
        "`a * b + c > d` on Float64": lambda: a * b + c > d,
    }
    for name, work in works.items():
        report("operations", name, library, median_us(work), "µs")


if __name__ == "__main__":
    main()

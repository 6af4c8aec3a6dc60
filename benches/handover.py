"""The hand-over of handover.rs, with its acknowledgement through shared memory, from Python."""

import multiprocessing
import statistics
import tempfile
import time
from ctypes import c_long

from report import report

import cuarrow


def consume(path: str, dropped: c_long) -> None:
    for batch in cuarrow.connect(path):
        del batch
        dropped.value += 1


def fresh(rows: int, pool: cuarrow.Pool) -> cuarrow.RecordBatch:
    columns = {f"c{index}": cuarrow.WritableArray("int64", rows, out=pool).freeze() for index in range(16)}
    cuarrow.ExecContext.for_thread().synchronize()
    return cuarrow.record_batch(columns)


def main() -> None:
    context, pool = multiprocessing.get_context("spawn"), cuarrow.Pool()
    dropped = context.RawValue(c_long)
    sizes = {"1 MiB": 8192, "1 GiB": 8 << 20} if pool.device.cuda_ordinal is not None else {"1 MiB": 8192}
    with tempfile.TemporaryDirectory() as folder, cuarrow.listen(f"{folder}/socket") as listener:
        consumer = context.Process(target=consume, args=(str(listener.path), dropped))
        consumer.start()
        with listener.accept(timeout=60).reply(fresh(1, pool).schema, out=pool) as sender:
            for size, rows in sizes.items():
                samples = []
                for _ in range(500):
                    batch = fresh(rows, pool)
                    before, start = dropped.value, time.perf_counter()
                    sender.send(batch)
                    while dropped.value == before:
                        assert time.perf_counter() < start + 60
                    samples.append(time.perf_counter() - start)
                report("handover", size, "cuarrow, from Python", statistics.median(samples) * 1e6, "µs")
        consumer.join()


if __name__ == "__main__":
    main()

"""Real tables to and from the device, beside plain numbers of the same size, pyarrow and libcudf.

Freeing a result is not timed.

usage: files.py FLIGHTS.parquet TPCH_FOLDER   The folder has tpchgen-cli's Parquet files.
"""

import importlib.util
import statistics
import sys
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from report import report
from timing import Work

import cuarrow
from cuarrow import io

ctx = cuarrow.ExecContext()


def median_ms(work: Work, synchronize: Work = ctx.synchronize) -> float:
    """The median of 5 calls after a first."""
    samples = []
    for _ in range(6):
        start = time.perf_counter()
        result = work()
        synchronize()
        samples.append(time.perf_counter() - start)
        del result
    return statistics.median(samples[1:]) * 1e3


def upload(table: pa.Table) -> float:
    return median_ms(partial(cuarrow.record_batch, table, ctx=ctx))


def download(table: pa.Table) -> float:
    return median_ms(partial(cuarrow.record_batch(table, ctx=ctx).to_host, ctx=ctx))


def beside_numbers(name: str, table: pa.Table, *, is_up: bool) -> None:
    """Rates count the bytes that are on the device."""
    size, move = cuarrow.record_batch(table, ctx=ctx).nbytes, upload if is_up else download
    numbers = pa.table({f"c{seed}": np.arange(seed, seed + size // 128) for seed in range(16)})
    for who, each in (("cuarrow", table), ("plain numbers", numbers)):
        report("real tables", name, who, size / move(each) / 1e6, "GB/s")


def with_libcudf(path: str) -> float:
    import pylibcudf as plc
    from cudf_operations import use_a_pool
    from cupy.cuda.runtime import deviceSynchronize

    use_a_pool()
    options = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([path])).build()
    return median_ms(partial(plc.io.parquet.read_parquet, options), deviceSynchronize)


def main(flights_path: str, tpch_folder: str) -> None:
    lineitem_path = f"{tpch_folder}/lineitem.parquet"

    def row(who: str, millis: float) -> None:
        report("reading", "lineitem.parquet", who, millis, "ms")

    row("`io.read`, onto the GPU", median_ms(partial(io.read, lineitem_path, progress=False, ctx=ctx)))
    row("`io.scan`, onto the GPU", median_ms(lambda: sum(map(len, io.scan(lineitem_path, ctx=ctx)))))
    row("pyarrow, to the host", median_ms(partial(pq.read_table, lineitem_path)))
    flights, lineitem = pq.read_table(flights_path), pq.read_table(lineitem_path)
    beside_numbers("upload lineitem", lineitem, is_up=True)
    beside_numbers("download lineitem", lineitem, is_up=False)
    del lineitem
    # Each copy has memory of its own, as the plain numbers do.
    copies = [flights, *(pq.read_table(flights_path) for _ in range(29))]
    beside_numbers("upload 30 copies of the flights", pa.concat_tables(copies), is_up=True)
    beside_numbers("download 20 copies of the flights", pa.concat_tables(copies[:20]), is_up=False)
    if importlib.util.find_spec("pylibcudf"):
        row("libcudf, which decodes on the GPU", with_libcudf(lineitem_path))


if __name__ == "__main__":
    main(*sys.argv[1:])

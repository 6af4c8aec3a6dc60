"""Every group of benchmarks: the programs that run together, and the tables that their results fill."""

from dataclasses import dataclass
from typing import Literal

from .tables import Column, Comparison, Ratio, Table

FLIGHTS, TPCH = "flights.parquet", "tpch"


@dataclass(frozen=True)
class Program:
    """A Rust benchmark of the bundle, a Python script in benches/, or a program that benches/peers/build made."""

    kind: Literal["rust", "python", "peer"]
    name: str
    # The data that it reads from its working folder. A script also gets these names as its arguments.
    data: tuple[str, ...] = ()
    # The Python packages of other libraries that it imports.
    packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Group:
    programs: tuple[Program, ...]
    tables: tuple[Table, ...]


def columns_by_case(unit: str, *cases: str) -> tuple[Column, ...]:
    return tuple(Column(case, unit, case=case) for case in cases)


def columns_by_unit(*units: str) -> tuple[Column, ...]:
    return tuple(Column(unit, unit) for unit in units)


TORCH, CUDF = ("torch",), ("cupy", "pylibcudf", "rmm")
OURS, LIBCUDF = Column("cuarrow, µs", "µs", "cuarrow"), Column("libcudf, µs", "µs", "libcudf")
BESIDE_LIBCUDF = (OURS, LIBCUDF, Ratio("times as fast", LIBCUDF, OURS))
OUR_RATE, DRIVER_RATE = Column("GB/s", "GB/s", "cuarrow"), Column("the driver, GB/s", "GB/s", "the driver")
PLAIN_RATE = Column("plain numbers, GB/s", "GB/s", "plain numbers")
SOCKET = "a bare socket's round trip"

HANDOVER = Table(
    "handover",
    "µs",
    columns_by_case("µs", "1 MiB", "1 GiB"),
    (Comparison("Handing over a batch", "µs", ("Arrow C++", "PyTorch")),),
    row="{who}",
)
PIPELINE = Table(
    "pipeline",
    "pipeline",
    (Column("batches a second", "batches/s"), Column("GB/s over all readers", "GB/s")),
    (Comparison("A pipeline of two processes", "batches/s", ("PyTorch",)),),
    row="{who}: {case}",
)
SMALL_BATCHES = Table(
    "small batches",
    "one channel",
    (Column("batches a second", "batches/s", may_have_gaps=True), Column("µs", "µs", may_have_gaps=True)),
)
TICKETS = Table(
    "tickets",
    "opening a ticket",
    (OURS, Column(f"{SOCKET}, µs", "µs", SOCKET)),
    (Comparison("Opening a ticket", "µs", (SOCKET,)),),
)
IDLE_READERS = Table("idle readers", "CPU time", columns_by_unit("% of a core"))
QUEUES = Table(
    "queues",
    "16 columns through a queue, as",
    columns_by_unit("µs"),
    (Comparison("Through a queue", "µs", ("a list of PyTorch tensors",), "a cuarrow batch"),),
    row="{who}",
)
OPERATIONS = Table(
    "operations",
    "µs",
    (
        Column("cuarrow", "µs", "cuarrow"),
        Column("% of a copy's rate", "% of a copy", "cuarrow"),
        Column("with 10% nulls", "µs", "cuarrow, 10% nulls"),
        Column("CUB", "µs", "CUB", may_have_gaps=True),
        Column("PyTorch", "µs", "PyTorch"),
        Column("CuPy", "µs", "CuPy"),
    ),
    (Comparison("Operations on 2^27 rows", "µs", ("CUB", "PyTorch", "CuPy")),),
)
FILTERS = Table(
    "filters",
    "filtering a table",
    (
        OURS,
        Column("% of a copy's rate", "% of a copy", "cuarrow", may_have_gaps=True),
        Column("arrow-rs on one core, µs", "µs", "arrow-rs on one core", may_have_gaps=True),
    ),
    (Comparison("Filtering a table", "µs", ("arrow-rs on one core",)),),
)
COPY = Table("copy", "bytes read and written", columns_by_unit("GB/s"))
LIBCUDF_OPERATIONS = Table(
    "libcudf", "call", BESIDE_LIBCUDF, (Comparison("Operations from Python", "µs", ("libcudf",)),)
)
QUERIES = Table(
    "queries",
    "call",
    (*BESIDE_LIBCUDF, *(Column(f"{who}, temporary MiB", "MiB", who) for who in ("cuarrow", "libcudf"))),
    (Comparison("Aggregates, joins and top-k", "µs", ("libcudf",)),),
)
IMAGES = Table(
    "images",
    "4,096 images of 150 kB",
    columns_by_unit("µs", "GB/s"),
    (Comparison("Taking long rows", "µs", ("the driver's copy",), "cuarrow's `take`"),),
    row="{who}",
)
SHAPES = Table("shapes", "call", (Column("µs", "µs"), Column("GB/s", "GB/s", may_have_gaps=True)))
FIRST_CALLS = Table("first calls", "first call", columns_by_unit("ms"))
ALLOCATION = Table(
    "allocation",
    "ns",
    columns_by_case(
        "ns", "1 live block", "1,000 live blocks", "20,000 live blocks", "8 threads with 1,000 each"
    ),
    (
        Comparison(
            "Freeing and allocating",
            "ns",
            ("RMM's pool", "RMM's arena", "RMM over `cudaMallocAsync`"),
            "`Pool`, through `Resource`",
        ),
    ),
    row="{who}",
)
OTHER_ALLOCATIONS = Table("other allocations", "a free and an allocation", columns_by_unit("ns"))
MEMORY_HELD = Table(
    "memory held",
    "memory held, as a multiple of the peak",
    tuple(
        Column(f"{seed} seed", "times the peak", case=f"{seed} seed", may_have_gaps=seed != "first")
        for seed in ("first", "second", "third")
    ),
    row="{who}",
)
SPILLING = Table(
    "spilling",
    "batch",
    (OUR_RATE, Ratio("% of the driver's rate", OUR_RATE, DRIVER_RATE, as_percent=True)),
    (Comparison("Spilling", "GB/s", ("the driver",)),),
)
TRAINING = Table(
    "training",
    "PyTorch's memory",
    (
        Column("an eager step, ms", "ms", case="an eager step"),
        Column("a step as a CUDA graph, ms", "ms", case="a step as a CUDA graph"),
        Column("MiB held", "MiB"),
    ),
    (
        Comparison(
            "Training with PyTorch on a pool",
            "ms",
            ("PyTorch's own, beside a reading thread",),
            "a `Pool`, beside a reading thread",
        ),
    ),
    row="{who}",
)
TRANSFERS = Table(
    "transfers",
    "1 GiB in 16 columns",
    (Column("cuarrow, GB/s", "GB/s", "cuarrow", may_have_gaps=True), DRIVER_RATE),
    (Comparison("Uploading and downloading 1 GiB", "GB/s", ("the driver",)),),
)
SMALL_TRANSFERS = Table("small transfers", "1 MiB in 256 columns", columns_by_unit("µs"))
REAL_TABLES = Table(
    "real tables",
    "transfer",
    (OUR_RATE, PLAIN_RATE, Ratio("% of plain numbers", OUR_RATE, PLAIN_RATE, as_percent=True)),
)
READING = Table(
    "reading",
    "reading `lineitem.parquet` from the page cache",
    columns_by_unit("ms"),
    tuple(
        Comparison(f"Reading Parquet with {call}", "ms", (peer,), f"{call}, onto the GPU")
        for call in ("`io.read`", "`io.scan`")
        for peer in ("pyarrow, to the host", "libcudf, which decodes on the GPU")
    ),
    row="{who}",
)
SCANS = Table("scans", "file", columns_by_unit("MiB of file", "ms", "MiB of heap"))

GROUPS = {
    "handover": Group(
        (
            Program("rust", "handover"),
            Program("python", "handover.py"),
            Program("peer", "arrow"),
            Program("python", "peers/torch_ipc.py", packages=TORCH),
        ),
        (HANDOVER,),
    ),
    "channels": Group(
        (Program("rust", "throughput"), Program("python", "peers/torch_stream.py", packages=TORCH)),
        (PIPELINE, SMALL_BATCHES),
    ),
    "tickets": Group((Program("rust", "tickets"),), (TICKETS, IDLE_READERS)),
    "queues": Group((Program("python", "queues.py", packages=TORCH),), (QUEUES,)),
    "operations": Group(
        (
            Program("rust", "operations", (FLIGHTS,)),
            Program("peer", "cub"),
            Program("python", "peers/arrays.py", packages=("cupy", "torch")),
        ),
        (OPERATIONS, FILTERS, COPY),
    ),
    "libcudf": Group((Program("python", "cudf_operations.py", packages=CUDF),), (LIBCUDF_OPERATIONS,)),
    "queries": Group((Program("python", "cudf_queries.py", (TPCH,), CUDF),), (QUERIES,)),
    "shapes": Group((Program("python", "shapes.py", (FLIGHTS,), ("cupy",)),), (IMAGES, SHAPES)),
    "first-calls": Group((Program("python", "first_calls.py", (FLIGHTS,)),), (FIRST_CALLS,)),
    "allocation": Group(
        (Program("rust", "allocation"), Program("peer", "rmm")), (ALLOCATION, OTHER_ALLOCATIONS, MEMORY_HELD)
    ),
    "spilling": Group((Program("rust", "spill"),), (SPILLING,)),
    "training": Group((Program("python", "training.py", packages=TORCH),), (TRAINING,)),
    "transfers": Group(
        (Program("rust", "transfer"), Program("peer", "copies")), (TRANSFERS, SMALL_TRANSFERS)
    ),
    "files": Group((Program("python", "files.py", (FLIGHTS, TPCH), CUDF),), (REAL_TABLES, READING)),
    "scans": Group((Program("rust", "load", (FLIGHTS,)),), (SCANS,)),
}

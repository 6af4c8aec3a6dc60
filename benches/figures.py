"""Runs every benchmark beside its peers, and rewrites the tables and the chart of docs/performance.md.

usage: figures.py            on a GPU machine, with dist/ from scripts/bundle and benches/peers/build
       figures.py LOG        from what an earlier run printed; rows that it has nothing for stay as they are
       figures.py --chart    only redraws the chart from the tables
"""

import re
import subprocess
import sys
from math import log10
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
RUN = """
echo == card; nvidia-smi --query-gpu=name,driver_version --format=csv,noheader -i 0
dist/bundle/run bench; echo == python; dist/bundle/run python-bench; dist/peers/run
echo == shapes; dist/bundle/run shapes; echo == cudf; dist/bundle/run cudf; echo == files; dist/bundle/run files
echo == queries; dist/bundle/run queries
"""

# A cell is the section of the log that has it, and a pattern in which # is its number. None leaves a cell empty.
Cell = tuple[str, str] | None

SPILLED_SHAPES = [
    f"{size:,} MiB in {columns:,} columns"
    for size, columns in [(1024, 16), (256, 256), (256, 1024), (16, 16), (16, 256)]
]


def sizes(section: str, after: str, before: str = "") -> list[Cell]:
    return [(section, rf"{before}.*?^ *{size} MiB:[^\n]*?{after}") for size in (1, 1024)]


def churn(section: str, name: str) -> list[Cell]:
    cases = (": 1 live", ", 1000 live", ", 20000 live", "threads x 1000 live")
    return [(section, rf"^{name} +ns per[^\n]*?{case} #") for case in cases]


def pipeline(section: str, name: str) -> list[Cell]:
    return [(section, rf"^ *{name} +# batches"), (section, rf"^ *{name} [^\n]*?second, +# GB/s")]


def operation(name: str, in_cub: str | None) -> list[Cell]:
    name = re.escape(name)
    ours = [rf"^{name} +# us", rf"^{name} +\d+ us +#%", rf"^{name}, 10% nulls +# us"]
    others = [("arrays", rf"^{library} +{name} +# us") for library in ("PyTorch", "CuPy")]
    cub = ("cub", rf"^{re.escape(in_cub)} +# us") if in_cub else None
    return [*(("operations", pattern) for pattern in ours), cub, *others]


def beside_cudf(name: str) -> list[Cell]:
    return [
        ("cudf", rf"^{re.escape(name)}  [^\n]*?{after}") for after in ("# us", "libcudf +# us", "# times")
    ]


def query(name: str) -> list[Cell]:
    figures = ("# us", "libcudf +# us", "# times", "# MiB", "libcudf +# MiB")
    return [("queries", rf"^{re.escape(name)}  [^\n]*?{after}") for after in figures]


def flights(name: str) -> list[Cell]:
    start = rf"^flights x 100, {name} +"
    return [("operations", start + after) for after in ("# us", r"[^\n]*\n +arrow-rs, on one core +# us")]


def transfer(way: str, driver: str) -> list[Cell]:
    return [
        ("transfer", rf"^\S+/1 GiB in 16 columns, {way}\n.*?thrpt: +\[\S+ GB/s # GB/s"),
        ("copies", rf"^{driver} +# GB/s"),
    ]


def training(mode: str) -> list[Cell]:
    return [("python", rf'"{mode}": .*?"{name}": #') for name in ("eager_ms", "graph_ms", "held_mib")]


BESIDE_CUDF = [
    *("filter Int64", "take Int64", "sort full-range keys", "sort keys under 10^6", "sort by both"),
    *(f"partition two columns in {parts}" for parts in (8, 200)),
    *(f"{work} 2^24 {text}" for text in ("IDs", "URLs") for work in ("filter", "take", "sort", "upper-case")),
    *("filter 1,000 rows of 16 columns", "concat 1,000 such batches"),
]
QUERIES = [
    *(f"sum by {keys} keys" for keys in ("4", "100", "10^4", "10^6", "10^6 dense", "10^8", "10^8 dense")),
    *(f"sum by {count} strings, 2^24 rows" for count in ("100", "10^6")),
    *(f"join with {keys} keys" for keys in ("2^10", "2^20", "2^24", "2^24 dense", "2^27")),
    *("sum by 10^6 keys, Zipf", "sum by one key, 1,000 rows", "join with 2^20 keys, each twice"),
    *("top 100", "TPC-H query 1", "TPC-H query 3"),
]
FIRST_CALLS = [
    *("evaluate", "filter", "select", "take", "compact", "concat", "sum", "cumulative_sum", "hash_partition"),
    *("min of numbers", "min of strings", "max of every column"),
    *("sort by numbers", "sort by strings", "sort by both"),
    *(
        "aggregate by a number",
        "aggregate by strings",
        "count_distinct",
        "join",
        "top_k",
        "distinct",
        "encode",
    ),
]
LONG_ROWS = [
    *("4,096 images of 150 kB: take", "4,096 images of 150 kB: the driver's copy"),
    *("2^20 embeddings of 1 KiB: take", "2^20 lists of some 256 tokens: take", "strings of 4 KiB: take"),
]
REAL_TABLES = [
    *("upload lineitem", "upload 30 copies of the flights"),
    *("download lineitem", "download 20 copies of the flights"),
]

# By the first cell of each row.
ROWS: dict[str, list[Cell]] = {
    "cuarrow": sizes("handover", "median #"),
    "its 99th percentile": sizes("handover", "percentile #"),
    "its first hand-over, which maps 1 chunk or 32": sizes("handover", "cold #"),
    "with `ReceiverBuilder::spin` at zero": sizes("handover", "median #", "^no-spin"),
    "from Python": sizes("python", "ack # us"),
    "Arrow C++, CUDA IPC": sizes("arrow", "ack # us"),
    "PyTorch's tensor sharing": sizes("torch", "ack # us"),
    "a bare socket's round trip, back to back": [("handover", "^default: bare socket #")] * 2,
    "the same, after waiting for the batch to be written": sizes("handover", "same writes #"),
    "cuarrow, 16 columns, 1 reader": pipeline("throughput", "1 readers, +16 columns"),
    "PyTorch's tensor sharing, the same": pipeline("stream", "PyTorch:"),
    "through ordinary host memory and a socket": pipeline("throughput", "through ordinary host memory"),
    **{f"{count} readers": pipeline("throughput", f"{count} readers, +16 columns") for count in (8, 32)},
    **{
        f"{count:,} columns": pipeline("throughput", f"1 readers, +{count} columns")
        for count in (10, 100, 1000)
    },
    "batches a second on one channel, of one 1 KiB column": [("throughput", "of +1 x 1 KiB: #")],
    "the same, of 16": [("throughput", "of 16 x 1 KiB: #")],
    "µs from connecting to a new process's first 1 MiB, once it has started CUDA": [
        ("throughput", "median # us")
    ],
    **{
        row: [("tickets", rf"^{case}: [^\n]*?{after} #") for after in ("first batch", "bare socket")]
        for row, case in (("one read after another", "back to back"), ("after a pause of 2 ms", "after 2 ms"))
    },
    "% of a core for 1,000 idle readers and their server": [("tickets", "idle readers: #%")],
    **{
        row: [("python", rf"^{case}: # us")]
        for row, case in (
            ("a batch of 16 columns", "a batch"),
            ("a list of 16 arrays", "a list of arrays"),
            ("a list of 16 of PyTorch's tensors", "PyTorch's tensors"),
            ("a list of 16 numbers", "a list of numbers"),
        )
    },
    "filter Int64, half kept": operation("filter, half kept", "filter, half kept"),
    "sum": operation("sum", "sum"),
    "random take": operation("random take", "gather, random u32 indices"),
    "sort, full-range keys": operation("sort, full-range keys", "sort pairs, full-range keys"),
    "sort, keys under 10^6": operation("sort, keys under 10^6", "sort pairs, keys below 10^6"),
    "`a * b + c > d` on Float64": operation("a * b + c > d", None),
    "the flights table 100 times over, all 19 columns, half kept": flights("half kept"),
    "the same, the 8% that left late": flights("the late ones"),
    "1,000 rows of 16 columns": [("operations", "of 16 columns +# us"), None],
    "the same, with nulls": [("operations", "of 16 columns, 10% nulls +# us"), None],
    "GB/s of that copy": [("operations", r"^copy +\d+ us +# GB/s")],
    "% of it that the flights reach, with half kept": [("operations", r"x 100, half kept +\d+ us +#%")],
    **{name: beside_cudf(name) for name in BESIDE_CUDF},
    **{name: query(name) for name in QUERIES},
    **{f"first {name}": [("shapes", f"^first {name} +# ms")] for name in FIRST_CALLS},
    **{
        name: [("shapes", rf"^{re.escape(name)} [^\n]*?# {unit}") for unit in ("us", "GB/s")]
        for name in LONG_ROWS
    },
    "`Pool`, through `Resource`": churn("allocation", "Pool"),
    "`Pool`, through `BufferMut`": churn("allocation", "Pool, BufferMut"),
    "`Arena`, through `Resource`": churn("allocation", "Arena"),
    "RMM's pool": churn("rmm", "pool"),
    "RMM's arena": churn("rmm", "arena"),
    "RMM over `cudaMallocAsync`": churn("rmm", "async"),
    "what `Statistics` adds": [("allocation", "Statistics adds #")],
    **{
        f"2 KiB among {holes:,} holes": [("allocation", f"among {holes} holes of 1 KiB: #")]
        for holes in (1000, 50_000)
    },
    "64 KiB on one thread": [("allocation", "#, each of 8 threads")],
    "the same, on each of 8": [("allocation", "each of 8 threads #")],
    **{
        f"`Pool`, with no limit, on {name}": [
            ("allocation", rf"streams = {streams},.*?(?:holds.*?){{{seed}}}holds # x") for seed in range(3)
        ]
        for streams, name in [(1, "one stream"), (8, "eight streams")]
    },
    **{
        shape: [
            ("spill", rf"^{shape.replace(',', '')}, {way} [^\n]*?{after}")
            for way in ("spill", "bring back")
            for after in ("# GB/s", "#%")
        ]
        for shape in SPILLED_SHAPES
    },
    "RMM's pool, grown on demand": [("rmm", "holds # x"), None, None],
    "its own, with no cuarrow": training("alone"),
    "its own, beside a reading thread": training("own"),
    "a `Pool`, beside a reading thread": training("pool"),
    "up, from pinned memory": transfer("up from pinned", "up, pinned"),
    "down, to pinned memory": transfer("down to pinned", "down, pinned"),
    "up, from ordinary memory": transfer("up", "up, ordinary"),
    "down, to new ordinary memory, as `to_host` does": transfer("down", "down, ordinary and new"),
    "down, to ordinary memory that has been used before": [None, ("copies", "used before +# GB/s")],
    **{
        f"µs for 1 MiB in 256 columns, {way}": [("transfer", rf"256 columns, {way}\n +time: +\[\S+ µs # µs")]
        for way in ("up", "down")
    },
    **{
        name: [("files", rf"^{name} [^\n]*?{after}") for after in ("# GB/s", "numbers +# GB/s", "#%")]
        for name in REAL_TABLES
    },
    **{
        f"`{call}`, onto the GPU": [("files", rf"^{call} of lineitem +# ms")]
        for call in ("io.read", "io.scan")
    },
    "pyarrow, to the host": [("files", "^pyarrow, to the host +# ms")],
    "libcudf, which decodes on the GPU": [("files", "^libcudf +# ms")],
    **{
        f"the flights x {times}, {kind}": [
            ("load", rf"^{kind} x +{times}:[^\n]*?{after}") for after in ("# MiB in", "# ms", "with +# MiB")
        ]
        for kind in ("Arrow", "Parquet")
        for times in (1, 10, 100)
    },
}

# What is compared, our row and column, and the peers' of which the best counts. Times, unless it is a rate.
BARS = [
    ("hand over 1 GiB", "PyTorch", ("cuarrow", 1), [("PyTorch's tensor sharing", 1)], False),
    ("hand over 1 MiB", "Arrow C++", ("cuarrow", 0), [("Arrow C++, CUDA IPC", 0)], False),
    ("pipeline of two processes", "PyTorch", ("cuarrow, 16 columns, 1 reader", 0), [("PyTorch's tensor sharing, the same", 0)], True),
    ("allocate, 1,000 live", "RMM", ("`Pool`, through `Resource`", 1), [(row, 1) for row in ROWS if row.startswith("RMM") and "grown" not in row], False),
    ("upload ordinary memory", "the driver", ("up, from ordinary memory", 0), [("up, from ordinary memory", 1)], True),
    ("a * b + c > d", "CuPy", ("`a * b + c > d` on Float64", 0), [("`a * b + c > d` on Float64", 5)], False),
    *((row, "CUB", (row, 0), [(row, 3)], False) for row in ("sort, keys under 10^6", "filter Int64, half kept", "sum", "random take", "sort, full-range keys")),
    *((row, "libcudf", (row, 0), [(row, 1)], False) for row in ("sort 2^24 URLs", "partition two columns in 8", "upper-case 2^24 IDs")),
]  # fmt: skip


def cells(line: str) -> list[str]:
    return [
        cell.strip().strip("*") if cell.strip().startswith("**") else cell.strip()
        for cell in line.split("|")[1:-1]
    ]


def figure(log: dict[str, str], cell: Cell) -> str:
    if cell is None:
        return ""
    found = re.search(
        cell[1].replace("#", r"(?P<number>[\d.]+)"), log.get(cell[0], ""), re.DOTALL | re.MULTILINE
    )
    if found is None:
        sys.exit(f"the log's section {cell[0]!r} has nothing like {cell[1]!r}")
    number = float(found["number"])
    return (
        f"{number:,.0f}"
        if number >= 100 or "." not in found["number"]
        else f"{number:.{2 if number < 3 else 1}f}"
    )


def rewrite(page: str, printed: str) -> str:
    parts = re.split(r"^== (\S+)\n", printed, flags=re.MULTILINE)
    log = dict(zip(parts[1::2], parts[2::2], strict=True))
    lines, unseen = page.split("\n"), set(ROWS)
    for index, line in enumerate(lines):
        if line.startswith("| ") and (old := cells(line))[0] in ROWS:
            unseen.remove(old[0])
            if not any(cell and cell[0] in log for cell in ROWS[old[0]]):
                continue
            figures = [figure(log, cell) for cell in ROWS[old[0]]]
            bold = ["**" * cell.strip().startswith("**") for cell in line.split("|")[1:-1]]
            lines[index] = "|".join(
                [
                    "",
                    *(
                        f" {b}{text}{b} " if text else " "
                        for b, text in zip(bold, [old[0], *figures], strict=True)
                    ),
                    "",
                ]
            )
    if unseen:
        sys.exit(f"the page has no row for {unseen}")
    card, driver = log["card"].strip().split(", ")
    origin = f"Each table is from one run on an {card}, with driver {driver}. Compare only within a table."
    return re.sub(r"(?<=^# Performance\n\n).*?(?=\n\n)", origin, "\n".join(lines), count=1, flags=re.DOTALL)


def chart(page: str) -> str:
    """Bars on a logarithmic axis, from the line at which cuarrow and its peer are equal."""
    table = {row[0]: row[1:] for row in map(cells, page.split("\n")) if row}
    height, axis, decade = 24 * len(BARS) + 56, 330, 150
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Times as fast as the peer</text>',
    ]
    for index, (name, peer, ours, theirs, is_rate) in enumerate(BARS):
        own, *others = (float(table[row][column].replace(",", "")) for row, column in [ours, *theirs])
        ratio, y = own / max(others) if is_rate else min(others) / own, 34 + 24 * index
        start, end = sorted((axis, axis + decade * log10(ratio)))
        shapes += [
            f'<text x="10" y="{y + 13}">{name.replace(">", "&gt;")}, against {peer}</text>',
            f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="17" fill="{"#2a7ab0" if ratio >= 1 else "#c4622d"}"/>',
            f'<text x="{end + 6:.0f}" y="{y + 13}">{ratio:.{(ratio < 10) + (ratio < 2)}f}×</text>',
        ]
    shapes.append(f'<path d="M{axis} 30V{height - 22}" stroke="#444"/>')
    shapes += [
        f'<text x="{axis + decade * power}" y="{height - 6}" text-anchor="middle" fill="#666">{10**power}×</text>'
        for power in range(3)
    ]
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" font-size="13">'
    return "\n".join([start_tag, *shapes, "</svg>\n"])


def main() -> None:
    if sys.argv[1:] != ["--chart"]:
        log = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "dist/figures.log"
        if not sys.argv[1:]:
            subprocess.run(["bash", "-c", f'({RUN}) | tee "$0"', log], cwd=ROOT, check=True)
        PAGE.write_text(rewrite(PAGE.read_text(), log.read_text()))
    CHART.write_text(chart(PAGE.read_text()))


if __name__ == "__main__":
    main()

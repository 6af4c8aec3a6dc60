"""`repr` and `_repr_html_`."""

import random
import re
from datetime import date
from decimal import Decimal
from xml.etree import ElementTree

import generated
import numpy as np
import pyarrow as pa
import pytest
from support import FLIGHTS, ROOT, SAMPLE, pair, run

import cuarrow
from cuarrow import col, compute, lit

HOSTILE = "<script>&\x1b[2J\n\x9b\u202e"
ESCAPED = r"<script>&\x1b[2J\n\x9b\u202e"


def html_rows(data):
    page = ElementTree.fromstring(data._repr_html_())
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


def test_a_batch_shows_its_schema_and_first_rows(out):
    table = pa.table({"n": range(1000), "word": ["日本", None] * 500})
    batch = cuarrow.record_batch(table, out=out)[3:]
    rows = [f"{n:5}  {'null' if n % 2 else '日本'}" for n in range(3, 13)]
    body = ["    n  word", "int64  string", *rows, "... 987 more rows"]
    assert repr(batch).splitlines() == [f"cuarrow.RecordBatch on {out.device}: 997 rows, 2 columns", *body]
    assert repr(batch.to_host()).splitlines() == ["cuarrow.HostBatch: 997 rows, 2 columns", *body]
    assert html_rows(batch) == html_rows(batch.to_host()) == [line.split() for line in body[:-1]]
    assert repr(batch["word"][:2]) == f'cuarrow.Array on {out.device}: 2 rows of string\n[null, "日本"]'
    assert repr(batch["n"].to_host()).endswith("997 rows of int64\n[3, 4, 5, 6, 7, 8, 9, 10, 11, 12, ...]")
    assert html_rows(batch["n"][:2]) == [["int64"], ["3"], ["4"]]


def spelled(value):
    """A model of how a value is shown inside an array."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {spelled(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(spelled, value)) + "]"
    return f'"{value}"' if isinstance(value, str) else {"None": "null"}.get(str(value), str(value).lower())


WORDS = ["a", None, "more than twelve bytes", "", "é", "a", "a", "last", None, "z", "y"]
LISTS = [[1], None, [], [2, None, 3], [4, 5], [6], None, [7], [8], [9], [10]]
NUMBERS, IDS = pa.array(range(11)), pa.array([5, 7, 7] * 3 + [5, 5], pa.int8())


@pytest.mark.parametrize(
    "given",
    [
        pa.array([True, None, False] * 4),
        pa.nulls(11),
        pa.array([Decimal("-1.50"), None] * 6),
        pa.array([date(2013, 1, day) for day in range(1, 12)]),
        *(pa.array(WORDS, type) for type in (pa.string(), pa.large_string(), pa.string_view())),
        pa.array(WORDS).dictionary_encode(),
        pa.array(WORDS).dictionary_encode(null_encoding="encode"),
        pa.DictionaryArray.from_arrays(pa.array(range(245, 256), pa.uint8()), pa.array(range(256, 0, -1))),
        *(
            pa.array(LISTS, kind(pa.int8()))
            for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        ),
        pa.array([[n, None] for n in range(10)] + [None], pa.list_(pa.int16(), 2)),
        pa.array([{"w": word, "l": items} for word, items in zip(WORDS, LISTS, strict=True)] + [None]),
        pa.UnionArray.from_sparse(IDS, [NUMBERS, pa.array(WORDS)], type_codes=[5, 7]),
        pa.UnionArray.from_dense(IDS, NUMBERS.cast("int32"), [NUMBERS, pa.array(WORDS)], type_codes=[5, 7]),
        pa.RunEndEncodedArray.from_arrays([2, 3, 9, 12], WORDS[:4]),
    ],
    ids=lambda given: str(given.type),
)
@pytest.mark.parametrize("start", [0, 3, 9])
def test_each_layout_shows_the_values_that_pyarrow_reads(out, given, start):
    column = cuarrow.array(given, out=out)
    expected = spelled(given[start : start + 9].to_pylist())
    for data in (column, column.to_host()):
        assert repr(data[start : start + 9]).split("\n", 1)[1].replace("\n", "") == expected


def test_maps_bytes_and_times_are_shown(out):
    columns = {
        '{"k": 1, "l": null}': pa.array([[], [("k", 1), ("l", None)]], pa.map_(pa.string(), pa.int8())),
        r'b"\x00a\xff"': pa.array([b"abc", b"\0a\xff"], pa.binary(3)),
        "1969-12-31T19:00:00-05:00": pa.array([1, 0], pa.timestamp("s", "America/New_York")),
        "9223372036854775807": pa.array([0, 2**63 - 1], pa.timestamp("us")),
        "8210266876799": pa.array([0, 8210266876799], pa.timestamp("s", "Asia/Tokyo")),
        "-9223372036854775807": pa.array([0, 1 - 2**63], pa.duration("s")),
        "7": pa.array([0, 7], pa.timestamp("s", "Nowhere/Known")),
    }
    assert html_rows(cuarrow.record_batch(columns, out=out)[1:])[2] == list(columns)


@pytest.mark.parametrize("seed", range(20))
def test_any_data_is_shown_alike_on_the_device_and_in_a_host_copy(out, seed):
    chance = random.Random(seed)
    _, batch = generated.table(
        chance, [*generated.KEYS[seed::20], *generated.TIMES, generated.any_type(chance)], out
    )
    assert html_rows(batch) == html_rows(batch.to_host())
    assert "cannot be read" not in batch._repr_html_()
    assert all(line.isprintable() and len(line) <= 100 for line in repr(batch).split("\n"))


def test_names_values_types_and_metadata_stay_text(out):
    columns = {
        HOSTILE: [HOSTILE],
        "nested": [{HOSTILE: 1}],
        "zone": pa.array([0], pa.timestamp("s", HOSTILE)),
    }
    batch = cuarrow.record_batch(pa.table(columns, metadata={HOSTILE: HOSTILE}), out=out)
    shown = [
        batch,
        batch.to_host(),
        *batch.columns,
        batch.schema,
        *batch.schema.types[1:],
        col(HOSTILE) == HOSTILE,
    ]
    for data in shown:
        assert "<script>" in repr(data) and repr(data).replace("\n", "").isprintable()
    assert len(repr(batch).splitlines()) == 4 and f"metadata {ESCAPED}: {ESCAPED}" in repr(batch.schema)
    for data in (batch, *batch.columns):
        tags = {element.tag for element in ElementTree.fromstring(data._repr_html_()).iter()}
        assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert html_rows(batch)[0][0] == html_rows(batch)[2][0] == ESCAPED


def test_long_values_and_wide_batches_are_cut(out):
    long = {"n" * 10_000: ["é" * 10_000], "list": [list(range(10_000))]}
    batch = cuarrow.record_batch(pa.table(long | {f"c{n}": [n] for n in range(2000)}), out=out)
    lines = repr(batch).splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) < 20 and len(batch._repr_html_()) < 5000
    assert lines[3].startswith("é" * 29 + "...  [0, 1, 2, 3, 4, 5, 6, 7, 8, 9...")
    assert lines[4].startswith("... 1,996 more columns: c4 (int64), c5 (int64),")
    assert len(repr(batch.schema)) < 1000 and repr(batch.schema).endswith("... 1,952 more columns")


def test_empty_and_malformed_data_are_shown(out):
    batch = cuarrow.record_batch(SAMPLE, out=out)
    assert repr(batch[:0]).splitlines()[1:] == ["    n  s", "int64  string"]
    assert repr(batch.project([])) == "cuarrow.RecordBatch: 3 rows, 0 columns"
    assert repr(batch["n"][:0]).endswith("0 rows of int64\n[]")
    for offsets in ([0, 99], [2, 1], [-1, 1]):
        broken = cuarrow.Array.from_buffers("string", 1, [None, np.array(offsets, "i4"), b"ab"], out=out)
        assert "[?]\n? cannot be read: the contents are malformed" in repr(broken)
        assert "malformed" in broken._repr_html_()
    keys = [None, np.array([3], "i1")]
    broken = cuarrow.Array.from_buffers(
        pa.dictionary(pa.int8(), pa.int64()), 1, keys, children=[batch["n"]], out=out
    )
    assert html_rows(cuarrow.record_batch({"bad": broken, "good": batch["n"][:1]}))[2] == ["?", "1"]
    words = cuarrow.array([str(number) for number in range(300)], out=out)
    for type, shown in ((pa.int8(), "[?]"), (pa.uint8(), '["255"]')):
        keys = [None, np.array([-1], "i1")]
        array = cuarrow.Array.from_buffers(
            pa.dictionary(type, pa.string()), 1, keys, children=[words], out=out
        )
        assert shown in repr(array)


def test_a_backslash_is_not_mistaken_for_an_escape(out):
    assert repr(cuarrow.array(["\n", "\\n"], out=out)).endswith(r'["\n", "\\n"]')


def test_a_column_is_shown_while_its_stream_is_captured(cuda, cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    ctx = cuarrow.ExecContext(stream=cuarrow.Stream.from_raw(stream.ptr, stream, cuda))
    column = cuarrow.array(np.arange(3), ctx=ctx)
    with stream:
        count = cupy.zeros(1, "i8")
        count += 1
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            count += 1
            shown = repr(column) + repr(ctx)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        assert count.tolist() == [2]
    assert "3 rows of int64" in shown and ("[0, 1, 2]" in shown or "captur" in shown)


@pytest.mark.parametrize(
    "make",
    [
        "numbers",
        "words",
        "words.cast(pa.string_view())",
        "pa.DictionaryArray.from_arrays(pa.array([0, len(words) - 1] * 20), words)",
        "pa.ListArray.from_arrays([0] * 3 + [len(numbers)], numbers)",
        "pa.array([None] * 3 + ['x' * (32 << 20)])[1:]",
        "pa.RunEndEncodedArray.from_arrays(pa.array(np.arange(1, len(numbers) + 1)), numbers)",
    ],
)
def test_only_what_is_shown_is_downloaded(device, make):
    """A download raises the process's peak memory by its size. `to_host` shows that the measure works."""
    source = f"""
        import numpy as np, resource
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        def growth(work):
            resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
            ballast = b"x" * (max(peak() - resident, 0) + (2 << 20))
            before = peak()
            work()
            return peak() - before
        def show(data):
            for shown in (data, data[1:], cuarrow.record_batch({{"c": data}})[1:]):
                assert "cannot be read" not in repr(shown) + shown._repr_html_()
        numbers = pa.array(np.arange(4 << 20))
        words = pa.array(np.arange(2 << 20) + 10**15).cast("string")
        column = cuarrow.array({make}, out=cuarrow.Pool(idle_time=None))
        show(column)  # The first time also loads code.
        print(growth(lambda: show(column)), growth(column.to_host))
    """
    # Otherwise a download could reuse memory that the process has freed and still holds.
    env = {"MALLOC_MMAP_THRESHOLD_": "65536", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    shown, whole = map(int, run(source, device=device, env=env).split())
    assert shown < 1 << 20 and whole > 24 << 20


def test_neither_pyarrow_nor_numpy_is_needed(device):
    source = """
        for name in ("pyarrow", "numpy", "pandas"):
            sys.modules[name] = None
        import pickle
        flights = cuarrow.io.read(sys.argv[1], columns=["carrier", "distance"])[:2]
        print(repr(pickle.loads(pickle.dumps(flights.to_host()))).split()[-4:], "UA" in flights._repr_html_())
        print(int(cuarrow.compute.sum(flights["distance"])), flights[:1].as_py(), flights["distance"].type == "int64")
        try:
            flights.to_pandas()
        except ImportError as error:
            print(error)
    """
    assert run(source, FLIGHTS, device=device).splitlines() == [
        "['UA', '1400', 'UA', '1416'] True",
        "2816 {'carrier': 'UA', 'distance': 1400} True",
        "this needs pyarrow, which cuarrow does not install: pip install pyarrow",
    ]


@pytest.mark.parametrize(
    "source",
    [
        "((col('a') + 1) * -col('b').abs()) > 2.5",
        "(1 - col('a')).cast('int8').is_in([1, None])",
        "if_else(col('s').starts_with('x'), lit(True), None)",
        "(col('a') // 2).var(1)",
        "count_rows()",
    ],
)
def test_an_expression_is_shown_as_its_source(source):
    made = eval(source, vars(compute).copy())
    assert repr(made) == source.replace("-col('b').abs()", "(-col('b').abs())")


def test_a_huge_expression_has_a_short_repr():
    total, lengths = lit(0), []
    for number in range(9000):
        total += number
        lengths += [len(repr(total))] if number in (2000, 8999) else []
    assert max(lengths) <= 2000


def test_other_objects_say_what_they_are_open_or_closed(out, path, tmp_path):
    sender, receiver = pair(path, out)
    scan = cuarrow.io.scan(FLIGHTS, columns=["dest"], out=out)
    server, listener = cuarrow.Server(tmp_path / "a\x1b", out=out), cuarrow.listen(path)
    expected = {
        receiver: f'cuarrow.Receiver of ["n", "s"], mapped on {out.device}',
        scan: f'cuarrow.io.Scan of ["dest"] on {out.device}',
        server: f'cuarrow.Server at "{tmp_path}/a\\u{{1b}}"',
        listener: f'cuarrow.Listener at "{path}"',
    }
    ticket = server.put("t\x1b", SAMPLE)
    others = [ticket, ticket.open().to_host(), cuarrow.Client(server.path), server.list()[0], server.status()]
    others += [cuarrow.WritableArray("int8", 2, out=out), compute.Elementwise({"x": "int8"}, "x\n", "int8")]
    for other in [*others, cuarrow.record_batches(pa.table(SAMPLE), out=out)]:
        assert repr(other).isprintable() and not re.search("object at 0x", repr(other))
    assert repr(sender) == '<cuarrow.Sender to "me">'
    sender.finish()
    assert repr(sender) == '<cuarrow.Sender to "me", closed>'
    for closable, text in expected.items():
        assert repr(closable) == f"<{text}>"
        closable.close()
        assert repr(closable) == f"<{text}, closed>"


def test_the_reference_page_shows_what_its_examples_print(device, tmp_path):
    before, after = (ROOT / "docs/python.md").read_text().split("```text\n", 1)
    (tmp_path / "flights.parquet").symlink_to(ROOT / "testdata/flights-january.parquet")
    source = "\n".join(re.findall(r"```python\n(.*?)```", before, re.DOTALL))
    assert run(source, device=device, cwd=tmp_path) == after.split("\n```", 1)[0]

"""Pickles of host copies, types, schemas and expressions. test_processes.py has device data."""

import copy
import pickle
import random
from datetime import date

import generated
import numpy as np
import pyarrow as pa
import pytest
from support import SAMPLE, run

import cuarrow
from cuarrow import col, compute, lit


def again(obj):
    return pickle.loads(pickle.dumps(obj))


@pytest.mark.parametrize("seed", range(20))
def test_any_host_copy_comes_back(out, seed):
    chance = random.Random(seed)
    table, batch = generated.table(chance, [*generated.KEYS[seed::20], generated.any_type(chance)], out)
    host = batch.to_host()[1:]
    assert again(host).schema == again(host.schema) == table.schema
    for expected, column, in_batch in zip(table[1:].columns, host.columns, again(host).columns, strict=True):
        assert again(column.type) == expected.type
        for back in (again(column), in_batch):
            if not pa.types.is_interval(expected.type):
                assert generated.shown(back.to_pyarrow()) == generated.shown(expected)
            assert back.to_pyarrow().is_null().equals(column.to_pyarrow().is_null())


def test_metadata_order_and_repeated_names_come_back(out):
    columns = [pa.array(["b"], pa.dictionary(pa.int8(), pa.string(), True)), pa.array([b"0" * 16], pa.uuid())]
    given = pa.record_batch(columns, names=["a", "a"], metadata={b"\xff": b"\xfe", "pandas": "{}"})
    host = cuarrow.record_batch(given, out=out).to_host()
    assert copy.deepcopy(host).to_pyarrow().equals(given, check_metadata=True)
    assert again(host.schema).to_pyarrow().equals(given.schema, check_metadata=True)
    assert [again(column).to_pyarrow() for column in host.columns] == columns
    assert len(again(cuarrow.record_batch(SAMPLE.select([]), out=out).to_host())) == 3


def test_a_slice_pickles_only_its_own_rows(out):
    words = pa.array([f"the word in row {row:05}" for row in range(10_000)])
    lists = pa.ListArray.from_arrays(np.arange(10_001), words)
    views = pa.ListViewArray.from_arrays(np.arange(10_000), np.ones(10_000, "i4"), words)
    table = pa.table({"s": words, "view": words.cast(pa.string_view()), "list": lists, "list_view": views})
    batch = cuarrow.record_batch(table, out=out)
    for part in (batch[5000:5001].to_host(), batch.to_host()[5000:5001], batch.to_host()["view"][5000:5001]):
        pickled = pickle.dumps(part)
        assert len(pickled) < 4000 and pickled.count(b"the word in row") == pickled.count(b"row 05000") > 0


def test_a_worker_can_set_its_defaults_after_unpickling(out, tmp_path):
    work = cuarrow.record_batch(SAMPLE, out=out).to_host(), {"total": (col("n") * 2).sum()}
    (tmp_path / "work").write_bytes(pickle.dumps(work))
    source = """
        import pickle
        host, aggregates = pickle.load(open(sys.argv[1], "rb"))
        cuarrow.set_defaults(pool_limit="64MiB")
        print(cuarrow.compute.aggregate(cuarrow.record_batch(host), aggregates).item())
    """
    assert run(source, tmp_path / "work") == "8"


def test_expressions_and_aggregates_come_back(out):
    batch = cuarrow.record_batch(SAMPLE, out=out)
    expressions = {
        "a": (10 - col("n")).cast(pa.int8()) // np.int8(2),
        "b": compute.if_else(col("s").is_in(iter(["a", None])), -col("n"), 0),
        "c": ~(lit(date(2013, 1, 1)) < date(2014, 1, 1)),
    }
    expected = {"a": [4, None, 3], "b": [-1, 0, -3], "c": [False] * 3}
    assert compute.select(batch, again(expressions)).to_pyarrow().to_pydict() == expected
    aggregates = again({"var": col("n").var(1), "rows": compute.count_rows()})
    assert compute.aggregate(batch, aggregates).as_py() == {"var": 2.0, "rows": 3}
    with pytest.raises(TypeError, match="device memory cannot be pickled"):
        pickle.dumps(col("n") - compute.min(batch["n"]))


def test_an_expression_pickles_with_the_values_that_it_was_made_of(out):
    batch = cuarrow.record_batch({"n": [1], "b": [b"x"]}, out=out)
    number, text = np.array(1), bytearray(b"x")
    expressions = {"sum": col("n") + number, "member": col("n").is_in([number]), "same": col("b") == text}
    number += 5
    text[0] = 0
    for version in (expressions, again(expressions)):
        assert compute.select(batch, version).as_py() == {"sum": 2, "member": True, "same": True}

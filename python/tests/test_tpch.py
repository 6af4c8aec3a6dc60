"""The TPC-H example, compared with DuckDB on the same files."""

import os
import pickle
import shutil
import subprocess
import sysconfig

import pytest
from support import ROOT, run

duckdb = pytest.importorskip("duckdb")

EXAMPLE = ROOT / "python/examples/tpch.py"
SQL = {
    1: """
        select l_returnflag, l_linestatus, sum(l_quantity) as sum_qty, sum(l_extendedprice) as sum_base_price,
            sum(l_extendedprice * (1 - l_discount)) as sum_disc_price,
            sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) as sum_charge,
            avg(l_quantity) as avg_qty, avg(l_extendedprice) as avg_price, avg(l_discount) as avg_disc,
            count(*) as count_order
        from lineitem
        where l_shipdate <= date '1998-12-01' - interval 90 day
        group by l_returnflag, l_linestatus
        order by l_returnflag, l_linestatus
    """,
    3: """
        select l_orderkey, sum(l_extendedprice * (1 - l_discount)) as revenue, o_orderdate, o_shippriority
        from customer, orders, lineitem
        where c_mktsegment = 'BUILDING' and c_custkey = o_custkey and l_orderkey = o_orderkey
            and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
        group by l_orderkey, o_orderdate, o_shippriority
        order by revenue desc, o_orderdate
        limit 10
    """,
    5: """
        select n_name, sum(l_extendedprice * (1 - l_discount)) as revenue
        from customer, orders, lineitem, supplier, nation, region
        where c_custkey = o_custkey and l_orderkey = o_orderkey and l_suppkey = s_suppkey
            and c_nationkey = s_nationkey and s_nationkey = n_nationkey and n_regionkey = r_regionkey
            and r_name = 'ASIA'
            and o_orderdate >= date '1994-01-01' and o_orderdate < date '1994-01-01' + interval 1 year
        group by n_name
        order by revenue desc
    """,
    6: """
        select sum(l_extendedprice * l_discount) as revenue
        from lineitem
        where l_shipdate >= date '1994-01-01' and l_shipdate < date '1994-01-01' + interval 1 year
            and l_discount between 0.06 - 0.01 and 0.06 + 0.01 and l_quantity < 24
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # The tests may run in a virtual environment that has not been activated.
    command = shutil.which("tpchgen-cli", path=sysconfig.get_path("scripts")) or shutil.which("tpchgen-cli")
    if command is None:
        pytest.skip("needs tpchgen-cli")
    folder = tmp_path_factory.mktemp("tpch")
    # Small row groups, so that each large table has several.
    options = ["--scale-factor", "0.02", "--row-group-bytes", "500000", "--output-dir", folder]
    subprocess.run([command, "parquet", *options], check=True, timeout=120)
    return folder


def by_duckdb(number, folder):
    """The names of the answer's columns, and its rows."""
    with duckdb.connect() as database:
        for path in folder.glob("*.parquet"):
            database.read_parquet(os.fspath(path)).create_view(path.stem)
        answer = database.sql(SQL[number])
        return answer.columns, answer.fetchall()


@pytest.mark.parametrize("number", SQL)
def test_a_query_gives_duckdbs_answer(number, folder, device, tmp_path):
    # The example uses the default device, which a process chooses once.
    source = """
        import pathlib, pickle, runpy
        example, number, folder, result = sys.argv[1:]
        answer = runpy.run_path(example)["QUERIES"][int(number)](pathlib.Path(folder))
        pathlib.Path(result).write_bytes(pickle.dumps(pa.record_batch(answer.to_host())))
        print(answer.device)
    """
    assert run(source, EXAMPLE, number, folder, tmp_path / "answer", device=device) == str(device)
    answer, (names, rows) = pickle.loads((tmp_path / "answer").read_bytes()), by_duckdb(number, folder)
    assert answer.column_names == names
    assert len(answer) == len(rows) > 0
    for name, expected in zip(names, zip(*rows, strict=True), strict=True):
        found = tuple(answer[name].to_pylist())
        assert list(map(type, found)) == list(map(type, expected)), name
        assert found == (pytest.approx(expected, rel=1e-12) if name.startswith("avg_") else expected), name


def test_the_example_prints_every_answer(folder, device):
    source = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    sections = run(source, EXAMPLE, folder, device=device).split("\n\n")
    for number, section in zip(SQL, sections, strict=True):
        title, *lines = section.splitlines()
        names, rows = by_duckdb(number, folder)
        assert title == f"query {number}"
        # The means come later in a line, and their last digits may differ.
        assert [line.split("\t")[:6] for line in lines] == [list(map(str, row[:6])) for row in [names, *rows]]

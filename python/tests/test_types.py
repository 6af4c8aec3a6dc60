"""Comparing and hashing types and schemas."""

import itertools

import generated
import numpy as np
import pyarrow as pa

import cuarrow

INT, REQUIRED = pa.int8(), pa.field("item", pa.int8(), nullable=False)
MEMBERS = [pa.field("a", INT), pa.field("b", pa.string())]
# pyarrow's own hash tells these from types that they are equal to.
RENAMED = [pa.list_(pa.field("element", INT)), pa.map_(pa.field("k", INT, False), pa.field("v", INT))]
TENSORS = [pa.fixed_shape_tensor(INT, [2, 3]), pa.fixed_shape_tensor(INT, [3, 2])]
TYPES = [
    *generated.KEYS,
    *(
        kind(item)
        for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        for item in (INT, REQUIRED)
    ),
    *(pa.list_(INT, size) for size in (2, 6)),
    *(pa.map_(INT, INT, keys_sorted=is_sorted) for is_sorted in (False, True)),
    *(pa.list_(pa.dictionary(INT, pa.string(), ordered)) for ordered in (False, True)),
    *(pa.struct(members) for members in (MEMBERS, MEMBERS[::-1], MEMBERS[:1], [REQUIRED], {"item": INT})),
    *(pa.union(MEMBERS, mode, codes) for mode in ("dense", "sparse") for codes in ([0, 1], [5, 7])),
    pa.struct([MEMBERS[0].with_metadata({"note": "x"})]),
    pa.dictionary(INT, pa.string(), ordered=True),
    pa.run_end_encoded(pa.int32(), pa.string()),
    pa.decimal128(5, -2),
    pa.binary(16),
    pa.uuid(),
    *(pa.dictionary(INT, values) for values in (pa.uuid(), pa.binary(16))),
    *RENAMED,
    *TENSORS,
]


def schema_of(given, out):
    return cuarrow.record_batch(pa.Table.from_batches([], given), out=out).schema


def test_types_are_equal_exactly_when_pyarrows_are(out):
    own = schema_of(pa.schema({f"c{at}": type for at, type in enumerate(TYPES)}), out).types
    for (a, own_a), (b, own_b) in itertools.product(zip(TYPES, own, strict=True), repeat=2):
        assert {own_a == b, a == own_b, own_a == own_b} == {a == b}, (a, b)
        assert {own_a != b, a != own_b, own_a != own_b} == {a != b}
        assert a != b or hash(own_a) == hash(own_b)
    for given, type in zip(TYPES, own, strict=True):
        assert type.to_pyarrow() == given
        if given not in TENSORS and not any(given is renamed for renamed in RENAMED):
            assert str(type) == str(given) and {given: "found"}[type] == "found"


def test_a_type_equals_its_name_and_nothing_else(out):
    batch = cuarrow.record_batch({"x": np.zeros(1), "t": np.zeros((1, 2, 3), "i1")}, out=out)
    type = batch["x"].type
    assert type == "float64" and type == "double" and repr(type) == "DataType(double)"
    assert batch["t"].type == TENSORS[0]
    for other in ("int64", "no such type", None, 1, pa.field("x", pa.float64()), batch.schema):
        assert type != other and other != type


def test_schemas_are_equal_exactly_when_pyarrows_are(out):
    plain = pa.schema(MEMBERS)
    schemas = [
        plain,
        pa.schema(MEMBERS[::-1]),
        pa.schema([REQUIRED]),
        pa.schema({"item": INT}),
        pa.schema([]),
    ]
    assert all(hash(schema_of(schema, out)) == hash(schema) for schema in schemas)
    for a, b in itertools.product([*schemas, plain.with_metadata({"k": "v"})], repeat=2):
        own_a, own_b = schema_of(a, out), schema_of(b, out)
        assert {own_a == b, a == own_b, own_a == own_b} == {a == b}
        assert {own_a != b, a != own_b, own_a != own_b} == {a != b}
        assert a != b or hash(own_a) == hash(own_b)
        assert own_a.to_pyarrow().equals(a, check_metadata=True)
    assert schema_of(plain, out) != pa.struct(MEMBERS)

"""Seeded pyarrow data as users have it: chunked, sliced, with nulls, NaN, signed zeros and extreme values."""

import math
from decimal import Decimal

import numpy as np
import pyarrow as pa

import cuarrow

INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS = [*INTEGERS, pa.float32(), pa.float64()]
DECIMALS = [pa.decimal128(5, 2), pa.decimal128(38, 6), pa.decimal256(50, 0)]
TIMES = [pa.date32(), pa.time64("us"), pa.timestamp("ns"), pa.timestamp("s", "+05:30"), pa.duration("ms")]
BYTES = [pa.string(), pa.large_string(), pa.binary(), pa.binary(3)]
CATEGORIES = [pa.dictionary(pa.int8(), pa.string()), pa.dictionary(pa.int32(), pa.int64())]
FLAT = [pa.bool_(), *NUMBERS, *DECIMALS, *TIMES, *BYTES, *CATEGORIES]
RARE = [pa.float16(), pa.decimal32(7, 2), pa.decimal64(15, 2), pa.date64(), pa.time32("s"), pa.large_binary()]
VIEWS = [pa.string_view(), pa.binary_view()]
KEYS = [
    *FLAT,
    *RARE,
    *VIEWS,
    pa.month_day_nano_interval(),
    pa.null(),
    pa.dictionary(pa.uint16(), pa.float64()),
]
WORDS = ["", "a", "A", "ab", "é", "日本", "a\0", "more than twelve bytes", "more than twelve bytes!"]


def any_type(random, depth=2):
    leaves = [*(type for type in FLAT if type not in TIMES), pa.string_view(), pa.null()]
    if depth == 0 or random.random() < 0.3:
        return random.choice(leaves)
    item = any_type(random, depth - 1)
    lists = [pa.list_(item), pa.large_list(item), pa.list_view(item), pa.list_(item, 2)]
    return random.choice([*lists, pa.struct({"a": item, "b": pa.int8()}), pa.map_(pa.string(), item)])


def _value(random, type, nulls):
    types = pa.types
    if random.random() < nulls or types.is_null(type):
        return None
    if types.is_boolean(type):
        return random.random() < 0.5
    if types.is_floating(type):
        limits = np.finfo(f"f{type.byte_width}")
        edges = [
            0.0,
            1.0,
            2.5,
            128.0,
            2.0**31,
            2.0**63,
            math.inf,
            math.nan,
            limits.max,
            limits.smallest_subnormal,
        ]
        return random.choice([-1, 1]) * float(random.choice([*edges, *[random.uniform(0, 99)] * 5]))
    if types.is_time(type):
        return random.randrange(86_400_000_000 if types.is_time64(type) else 86_400)
    if types.is_date64(type):
        return random.randint(-99_999, 99_999) * 86_400_000
    if types.is_interval(type):
        return random.randint(-1, 1), random.choice([0, 30]), random.choice([0, -1, 2**40])
    if types.is_integer(type) or types.is_temporal(type):
        limits = np.iinfo(f"{'u' if types.is_unsigned_integer(type) else 'i'}{type.byte_width}")
        small = [random.randint(max(limits.min, -11), 11)] * 6
        return random.choice([limits.min, limits.max, 0, random.randint(limits.min, limits.max), *small])
    if types.is_decimal(type):
        digits = random.choice([0, 10**type.precision - 1, *[random.randrange(1000)] * 6])
        return Decimal(f"{random.choice('+-')}{digits}e{-type.scale}")
    if types.is_dictionary(type):
        return _value(random, type.value_type, 0)
    if types.is_struct(type):
        return {field.name: _value(random, field.type, nulls) for field in type}
    if types.is_map(type):
        return [
            (key, _value(random, type.item_type, nulls)) for key in random.sample(WORDS, random.randrange(3))
        ]
    if types.is_nested(type):
        size = getattr(type, "list_size", random.randrange(4))
        return [_value(random, type.value_type, nulls) for _ in range(size)]
    return random.randbytes(3) if types.is_fixed_size_binary(type) else random.choice(WORDS)


def pool(random, type, size=30):
    """Values to draw keys from, so that keys repeat and two tables have some in common."""
    return [_value(random, type, 0) for _ in range(size)]


def column(random, type, rows, pool=None):
    """Each chunk is a slice, and has a dictionary of its own. The first values of a pool are the most frequent."""

    def value():
        if pool is None:
            return _value(random, type, nulls)
        return None if random.random() < nulls else pool[int(len(pool) * random.random() ** 3)]

    nulls, cuts = (
        random.choice([0, 0.1, 0.1, 0.5]),
        sorted(random.choices(range(rows + 1), k=random.randrange(3))),
    )
    chunks = []
    for start, end in zip([0, *cuts], [*cuts, rows], strict=True):
        spare = random.randrange(10)
        chunk = pa.array([value() for _ in range(spare + end - start)], type)
        # Some versions of pyarrow give a dictionary signed keys, whichever are asked for.
        chunks.append((chunk if chunk.type == type else chunk.cast(type))[spare:])
    return pa.chunked_array(chunks, type)


def table(random, types, out, rows=None):
    """A table with columns named c0, c1 and so on, and the same as a slice on the device."""
    rows, spare = random.choice([0, 1, 33, 70, 300]) if rows is None else rows, random.randrange(10)
    whole = pa.table({f"c{at}": column(random, type, spare + rows) for at, type in enumerate(types)})
    return whole.slice(spare), cuarrow.record_batch(whole, out=out).slice(spare)


def plain(values):
    """As a type that pyarrow's functions and Python take in full: decoded, and with times as integers."""
    if isinstance(values, cuarrow.Array):
        values = pa.array(values.to_host())
        values.validate(full=True)
    if pa.types.is_temporal(values.type):
        return values.cast(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def shown(values):
    """As text, so that NaN equals NaN and -0.0 differs from 0.0."""
    return [repr(value) for value in plain(values).to_pylist()]

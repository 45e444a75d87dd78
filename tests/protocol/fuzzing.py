"""Seeded damage to MessagePack, and a bound on the memory that reading it takes."""

import math
import tracemalloc
from contextlib import contextmanager
from copy import deepcopy

import msgpack

EDGES = [n + d for n in (0, 2**7, 2**15, 2**31, -(2**31), 2**32, 2**63) for d in (-1, 0, 1)]
ODD_VALUES = [
    *EDGES, 2**64 - 1, -(2**63), None, True, False, 0.5, -0.0, 1e308, math.inf, math.nan,
    "", "\0", "é" * 300, "Hello", b"", b"\xff" * 3, b"\xff" * 8, b"\xff\xff\xff\x7f" * 2,
    [], [[]], [0] * 300, {}, {"": {}}, {1: 2},
    msgpack.ExtType(5, b"1234"), msgpack.Timestamp(2**62),
]  # fmt: skip
SIZES = b"\xff" * 4, b"\1\0\0\0"
# Lengths that nothing follows, deep nesting, and what no encoder writes.
ODD_BYTES = [
    *(bytes([kind]) + size for kind in b"\xc6\xc9\xdb\xdd\xdf" for size in SIZES),
    b"\xdc\xff\xff", b"\xde\xff\xff", b"\xdc\xff\xff" * 300, b"\x91" * 2000, b"\x81\xa0" * 2000,
    b"\xc1", b"\xa2\xc3\x28", b"\xa3\xed\xa0\x80", b"\xd7\xff" + b"\xff" * 8, b"\x81\x90\0",
]  # fmt: skip


def damaged_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at, other = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        scraps = (
            b"",
            random.randbytes(1),
            bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]),
            data[other : other + random.randrange(40)],
            random.choice(ODD_BYTES),
        )
        data[at : at + random.choice([0, 1, 1, 1, 1, 4, len(data)])] = random.choice(scraps)
    return bytes(data)


def places(value):
    """Every container within it, with each of its keys."""
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged_values(values, random):
    """They are still MessagePack, end to end."""
    values = msgpack.unpackb(msgpack.packb(values), strict_map_key=False)
    found = list(places(values))
    for _ in range(random.choice([1, 1, 2, 3])):
        (holder, key), (donor, its_key) = random.choices(found, k=2)
        old = holder[key]
        choices = [random.choice(ODD_VALUES), random.choice(ODD_VALUES), donor[its_key], [old]]
        if isinstance(old, list | bytes | str):
            choices += old[1:], old[:-1], old[:-4], old * 2, old[::-1]
        elif isinstance(old, dict):
            choices += dict(list(old.items())[1:]), old | {"other": 0}
        elif type(old) is int:
            choices += random.choice(EDGES), old // 2, abs(old - 1)
        holder[key] = deepcopy(random.choice(choices))
    return b"".join(map(msgpack.packb, values))


@contextmanager
def memory_within(most_bytes):
    """It counts what is asked for, touched or not."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()

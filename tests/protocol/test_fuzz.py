"""Damaged messages are decoded or refused, and never take much to decode."""

from contextlib import suppress
from random import Random

import msgpack
import pytest

from outrider.protocol.codec import Message, ProtocolError, decode, encode
from tests.protocol.fuzzing import (
    ODD_BYTES,
    ODD_VALUES,
    damaged_bytes,
    damaged_values,
    memory_within,
    places,
)
from tests.protocol.samples import MESSAGES

MOST_BYTES = 1 << 20


def survives(data):
    decoded = []
    with memory_within(MOST_BYTES), suppress(ProtocolError):
        decoded.append(decode(data))
    for message in decoded:
        assert isinstance(message, Message)
        assert encode(decode(again := encode(message))) == again
    return bool(decoded)


@pytest.mark.parametrize("rounds", [100, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("level", ["bytes", "values"])
def test_random_damage(level, rounds):
    random, survivors = Random(rounds), 0
    for data in map(encode, MESSAGES):
        values = [msgpack.unpackb(data)]
        for _ in range(rounds):
            damaged = (
                damaged_bytes(data, random) if level == "bytes" else damaged_values(values, random)
            )
            survivors += survives(damaged)
    assert 0.02 < survivors / (rounds * len(MESSAGES)) < 0.7


@pytest.mark.slow
def test_every_odd_value_in_every_place():
    mark, outcomes = "the place", set()
    odd = [*map(msgpack.packb, ODD_VALUES), *ODD_BYTES]
    for message in MESSAGES:
        root = [msgpack.unpackb(encode(message))]
        for holder, key in list(places(root)):
            old, holder[key] = holder[key], mark
            before, after = msgpack.packb(root[0]).split(msgpack.packb(mark))
            holder[key] = old
            outcomes |= {survives(before + value + after) for value in odd}
    assert outcomes == {False, True}


def test_a_message_cut_anywhere_is_refused():
    for data in map(encode, MESSAGES):
        assert not any(survives(data[:end]) for end in range(len(data)))

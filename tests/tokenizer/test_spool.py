"""Outputs kept in a spool, and JSON made from them piece by piece."""

import json
import tempfile
import tracemalloc
from contextlib import closing
from random import Random

import numpy as np
import pytest

from outrider.markup.parsing import joined
from outrider.protocol.base import int32
from outrider.protocol.markup import Call, Content, Reasoning
from outrider.protocol.outputs import Logprob
from outrider.protocol.scores import Scores
from outrider.tokenizer.columns import LogprobColumn, PartColumn, logprob_list, text_between
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.lazy_json import LazyList, concatenated, encode_in_chunks, sliced
from outrider.tokenizer.spool import BLOCK_BYTES, MEMORY_BYTES, Column, Spool


@pytest.fixture
def spool():
    with closing(Spool()) as spool:
        yield spool


def decoded(content):
    return json.loads(b"".join(encode_in_chunks(content)))


def test_columns_that_share_a_spool_give_back_any_range(spool):
    random, columns = Random(0), {Column(spool): bytearray() for _ in range(3)}
    while sum(map(len, columns.values())) < 1.2 * MEMORY_BYTES:
        column, kept = random.choice(list(columns.items()))
        column.append(data := random.randbytes(random.choice([0, 1, 700, BLOCK_BYTES, 50_000])))
        kept += data
        start = random.randint(0, len(kept))
        stop = min(len(kept), start + random.choice([0, 1, 3 * BLOCK_BYTES, 60_000]))
        assert column.read(start, stop) == kept[start:stop]
    assert all(column.read(0, column.size) == kept for column, kept in columns.items())


def test_a_text_much_larger_than_the_spools_memory_is_never_held_whole(spool):
    column, line = Column(spool), "é🙂 and so on\n".encode() * 1000
    tracemalloc.start()
    try:
        while column.size < 5 * MEMORY_BYTES:
            column.append(line)
        size = sum(map(len, encode_in_chunks({"text": text_between(column, 0, column.size)})))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > column.size and peak < 2.5 * MEMORY_BYTES


def test_without_a_temporary_folder_only_reading_fails(spool, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    (column := Column(spool)).append(bytes(2 * MEMORY_BYTES))
    with pytest.raises(ApiError, match="temporary file: No such file") as raised:
        column.read(0, 1)
    assert raised.value.status == 507


def test_lazy_json_equals_plain_json():
    text = 'a"\0\\🙂\u2028' * 9000
    for count in 0, 1, 4, 5:
        rows = ({"n": LazyList(range(i), 2), "text": sliced(text)} for i in range(count))
        lazy = {"rows": LazyList(rows, 2), "both": concatenated(["x", sliced(text)])}
        plain = [{"n": list(range(i)), "text": text} for i in range(count)]
        assert decoded(lazy) == {"rows": plain, "both": "x" + text}


def test_logprobs_come_back_as_they_were(spool):
    random, column = Random(0), LogprobColumn(spool)
    tops = (tuple((random.randrange(99), -k / 8) for k in range(i % 21)) for i in range(300))
    column.extend(entries := [Logprob(i, -i / 4, top) for i, top in enumerate(tops)])
    assert list(column) == entries and list(column.between(31, 97)) == entries[31:97]
    assert decoded(logprob_list(column.chosen_between(299, 300))) == [[299, -74.75]]


def test_a_prompts_packed_scores_come_back_as_logprobs(spool):
    def floats(*values):
        return np.array(values, np.float32)

    column, tops = LogprobColumn(spool), (int32([7, 8, 9]), floats(-0.5, -np.inf, -3))
    for _ in range(2):
        column.add_scores(Scores(int32([4, 5, 6]), floats(-1, -2, -3), int32([2, 0, 1]), *tops))
    first = Logprob(4, -1, ((7, -0.5), (8, -9999)))
    assert list(column) == [first, Logprob(5, -2, ()), Logprob(6, -3, ((9, -3),))] * 2


def test_parts_come_back_joined_from_any_point(spool):
    def plain(part):
        return part if isinstance(part, Call) else part.kind(decoded(part.text))

    random, column, parts, ends = Random(0), PartColumn(spool), [], []
    for _ in range(60):
        text = "é🙂" * random.choice([1, 3000])
        parts.append(random.choice([Content(text), Reasoning(text), Call("f", text)]))
        ends.append(column.end)
        column.append(parts[-1])
    for index, end in enumerate(ends):
        assert tuple(map(plain, column.since(*end))) == joined(parts[index:])
    assert all(plain(column.at(i)) == part for i, part in enumerate(joined(parts)))

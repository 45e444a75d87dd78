from collections import Counter

import pytest

from outrider.protocol.drafters import Speculation
from outrider.protocol.handover import Transferred
from outrider.scheduler.lengths import Lengths, Pinned
from outrider.scheduler.memory import Memory
from outrider.scheduler.pages import PageHashes, PagePool
from outrider.scheduler.receptions import Receptions
from outrider.scheduler.simulator.command import simulate_many
from outrider.scheduler.simulator.run import simulate
from outrider.scheduler.trials import Trials
from outrider.scheduler.windows import Window

EXERCISED = ["preemptions", "prefix hits", "Aborted", "Failed", "grammars"]
EXERCISED += ["mixed steps", "overlapped steps", "padded steps", "trims", "hits past a window"]
EXERCISED += ["none accepted", "some accepted", "all accepted", "changed lengths", "rewound hits"]
EXERCISED += ["crashes", "resumed answers", "probes"]
EXERCISED += ["idle groups", "groups that only prefill"]
EXERCISED += ["transfers", "abandoned transfers", "late parcels", "shipments"]
EXERCISED += ["transfers past a window", "transfers after a hit"]


def test_every_answer_is_right_under_random_schedules():
    seen = sum(map(simulate, range(250)), Counter())
    assert all(seen[event] >= 100 for event in EXERCISED), seen
    assert seen["convictions"] > 20


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 11_000, 1000))
def test_soak(first):
    assert sum(map(simulate, range(first, first + 1000)), Counter())["preemptions"]


def test_a_seed_repeats():
    assert simulate(3) == simulate(3) != simulate(4)


def free_pages_at_once(memory, row):
    pages = [row.pages, *(window.held.pop(row.slot) for window in memory._windows)]
    memory._release(row.group, pages)


def cache_the_last_tokens_page(memory, row, publish=Memory._publish):
    """That token has been sampled, but has no KV yet."""
    table, held = memory._table, len(row.pages) * memory._limits.page_size
    computed = table.computed[row.slot]
    table.computed[row.slot] += computed + 1 == table.length[row.slot] <= held
    publish(memory, row)
    table.computed[row.slot] = computed


def hash_pages_alone(hashes, tokens):
    size = hashes._page_size
    hashes.hashes += [
        tokens[page * size :][:size].tobytes()
        for page in range(len(hashes.hashes), len(tokens) // size)
    ]


@pytest.mark.parametrize(
    "fault",
    [
        (Memory, "release", free_pages_at_once),
        (Memory, "_publish", cache_the_last_tokens_page),
        (Trials, "make_way", lambda trials: []),
        (PageHashes, "extend", hash_pages_alone),
        (PagePool, "release", lambda pool, pages, minor=False: None),
        (Window, "slide", lambda window, slots: None),
        (Window, "longest_hit", lambda window, group, hashes, most: most),
        (Speculation, "overrun", property(lambda speculation: speculation.most)),
        (Receptions, "abandon", lambda receptions, key: receptions._close(Transferred(key, 0, 0))),
        (Pinned, "choose", lambda policy, *_: Lengths(policy.length, policy.length)),
    ],
)
def test_the_simulator_finds_a_planted_fault(monkeypatch, fault):
    monkeypatch.setattr(*fault)
    with pytest.raises((AssertionError, IndexError), match="simulator seed"):
        for seed in range(50):
            simulate(seed)


def test_the_command_counts_what_was_exercised_or_prints_the_seed(monkeypatch, capsys):
    simulate_many(["--seeds", "2"])
    assert capsys.readouterr().out.endswith("2 seeds passed.\n")
    monkeypatch.setattr(PagePool, "release", lambda pool, pages, minor=False: None)
    with pytest.raises(SystemExit, match="1"):
        simulate_many(["--first", "7", "--seeds", "2"])
    assert "Seed 7 failed: outrider simulate --first 7 --seeds 1" in capsys.readouterr().out

"""The core's state between two turns, as plain records. A flight recording starts with one.

Field names are part of the recording's format, so a change here needs a new version, and a
migration in `recording/migrations/`. The classes that fill and read these records may change
freely. What they can derive, such as counts and indexes, is left out.
"""

from msgspec import Struct

from outrider.protocol.base import Count, Int32, Int64, Positive
from outrider.protocol.control import WindowCache
from outrider.protocol.drafters import Speculation
from outrider.protocol.handover import Expect
from outrider.protocol.requests import Submit
from outrider.protocol.shipments import Destination, Handover
from outrider.protocol.steps import Chunk, Plan, Result

PageGrant = tuple[int, int, int]  # A slot, an index in its page table, and a page.


class Snapshot(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class LimitsSnapshot(Snapshot, frozen=True):
    pages: Positive
    page_size: Positive
    context_length: Positive
    vocab_size: Positive
    max_running: Positive
    chunk_tokens: Positive
    depth: Positive
    prefix_cache: bool
    recorded_sizes: tuple[Positive, ...]
    windows: tuple[WindowCache, ...]
    speculation: Speculation
    trim_tokens: Count
    groups: Positive
    replicas: Positive
    group_ranks: Positive


class RequestSnapshot(Snapshot, frozen=True):
    submit: Submit
    tokens: Int32  # As of its last wait in the queue.
    page_hashes: list[bytes]
    score_from: int
    handover: Handover
    cached_tokens: Count
    preemptions: Count


class RowSnapshot(Snapshot, frozen=True):
    request: RequestSnapshot
    slot: Positive  # Within the replica, as are all slots here but those in messages.
    pages: list[int]
    tokens: Int32  # All that are committed.
    decoding: bool
    computed: Count
    pending_width: Count
    pending_samples: Count
    published: Count


class RowTableSnapshot(Snapshot, frozen=True):
    rows: list[RowSnapshot]  # Oldest first.
    admissions: Int64  # By slot.
    vacant_slots: list[list[int]]  # By DP group. The last is taken first.


class PagePoolSnapshot(Snapshot, frozen=True):
    holders: list[int]  # By page, up to the last that was ever used, as are the hashes.
    page_hashes: list[bytes]
    free: list[int]
    trimmed: Count
    idle: list[int]  # Least recently used first, as are the minor ones.
    minor: list[int]


class WindowRowSnapshot(Snapshot, frozen=True):
    slot: Positive
    first_index: Count
    pages: list[int]
    landmarks: list[int]


class WindowSnapshot(Snapshot, frozen=True):
    pools: list[PagePoolSnapshot]  # By DP group.
    grants: list[PageGrant]
    rows: list[WindowRowSnapshot]


class DrainingSnapshot(Snapshot, frozen=True):
    until_step: Count
    dp_group: Count  # Within the replica.
    pages: list[list[int]]  # By cache group.


class MemorySnapshot(Snapshot, frozen=True):
    pools: list[PagePoolSnapshot]  # Of full attention, by DP group.
    grants: list[PageGrant]
    windows: list[WindowSnapshot]
    draining: list[DrainingSnapshot]
    newest_step: Count


class QueueSnapshot(Snapshot, frozen=True):
    requests: list[RequestSnapshot]  # In the order in which they entered.
    returned: list[int]  # The keys of those that have lost a slot, first in line first.
    turns: list[tuple[int, str]]  # Each priority and user that has others, in turn.


class GrammarSnapshot(Snapshot, frozen=True):
    grammar: str
    ticket: Count
    unanswered_ranks: Count
    keys: list[int]


class GrammarsSnapshot(Snapshot, frozen=True):
    known: list[GrammarSnapshot]
    idle: list[str]  # Oldest first.


class ReceptionSnapshot(Snapshot, frozen=True):
    expect: Expect
    destinations: dict[int, Destination]
    sizes: list[int]
    shipped: bool


class ReceptionsSnapshot(Snapshot, frozen=True):
    open: list[ReceptionSnapshot]
    whole: list[int]  # Keys.


class DpGroupSnapshot(Snapshot, frozen=True):
    waiting: QueueSnapshot
    prefilling_slots: list[int]
    grammars: GrammarsSnapshot
    receptions: ReceptionsSnapshot
    released: list[int]  # As the wire numbers them.
    preemptions: Count


class StepSnapshot(Snapshot, frozen=True):
    """A step in flight."""

    plans: dict[int, Plan]  # By DP group, as are the results.
    results: dict[int, Result]
    chunks: list[Chunk]
    slots: Int32
    admissions: Int64
    widths: Int32


class StepCostsSnapshot(Snapshot, frozen=True):
    """Each list of floats holds the latest samples of one figure."""

    verify_ratios: list[list[float]]
    draft_shares: list[float]


class DraftLengthsSnapshot(Snapshot, frozen=True):
    """What adaptive speculation has learnt."""

    tried: list[float]
    accepted: list[float]
    costs: dict[int, StepCostsSnapshot]  # By class of batch size.
    latest_rows: Count
    latest_verify_k: Count
    latest_target_us: list[float]
    size_class: Count
    steps_since_probe: Count
    probe_direction: int


class StepSizeSnapshot(Snapshot, frozen=True):
    prompt_tokens: Positive
    rows: Positive
    growth_steps: Positive
    good_steps: Count
    has_grown: bool
    takeover_tokens: Count


class StrikeSnapshot(Snapshot, frozen=True):
    count: Positive
    length: Count


class ReplicaSnapshot(Snapshot, frozen=True):
    epoch: Count
    serving: bool
    overdue: bool
    pages: list[Positive]  # Of each DP group, by cache group.
    step_size: StepSizeSnapshot
    table: RowTableSnapshot
    memory: MemorySnapshot
    dp_groups: list[DpGroupSnapshot]
    suspects: list[tuple[int, int]]  # Each one's key, and its DP group within the replica.
    in_flight: list[StepSnapshot]
    draft_lengths: DraftLengthsSnapshot | None  # None where the length is fixed.
    drafted: Count
    steps: Count
    wants_probe: bool
    worked: bool


class CoreSnapshot(Snapshot, frozen=True):
    limits: LimitsSnapshot
    epoch: Count
    paused: bool
    last_ticket: Count
    strikes: dict[int, StrikeSnapshot]  # By key.
    replicas: list[ReplicaSnapshot]

    def requests(self) -> list[RequestSnapshot]:
        """Lists every request, running or waiting."""
        running = [row.request for replica in self.replicas for row in replica.table.rows]
        queues = [group.waiting for replica in self.replicas for group in replica.dp_groups]
        return running + [request for queue in queues for request in queue.requests]

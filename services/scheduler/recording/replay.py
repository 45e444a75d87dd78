"""Running the core over a recording, to the first step that is wrong."""

import traceback
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from outrider.protocol.base import Int32
from outrider.protocol.codec import encode
from outrider.protocol.steps import Plan, Result
from outrider.scheduler.core import Core
from outrider.scheduler.events import Arrival
from outrider.scheduler.pages import PageHashes
from outrider.scheduler.recording.files import Recording
from outrider.scheduler.recording.recorder import Entry, Planned, Trimmed


@dataclass(frozen=True, slots=True)
class BadStep:
    number: int
    finding: str
    lines: list[str]


@dataclass(slots=True)
class Findings:
    steps: int = 0
    bad: list[BadStep] = field(default_factory=list)  # The first, if any.
    failed_rows: list[BadStep] = field(default_factory=list)  # These stop nothing.
    unanswered: list[BadStep] = field(default_factory=list)  # Each replica's oldest, at the end.


class _KnownHashes(PageHashes):
    def __init__(self, known: list[bytes], pages: int, page_size: int) -> None:
        super().__init__("", page_size)
        self.hashes, self._known = known[:pages], known

    def extend(self, tokens: Int32) -> None:
        self.hashes += self._known[len(self.hashes) : len(tokens) // self._page_size]


class Replay:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._core = core = recording.core
        self._findings = Findings()
        self._latest: dict[int, Plan] = {}
        for request in (request for group in core.groups for request in group.requests):
            request.hashes = self._hashes(request.submit.key, request.hashes)

    def run(self) -> Findings:
        core, findings = self._core, self._findings
        for entry in self._recording.entries:
            try:
                self._apply(entry)
                core.outbox.clear()
                if not isinstance(entry, Planned) or entry.plans:
                    core.audit()
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                finding = f"{type(error).__name__} in {place.name}: {str(error) or place.line}"
                about = entry.step if isinstance(entry, Result) else self._next_step(entry)
                lines = [f"while taking in {type(entry).__name__}; the latest plan was:"]
                findings.bad.append(BadStep(about, finding, lines + _described(core, self._latest)))
            if findings.bad:
                return findings
        for step in (replica.flights[0] for replica in core.replicas if replica.flights):
            number = next(iter(step.plans.values())).header.step
            lines = _described(core, step.plans)
            findings.unanswered.append(BadStep(number, "its result never came", lines))
        return findings

    def _next_step(self, entry: Entry) -> int:
        latest = max((plan.header.step for plan in self._latest.values()), default=0)
        return latest + (isinstance(entry, Planned) and self._latest.keys() != entry.plans.keys())

    def _apply(self, entry: Entry) -> None:
        core = self._core
        match entry:
            case Planned(recorded):
                self._compare(core.plan(), recorded)
            case Trimmed():
                core.trim()
            case Result():
                for error in entry.errors:
                    row = _named(core, entry.dp_group, error.slot)
                    self._findings.failed_rows.append(BadStep(entry.step, error.message, [row]))
                core.retire(entry)
            case Arrival(submit, hashes):
                core.apply(Arrival(submit, self._hashes(submit.key, hashes)))
            case _:
                core.apply(entry)

    def _compare(self, plans: dict[int, Plan], recorded: dict[int, Plan]) -> None:
        self._latest = plans or self._latest
        if _comparable(plans) == _comparable(recorded):
            self._findings.steps += len(plans) // self._core.limits.groups
            return
        number = next(iter((recorded or plans).values())).header.step
        lines = ["recorded:", *_described(self._core, recorded)]
        lines += ["planned now:", *_described(self._core, plans)]
        self._findings.bad.append(BadStep(number, "this core plans it otherwise", lines))

    def _hashes(self, key: int, own: PageHashes) -> PageHashes:
        if self._recording.header["prompts"]:
            return own
        size = self._core.limits.page_size
        return _KnownHashes(self._recording.hashes[key], len(own.hashes), size)


def _comparable(plans: dict[int, Plan]) -> dict[int, bytes]:
    """Tokens may have been hidden, so only their number counts."""
    return {
        group: encode(
            replace(
                plan, admit=tuple(replace(a, tokens=np.zeros_like(a.tokens)) for a in plan.admit)
            )
        )
        for group, plan in plans.items()
    }


def _described(core: Core, plans: dict[int, Plan]) -> list[str]:
    lines = []
    for group, plan in plans.items():
        header, pages = plan.header, [new.pages.tolist()[:16] for new in plan.pages]
        lines.append(
            f"DP group {group}: {header.padded_rows} rows with padding, {header.verify_k} drafts "
            f"verified, {header.draft_k} drafted, new pages {pages}"
        )
        for chunk in plan.chunks:
            span = f"positions {chunk.start} to {chunk.start + chunk.width - 1}"
            lines.append(f"  prefill {_named(core, group, chunk.slot)}, {span}")
        lines += (f"  decode {_named(core, group, slot)}" for slot in plan.decodes.tolist())
    return lines or ["nothing"]


def _named(core: Core, dp_group: int, slot: int) -> str:
    group = core.groups[dp_group]
    row = group.rows.get(group.first_slot + slot)
    return f"slot {slot}: " + (f"request {row.request.submit.rid!r}" if row else "ended since")

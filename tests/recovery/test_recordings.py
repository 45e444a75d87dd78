"""Flight recordings. `python -m tests.recovery.test_recordings` writes a new version's sample."""

import gzip
import io
from pathlib import Path
from random import Random

import msgpack
import numpy as np
import pytest

from outrider.errors import UserError
from outrider.protocol.steps import RowError
from outrider.scheduler.core import Core
from outrider.scheduler.pages import PagePool
from outrider.scheduler.recording import files
from outrider.scheduler.recording.censors import OnlyHashes
from outrider.scheduler.recording.graphs import Builder, Flattener
from outrider.scheduler.recording.recorder import Recorder
from outrider.scheduler.recording.replay import Replay
from outrider.scheduler.simulator.run import Simulation
from tests.scheduler.test_core import LIMITS
from tests.support.messages import submit
from tests.support.server import generate_body, run_outrider

SAMPLE = Path(__file__).with_name("version1.msgpack.gz")
SAMPLE_SEED = 0


class Sampled(Simulation):
    excerpts = ()

    def _probe(self):
        super()._probe()
        self.excerpts += (files.Excerpt.of(self.recorder),)


def simulated(seed, prompts=False):
    """From the midst of a run, where the snapshot holds most."""
    (simulation := Sampled(Random(seed), stretch_bytes=100_000)).run()
    excerpts = *simulation.excerpts, files.Excerpt.of(simulation.recorder)
    excerpt = max(excerpts, key=lambda each: len(each.snapshot) * len(each.entries))
    files.write(file := io.BytesIO(), excerpt, "why", {}, prompts)
    return file.getvalue()


def opened(data, tmp_path):
    (path := tmp_path / "recording").write_bytes(data)
    return files.read(path)


def test_a_replay_plans_every_step_as_recorded_with_or_without_tokens(tmp_path):
    steps = rows = 0
    for seed in range(12):
        recording = opened(simulated(seed, prompts=seed % 4 == 0), tmp_path)
        rows += sum(len(group.rows) for group in recording.core.groups)
        findings = Replay(recording).run()
        assert not findings.bad, seed
        steps += findings.steps
    assert steps > 200 and rows > 20


def test_a_core_that_plans_otherwise_is_shown_its_first_step(tmp_path, monkeypatch):
    recording, allocate = opened(simulated(SAMPLE_SEED), tmp_path), PagePool.allocate
    monkeypatch.setattr(PagePool, "allocate", lambda pool, count: allocate(pool, count)[::-1])
    (bad,) = Replay(recording).run().bad
    assert bad.finding == "this core plans it otherwise" and "recorded:" in bad.lines


def test_an_error_without_a_message_is_shown_by_its_line(tmp_path, monkeypatch):
    def audit(core):
        raise AssertionError

    recording = opened(gzip.decompress(SAMPLE.read_bytes()), tmp_path)
    monkeypatch.setattr(Core, "audit", audit)
    (bad,) = Replay(recording).run().bad
    assert bad.finding == "AssertionError in audit: raise AssertionError"


def test_the_first_versions_sample_still_replays(tmp_path):
    findings = Replay(opened(gzip.decompress(SAMPLE.read_bytes()), tmp_path)).run()
    assert findings.steps > 10 and not findings.bad


def test_it_is_bounded():
    recorder = Recorder(Core(LIMITS, epoch=1), stretch_bytes=100_000)
    for key in range(5000):
        recorder.apply(files.Arrival.of(submit(key, [1]), LIMITS))
        recorder.core.stop(key)
        recorder.core.outbox.clear()
        recorder.settle()
    excerpt = files.Excerpt.of(recorder)
    assert 50 < len(excerpt.entries) == len(excerpt.hashes) < 150


def test_a_servers_recording_holds_no_tokens_or_text_of_its_users(server):
    prompt, secret = Random(0).sample(range(200, 240), 40), "confidential"  # Unlike any index.
    params = {"stop": secret, "regex": f"{secret[:-1]}x[a-z]*"}
    reply = server.json(
        "/generate", generate_body(prompt, 20, params, user=secret, cache_salt=secret)
    )
    data = (path := Path(server.json("/dump_flight_recorder", {})["path"])).read_bytes()
    for tokens in prompt, reply["output_ids"]:
        assert np.array(tokens[:3], np.int32).tobytes() not in data
    assert secret[:-1].encode() not in data
    assert next(msgpack.Unpacker(io.BytesIO(data)))["settings"]["served_model_name"] == "tiny"
    assert "No bad step was found" in run_outrider("replay", path).stdout


def test_a_rows_error_is_recorded_without_what_it_quotes():
    error = RowError(1, 0, 'the grammar failed: token "confidential" does not fit')
    flat = Flattener(OnlyHashes(())).flatten(error)
    assert Builder().build(flat).message == "the grammar failed"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a flight recording"),
        (lambda data: b"{}\n", "is not a flight recording"),
        (lambda data: data[:-50], "is cut short"),
        (lambda data: data.replace(b"\xa7version\x01", b"\xa7version\x09"), "has version 9"),
        (lambda data: data.replace(b"scheduler.core.Core", b"launch.child.Exited"), "not part of"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, damage, message):
    with pytest.raises(UserError, match=message):
        opened(damage(gzip.decompress(SAMPLE.read_bytes())), tmp_path)


if __name__ == "__main__":
    SAMPLE.write_bytes(gzip.compress(simulated(SAMPLE_SEED), mtime=0))

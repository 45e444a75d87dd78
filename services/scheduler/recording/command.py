"""`outrider replay`."""

import argparse
import time
from collections.abc import Sequence

from outrider import __version__
from outrider.checkpoint.files import user_path
from outrider.scheduler.recording import files
from outrider.scheduler.recording.dumps import ASKED
from outrider.scheduler.recording.replay import BadStep, Replay

ROWS_SHOWN = 5


def replay(words: Sequence[str]) -> None:
    about = "Run the scheduler's core over a flight recording, and show the first bad step."
    parser = argparse.ArgumentParser("outrider replay", description=about)
    parser.add_argument("file", type=user_path)
    recording = files.read(parser.parse_args(words).file)
    header, findings = recording.header, Replay(recording).run()
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(header["time"]))
    print(f"Recorded at {when} by Outrider {header['release']}, because {header['reason']}")
    if header["release"] != __version__:
        print(f"This is {__version__}, whose plans may rightly differ.")
    print(f"{findings.steps} steps were planned again exactly as recorded.")
    for row in findings.failed_rows[:ROWS_SHOWN]:
        _show("A row failed in step", row)
    # A running server always has steps in flight.
    bad = findings.bad or findings.unanswered * (header["reason"] != ASKED)
    for step in bad:
        _show("First bad step:", step)
    if not bad:
        print("No bad step was found.")


def _show(title: str, step: BadStep) -> None:
    print(f"{title} {step.number}: {step.finding}", *step.lines, sep="\n  ")

"""The command line of `outrider batch`."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import structlog

from outrider import logs
from outrider.batch.output import Output
from outrider.batch.progress import Progress, tally
from outrider.batch.provenance import CurrentRun
from outrider.batch.requests import BadLine, read_requests
from outrider.batch.sending import allow_connections, send_all
from outrider.checkpoint.files import read_lines, user_path
from outrider.config.arguments import parse
from outrider.config.downloads import configure_downloads
from outrider.config.roles import log_level
from outrider.errors import UserError
from outrider.offline.errors import EngineError
from outrider.offline.private import PrivateServer

_DESCRIPTION = """\
Answers a file of requests in OpenAI's batch format, on a server of its own. The same command
resumes a run that was stopped. It takes every flag of `outrider serve`."""

log = structlog.get_logger()


def batch(words: Sequence[str]) -> None:
    usage = "%(prog)s [MODEL] --input FILE --output FILE [FLAG ...]"
    parser = argparse.ArgumentParser("outrider batch", usage, _DESCRIPTION, allow_abbrev=False)
    for name, help in (("input", "a request on each line"), ("output", "made, or continued")):
        spellings = f"--{name}", f"--{name}-file", f"-{name[0]}"
        parser.add_argument(*spellings, type=user_path, required=True, metavar="FILE", help=help)
    args, flags = parser.parse_known_args(words)
    given = parse(flags, variables=os.environ)  # A mistake shows even if nothing is left to do.
    configure_downloads(given)
    logs.configure(log_level(given), "batch")
    run = CurrentRun(given)
    with _rereadable(args.input) as source:
        if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
            raise UserError(f"--output {args.output} is the input itself")
        wanted = _survey(source, args.input)
        with closing(Output(args.output, run)) as output:
            output.resume(wanted)
            if len(output.done) < len(wanted):
                _run(source, output, len(wanted), flags, run)
            print(f"{tally(output, len(wanted))}, in {output.path}", file=sys.stderr)
            if output.failed == len(wanted):
                raise UserError(f"every line failed; each has its error in {output.path}")


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """A pipe is copied, since the input is read twice."""
    if os.path.isfile(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        try:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.flush()
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        yield Path(copy.name)


def _survey(source: Path, name: Path) -> set[str]:
    """The ids of its lines. A file of another kind is refused before a model is loaded for it."""
    ids, first_fault, usable = set[str](), "", False
    for line in read_requests(read_lines(source)):
        ids.add(line.id)
        if isinstance(line, BadLine):
            first_fault = first_fault or line.message
        else:
            usable = True
    if not usable:
        raise UserError(
            f"{name} holds no request in OpenAI's batch format: {first_fault or 'it is empty'}"
        )
    return ids


def _run(source: Path, output: Output, total: int, flags: Sequence[str], run: CurrentRun) -> None:
    if output.done:
        print(f"Resuming with {tally(output, total)}", file=sys.stderr)
    connections = allow_connections()
    try:
        server = PrivateServer(flags)
    except EngineError as error:
        raise UserError(str(error)) from None
    pending = (line for line in read_requests(read_lines(source)) if line.id not in output.done)
    try:
        # Now, while the files are those that the server loaded, and no request waits.
        log.debug("Answering", weights=run.provenance.weights)
        with closing(Progress(output, total)) as progress:
            asyncio.run(send_all(server, pending, connections, progress.record))
    except EngineError as error:
        raise UserError(f"{error}; {tally(output, total)}: run it again to resume") from None
    finally:
        server.stop()

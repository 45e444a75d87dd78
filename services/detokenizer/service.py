"""The detokenizer process."""

import time

import zmq

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.detokenizer.core import Detokenizer
from outrider.launch.connecting import connect, leaving_if_drained
from outrider.launch.contract import ServiceContext
from outrider.protocol.client import Client
from outrider.protocol.codec import ProtocolError
from outrider.protocol.control import Hello, Listening, Role
from outrider.protocol.outputs import Tokens
from outrider.protocol.server import Server
from outrider.protocol.settings import Endpoint
from outrider.protocol.sockets import host_towards, tcp_address, wait_for_any
from outrider.protocol.status import BEAT_S, DROPPED, Tally


def run(context: ServiceContext) -> None:
    settings, sockets = context.settings, zmq.Context()
    vocabulary = Vocabulary(context.tokenizer_source)
    agreed = settings.agreed() | vocabulary.agreed
    tokenizers = Server(sockets, [_own_endpoint(context)], {Role.TOKENIZER}, agreed)
    scheduler = connect(context, sockets, again=False)
    context.started()
    while not _serve(
        context, Detokenizer(vocabulary, settings.stream_interval), scheduler, tokenizers
    ):
        scheduler.close()
        with context.pulse.kept(), leaving_if_drained(context):
            scheduler = connect(context, sockets, again=True)


def _serve(
    context: ServiceContext, core: Detokenizer, scheduler: Client, tokenizers: Server
) -> bool:
    """Until the link to the scheduler is lost. True if it has drained instead."""
    scheduler.send(Listening(tokenizers.address))
    sockets = scheduler.socket, scheduler.events, tokenizers.socket, tokenizers.events
    while core.outputs or not context.draining.is_set():
        for beat in context.pulse.due():
            scheduler.send(beat)
            tokenizers.restore_socket_files()
        ready = wait_for_any(sockets, BEAT_S)
        if scheduler.socket in ready:
            _pass_on(core, scheduler, tokenizers)
        elif scheduler.events in ready:
            return context.draining.is_set()
        if tokenizers.events in ready:
            tokenizers.note_events()
            tokenizers.departed.clear()  # The scheduler ends their requests.
        if tokenizers.socket in ready:
            before = tokenizers.dropped
            for _, greeting in tokenizers.pending():
                if not isinstance(greeting, Hello):
                    tokenizers.drop(f"a tokenizer sent {type(greeting).__name__}")
            if tokenizers.dropped > before:
                scheduler.send(Tally({DROPPED: [tokenizers.dropped - before]}, ()))
    return True


def _own_endpoint(context: ServiceContext) -> Endpoint:
    """Beside the scheduler's socket, or on the network that leads to it."""
    scheduler, port = context.scheduler[0], context.settings.detokenizer_port
    if scheduler.is_tcp:
        return Endpoint(tcp_address(host_towards(scheduler.address), port), scheduler.key)
    return Endpoint(f"{scheduler.address}-text-{context.process.rank}", "")


def _pass_on(core: Detokenizer, scheduler: Client, tokenizers: Server) -> None:
    if not isinstance(tokens := scheduler.receive(), Tokens):
        raise ProtocolError(f"the scheduler sent {type(tokens).__name__}")
    replies = core.handle(tokens, lambda: time.time_ns() // 1000)
    for stop in replies.stops:
        scheduler.send(stop)
    for rank, text in replies.texts.items():
        tokenizers.send(Role.TOKENIZER, rank, text)

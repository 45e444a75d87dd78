"""The detokenizer process."""

import time
from pathlib import Path

import zmq

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.detokenizer.core import Detokenizer
from outrider.launch.contract import ServiceContext
from outrider.protocol.client import Client
from outrider.protocol.codec import ProtocolError
from outrider.protocol.control import Hello, Listening, Role
from outrider.protocol.outputs import Tokens
from outrider.protocol.server import Server
from outrider.protocol.settings import Endpoint
from outrider.protocol.sockets import host_towards, tcp_address, wait_for_any
from outrider.protocol.status import BEAT_S


def run(context: ServiceContext) -> None:
    settings, sockets = context.settings, zmq.Context()
    vocabulary = Vocabulary(Path(settings.tokenizer_folder))
    core = Detokenizer(vocabulary, settings.stream_interval)
    agreed = settings.agreed() | vocabulary.agreed
    tokenizers = Server(sockets, [_own_endpoint(context)], {Role.TOKENIZER}, agreed)
    scheduler = context.connect(sockets)
    scheduler.send(Listening(tokenizers.address))
    context.follow(scheduler)
    context.started()
    while True:
        for beat in context.pulse.due():
            scheduler.send(beat)
        ready = wait_for_any([scheduler.socket, tokenizers.socket, tokenizers.events], BEAT_S)
        if scheduler.socket in ready:
            _pass_on(core, scheduler, tokenizers)
        if tokenizers.events in ready:
            tokenizers.note_events()
            tokenizers.departed.clear()  # The scheduler ends their requests.
        if tokenizers.socket in ready:
            for _, greeting in tokenizers.pending():
                if not isinstance(greeting, Hello):
                    raise ProtocolError(f"a tokenizer sent {type(greeting).__name__}")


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

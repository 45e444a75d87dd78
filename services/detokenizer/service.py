"""The detokenizer process."""

from pathlib import Path

import zmq

from outrider.checkpoint.vocabulary import Vocabulary
from outrider.detokenizer.core import Detokenizer
from outrider.launch.contract import ServiceContext
from outrider.protocol.codec import ProtocolError
from outrider.protocol.control import Hello, Role
from outrider.protocol.outputs import Tokens
from outrider.protocol.sockets import Client, Server


def run(context: ServiceContext) -> None:
    settings, addresses = context.settings, context.addresses
    core = Detokenizer(Vocabulary(Path(settings.tokenizer_folder)), settings.stream_interval)
    sockets = zmq.Context()
    tokenizers = Server(sockets, [addresses.detokenizer], {Role.TOKENIZER}, settings.agreed())
    scheduler = Client(sockets, addresses.scheduler[0], context.process, settings.agreed())
    poller = zmq.Poller()
    poller.register(tokenizers.socket, zmq.POLLIN)
    poller.register(scheduler.socket, zmq.POLLIN)
    context.started()
    while True:
        readable = dict(poller.poll())
        if tokenizers.socket in readable:
            for _, greeting in tokenizers.pending():
                if not isinstance(greeting, Hello):
                    raise ProtocolError(f"a tokenizer sent {type(greeting).__name__}")
        if scheduler.socket in readable:
            if not isinstance(tokens := scheduler.receive(), Tokens):
                raise ProtocolError(f"the scheduler sent {type(tokens).__name__}")
            replies = core.handle(tokens)
            for stop in replies.stops:
                scheduler.send(stop)
            for rank, text in replies.texts.items():
                tokenizers.send(Role.TOKENIZER, rank, text)

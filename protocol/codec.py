"""Messages to MessagePack and back. Decoding validates types, ranges and column lengths."""

from functools import cache
from typing import Any, get_args

import msgspec
import numpy as np

from outrider.protocol import VERSION
from outrider.protocol.control import (
    Arrived,
    Briefing,
    Detokenizers,
    Disconnect,
    Enquiry,
    Hello,
    Listening,
    Meet,
    Ready,
    Refused,
    Welcome,
)
from outrider.protocol.experts import CountExperts, ExpertLoad, ExpertReport, Place, QueryExperts
from outrider.protocol.handover import (
    Awaiting,
    Dropped,
    Expect,
    Forget,
    Handshake,
    Landed,
    Parcel,
    Prefilling,
    Recall,
    Reserved,
    Shipped,
    Staged,
    Transferred,
)
from outrider.protocol.outputs import Text, Tokens
from outrider.protocol.profiles import Profiled, StartProfile, StopProfile
from outrider.protocol.recovery import (
    Dismissed,
    Dump,
    Dumped,
    Faulted,
    Loaded,
    Outages,
    Parting,
    PauseState,
    Remembered,
    Resumed,
    Stalled,
)
from outrider.protocol.requests import Abort, AbortNamed, Flush, Pause, Stop, Submit
from outrider.protocol.status import Beat, Query, QueryRecent, Recent, Status, Tally
from outrider.protocol.steering import Discard, Prepare, Prepared
from outrider.protocol.steps import Plan, Result, Trim

Message = (
    Hello | Welcome | Refused | Disconnect | Enquiry | Briefing
    | Listening | Detokenizers | Arrived | Meet | Ready
    | Submit | Abort | AbortNamed | Stop | Flush | Pause
    | Faulted | Parting | Outages | Resumed | Dismissed | Remembered | Dump | Dumped
    | Stalled | Loaded | PauseState
    | Prepare | Prepared | Discard
    | Plan | Result | Trim | Tokens | Text
    | Beat | Tally | Query | Status | QueryRecent | Recent
    | CountExperts | ExpertLoad | Place | QueryExperts | ExpertReport
    | StartProfile | StopProfile | Profiled
    | Expect | Awaiting | Reserved | Handshake | Parcel | Staged | Prefilling
    | Shipped | Recall | Landed | Forget | Transferred | Dropped
)  # fmt: skip


class ProtocolError(Exception):
    """A peer sent something that this version does not allow."""


class VersionMismatch(ProtocolError):
    def __init__(self, theirs: int) -> None:
        super().__init__(f"protocol version differs: {VERSION} here, {theirs} at the peer")


class _AnyHello(msgspec.Struct, array_like=True, tag="Hello"):
    version: int


class _AnyEnquiry(_AnyHello, tag="Enquiry"):
    pass


class _AnyHandshake(_AnyHello, tag="Handshake"):
    pass


def pack_column(column: Any) -> bytes:
    if not isinstance(column, np.ndarray):
        raise NotImplementedError(f"{type(column)} is not a wire type")
    return column.tobytes()


def unpack_column(annotation: Any, data: Any) -> Any:
    return np.frombuffer(data, _column_type(annotation))


@cache
def _column_type(annotation: Any) -> np.dtype[Any]:
    (scalar,) = get_args(get_args(annotation)[1])
    kind: np.dtype[Any] = np.dtype(scalar)
    return kind


_ENCODER = msgspec.msgpack.Encoder(enc_hook=pack_column)
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    Message, dec_hook=unpack_column
)


def encode(message: Message) -> bytes:
    return _ENCODER.encode(message)


def decode(data: bytes) -> Message:
    try:
        message = _DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        _check_version(data)
        raise ProtocolError(f"malformed message: {error}") from None
    if isinstance(message, Hello | Enquiry | Handshake):
        _check_version(data)
    return message


def _check_version(data: bytes) -> None:
    """Another version's opening may have any shape after its first field."""
    try:
        version = msgspec.msgpack.decode(data, type=_AnyHello | _AnyEnquiry | _AnyHandshake).version
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    if version != VERSION:
        raise VersionMismatch(version)

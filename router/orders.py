"""What the router's policies ask to have done."""

from typing import NamedTuple

from router.stream import Stream


class Start(NamedTuple):
    worker: str
    ticket: str
    stream: Stream
    # For a decoder: the worker to read from and, if that is a decoder too, the stream's ticket there.
    source: str = ""
    predecessor: str = ""
    # The decoder has the ticket already, from another router.
    adopt: bool = False


class Cancel(NamedTuple):
    worker: str
    ticket: str
    # The stream will not be placed again.
    final: bool = False


class Fail(NamedTuple):
    stream: Stream
    reason: str


Order = Start | Cancel | Fail

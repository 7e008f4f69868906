"""What the router's policies ask to have done."""

from collections.abc import Sequence
from typing import NamedTuple

from baton.v1.worker_pb2 import Prefix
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
    # For a prefill worker. A place is a worker's id or a store's address.
    prefixes: Sequence[Prefix] = ()


class Cancel(NamedTuple):
    worker: str
    ticket: str
    # The stream will not be placed again.
    final: bool = False


class Keep(NamedTuple):
    """To a prefill worker that has the ticket: keep its prefix at this position too."""

    worker: str
    ticket: str
    position: int


class Fail(NamedTuple):
    stream: Stream
    reason: str


Order = Start | Cancel | Keep | Fail

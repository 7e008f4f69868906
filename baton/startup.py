"""What a starting server and the process that holds it tell each other."""

import re
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

IMPORTING = "importing its libraries"
LOADING, COMPILING, WARMING = "loading weights", "compiling kernels", "warming up"
# Each with the `health` setting that limits it. `start_s` limits any other.
LONG_PHASES = {LOADING: "load_s", COMPILING: "compile_s", WARMING: "compile_s"}

_ECHO_S = 2
_phase = "", 0.0


@dataclass(frozen=True)
class Rendezvous:
    """A worker's place in its group."""

    rank: int
    # HOST:PORT of rank 0, which has the socket that listens there.
    address: str
    listener: socket.socket | None
    # This worker's, among those that it sees.
    gpus: Sequence[str] = ()


def enter(phase: str) -> None:
    """A phrase that follows "it is", or "" while nothing has a deadline. A process has one server."""
    global _phase
    _phase = phase, time.monotonic()


def current() -> tuple[str, float]:
    """The phase, and for how many seconds it has lasted."""
    phase, since_s = _phase
    return phase, time.monotonic() - since_s


def let_the_cause_speak(error: BaseException) -> None:
    """If this is only the echo of another rank's failure, gives the supervisor time to hear of that first."""
    if re.search(r"(closed|reset) by peer|Failed to recv|remote process exited", str(error)):
        time.sleep(_ECHO_S)


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server(
        (host, port), family=socket.getaddrinfo(host, 0)[0][0], backlog=socket.SOMAXCONN
    )

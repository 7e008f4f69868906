"""Lets `baton down` reach a local `baton up` before the router's port opens and after it closes.

`baton up` listens on an abstract Unix socket named after the gRPC address, so there is no file to go
stale. Connecting asks it to stop, and the connection ends when the process does. Such a socket has no
permissions, so each end checks who the other is: only a user who could send a signal may ask.
"""

import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress


def hold(grpc_address: str, on_stop: Callable[[], None]) -> None:
    """Listens until this process ends, unless the name is held already."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_name(spelling(grpc_address)))
    except OSError:
        listener.close()
        return
    listener.listen()

    def accept() -> None:
        while True:
            with listener.accept()[0] as line:
                if _peer_user(line) in (0, os.geteuid()):
                    line.detach()
                    on_stop()

    threading.Thread(target=accept, daemon=True).start()


def pull(grpc_address: str) -> bool:
    """Stops the cluster at this address and waits for its end. False if its `baton up` is not ours."""
    for bound in spellings(grpc_address):
        with socket.socket(socket.AF_UNIX) as line:
            if line.connect_ex(_name(bound)) == 0 and os.geteuid() in (0, _peer_user(line)):
                with suppress(ConnectionError):
                    line.recv(1)
                return True
    return False


def spelling(address: str) -> tuple[str, str]:
    """The host and the port, in one form."""
    host, _, port = address.rpartition(":")
    return "127.0.0.1" if host == "localhost" else host.strip("[]"), port


def spellings(address: str) -> list[tuple[str, str]]:
    """What a router of this machine may have bound, if it answers at this address."""
    host, port = spelling(address)
    return [(bound, port) for bound in (host, "0.0.0.0", "::")] if _is_local(host) else []


def _peer_user(line: socket.socket) -> int:
    _, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user


def _name(bound: tuple[str, str]) -> str:
    return f"\0baton-up-{':'.join(bound)}"


def _is_local(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True

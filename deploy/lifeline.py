"""Lets `baton down` wait for the `baton up` on the same machine, which outlives the router's port.

`baton up` listens on an abstract Unix socket named after the gRPC port, and never accepts. The kernel
resets the waiting connections when the process ends, and there is no file to go stale.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def hold(grpc_address: str) -> None:
    """Listens until this process ends."""
    # A cluster on the same port of another local address may have the name already.
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_name(grpc_address))
        listener.listen()
        listener.detach()


@contextmanager
def outlast(grpc_address: str) -> Iterator[None]:
    """If the block succeeds, waits for the end of the cluster's `baton up`, provided that it is local."""
    with socket.socket(socket.AF_UNIX) as line:
        connected = _is_local(grpc_address) and line.connect_ex(_name(grpc_address)) == 0
        yield
        if connected:
            with suppress(ConnectionError):
                line.recv(1)


def _name(grpc_address: str) -> str:
    return f"\0baton-up-{grpc_address.rpartition(':')[2]}"


def _is_local(grpc_address: str) -> bool:
    host = grpc_address.rpartition(":")[0].strip("[]")
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True

"""gRPC servers and channels with Baton's settings, and the thread that runs them."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

import grpc
import uvloop

from baton import secret

# Between Baton's own processes, which report a whole step in one message.
_INTERNAL = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A node that vanishes closes no socket. The transport answers pings even while Python is busy.
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 8_000),
    ("grpc.http2.ping_timeout_ms", 8_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.ssl_target_name_override", secret.NAME),
    # A replacement at a dead peer's address must not inherit its back-off.
    ("grpc.use_local_subchannel_pool", 1),
)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def internal_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.secure_channel(address, secret.for_channel(), _INTERNAL)


def internal_server(host: str) -> tuple[grpc.aio.Server, str]:
    """A server on a free port, not yet started, and its address."""
    server = grpc.aio.server(options=(*_INTERNAL, ("grpc.so_reuseport", 0)))
    return server, join_address(host, internal_port(server, join_address(host, 0)))


def internal_port(server: grpc.aio.Server, address: str) -> int:
    return server.add_secure_port(address, secret.for_server())


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        threading.Thread(target=self.loop.run_forever, name=name, daemon=True).start()

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine there and wait for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

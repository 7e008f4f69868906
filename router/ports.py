"""Binds the routers' ports. Each failure is an `OSError` that names the setting."""

import socket

import grpc

from baton.config import RouterConfig
from baton.rpc import join_address


def listen(setting: str, host: str, port: int, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, reuse_port=shared)
    except OSError as error:
        raise OSError(f"router.{setting}: cannot listen: {error.strerror}") from None


def bind_grpc(server: grpc.aio.Server, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
    address = join_address(host, port)
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"router.grpc_port: cannot listen on {address}; is it taken?") from None


def unused(config: RouterConfig) -> tuple[int, int]:
    """The two ports for routers to share. They would not notice another cluster's routers there."""
    with (
        listen("grpc_port", config.host, config.grpc_port) as first,
        listen("http_port", config.host, config.http_port) as second,
    ):
        return first.getsockname()[1], second.getsockname()[1]

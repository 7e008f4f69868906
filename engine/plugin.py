"""Keeps a group's rendezvous on the node's own address. vLLM would listen on every interface.

vLLM imports this module in every process, so it imports nothing heavy.
"""

import functools
import os
import socket
from typing import Any

from baton.startup import listen

_SWITCH = "BATON_GROUP"


def enable() -> None:
    """For this process and its children."""
    os.environ[_SWITCH] = "1"
    register()


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    if _SWITCH in os.environ:
        _bind_stores()


@functools.cache
def _bind_stores() -> None:
    from vllm.distributed import parallel_state

    create = parallel_state.create_tcp_store

    def create_bound(host: str, port: int, listen_socket: socket.socket | None = None, **options: Any) -> Any:
        if options.get("is_master") and not listen_socket:
            listen_socket = listen(host, port)
            port = listen_socket.getsockname()[1]
        return create(host, port, listen_socket, **options)

    parallel_state.create_tcp_store = create_bound

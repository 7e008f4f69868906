"""The Ray actor that holds one server: a worker, a store or the router."""

import os
import pkgutil
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import psutil

from deploy import cluster, logs
from deploy.environment import THREADS
from deploy.errors import DeployError


class Server:
    """Lives in the actor's process. The server is imported only once its environment is set."""

    def __init__(self, name: str, defaults: Mapping[str, str], overrides: Mapping[str, str]) -> None:
        self._log = cluster.log_directory() / f"{name}.log"
        self._server: Any = None
        logs.redirect_output(self._log)
        # Ray has filled this variable in. The node's own environment shows whether the user set it.
        if THREADS in defaults and THREADS not in psutil.Process(os.getppid()).environ():
            os.environ.pop(THREADS, None)
        os.environ.update({**defaults, **os.environ, **overrides})

    def start(self, factory: str, attributes: Sequence[str], *arguments: Any) -> Any:
        """Builds the server from `factory` ("module:Class"). Returns one attribute, or a tuple of them."""
        with self._plain_errors():
            self._server = pkgutil.resolve_name(factory)(*arguments)
            return attrgetter(*attributes)(self._server)

    def call(self, method: str, *arguments: Any) -> Any:
        with self._plain_errors():
            return getattr(self._server, method)(*arguments)

    def live(self) -> None:
        """Never returns, so the call fails exactly when the process ends."""
        threading.Event().wait()

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Passes on an error's text alone: unpickling one of vLLM's would import vLLM in the supervisor."""
        try:
            yield
        except (Exception, SystemExit) as error:
            message = str(error) or type(error).__name__
            # When one of its child processes fails, vLLM only refers to what that process printed.
            if "root cause" in message:
                message = logs.first_error(self._log) or message
            traceback.print_exc()
            raise DeployError(message) from None

"""The Ray actor that holds one server: a worker, a store or a router.

It needs no supervisor to go on, to drain or to stop. Ray's calls and the signal handler share the
main thread, so all that takes long runs on others.
"""

import os
import pkgutil
import signal
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from baton.registry import Kind, State
from deploy import cluster, logs, teardown
from deploy.environment import THREADS
from deploy.pulse import Brief, Pulse

_POLL_S = 0.05
_PARENT_POLL_S = 1
# How long a drained server waits to tell the supervisor that its end is no failure.
_FAREWELL_S = 1


@dataclass(frozen=True, repr=False)
class Recipe:
    """It holds secrets."""

    id: str
    kind: Kind
    cluster_id: str
    drain_s: float
    factory: str  # "module:Class"
    arguments: tuple[Any, ...]
    # Environment variables: those that the node's own may replace, and those that it may not.
    defaults: Mapping[str, str]
    overrides: Mapping[str, str]


class Server:
    """Lives in the actor's process. The server is imported only once its environment is set."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._log = cluster.log_directory(recipe.cluster_id) / f"{recipe.id}.log"
        self._server: Any = None
        self._state: State = "starting"
        self._error: str | None = None
        self._brief = Brief()
        self._farewell = threading.Event()
        logs.redirect_output(self._log)
        # Ray has filled this variable in. The node's own environment shows whether the user set it.
        if THREADS in recipe.defaults and THREADS not in psutil.Process(os.getppid()).environ():
            os.environ.pop(THREADS, None)
        os.environ.update({**recipe.defaults, **os.environ, **recipe.overrides})
        signal.signal(signal.SIGTERM, lambda *_: self.leave(alone=True))
        threading.Thread(target=self._run, name="server", daemon=True).start()
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def pulse(self, brief: Brief) -> Pulse:
        """A server that hangs may hang this call too, which tells the supervisor as much."""
        if brief.leave:
            self.leave(alone=True)
        pulse, server = Pulse(self._state, os.getpid(), self._error), self._server
        if pulse.state == "draining":
            self._farewell.set()
        if self._recipe.kind == "router":
            if server is None:
                return pulse  # It has not seen this brief's membership, so the brief must not open it.
            report = server.exchange(brief.membership, brief.ledgers)
            pulse.ports, pulse.shutdown_requested = server.ports, server.shutdown_requested
            pulse.orders, pulse.running, pulse.ledger = report.orders, report.running, report.ledger
        elif server is not None and pulse.state != "starting":
            pulse.address = server.address
            if self._recipe.kind != "store" and pulse.state == "ready":
                pulse.stalled_s = server.stalled_s()
        self._brief = brief
        return pulse

    def leave(self, alone: bool) -> None:
        """Drains and then ends the process, `alone` or with the whole cluster. Returns at once."""
        if self._state != "draining":
            serving, self._state = self._state == "ready", "draining"
            threading.Thread(target=self._drain_and_exit, args=(serving, alone), daemon=True).start()

    def _run(self) -> None:
        try:
            self._server = pkgutil.resolve_name(self._recipe.factory)(*self._recipe.arguments)
            if self._recipe.kind == "router":
                self._run_router()
            elif self._recipe.kind == "store":
                self._become_ready()
            else:
                self._run_worker()
        except (Exception, SystemExit) as error:
            # The text alone: unpickling one of vLLM's errors would import vLLM in the supervisor.
            message = str(error) or type(error).__name__
            # When one of its child processes fails, vLLM only refers to what that process printed.
            if "root cause" in message:
                message = logs.first_error(self._log) or message
            traceback.print_exc()
            self._error = message

    def _run_router(self) -> None:
        while not self._server.shutdown_requested:
            if self._state == "starting" and self._brief.may_serve:
                self._server.connect()
                self._become_ready()
            time.sleep(_POLL_S)
        teardown.begin_when_unsupervised()

    def _run_worker(self) -> None:
        in_use = None
        while True:
            brief = self._brief
            if brief.stores != in_use and (in_use or brief.may_serve):
                self._server.use_stores(*brief.stores)
                in_use = brief.stores
                self._become_ready()
            time.sleep(_POLL_S)

    def _become_ready(self) -> None:
        if self._state == "starting":
            self._state = "ready"

    def _drain_and_exit(self, serving: bool, alone: bool) -> None:
        try:
            if serving and self._recipe.kind == "router":
                self._server.drain(alone)
            elif serving and self._recipe.kind != "store":
                if alone:
                    self._server.drain(self._recipe.drain_s)
                self._server.close()
        except Exception:
            traceback.print_exc()
        finally:
            self._farewell.wait(_FAREWELL_S if alone else 0)
            _exit()


def _end_with_parent(raylet_pid: int) -> None:
    """An actor can outlive its raylet, and would then hold its GPUs where nobody can reach it."""
    while os.getppid() == raylet_pid:
        time.sleep(_PARENT_POLL_S)
    _exit()


def _exit() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(0)

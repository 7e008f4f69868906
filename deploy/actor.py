"""The Ray actor that holds one server: a worker, a store or a router.

It needs no supervisor to go on, to drain or to stop. Ray's calls and the signal handler share the
main thread, so all that takes long runs on others.
"""

import faulthandler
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

from baton import startup
from baton.config import Config
from baton.registry import Kind, State
from deploy import cluster, logs, teardown
from deploy.environment import PLATFORM, THREADS
from deploy.pulse import Brief, Pulse

_VISIBLE = "CUDA_VISIBLE_DEVICES"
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
    config: Config
    host: str
    # Of a worker that has a group.
    rank: int | None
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
        self._rendezvous: startup.Rendezvous | None = None
        logs.redirect_output(self._log)
        # Ray has filled this variable in. The node's own environment shows whether the user set it.
        if THREADS in recipe.defaults and THREADS not in psutil.Process(os.getppid()).environ():
            os.environ.pop(THREADS, None)
        os.environ.update({**recipe.defaults, **os.environ, **recipe.overrides})
        logs.configure(self._log, recipe.id, recipe.config.log_format)
        startup.enter(startup.IMPORTING)
        signal.signal(signal.SIGTERM, lambda *_: self.leave(alone=True))
        threading.Thread(target=self._run, name="server", daemon=True).start()
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def pulse(self, brief: Brief) -> Pulse:
        """A server that hangs may hang this call too, which tells the supervisor as much."""
        if brief.leave:
            self.leave(alone=True)
        phase, phase_s = startup.current()
        if phase and not self._error:
            self._error = self._overrun(phase, phase_s)
        pulse, server = Pulse(self._state, os.getpid(), self._error), self._server
        pulse.phase = phase if phase in startup.LONG_PHASES else ""
        pulse.rendezvous = self._rendezvous.address if self._rendezvous else ""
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

    def _overrun(self, phase: str, phase_s: float) -> str | None:
        setting = startup.LONG_PHASES.get(phase, "start_s")
        if phase_s <= (limit_s := getattr(self._recipe.config.health, setting)):
            return None
        logged = logs.first_error(self._log)
        faulthandler.dump_traceback()
        cause = f"having logged {logged}" if logged else "and its log ends with each thread's stack"
        return f"it was still {phase} after {limit_s:g} s (health.{setting}), {cause}"

    def _meet(self, rank: int) -> startup.Rendezvous:
        """Rank 0 listens, and the others hear of its address from the supervisor."""
        listener = None
        if rank:
            while not self._brief.rendezvous:
                time.sleep(_POLL_S)
            address = self._brief.rendezvous
        else:
            listener = startup.listen(self._recipe.host)
            address = f"{self._recipe.host}:{listener.getsockname()[1]}"
        self._rendezvous = startup.Rendezvous(rank, address, listener, _show_all_gpus())
        return self._rendezvous

    def _run(self) -> None:
        try:
            group = () if self._recipe.rank is None else (self._meet(self._recipe.rank),)
            self._server = pkgutil.resolve_name(self._recipe.factory)(*self._recipe.arguments, *group)
            startup.enter("")
            if self._recipe.kind == "router":
                self._run_router()
            elif self._recipe.kind == "store":
                self._become_ready()
            else:
                self._run_worker()
        except (Exception, SystemExit) as error:
            # The text alone: unpickling one of vLLM's errors would import vLLM in the supervisor.
            message = repr(error) if isinstance(error, KeyError) or not str(error) else str(error)
            # When one of its child processes fails, vLLM only refers to what that process printed.
            if "root cause" in message:
                message = logs.first_error(self._log) or message
            traceback.print_exc()
            startup.let_the_cause_speak(error)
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
                startup.enter("" if in_use else "mapping the store")
                self._server.use_stores(*brief.stores)
                startup.enter("")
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
                    self._server.drain(self._recipe.config.router.drain_s)
                self._server.close()
        except Exception:
            traceback.print_exc()
        finally:
            self._farewell.wait(_FAREWELL_S if alone else 0)
            _exit()


def _show_all_gpus() -> list[str]:
    """All-to-all kernels map their neighbours' memory, so they must see them. Returns those that Ray gave."""
    if os.environ.get(PLATFORM) == "cpu":
        return []
    given = os.environ.pop(_VISIBLE).split(",")
    if (visible := psutil.Process(os.getppid()).environ().get(_VISIBLE)) is not None:
        os.environ[_VISIBLE] = visible
    return given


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

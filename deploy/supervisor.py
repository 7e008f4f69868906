"""Makes Ray's actors match the roster, and tells the policy what they say.

Each round, on one thread:

1. Take the pulses that have come back, and give up the members that are overdue.
2. Let the policy decide, and save the roster, so that no process exists which it does not name.
3. Kill the actors that it no longer lists, and launch those that it lacks.
4. Send every member that has answered its next brief.

Nothing else is remembered, so a new supervisor adopts a cluster by loading its roster.
"""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RayTaskError, RpcError

from baton.config import Config
from deploy import cluster, record
from deploy.errors import DeployError
from deploy.member import explain, launch
from deploy.policy import Policy
from deploy.pulse import Pulse
from deploy.roster import Member
from deploy.signals import StopRequest

_ROUND_S = 0.2
_NODES_S = 1
# Time in which the supervisor itself is held up, frozen or waiting for Ray's head, counts against nobody.
_LONGEST_ROUND_S = 1


class Supervisor:
    def __init__(self, config: Config, policy: Policy, stop: StopRequest, say: Callable[[str], None]) -> None:
        self._config, self._policy, self._roster = config, policy, policy.roster
        self._stop, self._say = stop, say
        self._actors = cluster.actors()
        self._nodes = {node.id: node for node in cluster.nodes()}
        self._calls: dict[Any, str] = {}  # Ray's references to the awaited pulses, with the members' ids
        self._heard: set[str] = set()
        self._saved = ""
        self._now_s = self._nodes_s = 0.0

    def adopt(self) -> None:
        """Gives up the members whose processes have ended while there was no supervisor."""
        for member in self._roster.living():
            if member.id not in self._actors:
                self._lose(member)

    def start(self) -> bool:
        """Returns once the cluster serves. False if it is told to stop first."""
        self._run_until(self._serves)
        if not self._stop.requested:
            self._roster.has_served = True
            self._save()
        return not self._stop.requested

    def watch(self) -> None:
        """Returns when the cluster is told to stop."""
        self._run_until(lambda: False)

    def _serves(self) -> bool:
        members = self._roster.living()
        ready = [member for member in members if member.state == "ready" and member.id in self._heard]
        if not self._roster.has_served and len(ready) < len(members):
            return False
        return {"prefill", "decode", "router"} <= {member.kind for member in ready if member.seat == 0}

    def _run_until(self, done: Callable[[], bool]) -> None:
        while not (self._stop.requested or done()):
            began_s = time.monotonic()
            try:
                self._round()
            except RpcError as error:
                self._say(f"Ray's head does not answer: {error}")
            time.sleep(_ROUND_S)
            self._now_s += min(time.monotonic() - began_s, _LONGEST_ROUND_S)

    def _round(self) -> None:
        if self._now_s - self._nodes_s >= _NODES_S:
            self._look_at_nodes()
        self._collect()
        if self._stop.requested:
            return
        for member, reason in self._policy.overdue(self._now_s):
            self._lose(member, reason)
        self._policy.decide(list(self._nodes.values()), self._now_s)
        while self._policy.notes:
            self._say(self._policy.notes.pop(0))
        self._save()
        living = {member.id: member for member in self._roster.living()}
        for name in self._actors.keys() - living.keys():
            ray.kill(self._actors[name])
            del self._actors[name]
            self._heard.discard(name)
        awaited = set(self._calls.values())
        for name, member in living.items():
            if member.state == "dead":
                continue
            if name not in self._actors and member.node in self._nodes:
                self._actors[name] = launch(member, self._nodes[member.node], self._roster, self._config)
            if name not in self._actors:
                self._lose(member)
            elif name not in awaited:
                self._calls[self._actors[name].pulse.remote(self._policy.brief(member))] = name

    def _collect(self) -> None:
        for call in ray.wait(list(self._calls), num_returns=len(self._calls) or 1, timeout=0)[0]:
            member = self._roster.members.get(self._calls.pop(call))
            if not member or member.state == "dead":
                continue
            try:
                self._hear(member, ray.get(call))
            except (ActorDiedError, ActorUnschedulableError):
                self._look_at_nodes()  # If its node has gone, the replacement must not go there.
                self._lose(member)
            except RayTaskError as error:
                self._lose(member, f"it cannot tell how it is: {error.cause!r}")
            except RayError:
                pass  # It may only be out of reach. If it stays so, it becomes overdue.

    def _hear(self, member: Member, pulse: Pulse) -> None:
        if pulse.shutdown_requested:
            self._stop.request()
        elif pulse.error:
            self._lose(member, pulse.error)
        else:
            self._heard.add(member.id)
            self._policy.heard(member, pulse, self._now_s)

    def _lose(self, member: Member, cause: str | None = None) -> None:
        if member.state == "dead":  # It has gone with its group.
            return
        if member.state == "draining" and not cause:
            message = f"{member.id} has stopped"
        else:
            message = explain(member, self._nodes.get(member.node), self._roster, cause)
        if not self._roster.has_served:
            raise DeployError(message)
        self._say(message)
        self._policy.lost(member, self._now_s)

    def _look_at_nodes(self) -> None:
        self._nodes, self._nodes_s = {node.id: node for node in cluster.nodes()} or self._nodes, self._now_s

    def _save(self) -> None:
        if (text := self._roster.model_dump_json()) != self._saved:
            record.save(self._roster)
            self._saved = text

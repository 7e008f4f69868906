"""Strikes a cluster's processes, and puts them right as a supervisor would."""

import math

from deploy.simulator.calls import Calls
from deploy.simulator.cluster import Cluster
from deploy.simulator.scenario import Incident, Kind
from deploy.simulator.store import Node
from deploy.simulator.worker import Worker
from deploy.simulator.world import World


class Incidents:
    def __init__(self, world: World, cluster: Cluster, calls: Calls) -> None:
        self._world, self._clock, self._cluster, self._calls = world, world.clock, cluster, calls

    def strike(self, incident: Incident) -> None:
        """A random victim among those that nothing ails, if there is one. A busy one if possible."""
        cluster, choose, kind = self._cluster, self._world.random.choice, incident.kind
        workers = [w for w in cluster.living(incident.role) if not w.is_stopped and not w.is_draining]
        if kind is Kind.ROUTER_LOSS:
            if not (numbers := [number for number, router in enumerate(cluster.routers) if router.alive]):
                return
            self._lose_router(choose(numbers), incident.lasts_s)
        elif kind is Kind.NODE_LOSS:
            if not (nodes := [node for node in cluster.nodes if node.store.alive]):
                return
            self._lose_node(choose(nodes), incident.lasts_s)
        elif workers:
            self._strike_worker(
                choose([w for w in workers if w.engine.running] or workers), kind, incident.lasts_s
            )
        else:
            return
        self._world.counts[kind.value] += 1

    def _strike_worker(self, worker: Worker, kind: Kind, lasts_s: float) -> None:
        world = self._world
        if kind is Kind.CUT:
            if worker.links:
                world.random.choice(worker.links).close()
        elif kind in (Kind.CRASH, Kind.DRAIN):
            self._cluster.replace(worker, lasts_s)
            (worker.die if kind is Kind.CRASH else worker.drain)()
        else:
            worker.engine.is_hung, worker.process.is_frozen = kind is Kind.HANG, kind is Kind.FREEZE
            kill_s = world.scenario.health.kill_s
            world.stopped_until_s = max(world.stopped_until_s, self._clock.now_s + min(lasts_s, kill_s))
            if lasts_s < kill_s:
                self._clock.after(lasts_s, worker.go_on, lasts_s)
            else:
                self._clock.after(kill_s, worker.die)

    def _lose_node(self, node: Node, lasts_s: float) -> None:
        cluster = self._cluster
        node.store.die()
        if lasts_s < math.inf:
            self._clock.after(lasts_s, self._replace_store, node)
        for worker in cluster.living("decode"):
            if worker.node is node:
                cluster.replace(worker, lasts_s)
                worker.die()

    def _replace_store(self, node: Node) -> None:
        node.store = self._cluster.new_store()

    def _lose_router(self, number: int, lasts_s: float) -> None:
        router = self._cluster.routers[number]
        router.die()
        for client in list(router.streams):
            self._calls.break_off(client)
        if lasts_s < math.inf:
            self._clock.after(lasts_s, self._replace_router, number)

    def _replace_router(self, number: int) -> None:
        self._cluster.routers[number] = self._cluster.new_router()

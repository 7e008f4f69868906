"""The processes of a scenario: starts them, connects them, and keeps their time while any call is open."""

import math

from baton.config import Role
from deploy.simulator.client import Client
from deploy.simulator.decoder import Decoder
from deploy.simulator.prefiller import Prefiller
from deploy.simulator.router import Router
from deploy.simulator.store import Node, Store
from deploy.simulator.worker import BEAT_S, Worker
from deploy.simulator.world import World
from router.dispatcher import TICK_S
from router.trials import MAX_FAILURES

TICKS_PER_BEAT = round(BEAT_S / TICK_S)


class Cluster:
    def __init__(self, world: World, clients: list[Client]) -> None:
        self._world, self._clients, scenario = world, clients, world.scenario
        # The dead stay in these, but a router's successor takes its place.
        self.workers: dict[str, Worker] = {}
        self.stores: dict[str, Store] = {}
        self.routers: list[Router] = []
        self.nodes = [Node(self.new_store()) for _ in range(scenario.nodes)]
        for number, node in enumerate(self.nodes if scenario.nodes > 1 else ()):
            node.backup = self.nodes[(number + 1) % scenario.nodes]
        for number in range(scenario.prefill.workers):
            self.start("prefill", self.nodes[(scenario.decode.workers + number) % scenario.nodes])
        for number in range(scenario.decode.workers):
            self.start("decode", self.nodes[number % scenario.nodes])
        self._max_tokens = min(worker.info.max_tokens for worker in self.workers.values())
        self.routers = [self.new_router() for _ in range(scenario.routers)]
        self._ticks, self._is_ticking, self._called_s = 0, False, 0.0
        self._patience_s = self._longest_wait_s()

    def living(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.alive and worker.role == role]

    def start(self, role: Role, node: Node) -> None:
        name, world = f"{role}-{len(self.workers)}", self._world
        worker: Worker
        if role == "prefill":
            worker = Prefiller(world, name, node, self.stores, self.workers)
        else:
            worker = Decoder(world, name, node, self.stores, self.workers)
        self.workers[name] = worker
        self.replace(worker, world.scenario.faults.restart_s)
        for router in self.routers:
            router.connect(worker)

    def replace(self, worker: Worker, after_s: float) -> None:
        """So long after it has died."""

        def on_death() -> None:
            if after_s < math.inf:
                self._world.clock.after(after_s, self.start, worker.role, worker.node)

        worker.on_death = on_death

    def new_store(self) -> Store:
        scenario, address = self._world.scenario, f"store-{len(self.stores)}"
        self.stores[address] = Store(address, scenario.store_rows, scenario.layout)
        return self.stores[address]

    def new_router(self) -> Router:
        router = Router(self._world, self._clients, self._max_tokens)
        for worker in self.workers.values():
            router.connect(worker)
        return router

    def keep_time(self) -> None:
        """A call has come."""
        self._called_s = self._world.clock.now_s
        if not self._is_ticking:
            self._is_ticking = True
            self._world.clock.after(TICK_S, self._tick)

    def _tick(self) -> None:
        """Ticks stop in a deadlock too, so that the run ends and the checks find it."""
        clock, routers = self._world.clock, [router for router in self.routers if router.alive]
        quiet_s = clock.now_s - max(self._called_s, self._world.last_step_s)
        self._is_ticking = quiet_s < self._patience_s and any(router.streams for router in routers)
        if not self._is_ticking:
            return
        self._ticks += 1
        clock.budget += 1
        for router in routers:
            router.tick()
        if not self._ticks % TICKS_PER_BEAT:
            for worker in self.workers.values():
                if worker.alive:
                    clock.budget += len(worker.links)
                    worker.beat()
        clock.after(TICK_S, self._tick)

    def _longest_wait_s(self) -> float:
        """More than a sound cluster can go without a step while a call is open."""
        scenario = self._world.scenario
        health, faults = scenario.health, scenario.faults
        pause_s = max((request.pause[1] for request in scenario.requests if request.pause), default=0)
        stops_s = len(faults.incidents) * (health.kill_s + faults.restart_s)
        return pause_s + stops_s + health.outage_s + (health.suspect_s + 2) * 2**MAX_FAILURES

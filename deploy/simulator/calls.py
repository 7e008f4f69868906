"""Clients' calls: made, given up, broken, and resumed through any router. Mirrors `baton.client`."""

from deploy.simulator.client import Client, Outcome
from deploy.simulator.cluster import Cluster
from deploy.simulator.router import Router
from deploy.simulator.world import World

RETRY_S = 0.25
MAX_MISSED_TOKENS = 3


class Calls:
    def __init__(self, world: World, cluster: Cluster) -> None:
        self._world, self._clock, self._cluster = world, world.clock, cluster

    def arrive(self, client: Client) -> None:
        request = client.request
        self._call(client, client.number)
        if request.patience_s is not None:
            self._clock.after(request.patience_s, self._give_up, client)
        for delay_s in request.breaks_s:
            self._clock.after(delay_s, self.break_off, client)

    def break_off(self, client: Client) -> None:
        if not (router := self._router_of(client)):
            return
        world, rng = self._world, self._world.random
        world.counts["broken calls"] += 1
        router.hang_up(client)
        if client.request.resumable:
            client.miss(rng.randint(0, MAX_MISSED_TOKENS))
            delay_s = world.scenario.faults.recall_s * rng.random() ** 4
            self._clock.after(delay_s, self._call, client, rng.randrange(world.scenario.routers))
        else:
            client.outcome = Outcome.CUT_OFF

    def _call(self, client: Client, turn: int) -> None:
        if client.outcome is not Outcome.OPEN:
            return
        if routers := [router for router in self._cluster.routers if router.alive]:
            self._cluster.keep_time()
            routers[turn % len(routers)].call(client)
        else:
            self._clock.after(RETRY_S, self._call, client, turn)

    def _give_up(self, client: Client) -> None:
        if client.outcome is Outcome.OPEN:
            client.outcome = Outcome.CANCELLED
        if router := self._router_of(client):
            self._world.counts[f"cancels while {router.streams[client].stage.name.lower()}"] += 1
            router.hang_up(client)

    def _router_of(self, client: Client) -> Router | None:
        return next((router for router in self._cluster.routers if client in router.streams), None)

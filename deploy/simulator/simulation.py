"""Builds a scenario's cluster, runs it to its end, and checks that nothing is left."""

from baton.config import Role
from deploy.simulator.client import Client
from deploy.simulator.decoder import Decoder
from deploy.simulator.prefiller import Prefiller
from deploy.simulator.result import Result
from deploy.simulator.router import Router
from deploy.simulator.scenario import Loss, Scenario
from deploy.simulator.store import Store
from deploy.simulator.worker import Worker
from deploy.simulator.world import ViolationError, World

# Far more events than a token or a step of prefill can need.
MAX_EVENTS_PER_STEP = 1000


def simulate(scenario: Scenario) -> Result:
    """Raises ViolationError, or whatever a policy raises."""
    return _Simulation(scenario).run()


class _Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._world = scenario, World(scenario)
        self._store = Store(scenario.store_rows, scenario.layout)
        self._workers: list[Worker] = []
        self._prefillers: dict[str, Prefiller] = {}
        self._routers: list[Router] = []
        for _ in range(scenario.prefill.workers):
            self._start("prefill")
        for _ in range(scenario.decode.workers):
            self._start("decode")
        max_tokens = min(worker.info.max_tokens for worker in self._workers)
        self._routers = [Router(self._world, max_tokens) for _ in range(scenario.routers)]
        for router in self._routers:
            for worker in self._workers:
                router.connect(worker)

    def run(self) -> Result:
        scenario, clock = self._scenario, self._world.clock
        clients = [Client(number, request) for number, request in enumerate(scenario.requests)]
        for client in clients:
            clock.at(client.request.arrival_s, self._routers[client.number % scenario.routers].arrive, client)
        for loss in scenario.faults.losses:
            clock.at(loss.time_s, self._lose, loss)
        steps = sum(r.output_tokens + r.prompt_tokens // scenario.batch_tokens for r in scenario.requests)
        if not clock.run(MAX_EVENTS_PER_STEP * (steps + 1)):
            raise ViolationError(f"livelock: the cluster is still busy after {clock.now_s:.1f} s")
        for router in self._routers:
            router.check_idle()
        for worker in self._workers:
            worker.check_idle()
        self._store.check_idle()
        decoders = [worker.pool for worker in self._workers if isinstance(worker, Decoder)]
        return Result(
            clients,
            self._world.counts,
            longest_queue=max(router.longest_queue for router in self._routers),
            full_pool_s=sum(pool.block_seconds / pool.total_blocks for pool in decoders)
            / scenario.decode.workers,
        )

    def _start(self, role: Role) -> None:
        name = f"{role}-{len(self._workers)}"
        worker: Worker
        if role == "prefill":
            worker = self._prefillers[name] = Prefiller(self._world, name)
        else:
            worker = Decoder(self._world, name, self._store, self._prefillers)
        self._workers.append(worker)
        for router in self._routers:
            router.connect(worker)

    def _lose(self, loss: Loss) -> None:
        if living := [worker for worker in self._workers if worker.alive and worker.info.role == loss.role]:
            self._world.counts[f"lost {loss.role} workers"] += 1
            self._world.random.choice(living).die()
            if loss.replaced_after_s is not None:
                self._world.clock.after(loss.replaced_after_s, self._start, loss.role)

"""Runs a scenario to its end, and checks that nothing is left."""

from collections import Counter

from deploy.simulator.calls import Calls
from deploy.simulator.client import Client
from deploy.simulator.cluster import Cluster
from deploy.simulator.incidents import Incidents
from deploy.simulator.result import Result
from deploy.simulator.scenario import Scenario
from deploy.simulator.world import ViolationError, World

# Far more events than a token or a step of prefill can need.
MAX_EVENTS_PER_STEP = 1000


def simulate(scenario: Scenario) -> Result:
    """Raises ViolationError, or whatever a policy raises."""
    world = World(scenario)
    clients = [Client(number, request) for number, request in enumerate(scenario.requests)]
    clock, cluster = world.clock, Cluster(world, clients)
    calls = Calls(world, cluster)
    incidents = Incidents(world, cluster, calls)
    for client in clients:
        clock.at(client.request.arrival_s, calls.arrive, client)
    for incident in scenario.faults.incidents:
        clock.at(incident.time_s, incidents.strike, incident)
    steps = sum(r.output_tokens + r.prompt_tokens // scenario.batch_tokens for r in scenario.requests)
    clock.budget = MAX_EVENTS_PER_STEP * (steps + 1)
    if not clock.run():
        raise ViolationError(f"livelock: the cluster is still busy after {clock.now_s:.1f} s")
    for router in cluster.routers:
        router.check_idle()
    for worker in cluster.workers.values():
        worker.check_idle()
    world.counts["stale checkpoints"] = sum(store.check_idle() for store in cluster.stores.values())
    pools = [worker.pool for worker in cluster.workers.values() if worker.role == "decode"]
    return Result(
        clients,
        +world.counts,
        longest_queue=max(router.longest_queue for router in cluster.routers),
        full_pool_s=sum(pool.block_seconds / pool.total_blocks for pool in pools) / scenario.decode.workers,
        loads=Counter({name: world.loads[name] for name in cluster.workers}),
    )

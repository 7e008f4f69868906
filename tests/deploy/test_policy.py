from dataclasses import replace

import pytest

from baton.config import Config
from baton.registry import Order
from deploy.errors import DeployError
from deploy.plan import Node, plan
from deploy.policy import CLOSE_S, SHORTAGE_S, STABLE_S, START_SILENCE_S, STORE_LINGER_S, Policy
from deploy.pulse import Pulse
from deploy.roster import Roster

REDIS = {"url": "redis://:sesame@127.0.0.1"}
OPEN = {"allow_anonymous": True}


def node(name, gpus=0):
    return Node(name, f"{name}.test", 8, gpus, gpus)


class World:
    """A serving cluster, whose members start when they are told to."""

    def __init__(self, *nodes, **settings):
        self.config, self.nodes, self.now_s = Config(**settings), list(nodes) or [node("a")], 0
        slots = plan(self.config, self.nodes)
        self.roster = Roster.of(self.config, on_gpus=bool(slots[0].gpus))
        self.policy = Policy(self.config, self.roster)
        self.policy.found(slots, self.nodes, (self.config.router.grpc_port, self.config.router.http_port))
        self.wait(0)
        self.start_all()
        self.roster.has_served = True

    def __getitem__(self, name):
        return self.roster.members[name]

    def wait(self, seconds):
        self.now_s += seconds
        self.policy.decide(self.nodes, self.now_s)

    def hear(self, name, state="ready", **fields):
        self.policy.heard(self[name], Pulse(state, 7, **fields), self.now_s)
        self.wait(0)

    def start_all(self):
        for member in self.roster.living():
            if member.state == "starting":
                self.hear(member.id, address="" if member.kind == "router" else f"{member.id}:1")

    def lose(self, *names):
        for name in names:
            self.policy.lost(self[name], self.now_s)
        self.wait(0)

    def order(self, running=(), **order):
        self.hear("router-0", orders=[Order(**order)], running=dict(running))

    def states(self, kind="decode"):
        return {entry.id: entry.state for entry in self.policy.membership.entries if entry.kind == kind}

    def overdue(self):
        return [member.id for member, _ in self.policy.overdue(self.now_s)]


def test_the_dead_are_listed_until_their_replacement_is_ready():
    world = World()
    world.lose("decode-0")
    assert world.states() == {"decode-0": "dead", "decode-1": "starting"}
    world.start_all()
    assert world.states() == {"decode-1": "ready"}


def test_replacements_back_off_until_one_lasts():
    world, waits = World(), []
    for number in range(8):
        world.lose(f"decode-{number}")
        lost_s = world.now_s
        while f"decode-{number + 1}" not in world.states():
            world.wait(1)
        waits.append(world.now_s - lost_s)
    assert waits == [0, 1, 2, 4, 8, 16, 30, 30] and len(world.states()) == 2
    world.start_all()
    world.wait(STABLE_S)
    world.lose("decode-8")
    assert world.states()["decode-9"] == "starting"


def test_workers_that_die_together_are_all_replaced_at_once():
    world = World(decode={"replicas": 8})
    world.lose(*world.states())
    assert list(world.states().values()).count("starting") == 8


def test_a_line_that_keeps_failing_tries_another_node():
    world = World(node("a", gpus=2), node("b", gpus=1))
    world.lose("decode-0")
    assert world["decode-1"].node == "a"
    world.lose("decode-1")
    world.wait(1)
    assert world["decode-2"].node == "b"


def test_silence_and_stalls_count_alike():
    world = World(health={"kill_s": 10})
    world.wait(11)
    world.hear("router-0")
    world.hear("prefill-0", stalled_s=9)
    world.hear("decode-0", stalled_s=11)
    assert world.overdue() == ["decode-0", "store-0"]


def test_a_slow_start_is_no_stall_but_a_start_that_ray_never_places_is_given_up():
    world = World(health={"kill_s": 10})
    world.lose("prefill-0", "decode-0")
    world.wait(START_SILENCE_S)
    assert not {"prefill-1", "decode-1"} & set(world.overdue())
    world.hear("prefill-1", "starting")
    world.wait(1)
    assert {"prefill-1", "decode-1"} & set(world.overdue()) == {"decode-1"}


def test_a_drain_has_an_end():
    world = World(decode={"replicas": 2})
    world.order(drain="decode-0")
    assert world.states() == {"decode-0": "draining", "decode-1": "ready", "decode-2": "starting"}
    world.wait(world.config.router.drain_s + CLOSE_S + 1)
    assert world.overdue() == ["decode-0"]
    world.lose("decode-0")
    assert world.states() == {"decode-1": "ready", "decode-2": "starting"}


def test_the_only_worker_serves_until_a_replacement_is_ready():
    world = World()
    world.order(drain="decode-0")
    for failing in ("decode-1", "decode-2"):
        world.lose(failing)
        assert world.states()["decode-0"] == "ready"
    world.wait(1)
    world.start_all()
    assert world.states() == {"decode-0": "draining", "decode-3": "ready"}


def test_without_a_spare_gpu_the_only_worker_goes_first():
    world = World(node("a", gpus=2))
    world.order(drain="decode-0")
    assert world.states() == {"decode-0": "draining"}
    world.lose("decode-0")
    assert world.states() == {"decode-1": "starting"}


def test_shrinking_takes_the_starting_and_then_the_least_loaded():
    world = World(decode={"replicas": 3})
    world.order(replicas={"decode": 4})
    world.order(replicas={"decode": 2}, running={"decode-0": 5, "decode-1": 1, "decode-2": 2})
    assert [name for name, state in world.states().items() if state == "ready"] == ["decode-0", "decode-2"]
    assert world.states()["decode-3"] == "draining"


def test_an_order_that_two_routers_report_is_obeyed_once():
    world, first = World(), Order(replicas={"decode": 3})
    world.hear("router-0", orders=[first, Order(replicas={"decode": 2})])
    world.hear("router-0", orders=[first])
    assert len(world.states()) == 2


def test_routers_learn_how_far_the_gpus_go():
    world = World(node("a", gpus=3), node("b", gpus=3), decode={"engine": {"tensor_parallel_size": 2}})
    assert world.policy.membership.max_replicas == {"prefill": 4, "decode": 2}


def test_a_shortage_is_reported_once_and_ends_when_a_node_comes():
    world = World(node("a", gpus=1), node("b", gpus=1))
    del world.nodes[1]
    world.lose("decode-0")
    for _ in range(3):
        world.wait(SHORTAGE_S)
    assert sum("decode pool has 0 of 1 workers" in note for note in world.policy.notes) == 1
    world.nodes.append(node("c", gpus=1))
    world.wait(0)
    assert world["decode-1"].node == "c"


def test_stores_back_each_other_up_in_a_ring():
    world = World(node("a"), node("b"), node("c"), decode={"replicas": 2})
    workers = world.roster.living("prefill", "decode")
    stores = [world.policy.brief(worker).stores for worker in workers]
    assert stores == [("store-0:1", "store-1:1"), ("store-1:1", "store-2:1"), ("store-2:1", "store-0:1")]
    world.lose("store-1")
    stores = [world.policy.brief(worker).stores for worker in workers]
    assert stores[:2] == [("store-0:1", "store-2:1"), (None, "store-2:1")]


def test_a_worker_waits_for_its_store_unless_that_keeps_failing():
    world = World()
    world.lose("store-0", "decode-0")
    assert not world.policy.brief(world["decode-1"]).may_serve
    world.lose("store-1")
    world.wait(1)
    assert world.policy.brief(world["decode-1"]).may_serve


def test_a_store_outstays_its_nodes_last_worker_for_a_while():
    world = World(node("a"), node("b"), node("c"), decode={"replicas": 2})
    world.order(replicas={"decode": 1})
    world.lose("decode-1")
    assert len(world.states("store")) == 3
    world.wait(STORE_LINGER_S)
    assert list(world.states("store")) == ["store-0", "store-1"]


def test_no_store_is_started_for_zero_bytes():
    world = World(store={"bytes": 0})
    assert not world.states("store") and world.policy.brief(world["decode-0"]).may_serve


@pytest.mark.parametrize(("host", "second"), [("127.0.0.1", "127.0.0.1"), ("0.0.0.0", "b.test")])
def test_routers_take_consecutive_ports_and_replacements_keep_them(host, second):
    world = World(node("a"), node("b"), router={"replicas": 2, "host": host}, access=OPEN)
    world.lose("router-1")
    assert (world["router-2"].address, world["router-2"].http_address) == (
        f"{second}:50052",
        f"{second}:8001",
    )


def test_a_router_leaves_a_draining_node_if_it_can_listen_elsewhere():
    world = World(node("a"), node("b"), router={"replicas": 2, "host": "0.0.0.0"}, access=OPEN)
    world.nodes[1] = replace(world.nodes[1], draining=True)
    world.wait(0)
    assert world.states("router") == {"router-0": "ready", "router-1": "draining"}
    world.lose("router-1")
    assert world["router-2"].address == "a.test:50052"


def test_a_successor_goes_on_with_the_ids_the_versions_and_the_scaled_sizes():
    world = World()
    world.order(replicas={"decode": 2})
    roster = Roster.model_validate_json(world.roster.model_dump_json())
    roster.adopt(changed := Config(prefill={"replicas": 2}, health={"kill_s": 9}))
    successor = Policy(changed, roster)
    successor.decide(world.nodes, 0)
    workers = {worker.id for worker in successor.membership.workers}
    assert workers == {"prefill-0", "prefill-1", "decode-0", "decode-1"}
    assert successor.membership.version > world.policy.membership.version


def test_a_file_that_differs_is_refused_by_field_and_no_secret_is_kept():
    roster = World(redis=REDIS).roster
    assert "sesame" not in roster.model_dump_json()
    with pytest.raises(DeployError, match=r"differs in decode\.engine\.seed, redis\.url\n"):
        roster.adopt(Config(decode={"engine": {"seed": 1}}, redis={"url": "redis://:barley@127.0.0.1"}))


def grouped(nodes=3, **more):
    decode = {"engine": {"data_parallel_size": 4}}
    return World(*(node(name, gpus=2) for name in "abcdefg"[:nodes]), decode=decode, **more)


def test_a_group_fails_and_restarts_as_one():
    world = grouped()
    world.lose("decode-2")
    assert list(world.states().values()) == ["dead"] * 4 + ["starting"] * 4
    world.hear("decode-4", "starting", rendezvous="a.test:1")
    new = world.roster.living("decode")
    assert [(m.group, m.rank, m.node) for m in new] == [("decode-4", *place) for place in enumerate("aabb")]
    assert {world.policy.brief(member).rendezvous for member in new} == {"a.test:1"}
    world.start_all()
    assert world.states() == {member.id: "ready" for member in new}


def test_a_group_drains_as_one_once_all_of_its_replacement_is_ready():
    world = grouped(nodes=5)
    assert world.policy.membership.max_replicas["decode"] == 2
    world.order(drain="decode-3")
    for name in ("decode-4", "decode-5", "decode-6"):
        world.hear(name)
    assert "draining" not in world.states().values()
    world.hear("decode-7")
    assert list(world.states().values()) == ["draining"] * 4 + ["ready"] * 4
    world.lose("decode-1")  # The others end by themselves.
    assert list(world.states().values()) == ["draining"] * 3 + ["ready"] * 4


def test_scaling_adds_and_removes_whole_groups():
    world = grouped(nodes=5)
    world.order(replicas={"decode": 2})
    world.start_all()
    world.order(replicas={"decode": 1}, running={"decode-1": 1, "decode-6": 2, "decode-7": 2})
    assert list(world.states().values()) == ["draining"] * 4 + ["ready"] * 4


def test_routers_keep_to_their_labels():
    doors = [replace(node(name), labels={"pool": "router"}) for name in "bc"]
    router = {"replicas": 2, "host": "0.0.0.0", "node_labels": {"pool": "router"}}
    world = World(node("a"), *doors, router=router, access=OPEN)
    assert [member.node for member in world.roster.living("router")] == ["b", "c"]
    world.nodes = world.nodes[:1]
    world.lose("router-0", "router-1")
    assert not world.roster.living("router")
    world.nodes.append(doors[1])
    world.wait(0)
    assert [member.node for member in world.roster.living("router")] == ["c", "c"]

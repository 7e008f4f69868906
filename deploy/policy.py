"""The supervisor's decisions: whom to start, drain and kill. No I/O and no clock.

The policy only edits the roster. The supervisor then makes Ray match it: a living member gets a
process, and any other process is killed. Pools are tended by groups, each known by its rank 0.

    starting ──► ready ──► draining ──► (removed)
        └──────────┴──► dead ──► (removed once its replacement is ready, or dead too)
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from baton.config import WILDCARDS, Config, Role
from baton.registry import Entry, Kind, Ledger, Membership, Order, State
from deploy import plan
from deploy.plan import Node, Slot
from deploy.pulse import Brief, Pulse
from deploy.roster import Member, Roster, Seat

MAX_BACKOFF_S = 30
# A member that has served for this long clears its line's failures.
STABLE_S = 60
# The least patience with a starting member, which Ray may be slow to place and an import may keep silent.
START_SILENCE_S = 120
# From the end of a drain to the kill.
CLOSE_S = 15
# A store outstays its node's last worker, for the checkpoints in it.
STORE_LINGER_S = 30
# Ray takes a moment to show a dead worker's GPUs as free.
SHORTAGE_S = 5
_REMEMBERED_ORDERS = 256


def backoff_s(failures: int) -> float:
    return 0 if failures <= 1 else min(2 ** min(failures - 2, 16), MAX_BACKOFF_S)


class Policy:
    """`nodes` are always the living ones, the supervisor's own first. Time starts at 0."""

    def __init__(self, config: Config, roster: Roster) -> None:
        self.roster = roster
        self.membership = Membership()
        # For the operator. The caller empties it.
        self.notes: list[str] = []
        self._config = config
        self._nodes: dict[str, Node] = {}
        self._now_s = 0.0
        self._running: dict[str, int] = {}
        self._ledgers: dict[int, Ledger] = {}
        self._store_needed_s: dict[str, float] = {}
        self._short_since_s: dict[Role, float] = {}
        self._stores: dict[str, Member] = {}
        self._backups: dict[str, str] = {}

    def found(self, slots: Sequence[Slot], nodes: Sequence[Node], ports: tuple[int, int]) -> None:
        """Fills a new roster. `ports` are the first router's. Routers that bind every address spread out."""
        router = self._config.router
        hosts = plan.eligible(router, nodes) if router.host in WILDCARDS else nodes[:1]
        for index in range(router.replicas):
            grpc_port, http_port = (
                port + index if port and not router.share_ports else port for port in ports
            )
            self.roster.seats.append(Seat(node=hosts[index % len(hosts)].id, ports=(grpc_port, http_port)))
        for slot in slots:
            self.roster.add_group(slot.role, [node.id for node in slot.nodes], gpus=slot.gpus)

    # Events.

    def heard(self, member: Member, pulse: Pulse, now_s: float) -> None:
        member.pid, member.progress_s = pulse.pid, now_s - pulse.stalled_s
        member.rendezvous = pulse.rendezvous
        if member.phase != (phase := pulse.phase):
            member.phase = phase
            if phase and not member.rank:
                self.notes.append(f"{member.id} is {phase}")
        if pulse.ports:
            self.roster.seats[member.seat].ports = pulse.ports
            self._name_ports(member)
        else:
            member.address = pulse.address or member.address
        if (member.state, pulse.state) == ("starting", "ready"):
            self._enter(member, "ready", now_s)
            self.roster.members.pop(member.replaces or "", None)
            self.notes.append(f"{member.id} has started")
        elif pulse.state == "draining" and member.state != "draining":
            self._retire(member, "it was sent SIGTERM", now_s)
        self._running.update(pulse.running)
        if pulse.ledger:
            self._ledgers[member.seat] = pulse.ledger
        for order in pulse.orders:
            self._obey(order)

    def lost(self, member: Member, now_s: float) -> None:
        """Its process has ended, or is to be killed. Unless it was draining, so is its whole group."""
        if member.state == "draining":
            self._release(member)
            del self.roster.members[member.id]
            return
        stable = member.state == "ready" and now_s - member.since_s >= STABLE_S
        failures = 1 if stable else member.failures + 1
        if member.group:
            self.notes.append(f"stopping the other ranks of {member.group}'s group")
        for rank in self.roster.group_of(member):
            self._release(rank)
            rank.failures = failures
            self._enter(rank, "dead", now_s)

    # Decisions.

    def overdue(self, now_s: float) -> list[tuple[Member, str]]:
        """The members to give up, each with the reason."""
        found = []
        for member in self.roster.living():
            limit_s = max(self._config.health.kill_s, START_SILENCE_S if member.state == "starting" else 0)
            if member.state == "draining" and now_s - member.since_s > self.roster.drain_s + CLOSE_S:
                found.append((member, "it has outlasted its drain"))
            elif now_s - member.progress_s > limit_s:
                unplaced = f"Ray has not placed it in {limit_s:g} s; another job may have taken the GPUs"
                found.append(
                    (member, f"it has made no progress for {limit_s:g} s" if member.pid else unplaced)
                )
        return found

    def decide(self, nodes: Sequence[Node], now_s: float) -> None:
        self._nodes, self._now_s = {node.id: node for node in nodes}, now_s
        self._tend_routers()
        for role in self._config.pools:
            self._tend_pool(role)
        self._tend_stores()
        self._publish()

    def brief(self, member: Member) -> Brief:
        leave = member.state == "draining"
        if member.kind == "router":
            may_serve = self.roster.has_served or all(w.state == "ready" for w in self.membership.workers)
            inherits = member.state == "starting"
            ledgers = [ledger for seat, ledger in self._ledgers.items() if seat != member.seat or inherits]
            return Brief(may_serve, leave, membership=self.membership, ledgers=ledgers)
        store = self._stores.get(member.node)
        # A store that keeps failing must not keep a worker from serving.
        awaited = store is not None and store.state == "starting" and store.failures <= 1
        local = store.address if store and store.state == "ready" else None
        leader = self.roster.members.get(member.group, member)
        return Brief(not awaited, leave, (local, self._backups.get(member.node)), leader.rendezvous)

    def _obey(self, order: Order) -> None:
        if order.id in self.roster.obeyed:
            return
        self.roster.obeyed = [*self.roster.obeyed, order.id][-_REMEMBERED_ORDERS:]
        for role, replicas in order.replicas.items():
            self.roster.replicas[role] = replicas
            self.notes.append(f"scaling the {role} pool to {replicas}")
        if worker := self.roster.members.get(order.drain or ""):
            self.roster.members.get(worker.group, worker).leaving = True

    def _tend_pool(self, role: Role) -> None:
        for worker in self.roster.living(role):
            if worker.state != "draining" and self._is_draining(worker.node):
                self._retire(worker, "its node is draining", self._now_s)
        staying = [worker for worker in self._active(role) if not worker.leaving]
        missing = self.roster.replicas[role] - len(staying)
        staying.reverse()  # Of equally loaded workers the newest goes, whose cache is the coldest.
        for worker in sorted(staying, key=self._use)[:-missing] if missing < 0 else ():
            self._retire(worker, "its pool has shrunk", self._now_s)
        has_room = self._fill_pool(role, max(missing, 0))
        covered = any(not worker.leaving and self._use(worker)[0] for worker in self._active(role))
        awaited = has_room or any(not worker.leaving for worker in self._active(role))
        for worker in self._active(role):
            if worker.leaving and (covered or not awaited or worker.state == "starting"):
                self._retire(worker, "as asked", self._now_s)

    def _use(self, worker: Member) -> tuple[bool, int]:
        """Whether its group serves, and how many requests."""
        group = self.roster.group_of(worker)
        return all(m.state == "ready" for m in group), sum(self._running.get(m.id, 0) for m in group)

    def _fill_pool(self, role: Role, missing: int) -> bool:
        """Starts the workers that are due. False if there is no room for one of them."""
        vacancies: list[Member | None] = [*self._vacancies(role)]
        for dead in filter(None, vacancies[missing:]):
            for rank in self.roster.group_of(dead):
                del self.roster.members[rank.id]
        gpus = self._config.pools[role].gpus if self.roster.on_gpus else 0
        for vacancy in filter(self._is_due, (vacancies + [None] * missing)[:missing]):
            ranks = self.roster.group_of(vacancy) if vacancy else []
            if not (nodes := self._place(role, ranks)):
                self._note_shortage(role)
                return False
            group = self.roster.add_group(role, [node.id for node in nodes], gpus=gpus)
            for member, predecessor in zip_longest(group, ranks):
                self._succeed(member, predecessor)
        self._short_since_s.pop(role, None)
        return True

    def _place(self, role: Role, dead: Sequence[Member]) -> list[Node]:
        pool, nodes = self._config.pools[role], self._hosts(role)
        doubted = {member.node for member in dead if member.failures > 1}  # A node may be at fault.
        if self.roster.on_gpus:
            return plan.with_room(pool, sorted(nodes, key=lambda node: node.id in doubted), self._room(role))
        nodes = [node for node in nodes if node.id not in doubted] or nodes
        return nodes and plan.least_busy(pool, nodes, self.roster.ranks_by_node(self._config))

    def _hosts(self, role: Role) -> list[Node]:
        return plan.eligible(self._config.pools[role], [n for n in self._nodes.values() if not n.draining])

    def _room(self, role: Role) -> Counter[str]:
        """How many more workers fit each node. Ray may not yet count those that have just been started."""
        ours = defaultdict[str, float](float)
        for member in self.roster.living():
            ours[member.node] += member.gpus
        free = {n.id: min(n.free_gpus, n.gpus - ours[n.id]) for n in self._hosts(role)}
        return Counter({node: plan.fitting(self._config.pools[role], gpus) for node, gpus in free.items()})

    def _note_shortage(self, role: Role) -> None:
        if any(worker.state == "draining" for worker in self.roster.living(role)):
            return
        if self._now_s - self._short_since_s.setdefault(role, self._now_s) >= SHORTAGE_S:
            self._short_since_s[role] = float("inf")  # Said once.
            size = f"{len(self._active(role))} of {self.roster.replicas[role]}"
            self.notes.append(f"the {role} pool has {size} workers, and no node has room for another")

    def _tend_routers(self) -> None:
        own = next(iter(self._nodes))
        router_config = self._config.router
        hosts = [n.id for n in plan.eligible(router_config, list(self._nodes.values())) if not n.draining]
        if router_config.host not in WILDCARDS or not (hosts or router_config.node_labels):
            hosts = [own]
        seated = {router.seat: router for router in self.roster.living("router")}
        vacancies = {router.seat: router for router in self._vacancies("router")}
        for index, seat in enumerate(self.roster.seats):
            must_move = seat.node not in hosts and (
                seat.node not in self._nodes or self._is_draining(seat.node)
            )
            if router := seated.get(index):
                if must_move and self._is_draining(router.node) and router.state != "draining":
                    self._retire(router, "its node is draining", self._now_s)
            elif self._is_due(vacancy := vacancies.get(index)) and (hosts or not must_move):
                if must_move:
                    seat.node = min(hosts, key=[other.node for other in self.roster.seats].count)
                self._name_ports(self._start("router", seat.node, vacancy, seat=index))

    def _tend_stores(self) -> None:
        needed = {worker.node for worker in self.roster.living("prefill", "decode")}
        needed = needed & set(self._nodes) if self._config.store.bytes else set()
        self._store_needed_s.update(dict.fromkeys(needed, self._now_s))
        for store in [member for member in self.roster.members.values() if member.kind == "store"]:
            lingers = self._now_s - self._store_needed_s.get(store.node, 0) < STORE_LINGER_S
            if store.node not in needed and (
                store.state == "dead" or self._is_draining(store.node) or not lingers
            ):
                del self.roster.members[store.id]
        vacancies = {store.node: store for store in self._vacancies("store")}
        for node in sorted(needed - {store.node for store in self.roster.living("store")}):
            if self._is_due(vacancies.get(node)) and not self._is_draining(node):
                self._start("store", node, vacancies.get(node))
        self._stores = {store.node: store for store in self.roster.living("store")}
        # In a ring, each store takes the copies of about one other node.
        ring = sorted(
            n for n, store in self._stores.items() if store.state == "ready" and not self._is_draining(n)
        )
        self._backups = {}
        for node in needed:
            if others := [other for other in ring if other != node]:
                backup = next((other for other in others if other > node), others[0])
                self._backups[node] = self._stores[backup].address

    def _publish(self) -> None:
        fields = set(Entry.model_fields)
        entries = [Entry(**member.model_dump(include=fields)) for member in self.roster.members.values()]
        membership = Membership(version=self.roster.version, entries=entries, obeyed=self.roster.obeyed)
        if self.roster.on_gpus:
            for role, pool in self._config.pools.items():
                each = plan.ranks_per_node(pool, self._hosts(role))
                room = sum(count - count % each for count in self._room(role).values())
                membership.max_replicas[role] = (len(self.roster.living(role)) + room) // pool.group_size
        if membership != self.membership:
            membership.version = self.roster.version = self.roster.version + 1
            self.membership = membership

    # Steps that all kinds share.

    def _active(self, kind: Kind) -> list[Member]:
        return [
            member for member in self.roster.living(kind) if member.state != "draining" and not member.rank
        ]

    def _vacancies(self, kind: Kind) -> list[Member]:
        members = self.roster.members.values()
        replaced = {member.replaces for member in members}
        dead = [m for m in members if m.kind == kind and m.state == "dead" and not m.rank]
        return [member for member in dead if member.id not in replaced]

    def _is_due(self, vacancy: Member | None) -> bool:
        return not vacancy or self._now_s - vacancy.since_s >= backoff_s(vacancy.failures)

    def _is_draining(self, node: str) -> bool:
        return node in self._nodes and self._nodes[node].draining

    def _start(self, kind: Kind, node: str, vacancy: Member | None, **fields: Any) -> Member:
        return self._succeed(self.roster.add(kind, node, **fields), vacancy)

    def _succeed(self, member: Member, vacancy: Member | None) -> Member:
        member.since_s = member.progress_s = self._now_s
        if vacancy:
            member.replaces, member.failures = vacancy.id, vacancy.failures
        if self.roster.has_served:
            self.notes.append(f"starting {member.id}" + (f" in place of {vacancy.id}" if vacancy else ""))
        return member

    def _retire(self, member: Member, reason: str, now_s: float) -> None:
        for rank in self.roster.group_of(member):
            self.notes.append(f"draining {rank.id}: {reason}")
            self._enter(rank, "draining", now_s)

    def _release(self, member: Member) -> None:
        self.roster.members.pop(member.replaces or "", None)
        self._running.pop(member.id, None)

    def _enter(self, member: Member, state: State, now_s: float) -> None:
        member.state, member.since_s = state, now_s

    def _name_ports(self, router: Member) -> None:
        host, ports = self._config.router.host, self.roster.seats[router.seat].ports
        if host in WILDCARDS and router.node in self._nodes:
            host = self._nodes[router.node].address
        if all(ports):
            host = f"[{host}]" if ":" in host else host
            router.address, router.http_address = (f"{host}:{port}" for port in ports)

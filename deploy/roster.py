"""All that one supervisor leaves to the next. No I/O."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, Self

from pydantic import BaseModel, Field

from baton.config import Config, Role
from baton.registry import Entry, Kind
from deploy.errors import DeployError

# Only the supervisor reads these, so they can change under running processes.
ADOPTABLE = ("prefill.replicas", "decode.replicas", "health.kill_s")


class Member(Entry):
    node: str
    gpus: float = 0
    # A router's place in `Roster.seats`.
    seat: int = 0
    # Where the ranks of the group that it leads meet.
    rendezvous: str = ""
    # What it is doing while it starts.
    phase: str = ""
    # The dead member that is listed until this one is ready.
    replaces: str | None = None
    # How many in its line of replacements have died young, one after the other.
    failures: int = 0
    # Asked to drain, and serving until its pool can do without it.
    leaving: bool = False
    # On the present supervisor's clock: when it entered its state, and when it last made progress.
    since_s: float = Field(default=0, exclude=True)
    progress_s: float = Field(default=0, exclude=True)

    @property
    def title(self) -> str:
        return f"{self.id} (rank {self.rank} of its group)" if self.group else self.id


class Seat(BaseModel):
    """Where clients find a router and each of its replacements."""

    node: str
    ports: tuple[int, int]


class Roster(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    # Signs resume tokens and the registry's entries, and yields the secret of the internal ports.
    key: str = Field(default_factory=lambda: secrets.token_hex(32), repr=False)
    # A digest of each setting, since some are secrets.
    settings: dict[str, str]
    on_gpus: bool
    drain_s: float
    replicas: dict[Role, int]
    # The folder of a private Ray cluster, which is to end with this one.
    private_folder: str | None = None
    has_served: bool = False
    version: int = 0
    seats: list[Seat] = []
    members: dict[str, Member] = {}
    started: Counter[str] = Counter()
    obeyed: list[str] = []

    @classmethod
    def of(cls, config: Config, on_gpus: bool) -> Self:
        replicas = {role: pool.replicas for role, pool in config.pools.items()}
        return cls(
            settings=_digests(config), on_gpus=on_gpus, drain_s=config.router.drain_s, replicas=replicas
        )

    def adopt(self, config: Config) -> None:
        """Takes over what has changed in the file, or raises. A size from `baton scale` stands otherwise."""
        settings = _digests(config)
        changed = {
            name for name in {*settings, *self.settings} if settings.get(name) != self.settings.get(name)
        }
        if fixed := sorted(changed.difference(ADOPTABLE)):
            address = next(
                (router.address for router in self.living("router") if router.address), "HOST:PORT"
            )
            raise DeployError(
                f"this file's cluster still runs, and differs in {', '.join(fixed)}\n"
                f"Undo the change to adopt it, or stop it with `baton down --address {address}`."
            )
        for role, pool in config.pools.items():
            if f"{role}.replicas" in changed:
                self.replicas[role] = pool.replicas
        self.settings = settings

    def add(self, kind: Kind, node: str, **fields: Any) -> Member:
        """A new member, under an id that this cluster has never used."""
        member = Member(id=f"{kind}-{self.started[kind]}", kind=kind, node=node, **fields)
        self.started[kind] += 1
        self.members[member.id] = member
        return member

    def add_group(self, role: Role, nodes: Sequence[str], **fields: Any) -> list[Member]:
        """A worker on each of these nodes."""
        group = f"{role}-{self.started[role]}" if len(nodes) > 1 else ""
        return [self.add(role, node, group=group, rank=rank, **fields) for rank, node in enumerate(nodes)]

    def group_of(self, member: Member) -> list[Member]:
        """By rank, those that start, drain and fail with it, itself included."""
        return [m for m in self.members.values() if m.group == member.group] if member.group else [member]

    def living(self, *kinds: Kind) -> list[Member]:
        """Of these kinds, or of all."""
        return [m for m in self.members.values() if m.state != "dead" and (m.kind in kinds or not kinds)]

    def ranks_by_node(self, config: Config) -> Counter[str]:
        ranks = Counter[str]()
        for role, pool in config.pools.items():
            for worker in self.living(role):
                ranks[worker.node] += pool.ranks
        return ranks


def _digests(config: Config) -> dict[str, str]:
    settings = dict(_flattened(config.model_dump(exclude={"redis"})))
    settings["redis.url"] = config.redis and config.redis.url.get_secret_value()
    settings["Baton's version"] = version("baton")
    return {
        name: hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
        for name, value in settings.items()
    }


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value

"""What the scenarios need from a serving system."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from measures import Figures, Trace
from profiles import Profile
from workloads import Workloads

MB_MOVED = "moved, MB"
RETRACTIONS = "retractions or preemptions"
RECOMPUTED = "recomputed tokens"
CACHED = "prompt tokens not computed"
FAILED_MOVES = "damaged or failed moves"


@dataclass(frozen=True)
class Rig:
    """What the systems of one run have in common."""

    profile: Profile
    model: str
    scratch: Path
    http: aiohttp.ClientSession


class System(ABC):
    def __init__(self, name: str, rig: Rig) -> None:
        self.name = name
        self.rig = rig

    @abstractmethod
    async def start(self) -> None:
        """Starts the engines side by side, and returns when they serve."""

    @abstractmethod
    async def stop(self) -> None:
        """Can be called at any time, and more than once."""

    @abstractmethod
    def check(self) -> None:
        """Raises if one of its processes has exited."""

    @abstractmethod
    def logs(self) -> list[Path]: ...

    @abstractmethod
    async def generate(self, trace: Trace) -> None:
        """Sends the trace's request, greedy and ignoring the end-of-sequence token, and fills the trace."""

    @abstractmethod
    async def counters(self) -> Counter[str]: ...

    @abstractmethod
    def costs(self, growth: Counter[str], traces: Sequence[Trace]) -> Figures:
        """Turns the growth of its counters during `traces` into the figures named above."""

    async def warm_up_extras(self, workloads: Workloads) -> None:  # noqa: B027
        """Runs the shapes that only this system computes."""


async def read_counters(http: aiohttp.ClientSession, address: str, names: Sequence[str]) -> Counter[str]:
    """The named samples of a Prometheus page, each summed over its labels."""
    async with http.get(f"http://{address}/metrics", raise_for_status=True) as response:
        lines = (await response.text()).splitlines()
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families("\n".join(x for x in lines if x.startswith(tuple(names)))):
        for sample in family.samples:
            totals[sample.name] += round(sample.value)
    return totals

"""What all parts of one simulation share."""

import hashlib
import math
import random
from collections import Counter

from deploy.simulator.clock import Clock
from deploy.simulator.scenario import Scenario
from prefill.policy import last_boundary

VOCABULARY = 1_000_003


class ViolationError(Exception):
    """The cluster broke one of its promises."""


def next_token(request: int, position: int, previous: int) -> int:
    """The model: a token that was lost, repeated or given to another request changes all after it."""
    return (previous * 48_271 + position * 7_919 + request) % VOCABULARY


def continuation(request: int, position: int, previous: int, count: int) -> list[int]:
    return [previous := next_token(request, position + index, previous) for index in range(count)]


class World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.clock = Clock()
        self.random = random.Random(scenario.seed)
        self.counts = Counter[str]()
        self.stepping_engines = 0
        self.last_step_s = 0.0
        # Until when some worker is hung or frozen.
        self.stopped_until_s = -math.inf
        # By worker, the tokens that it has computed.
        self.loads = Counter[str]()
        self._names: dict[int, list[bytes]] = {}

    def names(self, number: int, position: int) -> list[bytes]:
        """Of a request's body blocks that are full at this position."""
        request, size = self.scenario.requests[number], self.scenario.layout.block_tokens
        names, ids = self._names.setdefault(number, []), request.block_ids or ()
        for index in range(len(names), position // size):
            is_common = (index + 1) * size <= min(request.shared_tokens, request.prompt_tokens)
            name = ("traced", ids[index]) if index < len(ids) else -1 if is_common else number
            names.append(hashlib.sha1(repr((name, index)).encode()).digest())
        return names[: position // size]

    def prompt_names(self, number: int) -> list[bytes]:
        """Of the blocks that its prefill could skip."""
        request = self.scenario.requests[number]
        names = self.names(number, last_boundary(request.prompt_tokens, self.scenario.layout.block_tokens))
        return names if request.block_ids is None else names[: len(request.block_ids)]

    def happens(self, chance: float, name: str) -> bool:
        if not chance or self.random.random() >= chance:
            return False
        self.counts[name] += 1
        return True

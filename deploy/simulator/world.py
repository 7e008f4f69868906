"""What all parts of one simulation share."""

import math
import random
from collections import Counter

from deploy.simulator.clock import Clock
from deploy.simulator.scenario import Scenario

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

    def happens(self, chance: float, name: str) -> bool:
        if not chance or self.random.random() >= chance:
            return False
        self.counts[name] += 1
        return True

"""Seeded requests. One seed always gives the same ones, and two seeds give prompts with no common prefix."""

import math
import random
from dataclasses import dataclass

from profiles import BLOCK_TOKENS, Profile

_FIRST_PLAIN_TOKEN = 16
_MAX_TOKENS_MARGIN = 8
_BATCH_PROMPT, _CHECKPOINT_OUTPUT = 125, 240


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int  # the client closes the stream here, if that is before `max_tokens`
    max_tokens: int


class Workloads:
    def __init__(self, profile: Profile, seed: str) -> None:
        self.profile = profile
        self._random = random.Random(seed)

    def request(self, prompt_tokens: int, output_tokens: int, max_tokens: int | None = None) -> Request:
        prompt = self._random.choices(range(_FIRST_PLAIN_TOKEN, self.profile.vocabulary), k=prompt_tokens)
        return Request(prompt, output_tokens, max_tokens or output_tokens)

    def overload(self) -> list[Request]:
        count, prompt_tokens, output_tokens = self.profile.overload
        return [self.request(prompt_tokens, output_tokens) for _ in range(count)]

    def mixed(self) -> list[Request]:
        """Log-uniform output lengths under one high `max_tokens`, adding up to twice the decode pool."""
        prompt_tokens, shortest, longest = self.profile.mixed
        max_tokens = min(longest * _MAX_TOKENS_MARGIN, self.profile.engine["max_model_len"] - prompt_tokens)
        requests, demand = [], 0
        while demand < 2 * self.profile.decode_pool:
            output_tokens = round(math.exp(self._random.uniform(math.log(shortest), math.log(longest))))
            requests.append(self.request(prompt_tokens, output_tokens, max_tokens))
            demand += self.profile.decode_bytes(prompt_tokens + output_tokens)
        return requests

    def failover(self) -> list[Request]:
        """They run until the client closes them."""
        count, prompt_tokens = self.profile.failover
        output_tokens = self.profile.engine["max_model_len"] - prompt_tokens
        return [self.request(prompt_tokens, output_tokens) for _ in range(count)]

    def after(self, prefix: list[int], prompt_tokens: int, output_tokens: int) -> Request:
        """`prompt_tokens` are added to the prefix."""
        return Request(prefix + self.request(prompt_tokens, 1).prompt, output_tokens, output_tokens)

    def batch(self, count: int) -> list[Request]:
        """Short prompts whose answers are long enough to overlap."""
        return [self.request(_BATCH_PROMPT, 2 * self.profile.warm_batch[1]) for _ in range(count)]

    def before_a_checkpoint(self, least_tokens: int, most_tokens: int) -> list[Request]:
        """A full batch with full windows, whose prompts end this far before the end of their second block."""
        count = max(self.profile.batches)
        distances = (least_tokens + (most_tokens - least_tokens) * number // count for number in range(count))
        return [self.request(2 * BLOCK_TOKENS - distance, _CHECKPOINT_OUTPUT) for distance in distances]

    def batch_sweep(self) -> list[Request]:
        """Short prompts that decode together and end one by one, so that the batch passes every size."""
        count, output_tokens = self.profile.warm_batch
        prompt_tokens = min(*self.profile.latency_prompts, self.profile.mixed[0])
        return [self.request(prompt_tokens, output_tokens + i) for i in range(count)]

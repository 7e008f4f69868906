"""What a simulation's clients saw, and the figures made from that."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from deploy.simulator.client import Client, Outcome


@dataclass(frozen=True)
class Result:
    clients: list[Client]
    counts: Counter[str]
    longest_queue: int
    # How long all decoders' pools would have to be full for as much use.
    full_pool_s: float
    # By worker, the tokens that it computed.
    loads: Counter[str]

    @property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(client.outcome for client in self.clients)

    @property
    def duration_s(self) -> float:
        """From the first arrival to the last token."""
        first_s = min(client.request.arrival_s for client in self.clients)
        return max(0, max(client.last_token_s for client in self.clients) - first_s)

    @property
    def tokens_per_s(self) -> float:
        return self._per_s(sum(client.tokens for client in self.clients))

    @property
    def pool_use(self) -> float:
        return self._per_s(self.full_pool_s)

    @property
    def worst_gap_s(self) -> float:
        return max(client.worst_gap_s for client in self.clients)

    @property
    def reuse(self) -> float:
        prompts = sum(client.request.prompt_tokens for client in self.clients if client.tokens)
        return self.counts["cached tokens"] / (prompts or 1)

    def skew(self, role: str) -> float:
        loads = [tokens for worker, tokens in self.loads.items() if worker.startswith(role)]
        return max(loads) * len(loads) / sum(loads) if any(loads) else 1

    def wait_s(self, percent: float) -> float:
        """For the first token."""
        return percentile([client.wait_s for client in self.clients if client.tokens], percent)

    def completion_s(self, percent: float) -> float:
        finished = (client for client in self.clients if client.outcome is Outcome.FINISHED)
        return percentile([client.last_token_s - client.request.arrival_s for client in finished], percent)

    def figures(self) -> dict[str, str]:
        outcomes = self.outcomes
        return {
            "requests": f"{len(self.clients):,}",
            "finished": f"{outcomes[Outcome.FINISHED]:,}",
            "refused by a full queue": f"{outcomes[Outcome.REFUSED]:,}",
            "too long for the pools": f"{outcomes[Outcome.TOO_LONG]:,}",
            "duration": f"{self.duration_s:,.1f} s",
            "output tokens/s": f"{self.tokens_per_s:,.0f}",
            "first token, p50 / p99": f"{self.wait_s(50):,.2f} / {self.wait_s(99):,.2f} s",
            "completion, p50 / p90": f"{self.completion_s(50):,.2f} / {self.completion_s(90):,.2f} s",
            "worst stall": f"{self.worst_gap_s:,.3f} s",
            "retractions": f"{self.counts['retractions']:,}",
            "recomputed tokens": f"{self.counts['recomputed tokens']:,}",
            "prompt tokens reused": f"{self.reuse:.1%}",
            "busiest worker over the mean, P / D": " / ".join(
                f"{self.skew(role):.2f}" for role in ("prefill", "decode")
            ),
            "longest queue": f"{self.longest_queue:,}",
            "decode pool use": f"{self.pool_use:.1%}",
        }

    def _per_s(self, total: float) -> float:
        return total / self.duration_s if self.duration_s else 0


def percentile(values: list[float], percent: float) -> float:
    """By nearest rank. 0 if there are none."""
    return float(np.percentile(values, percent, method="inverted_cdf")) if values else 0

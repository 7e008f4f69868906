"""How long things take, and how a cache lies in a pool."""

from dataclasses import dataclass

from kvtransfer.layout import Group, Layout

V4_FLASH = Layout(
    row_bytes=1_002_240,
    groups=(
        Group(64, 127, 823_680),
        Group(64, 127, 786_240),
        Group(256, 0, 1_002_240),
        Group(4, 7, 870_912, 4),
        Group(8, 127, 656_640, 128),
    ),
)


@dataclass(frozen=True)
class Step:
    """A step's seconds. A pair is a token that is computed and one token before it."""

    base_s: float
    token_s: float
    pair_s: float
    floor_s: float = 0

    def seconds(self, tokens: int, pairs: float) -> float:
        return max(self.floor_s, self.base_s + self.token_s * tokens + self.pair_s * pairs)


@dataclass(frozen=True)
class Costs:
    prefill: Step
    decode: Step
    # What any move of a snapshot takes, whatever its size.
    move_s: float
    # What a hand-off adds for each token of the prompt, after the prefill has ended.
    hand_off_token_s: float
    store_bytes_per_s: float
    message_s: float

    def read_s(self, tokens: int) -> float:
        """For a snapshot from another worker or node."""
        return self.move_s + self.hand_off_token_s * tokens


# V4-Flash's 43 layers with 32 experts on one H200. docs/simulator.md lists the measurements.
H200 = Costs(
    prefill=Step(base_s=0, token_s=47.73e-6, pair_s=161.5e-12, floor_s=0.181),
    decode=Step(base_s=8.13e-3, token_s=0.21e-3, pair_s=7e-9),
    move_s=7.3e-3,
    hand_off_token_s=0.18e-6,
    store_bytes_per_s=47e9,
    message_s=0.2e-3,
)

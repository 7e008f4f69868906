"""How a request's cache lies in a pool: one row of equal size for each block of any group."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Span(NamedTuple):
    """A run of bytes to copy, by its offsets in two regions."""

    source: int
    destination: int
    length: int

    @property
    def read(self) -> slice:
        return slice(self.source, self.source + self.length)

    @property
    def written(self) -> slice:
        return slice(self.destination, self.destination + self.length)


@dataclass(frozen=True)
class Group:
    """Layers whose pages share a block table."""

    block_tokens: int
    # How many tokens before the next one it reads. 0 for the body, which keeps them all.
    reach_tokens: int
    # The leading part of a row that holds its pages.
    width_bytes: int
    # Only the last of every so many tokens reads it. A compressor's state waits for a whole group.
    stride_tokens: int = 1

    def live(self, position: int) -> range:
        """Indexes of the blocks that a token at `position` or later will read. A snapshot has only these."""
        return self._within_reach(position + -(position + 1) % self.stride_tokens, position)

    def held(self, position: int) -> range:
        """Those that vLLM keeps, which knows of no stride."""
        return self._within_reach(position, position)

    def _within_reach(self, reader: int, position: int) -> range:
        first = max(0, reader - self.reach_tokens) if self.reach_tokens else 0
        return range(first // self.block_tokens, blocks_for(position, self.block_tokens))


@dataclass(frozen=True)
class Footprint:
    """The most blocks that one request holds. Workers and routers count with this alone."""

    block_tokens: int
    window_blocks: int

    def blocks(self, tokens: int) -> int:
        return blocks_for(tokens, self.block_tokens) + self.window_blocks


@dataclass(frozen=True)
class Layout:
    row_bytes: int
    groups: tuple[Group, ...]

    @cached_property
    def body_group(self) -> int:
        return [group.reach_tokens for group in self.groups].index(0)

    @property
    def block_tokens(self) -> int:
        return self.groups[self.body_group].block_tokens

    @property
    def windows(self) -> list[Group]:
        return [group for group in self.groups if group.reach_tokens]

    @property
    def names(self) -> list[str]:
        """For people: each group's number, and how many tokens it keeps."""
        return [
            f"{number}-window-{group.reach_tokens + 1}" if group.reach_tokens else f"{number}-body"
            for number, group in enumerate(self.groups)
        ]

    def scratch_blocks(self, tokens_in_flight: int) -> int:
        """The window blocks that a prefill holds for the tokens of steps that have not ended."""
        return sum(blocks_for(tokens_in_flight, group.block_tokens) for group in self.windows)

    def footprint(self, steps_in_flight: int, draft_tokens: int = 0) -> Footprint:
        """Each step holds blocks for a token and its drafts, and the last for the next drafts too."""
        unsettled_tokens = steps_in_flight * (1 + draft_tokens) + draft_tokens
        windows = sum(
            blocks_for(group.reach_tokens + unsettled_tokens - 1, group.block_tokens) + 1
            for group in self.windows
        )
        return Footprint(self.block_tokens, windows + bool(draft_tokens))  # Drafts can pass the last token.

    def spans(self, copies: Iterable[tuple[int, int, int]]) -> list[Span]:
        """Turn (source row, destination row, group) into as few runs of bytes as possible."""
        spans: list[Span] = []
        for source_row, row, group in sorted(copies):
            span = Span(source_row * self.row_bytes, row * self.row_bytes, self.groups[group].width_bytes)
            if spans and (spans[-1].read.stop, spans[-1].written.stop) == (span.source, span.destination):
                spans[-1] = spans[-1]._replace(length=spans[-1].length + span.length)
            else:
                spans.append(span)
        return spans


def blocks_for(tokens: int, block_tokens: int) -> int:
    return -(-tokens // block_tokens)

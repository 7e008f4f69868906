"""What a router knows of prefixes, in bounded memory. All of it is a hint. No I/O, no clock."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvtransfer.names import NAME_BYTES, prefixes_in

MAX_PREFIXES = 500_000
SEEN_SLOTS = 1 << 22


class PrefixIndex:
    """Which places hold which prefixes, by their own word. Past the bound, the oldest are forgotten."""

    def __init__(self, max_prefixes: int = MAX_PREFIXES) -> None:
        self._places = OrderedDict[bytes, list[str]]()
        self._names: dict[str, set[bytes]] = {}
        self._spare = max_prefixes

    def __len__(self) -> int:
        return sum(map(len, self._names.values()))

    def update(self, place: str, kept: Iterable[bytes], dropped: Iterable[bytes] = ()) -> None:
        names = self._names.setdefault(place, set())
        for name in names.intersection(dropped):
            self._remove(name, place)
        for name in kept:
            if name not in names:
                names.add(name)
                self._places.setdefault(name, []).append(place)
                self._spare -= 1
            if self._spare < 0:
                oldest, places = next(iter(self._places.items()))
                self._remove(oldest, places[0])

    def forget(self, place: str) -> None:
        self.update(place, (), self._names.get(place, ()))
        del self._names[place]

    def find(self, names: Sequence[bytes]) -> Iterator[tuple[int, list[str]]]:
        """The prefixes of this body, longest first: each one's blocks, and its places."""
        return prefixes_in(self._places, names)

    def _remove(self, name: bytes, place: str) -> None:
        self._names[place].remove(name)
        self._places[name].remove(place)
        if not self._places[name]:
            del self._places[name]
        self._spare += 1


class SeenBlocks:
    """The blocks of recent prompts, each with its last decoder. A newer one may take its slot."""

    def __init__(self) -> None:
        self._tags, self._decoders = np.zeros((2, SEEN_SLOTS), np.uint32)
        self._ids: dict[int, str] = {}

    def add(self, names: Sequence[bytes], decoder: str) -> int:
        """Returns how many of them an earlier prompt had."""
        slots, tags = _keys(names)
        known = self._count(slots, tags)
        self._ids[number := zlib.crc32(decoder.encode())] = decoder
        self._tags[slots], self._decoders[slots] = tags, number
        return known

    def forget(self, decoder: str) -> None:
        self._ids.pop(zlib.crc32(decoder.encode()), None)

    def longest(self, names: Sequence[bytes]) -> tuple[int, str]:
        """How many of these blocks an earlier prompt had, and its decoder."""
        slots, tags = _keys(names)
        known = self._count(slots, tags)
        return known, self._ids.get(self._decoders.item(slots[known - 1]), "") if known else ""

    def _count(self, slots: np.ndarray, tags: np.ndarray) -> int:
        return (self._tags.take(slots) == tags).tobytes().rfind(1) + 1


def _keys(names: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    words, step = np.frombuffer(b"".join(names), np.uint32), NAME_BYTES // 4
    return words[::step] % SEEN_SLOTS, words[1::step]

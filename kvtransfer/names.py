"""Names of body blocks, checkpoints and prefixes."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np

from baton.v1.transfer_pb2 import Block, Part

NAME_BYTES = 20
_PREFIX = "prefix/"


class BodyNames:
    """One request's chain: each name covers the model, the salt and every token up to the block's end."""

    def __init__(self, model: bytes, salt: str | None, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._root = _digest(model + (salt or "").encode(errors="surrogatepass"))
        self._names: list[bytes] = []

    def up_to(self, tokens: Sequence[int], position: int) -> list[bytes]:
        """Names of the blocks that are full at `position`. `tokens` may only grow between calls."""
        size = self._block_tokens
        fresh = np.asarray(tokens[len(self._names) * size : position // size * size], np.int32)
        for block in fresh.reshape(-1, size):
            self._names.append(_digest((self._names[-1] if self._names else self._root) + block.tobytes()))
        return self._names[: position // size]


def prefixes_in[T](known: Mapping[bytes, T], names: Sequence[bytes]) -> Iterator[tuple[int, T]]:
    """The prefixes of a body that are known by their last block, longest first: its count, and its entry."""
    for count in compress(range(len(names), 0, -1), map(known.__contains__, reversed(names))):
        yield count, known[names[count - 1]]


def model_name(fingerprint: Mapping[str, str]) -> bytes:
    return _digest(json.dumps(sorted(fingerprint.items())).encode())


def copy_name(block: Block) -> bytes:
    """Names these very bytes, among the copies of a body block."""
    return block.name + block.checksum.to_bytes(8, "little")


def checkpoint_name(ticket: str) -> str:
    """In a store, where the ticket alone names a retracted snapshot."""
    return f"{ticket}/checkpoint"


def last_block(snapshot: Part) -> bytes:
    """The name of its last full body block, which covers all before it."""
    return next((block.name for block in reversed(snapshot.blocks) if block.name), b"")


def prefix_name(last_block: bytes) -> str:
    return _PREFIX + last_block.hex()


def prefix_named(snapshot: str) -> bytes:
    """Its last block. Empty unless the snapshot is a prefix."""
    return bytes.fromhex(snapshot.removeprefix(_PREFIX)) if snapshot.startswith(_PREFIX) else b""


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:NAME_BYTES]

"""Resume tokens: what one router tells a client, so that any other can continue its answer."""

import hashlib
import hmac
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

import msgspec

from router.stream import Stream

# An older token still continues its answer, but waits its turn like a new request.
ADMITTED_S = 900
RENEW_S = 60
_SIGNATURE_BYTES = 32


class Claim(msgspec.Struct, array_like=True):
    seed: int
    decoder: str
    ticket: str
    issued_s: float
    cached_tokens: int

    @property
    def is_admitted(self) -> bool:
        return time.time() - self.issued_s < ADMITTED_S


@dataclass
class Resumable:
    """One call. The front door says what the client has; the cluster fills in the rest."""

    claim: Claim | None = None
    token_ids: list[int] = field(default_factory=list)
    stream: Stream | None = None
    seed: int = 0
    # The text that went with each of `token_ids`.
    texts: list[str] = field(default_factory=list)


# Set by a front door whose clients can resume, since vLLM's request path has no such field.
resumable = ContextVar[Resumable | None]("resumable", default=None)


class Tokens:
    """For one request. Its tenant and its bytes are signed too, so that a token continues no other."""

    def __init__(self, key: bytes, tenant: str, request: bytes) -> None:
        self._key = hmac.digest(hmac.digest(key, tenant.encode(), hashlib.sha256), request, hashlib.sha256)
        self._issued = Claim(0, "", "", 0, 0)

    def read(self, token: bytes) -> Claim:
        signature, body = token[:_SIGNATURE_BYTES], token[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(body)):
            raise ValueError("the resume token is of another request or another cluster")
        return msgspec.msgpack.decode(body, type=Claim)

    def news(self, call: Resumable, cached_tokens: int) -> bytes:
        """A token, or nothing while the last one holds."""
        stream, last, now_s = call.stream, self._issued, time.time()
        assert stream
        if stream.ticket == last.ticket and now_s - last.issued_s < RENEW_S:
            return b""
        self._issued = Claim(call.seed, stream.decoder, stream.ticket, now_s, cached_tokens)
        body = msgspec.msgpack.encode(self._issued)
        return self._sign(body) + body

    def _sign(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, hashlib.sha256)

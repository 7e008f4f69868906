"""One answer's way through a client's routers: what it has so far, and whether to call again."""

import time
from collections import deque

import grpc

from baton.v1.inference_pb2 import GenerateRequest, GenerateResponse, Resume

# How long an answer that was cut off waits for a router. Replacing one takes less.
RESUME_S = 60
ROUND_PAUSE_S = 0.25


class Attempts:
    def __init__(self, request: GenerateRequest, timeout_s: float | None, routers: int) -> None:
        self.request, self._routers = request, routers
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        self._resume = Resume()
        self.finished = self._has_begun = False
        self._failures, self._failing_since_s = 0, 0.0
        # Of the latest failures. A router that is down must not hide why another has refused.
        self._causes = deque[str](maxlen=routers)

    @property
    def timeout_s(self) -> float | None:
        return None if self._deadline_s is None else self._deadline_s - time.monotonic()

    @property
    def cause(self) -> str:
        return "; ".join(dict.fromkeys(self._causes))

    def received(self, response: GenerateResponse) -> None:
        resume = self._resume
        resume.token_ids.extend(response.token_ids)
        if response.resume_token:
            resume.token = response.resume_token
        self._failures, self._has_begun, self.finished = 0, True, response.HasField("usage")

    def pause_s(self, code: grpc.StatusCode, message: str, final: bool) -> float | None:
        """How long to wait before calling the next router, or None to give up."""
        final |= code != grpc.StatusCode.UNAVAILABLE
        if final or not self._failures:
            self._causes.clear()
        self._causes.append(message)
        if final:
            return None
        if not self._failures:
            self._failing_since_s = time.monotonic()
        self._failures += 1
        if not self._resume.token:  # If nothing has arrived, each router gets one plain try.
            return 0 if self._failures < self._routers and not self._has_begun else None
        if time.monotonic() - self._failing_since_s > RESUME_S:
            return None
        self.request.resume.CopyFrom(self._resume)
        return 0 if self._failures <= self._routers else ROUND_PAUSE_S

"""Python clients for a cluster's gRPC port: `Client` blocks, `AsyncClient` is for asyncio."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Self, Unpack, cast

import grpc

from baton.attempts import Attempts
from baton.requests import Options, Prompt, make_request, make_tokenize_request
from baton.tls import Tls
from baton.v1.admin_pb2 import (
    DrainRequest,
    ExamineRequest,
    ExamineResponse,
    ScaleRequest,
    ShutdownRequest,
    StatusRequest,
    StatusResponse,
)
from baton.v1.admin_pb2_grpc import AdminServiceStub
from baton.v1.inference_pb2 import GenerateRequest, GenerateResponse, ListModelsRequest, ListModelsResponse
from baton.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 64 << 20
RETRY_TRAILER = "grpc-retry-pushback-ms"

_ASK_TIMEOUT_S = 10.0
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # A router that is frozen, or whose node has vanished, closes no socket.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 8_000),
    ("grpc.http2.ping_timeout_ms", 8_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # A connection for each client, so that routers on one port share them out.
    ("grpc.use_local_subchannel_pool", 1),
)


class BatonError(Exception):
    """A call failed. `str(error)` is the server's message, or gRPC's if no server answered."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(code, message)
        self.retry_after_s = retry_after_s
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class _Routers[Channel]:
    """A channel to each router. Calls go to one of them until it fails."""

    def __init__(
        self, addresses: str | Sequence[str], api_key: str | None, tls: Tls | bool, library: ModuleType
    ) -> None:
        addresses = [addresses] if isinstance(addresses, str) else addresses
        if not addresses:
            raise ValueError("a client needs the address of at least one router")
        if (api_key := (api_key or "").strip()) and not re.fullmatch("[!-~]+", api_key):
            raise ValueError("an API key has only ASCII characters, and no space")
        self.metadata = (("authorization", f"Bearer {api_key}"),) if api_key else None
        connect = library.insecure_channel
        if tls:
            connect = partial(
                library.secure_channel, credentials=(Tls() if tls is True else tls).credentials()
            )
        self.channels: list[Channel] = [connect(address, options=_CHANNEL_OPTIONS) for address in addresses]
        self._calls = [
            vars(InferenceServiceStub(c)) | vars(AdminServiceStub(c)) for c in cast(list[Any], self.channels)
        ]
        self._current = 0

    def in_turn(self) -> Iterator[dict[str, Any]]:
        """Each one's calls by name, for ever."""
        current = self._current
        while True:
            yield self._calls[current]
            current = self._current = (current + 1) % len(self._calls)


class Client:
    """A connection to a router, or to several that stand in for each other. Threads may share it."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        """`tls=True` trusts the public certificate authorities."""
        self._routers = _Routers[grpc.Channel](address, api_key, tls, grpc)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse, None, None]:
        """Streams the answer to plain text, token ids or chat messages.

        The request is sent when the first message is asked for, and has `timeout` seconds to finish.
        Closing or dropping the generator cancels it. If its router is lost, it goes on through the next.
        """
        return self._stream(make_request(prompt, options), timeout)

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The token ids that `generate` would start from."""
        return list(self._ask("Tokenize", make_tokenize_request(prompt, options)).token_ids)

    def list_models(self) -> ListModelsResponse:
        """The served model's names, and the length of its context."""
        return self._ask("ListModels", ListModelsRequest())

    def status(self) -> StatusResponse:
        """Lists the workers."""
        return self._ask("Status", StatusRequest())

    def drain(self, worker: str) -> None:
        """Asks for a worker's streams to be moved and for the worker to be replaced, without waiting."""
        self._ask("Drain", DrainRequest(worker=worker))

    def scale(self, role: str, replicas: int) -> None:
        """Asks for a pool of this many workers, without waiting."""
        self._ask("Scale", ScaleRequest(role=role, replicas=replicas))

    def examine(self, prompt_tokens: int = 0) -> ExamineResponse:
        """What `baton doctor` finds. It takes seconds for each worker."""
        return self._ask("Examine", ExamineRequest(prompt_tokens=prompt_tokens), timeout_s=None)

    def shutdown(self) -> None:
        """Asks the cluster to drain and stop, without waiting for it."""
        self._ask("Shutdown", ShutdownRequest())

    def close(self) -> None:
        """Disconnects, which cancels the open streams."""
        for channel in self._routers.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, request: object, timeout_s: float | None = _ASK_TIMEOUT_S) -> Any:
        attempts = Attempts(GenerateRequest(), None, len(self._routers.channels))
        routers = self._routers.in_turn()
        while True:
            call = next(routers)[method]
            try:
                return call(request, timeout=timeout_s, metadata=self._routers.metadata)
            except grpc.RpcError as error:
                _pause_s(attempts, error)

    def _stream(
        self, request: GenerateRequest, timeout_s: float | None
    ) -> Generator[GenerateResponse, None, None]:
        attempts = Attempts(request, timeout_s, len(self._routers.channels))
        for calls in self._routers.in_turn():
            call = calls["Generate"](
                attempts.request, timeout=attempts.timeout_s, metadata=self._routers.metadata
            )
            try:
                for response in call:
                    attempts.received(response)
                    yield response
                return
            except grpc.RpcError as error:
                if attempts.finished:
                    return
                time.sleep(_pause_s(attempts, error))
            finally:
                call.cancel()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        self._routers = _Routers[grpc.aio.Channel](address, api_key, tls, grpc.aio)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Like `Client.generate`, for `async for`."""
        return self._stream(make_request(prompt, options), timeout)

    async def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The token ids that `generate` would start from."""
        return list((await self._ask("Tokenize", make_tokenize_request(prompt, options))).token_ids)

    async def list_models(self) -> ListModelsResponse:
        """The served model's names, and the length of its context."""
        return await self._ask("ListModels", ListModelsRequest())

    async def status(self) -> StatusResponse:
        """Lists the workers."""
        return await self._ask("Status", StatusRequest())

    async def drain(self, worker: str) -> None:
        """Asks for a worker's streams to be moved and for the worker to be replaced, without waiting."""
        await self._ask("Drain", DrainRequest(worker=worker))

    async def scale(self, role: str, replicas: int) -> None:
        """Asks for a pool of this many workers, without waiting."""
        await self._ask("Scale", ScaleRequest(role=role, replicas=replicas))

    async def shutdown(self) -> None:
        """Asks the cluster to drain and stop, without waiting for it."""
        await self._ask("Shutdown", ShutdownRequest())

    async def close(self) -> None:
        """Disconnects, which cancels the open streams."""
        for channel in self._routers.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, request: object) -> Any:
        attempts = Attempts(GenerateRequest(), None, len(self._routers.channels))
        routers = self._routers.in_turn()
        while True:
            call = next(routers)[method]
            try:
                return await call(request, timeout=_ASK_TIMEOUT_S, metadata=self._routers.metadata)
            except grpc.RpcError as error:
                _pause_s(attempts, error)

    async def _stream(
        self, request: GenerateRequest, timeout_s: float | None
    ) -> AsyncGenerator[GenerateResponse, None]:
        attempts = Attempts(request, timeout_s, len(self._routers.channels))
        for calls in self._routers.in_turn():
            call = calls["Generate"](
                attempts.request, timeout=attempts.timeout_s, metadata=self._routers.metadata
            )
            try:
                async for response in call:
                    attempts.received(response)
                    yield response
                return
            except grpc.RpcError as error:
                if attempts.finished:
                    return
                await asyncio.sleep(_pause_s(attempts, error))
            finally:
                call.cancel()


def _pause_s(attempts: Attempts, error: grpc.RpcError) -> float:
    """How long to wait before the next router. Raises if it is not worth calling."""
    trailers = dict(cast(Iterable[tuple[str, str]], error.trailing_metadata() or ()))
    pushback_ms = int(trailers.get(RETRY_TRAILER, 0))
    message = error.details() or error.code().name
    if (pause_s := attempts.pause_s(error.code(), message, final=pushback_ms < 0)) is None:
        retry_after_s = pushback_ms / 1000 if pushback_ms > 0 else None
        raise BatonError(error.code(), attempts.cause, retry_after_s) from None
    return pause_s

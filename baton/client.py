"""Python clients for a cluster's gRPC port: `Client` blocks, `AsyncClient` is for asyncio."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypedDict, Unpack, cast

import grpc

from baton.v1.admin_pb2 import DrainRequest, ScaleRequest, ShutdownRequest, StatusRequest, StatusResponse
from baton.v1.admin_pb2_grpc import AdminServiceStub
from baton.v1.inference_pb2 import Chat, ChatMessage, GenerateRequest, GenerateResponse, Sampling, TokenIds
from baton.v1.inference_pb2_grpc import InferenceServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 64 << 20
RETRY_TRAILER = "grpc-retry-pushback-ms"

_REQUEST_OPTIONS = ("priority", "tenant")
_ADMIN_TIMEOUT_S = 10.0
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
)

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class Options(TypedDict, total=False):
    """`priority`, `tenant` and the fields of the `Sampling` message. None is the same as leaving one out."""

    priority: int | None
    tenant: str | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None


class BatonError(Exception):
    """A call failed. `str(error)` is the server's message, or gRPC's if no server answered."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(code, message)
        self.retry_after_s = retry_after_s
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Client:
    """A connection to a router. Threads may share it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._inference = InferenceServiceStub(self._channel)
        self._admin = AdminServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse, None, None]:
        """Streams the answer to plain text, token ids or chat messages.

        The request is sent when the first message is asked for, and has `timeout` seconds to finish.
        Closing or dropping the generator cancels it.
        """
        return self._stream(_request(prompt, options), timeout)

    def status(self) -> StatusResponse:
        """Lists the workers."""
        with _baton_errors():
            return self._admin.Status(StatusRequest(), timeout=_ADMIN_TIMEOUT_S)

    def drain(self, worker: str) -> None:
        """Asks for a worker's streams to be moved and for the worker to be replaced, without waiting."""
        with _baton_errors():
            self._admin.Drain(DrainRequest(worker=worker), timeout=_ADMIN_TIMEOUT_S)

    def scale(self, role: str, replicas: int) -> None:
        """Asks for a pool of this many workers, without waiting."""
        with _baton_errors():
            self._admin.Scale(ScaleRequest(role=role, replicas=replicas), timeout=_ADMIN_TIMEOUT_S)

    def shutdown(self) -> None:
        """Asks the cluster to drain and stop, without waiting for it."""
        with _baton_errors():
            self._admin.Shutdown(ShutdownRequest(), timeout=_ADMIN_TIMEOUT_S)

    def close(self) -> None:
        """Disconnects, which cancels the open streams."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(
        self, request: GenerateRequest, timeout_s: float | None
    ) -> Generator[GenerateResponse, None, None]:
        call = self._inference.Generate(request, timeout=timeout_s)
        try:
            with _baton_errors():
                yield from call
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._inference = InferenceServiceStub(self._channel)
        self._admin = AdminServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Like `Client.generate`, for `async for`."""
        return self._stream(_request(prompt, options), timeout)

    async def status(self) -> StatusResponse:
        """Lists the workers."""
        with _baton_errors():
            return await self._admin.Status(StatusRequest(), timeout=_ADMIN_TIMEOUT_S)

    async def drain(self, worker: str) -> None:
        """Asks for a worker's streams to be moved and for the worker to be replaced, without waiting."""
        with _baton_errors():
            await self._admin.Drain(DrainRequest(worker=worker), timeout=_ADMIN_TIMEOUT_S)

    async def scale(self, role: str, replicas: int) -> None:
        """Asks for a pool of this many workers, without waiting."""
        with _baton_errors():
            await self._admin.Scale(ScaleRequest(role=role, replicas=replicas), timeout=_ADMIN_TIMEOUT_S)

    async def shutdown(self) -> None:
        """Asks the cluster to drain and stop, without waiting for it."""
        with _baton_errors():
            await self._admin.Shutdown(ShutdownRequest(), timeout=_ADMIN_TIMEOUT_S)

    async def close(self) -> None:
        """Disconnects, which cancels the open streams."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(
        self, request: GenerateRequest, timeout_s: float | None
    ) -> AsyncGenerator[GenerateResponse, None]:
        call = self._inference.Generate(request, timeout=timeout_s)
        try:
            with _baton_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()


@contextmanager
def _baton_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        trailers = dict(cast(Iterable[tuple[str, str]], error.trailing_metadata() or ()))
        retry_after_s = int(trailers[RETRY_TRAILER]) / 1000 if RETRY_TRAILER in trailers else None
        raise BatonError(error.code(), error.details() or error.code().name, retry_after_s) from None


def _request(prompt: Prompt, options: Mapping[str, Any]) -> GenerateRequest:
    request = _prompted(prompt)
    known = [*_REQUEST_OPTIONS, *(field.name for field in Sampling.DESCRIPTOR.fields)]
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"unknown sampling option {name!r}; the options are {', '.join(known)}")
        # Protobuf would read a lone string as a list of its characters.
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        try:
            request.MergeFrom(
                GenerateRequest(**field)
                if name in _REQUEST_OPTIONS
                else GenerateRequest(sampling=Sampling(**field))
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be {value!r:.200}: {error}") from None
    return request


def _prompted(prompt: Prompt) -> GenerateRequest:
    if isinstance(prompt, str):
        return GenerateRequest(text=prompt)
    if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__getitem__"):
        raise ValueError(
            f"a prompt is a str, a list of token ids or a list of messages, not {type(prompt).__name__}"
        )
    if len(prompt) and isinstance(prompt[0], Mapping):
        return GenerateRequest(chat=Chat(messages=map(_message, prompt)))
    return GenerateRequest(token_ids=_token_ids(prompt))


def _message(message: Any) -> ChatMessage:
    match message:
        case {"role": str(role), "content": str(content), **rest} if not rest:
            return ChatMessage(role=role, content=content)
    raise ValueError(f"a message has exactly two strings, 'role' and 'content'; got {message!r:.200}")


def _token_ids(ids: Sequence[Any]) -> TokenIds:
    try:
        return TokenIds(ids=ids)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a token id is an integer from 0 to {2**32 - 1}: {error}") from None

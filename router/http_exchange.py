"""What every HTTP exchange gets: a limit on its body, and for a stream a true status and keep-alives."""

import asyncio

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from baton.client import MAX_MESSAGE_BYTES
from engine.frontend import on_verdict
from router.errors import RefusalError

# A stream is silent for at most twice this.
KEEP_ALIVE_S = 5.0
_KEEP_ALIVE = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}


def error_reply(error: Exception) -> Response:
    reply = create_error_response(error)
    wait_s = error.retry_after_s if isinstance(error, RefusalError) else 0
    return JSONResponse(
        reply.model_dump(), reply.error.code, {"retry-after": str(wait_s)} if wait_s else None
    )


class ExchangeMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope, receive, send)
        on_verdict.set(exchange.hear_verdict)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.close()


class _Exchange:
    """vLLM begins a stream before it submits the request. That beginning is held until the verdict."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._declared_bytes, self._received_bytes = int(Headers(scope=scope).get("content-length", 0)), 0
        self._held: list[Message] = []
        self._verdict = asyncio.Event()
        self._refusal: Exception | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._is_silent = self._is_replaced = False

    def hear_verdict(self, refusal: Exception | None) -> None:
        self._refusal = self._refusal or refusal
        self._verdict.set()

    async def receive(self) -> Message:
        if self._declared_bytes <= MAX_MESSAGE_BYTES:
            message = await self._receive()
            self._received_bytes += len(message.get("body", b""))
            if self._received_bytes <= MAX_MESSAGE_BYTES:
                return message
        raise HTTPException(413, f"a request may have at most {MAX_MESSAGE_BYTES >> 20} MiB")

    async def send(self, message: Message) -> None:
        self._is_silent = False
        if self._held:
            self._held.append(message)
            if self._verdict.is_set() or not message.get("more_body"):
                await self._release()
        elif "headers" in message and _is_event_stream(message):
            self._held.append(message)
            self._keeper = asyncio.create_task(self._keep_alive())
        elif not self._is_replaced:
            await self._send(message)

    def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    async def _release(self) -> None:
        held, self._held = self._held, []
        if held and self._refusal:
            self._is_replaced = True
            await error_reply(self._refusal)(self._scope, self._receive, self._send)
        else:
            for message in held:
                await self._send(message)

    async def _keep_alive(self) -> None:
        await self._verdict.wait()
        await self._release()
        while not self._is_replaced:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_silent:
                await self._send(_KEEP_ALIVE)


def _is_event_stream(start: Message) -> bool:
    return Headers(raw=start["headers"]).get("content-type", "").startswith("text/event-stream")

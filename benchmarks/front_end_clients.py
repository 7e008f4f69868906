"""Chat clients that do little but count tokens. Every token of the script is a space and a word."""

import json
from collections.abc import AsyncIterator

import aiohttp
import grpc

from baton.v1 import inference_pb2 as pb
from front_end_systems import MODEL


class Http:
    def __init__(self, address: str) -> None:
        self._url = f"http://{address}/v1/chat/completions"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )

    def encode(self, prompt: str, max_tokens: int) -> bytes:
        messages = [{"role": "user", "content": prompt}]
        return json.dumps(
            {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "stream": True}
        ).encode()

    async def stream(self, body: bytes) -> AsyncIterator[int]:
        """How many tokens each piece of the answer has."""
        async with self._session.post(
            self._url, data=body, headers={"content-type": "application/json"}
        ) as reply:
            if not reply.ok:
                raise RuntimeError(f"{reply.status}: {await reply.text()}")
            async for piece in reply.content.iter_any():
                if b'{"error"' in piece:
                    raise RuntimeError(piece.decode())
                if tokens := piece.count(b" ") - piece.count(b": "):
                    yield tokens

    async def close(self) -> None:
        await self._session.close()


class Grpc:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._generate = self._channel.unary_stream(
            "/baton.v1.InferenceService/Generate", response_deserializer=pb.GenerateResponse.FromString
        )

    def encode(self, prompt: str, max_tokens: int) -> bytes:
        chat = {"messages": [{"role": "user", "content": prompt}]}
        return pb.GenerateRequest(chat=chat, sampling={"max_tokens": max_tokens}).SerializeToString()

    async def stream(self, body: bytes) -> AsyncIterator[int]:
        call = self._generate(body)
        try:
            async for response in call:
                yield len(response.token_ids)
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()


CLIENTS = {"http": Http, "grpc": Grpc}

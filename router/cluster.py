"""The workers as one engine: carries out the dispatcher's orders, and delivers what comes back."""

import asyncio
import itertools
import json
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest

from baton.config import Config
from baton.v1 import worker_pb2 as pb
from engine import wire
from engine.arguments import frontend_config
from engine.frontend import Frontend, Output, split_step
from router.dispatcher import Cancel, Dispatcher, Fail, Start
from router.errors import QueueFullError, UnavailableError
from router.link import Link
from router.stream import Stage, Stream

MAX_TENANT_BYTES = 128
READER_CHECK_S = 0.25

# Whose request this is. A front door sets it, since vLLM's request path has no such field.
tenant = ContextVar("tenant", default="")


@dataclass(slots=True)
class _Client:
    stream: Stream
    request_id: str
    frames: list[bytes]
    unread: object | None = None
    unread_since_s: float = 0


class Cluster:
    def __init__(self, config: Config) -> None:
        self._config = config.router
        self.frontend = Frontend(frontend_config(config), self)
        self.dispatcher = Dispatcher[Output](config.router)
        self.links: dict[str, Link] = {}
        self.closed_because: str | None = "the cluster is starting"
        self.refusals = 0
        self._by_request: dict[str, _Client] = {}
        self._by_stream: dict[Stream, _Client] = {}
        self._suspended: set[Stream] = set()
        self._stream_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def streams(self) -> int:
        return len(self._by_stream)

    @property
    def problem(self) -> str | None:
        """Why no new request can be served."""
        lacking = self.dispatcher.placement.lacks()
        return self.closed_because or (lacking and f"no {lacking} worker is alive")

    async def connect(self, addresses: list[str]) -> None:
        links = [Link(address) for address in addresses]
        await asyncio.gather(*(link.open() for link in links))
        for link in links:
            _check_alike(links[0].info, link.info)
        for link in links:
            self._join(link)
            self._tasks.append(asyncio.create_task(self._follow(link)))
        self._tasks.append(asyncio.create_task(self._watch_readers()))
        # A stream may have to be prefilled again at any length, so the prefill pool limits it too.
        self.frontend.model_config.max_model_len = min(link.info.max_tokens for link in links)
        self.closed_because = None

    def fail_all(self, reason: str) -> None:
        for client in list(self._by_stream.values()):
            self.frontend.fail(client.request_id, UnavailableError(reason))

    # The backend of vLLM's front end.

    def check_admission(self, count: int) -> None:
        if problem := self.problem:
            raise UnavailableError(problem)
        if len(tenant.get().encode()) > MAX_TENANT_BYTES:
            raise VLLMValidationError(f"a tenant's name may have at most {MAX_TENANT_BYTES} bytes")
        if count > (limit := self._config.max_queued_requests):
            raise VLLMValidationError(f"n is {count}, but the queue holds {limit} requests", parameter="n")
        if wait_s := self.dispatcher.retry_after_s(tenant.get(), count, time.monotonic()):
            self.refusals += 1
            raise QueueFullError(wait_s)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        if request.prompt_token_ids is None or request.mm_features:
            raise VLLMValidationError("only text and token ids are supported as prompts")
        sampling = request.sampling_params = request.sampling_params.clone()
        if sampling.extra_args:
            raise VLLMValidationError(f"not supported: {', '.join(sampling.extra_args)!r:.200}")
        if sampling.seed is None:  # Noise depends on seed and position, so any worker continues alike.
            sampling.seed = secrets.randbits(63)
        prompt_tokens = len(request.prompt_token_ids)
        max_tokens = min(prompt_tokens + sampling.max_tokens, self.frontend.model_config.max_model_len)
        sampling.max_tokens = max_tokens - prompt_tokens
        stream = Stream(
            next(self._stream_ids),
            prompt_tokens,
            max_tokens,
            time.monotonic(),
            request.priority,
            tenant.get(),
        )
        if stream.tenant or request.cache_salt:
            request.cache_salt = json.dumps([stream.tenant, request.cache_salt])
        client = _Client(stream, request.request_id, wire.encode_request(request))
        self._by_request[client.request_id] = self._by_stream[stream] = client
        self.dispatcher.submit(stream)
        self._act()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self._end(request_ids)
        self._act()

    # Workers.

    def _join(self, link: Link) -> None:
        self.links[link.info.id] = link
        self.dispatcher.placement.join(link.info, link.load)

    async def _follow(self, link: Link) -> None:
        while True:
            await link.run(self._on_report)
            self.dispatcher.worker_lost(link.info.id)
            self._act()
            link = await link.reopened()
            self._join(link)
            self._act()

    def _on_report(self, link: Link, report: pb.Report) -> None:
        worker = link.info.id
        for step in report.steps:
            deliveries = []
            for output in split_step(wire.decode_outputs(step.outputs)):
                core = output.core
                for stream, delivery in self.dispatcher.output(
                    worker, core.request_id, core.new_token_ids, core.finished, output
                ):
                    client = self._by_stream[stream]
                    delivery.core.request_id = client.request_id
                    deliveries.append(delivery)
                    if delivery.core.finished:
                        self._forget(client)
            self._end(self.frontend.deliver(deliveries))
        for event in report.events:
            self.dispatcher.event(worker, event)
        self.dispatcher.placement.report(worker, report.load)
        self._act()

    def _act(self) -> None:
        for order in self.dispatcher.decide(time.monotonic()):
            match order:
                case Start(worker, ticket, stream, source) if stream.stage is not Stage.ENDED:
                    start = pb.Start(
                        request=self._by_stream[stream].frames,
                        output_token_ids=stream.output,
                        tokens=stream.tokens,
                        max_tokens=stream.max_tokens,
                        source=source and self.links[source].address,
                    )
                    self.links[worker].send(ticket, start)
                case Cancel(worker, ticket) if self.links[worker].alive:
                    self.links[worker].send(ticket)
                case Fail(stream, reason):
                    client = self._by_stream[stream]
                    self._forget(client)
                    self.frontend.fail(client.request_id, UnavailableError(reason))

    # Clients.

    def _end(self, request_ids: list[str]) -> None:
        for client in filter(None, map(self._by_request.get, request_ids)):
            self._forget(client)
            self.dispatcher.end(client.stream)

    def _forget(self, client: _Client) -> None:
        del self._by_request[client.request_id], self._by_stream[client.stream]
        self._suspended.discard(client.stream)

    async def _watch_readers(self) -> None:
        """Take a stream off its workers while its client leaves tokens unread."""
        while True:
            await asyncio.sleep(READER_CHECK_S)
            now_s = time.monotonic()
            for stream in [*self.dispatcher.placed.values(), *self._suspended]:
                client = self._by_stream[stream]
                if (unread := self.frontend.unread(client.request_id)) is not client.unread or not unread:
                    client.unread, client.unread_since_s = unread, now_s
                    if stream in self._suspended:
                        self._suspended.remove(stream)
                        self.dispatcher.submit(stream)
                elif now_s - client.unread_since_s > self._config.slow_reader_s:
                    self._suspended.add(stream)
                    self.dispatcher.suspend(stream)
            self._act()


def _check_alike(one: pb.WorkerInfo, other: pb.WorkerInfo) -> None:
    for name in sorted({*one.fingerprint, *other.fingerprint}):  # Settings sort before their effects.
        if (ours := one.fingerprint.get(name)) != (theirs := other.fingerprint.get(name)):
            raise ValueError(f"{one.id} and {other.id} differ in {name}: {ours} and {theirs}")

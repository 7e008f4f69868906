"""The workers as one engine: carries out the dispatcher's orders, and delivers what comes back."""

import asyncio
import itertools
import logging
import secrets
import sys
import time
from array import array
from dataclasses import dataclass

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest

from baton.config import Config
from baton.v1 import worker_pb2 as pb
from engine import limits, wire
from engine.arguments import frontend_config
from engine.frontend import Frontend
from engine.outputs import Output, split_step
from engine.serving import Serving
from router.caller import Caller, caller
from router.catalogs import Catalogs
from router.dispatcher import TICK_S, Dispatcher
from router.errors import RefusalError, UnavailableError, refusing
from router.figures import Figures
from router.link import Link
from router.links import Links
from router.naming import Naming
from router.observer import Observer, Outcome
from router.orders import Cancel, Fail, Keep, Start
from router.resume import Resumable, resumable
from router.stream import Stage, Stream

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Client:
    stream: Stream
    request_id: str
    frames: list[bytes]
    resumable: bool
    caller: Caller
    has_failed: bool = False
    unread: object | None = None
    unread_since_s: float = 0


class Cluster:
    def __init__(self, config: Config, figures: Figures) -> None:
        self._config, self.figures = config.router, figures
        self._observer = Observer(figures, config.tracing)
        self.frontend = Frontend(frontend_config(config), self)
        self.serving = Serving(self.frontend, config.aliases)
        self.dispatcher = Dispatcher[Output](config.router, health=config.health)
        self.links = Links(self._on_join, self._on_report, self._on_loss, figures.retired)
        self._naming = Naming(config.router.cache_groups)
        self._catalogs = Catalogs(self.dispatcher.reuse.index)
        self.key = b""
        self.closed_because: str | None = "the cluster is starting"
        self._by_request: dict[str, _Client] = {}
        self._by_stream: dict[Stream, _Client] = {}
        self._suspended: set[Stream] = set()
        self._stream_ids = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())
        self._last_prompt = list[int](), array("I")
        self._max_tokens, self._has_served = sys.maxsize, False
        # By lost worker, the tickets to cancel if it comes back.
        self._left_behind: dict[str, list[str]] = {}
        figures.gauges = self._gauges

    @property
    def streams(self) -> int:
        return len(self._by_stream)

    @property
    def problem(self) -> str | None:
        """Why no new request can be served."""
        lacking = self.dispatcher.placement.lacks()
        return self.closed_because or (lacking and f"no {lacking} worker is alive")

    def state_of(self, worker: str) -> str:
        if not (member := self.dispatcher.placement.members.get(worker)):
            return "dead"
        return "suspect" if member.is_suspect else "ready" if member.is_ready else "draining"

    async def connect(self, addresses: list[str], key: bytes) -> None:
        """`key` signs resume tokens. Raises if any worker is out of reach or unlike the others."""
        self.key = key
        await self.links.connect(addresses)
        self._ticking = asyncio.create_task(self._keep_time())
        self.closed_because = None

    def follow(self, addresses: list[str]) -> None:
        self.links.follow(addresses)

    def fail_all(self, reason: str, resumable: bool) -> None:
        if resumable:  # The decoders keep the streams of a router that goes without a word.
            self.links.close()
        for client in list(self._by_stream.values()):
            client.has_failed = not resumable
            self.frontend.fail(client.request_id, UnavailableError(reason, final=not resumable))

    # The backend of vLLM's front end.

    def check_admission(self, count: int) -> None:
        call, who = resumable.get(), caller.get()
        if call and call.claim and call.claim.is_admitted and self._has_served and not self.closed_because:
            with refusing():
                return who.admit(count, resumed=True)
        if problem := self.problem:
            raise UnavailableError(problem)
        if count > (limit := self._config.max_queued_requests):
            raise VLLMValidationError(f"n is {count}, but the queue holds {limit} requests", parameter="n")
        if wait_s := self.dispatcher.retry_after_s(who.tenant, count, time.monotonic()):
            self.figures.totals["refusals"] += 1
            raise RefusalError(f"the queue is full; retry in {wait_s} s", 429, wait_s)
        with refusing():
            return who.admit(count)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        sampling = request.sampling_params = request.sampling_params.clone()
        limits.check_sampling(sampling)
        call, who = resumable.get(), caller.get()
        with refusing():
            priority = who.priority(request.priority)
        if sampling.seed in (None, -1):  # Noise depends on seed and position, so any worker continues alike.
            sampling.seed = call.claim.seed if call and call.claim else secrets.randbits(63)
        elif sampling.seed >= 1 << 63:  # vLLM has added the choice's index, and its engine holds 64 bits.
            sampling.seed -= 1 << 64
        prompt_tokens = len(request.prompt_token_ids)
        max_tokens = min(prompt_tokens + sampling.max_tokens, self.frontend.model_config.max_model_len)
        sampling.max_tokens = max_tokens - prompt_tokens
        stream = Stream(
            next(self._stream_ids), prompt_tokens, max_tokens, time.monotonic(), priority, who.tenant
        )
        if request.prompt_token_ids is not self._last_prompt[0]:  # A request's choices share one list.
            self._last_prompt = request.prompt_token_ids, array("I", request.prompt_token_ids)
        request.prompt_token_ids = self._last_prompt[1]
        stream.names = self._naming.name(request, stream.tenant)
        client = _Client(stream, request.request_id, wire.encode_request(request), call is not None, who)
        if call:
            call.stream, call.seed = stream, sampling.seed
        if call and call.claim:
            await self._replay(client, call)
            stream.admitted = call.claim.is_admitted
            self.dispatcher.adopt(stream, call.claim.decoder, call.claim.ticket)
        else:
            self.dispatcher.submit(stream)
        is_charged = stream.admitted or self.frontend.choice_index(client.request_id)
        who.open(stream, 0 if is_charged else prompt_tokens)
        self._by_request[client.request_id] = self._by_stream[stream] = client
        self._observer.opened(stream, who, client.request_id)
        self._act()

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self._end(request_ids, "cancelled")
        self._act()

    # Workers.

    def _on_join(self, link: Link) -> None:
        self.dispatcher.placement.join(link.info, link.load)
        self._naming.learn(link.info)
        # A stream may have to be prefilled again at any length, so the prefill pool limits it too.
        self._max_tokens = min(self._max_tokens, link.info.max_tokens)
        self.frontend.model_config.max_model_len = self._max_tokens
        self._has_served |= not self.dispatcher.placement.lacks()
        for ticket in self._left_behind.pop(link.info.id, ()):
            link.send(ticket)
        self._act()

    def _on_loss(self, link: Link) -> None:
        worker = link.info.id
        self._left_behind = {
            known: tickets for known, tickets in self._left_behind.items() if known in self.links
        }
        self._left_behind[worker] = []
        self.dispatcher.worker_lost(worker)
        self._act()

    def _on_report(self, link: Link, report: pb.Report) -> None:
        worker, dispatcher = link.info.id, self.dispatcher
        for step in report.steps:
            deliveries = []
            for output in split_step(wire.decode_outputs(step.outputs)):
                core = output.core
                deliveries += dispatcher.output(
                    worker, core.request_id, core.new_token_ids, core.finished, output
                )
            self._deliver(deliveries)
        for event in report.events:
            self._deliver(dispatcher.event(worker, event))
        dispatcher.placement.report(worker, report.load)
        self._act()

    def _deliver(self, deliveries: list[tuple[Stream, Output]]) -> None:
        flowing, finished = self._observer.flowing, []
        for stream, output in deliveries:
            client = self._by_stream[stream]
            output.core.request_id = client.request_id
            if stream not in flowing:
                self._observer.first_token(stream)
            if output.core.finished:
                finished.append(client)
        stopped, failed = self.frontend.deliver(output for _, output in deliveries)
        for client in finished:
            self._forget(client, "failed" if client.request_id in failed else "finished")
        self._end(failed, "failed")
        self._end(stopped, "finished")

    def _act(self) -> None:
        for order in self.dispatcher.decide(time.monotonic()):
            match order:
                case Start(worker, ticket, stream) if stream.stage is not Stage.ENDED:
                    if stream.failures and worker == stream.prefiller:
                        logger.warning(
                            "Request %s is on %s after %d failures", ticket, worker, stream.failures
                        )
                    self.links[worker].send(ticket, self._describe(order))
                case Keep(worker, ticket, position):
                    self.links[worker].send(ticket, keep=position)
                case Cancel(worker, ticket, final) if self.links[worker].alive:
                    self.links[worker].send(ticket, final=final)
                case Cancel(worker, ticket):  # If it was only out of reach, it would keep an orphan.
                    self._left_behind.get(worker, []).append(ticket)
                case Fail(stream, reason):
                    client = self._by_stream[stream]
                    self._forget(client, "failed")
                    self.frontend.fail(client.request_id, UnavailableError(reason, final=True))

    def _describe(self, order: Start) -> pb.Start:
        stream, client = order.stream, self._by_stream[order.stream]
        return pb.Start(
            request=() if order.adopt else client.frames,
            output_token_ids=stream.output,
            tokens=stream.tokens,
            max_tokens=stream.max_tokens,
            source=order.source and self.links[order.source].address,
            predecessor=order.predecessor,
            checkpoint=stream.checkpoint,
            resumable=client.resumable,
            adopt=order.adopt,
            prefixes=map(self.links.addressed, order.prefixes),
            keep=stream.keep,
            cold=stream.on_trial,
            cached_tokens=stream.skipped_tokens,
            traceparent=self._observer.placed(order),
        )

    def _gauges(self) -> dict[str, float]:
        return {
            "streams": self.streams,
            "queued_requests": len(self.dispatcher.queue),
            "longest_stall_seconds": self._observer.longest_stall_s,
            "known_prefixes": len(self.dispatcher.reuse.index),
        }

    async def _keep_time(self) -> None:
        suspects: set[str] = set()
        while True:
            await asyncio.sleep(TICK_S)
            self.dispatcher.tick()
            self._catalogs.follow(self.links.values())
            members = self.dispatcher.placement.members
            known, suspects = suspects, {worker for worker in members if members[worker].is_suspect}
            for worker in suspects - known:
                logger.warning("%s is suspect: it makes no progress", worker)
            self._check_readers()
            self._observer.tick(self._suspended)
            self._act()

    # Clients.

    async def _replay(self, client: _Client, call: Resumable) -> None:
        stream = client.stream
        if stream.tokens + len(call.token_ids) >= stream.max_tokens:
            raise VLLMValidationError("resume.token_ids leaves nothing of the answer to come")
        call.texts = await self.frontend.replay(client.request_id, call.token_ids)
        self.check_admission(1)  # Other calls have had turns meanwhile.
        stream.output.extend(call.token_ids)

    def _end(self, request_ids: list[str], outcome: Outcome) -> None:
        for client in filter(None, map(self._by_request.get, request_ids)):
            self._forget(client, outcome)
            self.dispatcher.end(client.stream)

    def _forget(self, client: _Client, outcome: Outcome) -> None:
        self._observer.closed(client.stream, "failed" if client.has_failed else outcome)
        del self._by_request[client.request_id], self._by_stream[client.stream]
        self._suspended.discard(client.stream)
        client.caller.close(client.stream)

    def _check_readers(self) -> None:
        """Take a stream off its workers while its client leaves tokens unread."""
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

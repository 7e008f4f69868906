"""A router around the production dispatcher. Mirrors `router.cluster`."""

from functools import partial

from baton.v1 import worker_pb2 as pb
from deploy.simulator import link
from deploy.simulator.client import Client, Outcome
from deploy.simulator.link import Link, Output, Report
from deploy.simulator.worker import Worker
from deploy.simulator.world import ViolationError, World
from router.dispatcher import MAX_FAILURES, Dispatcher
from router.orders import Cancel, Fail, Start
from router.stream import Stage, Stream


class Router:
    def __init__(self, world: World, max_tokens: int) -> None:
        self._world, self._clock, self._max_tokens = world, world.clock, max_tokens
        forecast = world.scenario.forecast()
        for output_tokens in world.scenario.history:
            forecast.observe(output_tokens)
        self._dispatcher = Dispatcher[Output](world.scenario.router, forecast)
        self._links: dict[str, Link] = {}
        self._roles: dict[str, str] = {}
        self._clients: dict[Stream, Client] = {}
        self.longest_queue = 0

    def connect(self, worker: Worker) -> None:
        name, dispatcher = worker.name, self._dispatcher
        on_report, on_loss = partial(self._on_report, name), partial(self._on_loss, name)
        self._links[name] = Link(self._world, worker.obey, on_report, on_loss, dispatcher.placed.__contains__)
        self._roles[name] = worker.info.role
        worker.links.append(self._links[name])
        dispatcher.placement.join(worker.info, worker.load())
        self._act()

    def arrive(self, client: Client) -> None:
        request, dispatcher, now_s = client.request, self._dispatcher, self._clock.now_s
        if dispatcher.placement.lacks():
            client.outcome = Outcome.FAILED
        elif request.prompt_tokens >= self._max_tokens:
            client.outcome = Outcome.TOO_LONG
        elif wait_s := dispatcher.retry_after_s(request.tenant, 1, now_s):
            client.outcome, client.retry_after_s = Outcome.REFUSED, wait_s
        else:
            limit = min(
                request.prompt_tokens + (request.max_output_tokens or self._max_tokens), self._max_tokens
            )
            stream = Stream(
                f"{client.number:07}", request.prompt_tokens, limit, now_s, request.priority, request.tenant
            )
            self._clients[stream] = client
            dispatcher.submit(stream)
            self.longest_queue = max(self.longest_queue, len(dispatcher.queue))
            self._act()
            if request.patience_s is not None:
                self._clock.after(request.patience_s, self._cancel, stream)

    def check_idle(self) -> None:
        if stream := next(iter(self._clients), None):
            raise ViolationError(f"deadlock: request {stream.id} stays {stream.stage.name.lower()}")
        dispatcher = self._dispatcher
        members = dispatcher.placement.members.values()
        if dispatcher.placed or dispatcher.queue.tokens or any(m.streams or m.asked for m in members):
            raise ViolationError("a router remembers a stream that has ended")

    def _on_report(self, worker: str, report: Report, load: pb.Load) -> None:
        dispatcher = self._dispatcher
        for output in report.outputs:
            ticket, token, finished = output
            for stream, delivery in dispatcher.output(worker, ticket, (token,), finished, output):
                self._deliver(stream, delivery)
        for event in report.events:
            if event.kind == pb.EVENT_KIND_FAILED and event.ticket in dispatcher.placed:
                self._clients[dispatcher.placed[event.ticket]].failures += 1
            dispatcher.event(worker, event)
        dispatcher.placement.report(worker, load)
        self._act()

    def _on_loss(self, worker: str) -> None:
        del self._links[worker], self._roles[worker]
        for stream, client in self._clients.items():
            client.failures += worker in (stream.prefiller, stream.decoder)
        self._dispatcher.worker_lost(worker)
        self._act()

    def _act(self) -> None:
        for order in self._dispatcher.decide(self._clock.now_s):
            match order:
                case Start(worker, ticket, stream, source) if stream.stage is not Stage.ENDED:
                    number, output = self._clients[stream].number, list(stream.output)
                    start = link.Start(number, output, stream.tokens, stream.max_tokens, source)
                    self._links[worker].command(ticket, start)
                    if output and not source:
                        self._world.counts["recomputed tokens"] += stream.tokens
                case Cancel(worker, ticket) if worker in self._links:
                    self._links[worker].command(ticket)
                case Fail(stream, reason):
                    client = self._clients.pop(stream)
                    client.outcome = Outcome.FAILED
                    if len(set(self._roles.values())) == 2 and client.failures < MAX_FAILURES:
                        raise ViolationError(f"request {client.number} failed without cause: {reason}")

    def _deliver(self, stream: Stream, output: Output) -> None:
        if (client := self._clients.get(stream)) is None:
            raise ViolationError(f"request {stream.id} got a token after its end")
        request = client.request
        client.receive(output.token, self._clock.now_s)
        if output.finished:
            if client.tokens != min(request.output_tokens, stream.max_tokens - request.prompt_tokens):
                raise ViolationError(f"request {client.number} ended after {client.tokens} tokens")
            self._clients.pop(stream).outcome = Outcome.FINISHED
        elif request.pause and request.pause[0] == client.tokens:
            client.is_away = True
            self._clock.after(self._world.scenario.router.slow_reader_s, self._suspend, stream, client)
            self._clock.after(request.pause[1], self._resume, stream, client)

    def _cancel(self, stream: Stream) -> None:
        if client := self._clients.pop(stream, None):
            client.outcome = Outcome.CANCELLED
            self._world.counts[f"cancels while {stream.stage.name.lower()}"] += 1
            self._dispatcher.end(stream)
            self._act()

    def _suspend(self, stream: Stream, client: Client) -> None:
        if client.is_away and stream.ticket in self._dispatcher.placed:
            self._world.counts["suspensions"] += 1
            self._dispatcher.suspend(stream)
            self._act()

    def _resume(self, stream: Stream, client: Client) -> None:
        client.is_away = False
        if stream.stage is Stage.SUSPENDED:
            self._dispatcher.submit(stream)
            self._act()

"""A router around the production dispatcher. Mirrors `router.cluster`."""

from collections.abc import Callable
from functools import partial

from baton.v1 import worker_pb2 as pb
from deploy.simulator import link
from deploy.simulator.blame import Blame
from deploy.simulator.client import Client, Outcome
from deploy.simulator.link import Command, Link, Output, Report
from deploy.simulator.prefiller import Prefiller
from deploy.simulator.store import Store
from deploy.simulator.worker import Worker
from deploy.simulator.world import ViolationError, World
from router.dispatcher import Dispatcher
from router.orders import Cancel, Fail, Keep, Order, Start
from router.stream import Stage, Stream

# As in `router.links`.
REOPEN_S = 1


class Router:
    def __init__(self, world: World, clients: list[Client], max_tokens: int) -> None:
        self._world, self._clock, self._clients, self._max_tokens = world, world.clock, clients, max_tokens
        forecast = world.scenario.forecast()
        for output_tokens in world.scenario.history:
            forecast.observe(output_tokens)
        self._dispatcher = Dispatcher[Output](world.scenario.router, forecast, world.scenario.health)
        reuse = self._dispatcher.reuse
        reuse.worth_tokens, reuse.fetch_tokens = world.scenario.worth_tokens, world.scenario.fetch_tokens
        self._followed: set[Store] = set()
        self._blame = Blame(world)
        self.alive = True
        self.links: dict[Worker, Link] = {}
        self._workers: dict[str, Worker] = {}
        self._left_behind: dict[str, list[str]] = {}
        # The open calls.
        self.streams: dict[Client, Stream] = {}
        self._callers: dict[Stream, Client] = {}
        self.longest_queue = 0

    def connect(self, worker: Worker) -> None:
        worker.process.call(self._on_join, worker)

    def tick(self) -> None:
        self._dispatcher.tick()
        self._act(self._blame_stops)

    def die(self) -> None:
        self.alive = False
        for connection in self.links.values():
            connection.close()

    def check_idle(self) -> None:
        if stream := next(iter(self._callers), None):
            raise ViolationError(f"deadlock: request {stream.id} stays {stream.stage.name.lower()}")
        dispatcher = self._dispatcher
        members = dispatcher.placement.members.values()
        remembered = dispatcher.placed or dispatcher.migrations.by_ticket or dispatcher.queue.tokens
        if remembered or any(member.streams or member.asked for member in members):
            raise ViolationError("a router remembers a stream that has ended")

    # Clients.

    def call(self, client: Client) -> None:
        """One that has tokens resumes, and is never refused."""
        request, dispatcher, now_s = client.request, self._dispatcher, self._clock.now_s
        if client.tokens:
            stream = self._open(client)
            stream.output.extend(client.output)
            stream.admitted = True
            dispatcher.adopt(stream, *client.claim)
        elif dispatcher.placement.lacks():
            client.outcome = Outcome.FAILED
        elif request.prompt_tokens >= self._max_tokens:
            client.outcome = Outcome.TOO_LONG
        elif wait_s := dispatcher.retry_after_s(request.tenant, 1, now_s):
            client.outcome, client.retry_after_s = Outcome.REFUSED, wait_s
        else:
            dispatcher.submit(self._open(client))
        self.longest_queue = max(self.longest_queue, len(dispatcher.queue))
        self._act()

    def hang_up(self, client: Client) -> None:
        self._dispatcher.end(self._close(client))
        self._act()

    def _open(self, client: Client) -> Stream:
        request, most = client.request, self._max_tokens
        limit = min(request.prompt_tokens + (request.max_output_tokens or most), most)
        client.calls += 1
        name, now_s = f"{client.number:07}-{client.calls}", self._clock.now_s
        stream = Stream(name, request.prompt_tokens, limit, now_s, request.priority, request.tenant)
        stream.names = self._world.prompt_names(client.number)
        self.streams[client], self._callers[stream] = stream, client
        return stream

    def _close(self, client: Client) -> Stream:
        del self._callers[stream := self.streams.pop(client)]
        return stream

    def _client_of(self, ticket: str) -> Client:
        return self._clients[int(ticket.partition("-")[0])]

    def _deliver(self, stream: Stream, output: Output) -> None:
        if (client := self._callers.get(stream)) is None:
            raise ViolationError(f"request {stream.id} got a token after its end")
        request = client.request
        client.receive(output.token, self._clock.now_s)
        if output.ticket != client.claim[1]:
            client.claim, client.placements = (stream.decoder, output.ticket), client.placements + 1
        if output.finished:
            if client.tokens != min(request.output_tokens, stream.max_tokens - request.prompt_tokens):
                raise ViolationError(f"request {client.number} ended after {client.tokens} tokens")
            client.outcome = Outcome.FINISHED
            self._close(client)
        elif request.pause and request.pause[0] == client.tokens:
            client.is_away = True
            self._clock.after(self._world.scenario.router.slow_reader_s, self._suspend, stream, client)
            self._clock.after(request.pause[1], self._resume, stream, client)

    def _suspend(self, stream: Stream, client: Client) -> None:
        if client.is_away and self._dispatcher.placed.get(stream.ticket) is stream:
            self._world.counts["suspensions"] += 1
            self._dispatcher.suspend(stream)
            self._act()

    def _resume(self, stream: Stream, client: Client) -> None:
        client.is_away = False
        if stream.stage is Stage.SUSPENDED:
            self._dispatcher.submit(stream)
            self._act()

    # Workers.

    def _on_join(self, worker: Worker) -> None:
        if not (self.alive and worker.alive):
            return
        on_report, on_loss = partial(self._on_report, worker.name), partial(self._on_loss, worker)
        connection = Link(self._world, worker.receive, on_report, on_loss, self._is_current)
        self.links[worker], self._workers[worker.name] = connection, worker
        worker.links.append(connection)
        self._dispatcher.placement.join(worker.info, worker.report_load())
        self._follow(worker.node.store)
        if isinstance(worker, Prefiller):
            self._follow(worker.cache)
        self._blame.roles(len({other.role for other in self.links}))
        for ticket in self._left_behind.pop(worker.name, ()):
            connection.command(Command(ticket))
        self._act()

    def _follow(self, place: Store) -> None:
        def hear(kept: list[bytes], dropped: list[bytes]) -> None:
            update = self._dispatcher.reuse.index.update
            self._clock.after(self._world.scenario.costs.message_s, update, place.address, kept, dropped)

        if place not in self._followed:
            self._followed.add(place)
            place.watchers.append(hear)
        hear(list(place.prefixes), [])

    def _on_loss(self, worker: Worker) -> None:
        connection, poison = self.links.pop(worker), worker.poison
        self._blame.roles(len({other.role for other in self.links}))
        killer = self._dispatcher.placed.get(poison.ticket) if poison else None
        if killer and killer.stage is not Stage.ADOPTING:  # Or else an earlier call had placed it there.
            self._blame.killed_a_worker(killer)
        for stream in self._dispatcher.placed.values():
            if worker.name in (stream.prefiller, stream.decoder):
                client = self._client_of(stream.ticket)
                is_ours = poison is not None and poison.link is connection
                self._blame.fault(client, by_neighbour=is_ours and not client.request.poison)
        self._left_behind[worker.name] = []
        self._dispatcher.worker_lost(worker.name)
        self._act()
        self._clock.after(REOPEN_S, self.connect, worker)

    def _on_report(self, worker: str, report: Report, load: pb.Load) -> None:
        if not self.alive:
            return
        dispatcher = self._dispatcher
        for output in report.outputs:
            ticket, token, finished = output
            for stream, delivery in dispatcher.output(worker, ticket, (token,), finished, output):
                self._deliver(stream, delivery)
        for event in report.events:
            if event.kind == pb.EVENT_KIND_FAILED and event.ticket in dispatcher.placed:
                self._blame.fault(self._client_of(event.ticket))
            for stream, delivery in dispatcher.event(worker, event):
                self._deliver(stream, delivery)
        dispatcher.placement.report(worker, load)
        self._act()

    def _is_current(self, ticket: str) -> bool:
        """It is in use here, or its client may yet ask for it."""
        dispatcher, client = self._dispatcher, self._client_of(ticket)
        is_claimed = client.outcome is Outcome.OPEN and ticket == client.claim[1]
        return is_claimed or ticket in dispatcher.placed or ticket in dispatcher.migrations.by_ticket

    def _act(self, watch: Callable[[list[Order]], None] | None = None) -> None:
        if not self.alive:
            return
        orders = self._dispatcher.decide(self._clock.now_s)
        if watch:
            watch(orders)
        for order in orders:
            match order:
                case Start(worker, ticket, stream) if stream.stage is not Stage.ENDED:
                    self.links[self._workers[worker]].command(Command(ticket, self._describe(order)))
                    if stream.on_trial:
                        self._blame.check_apart(worker, self._dispatcher.placement.members[worker].streams)
                case Keep(worker, ticket, position) if connection := self.links.get(self._workers[worker]):
                    connection.command(Command(ticket, keep=position))
                case Cancel(worker, ticket, final) if connection := self.links.get(self._workers[worker]):
                    connection.command(Command(ticket, final=final))
                case Cancel(worker, ticket):
                    self._left_behind[worker].append(ticket)
                case Fail(stream, reason):
                    self._close(client := self._callers[stream])
                    client.outcome = Outcome.FAILED
                    self._blame.check(client, reason)

    def _describe(self, order: Start) -> link.Start:
        stream = order.stream
        return link.Start(
            self._callers[stream].number,
            list(stream.output),
            stream.tokens,
            stream.max_tokens,
            order.source,
            order.predecessor,
            stream.checkpoint,
            order.adopt,
            order.prefixes,
            stream.keep,
            stream.on_trial,
            stream.skipped_tokens,
        )

    def _blame_stops(self, orders: list[Order]) -> None:
        """What a tick takes back met a fault if a worker was stopped a moment ago."""
        tickets = dict.fromkeys(order.ticket for order in orders if isinstance(order, Cancel))
        if tickets:
            self._world.counts["placements timed out"] += len(tickets)
        if self._clock.now_s < self._world.stopped_until_s + self._world.scenario.health.suspect_s:
            for ticket in tickets:
                self._blame.fault(self._client_of(ticket))

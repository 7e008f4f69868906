"""One request on one engine, as the event loop handles it."""

import asyncio

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request, RequestStatus

from baton.v1.transfer_pb2 import Block
from engine.core import Engine
from kvtransfer.names import BodyNames

GRAMMAR_POLL_S = 0.002


class Resident:
    def __init__(
        self, engine: Engine, request: EngineCoreRequest, output_token_ids: list[int], model: bytes
    ) -> None:
        """Hashes the prompt, so call it off the event loop."""
        self.engine = engine
        self.request: Request = engine.core.preprocess_add_request(request)[0]
        if output_token_ids:
            self.request.append_output_token_ids(output_token_ids)
        self._names = BodyNames(model, request.cache_salt, engine.layout.block_tokens)
        self.names(self.request.num_tokens)
        # Counts the times that its blocks were freed. Written on the engine's thread.
        self.departures = 0
        self.ended = False
        # Where this engine last took it up.
        self.origin = 0
        # Its body as last offered, and `departures` at that time. A restore shares only these very bytes.
        self.body: list[Block] = []
        self.body_departures: int | None = None
        self._pausers: set[object] = set()
        self._grammar_replayed = not self.request.use_structured_output

    def names(self, position: int) -> list[bytes]:
        return self._names.up_to(self.request.all_token_ids, position)

    def run_from(self, position: int, prefill_only: bool) -> None:
        """On the engine's thread, once it has the blocks of a snapshot at `position`."""
        request, self.origin = self.request, position
        request.status, request.num_computed_tokens = RequestStatus.WAITING, position
        request.spec_token_ids = []  # Drafts stay behind.
        if request.num_output_tokens:  # Its first prefill has reported.
            request.prefill_stats = None
        else:
            request.prefill_stats.set(request.num_prompt_tokens, position, 0)
        self.engine.run(request, prefill_only)

    def pause(self, pauser: object) -> None:
        """Until every pauser has let it resume, or it leaves."""
        self._pausers.add(pauser)
        self.engine.submit(lambda: self.engine.pause(self.request))

    def resume(self, pauser: object) -> None:
        def resume() -> None:
            if self.engine.is_paused(self.request) and not self.request.is_finished():
                self.engine.run(self.request)

        self._pausers.discard(pauser)
        if not self._pausers:
            self.engine.submit(resume)

    def leave(self, for_good: bool = True) -> None:
        """Free its blocks. If it may return, those just offered can be found until they are reused."""
        self._pausers.clear()
        body, body_departures = self.body, self.body_departures

        def leave() -> None:
            if not for_good and body_departures == self.departures:
                self.engine.pool.publish(body)
            self.ended = for_good
            self.departures += 1
            self.engine.remove(self.request)

        self.engine.submit(leave)

    async def replay_grammar(self) -> None:
        """Bring a fresh grammar to where the output stands."""
        if self._grammar_replayed or not self.request.num_output_tokens:
            return
        structured = self.request.structured_output_request
        while not structured.is_grammar_ready:  # noqa: ASYNC110 (vLLM keeps the future to itself)
            await asyncio.sleep(GRAMMAR_POLL_S)
        if isinstance(structured.grammar, Exception):
            raise structured.grammar
        manager, output = self.engine.core.structured_output_manager, list(self.request.output_token_ids)
        if not await asyncio.to_thread(manager.accept_tokens, self.request, output):
            raise ValueError("the grammar rejects the tokens so far")
        self._grammar_replayed = True

"""Sends known prompts through each kind of move, and compares them with runs that were never moved.

After each move, the prompt's blocks are checksummed again where they now lie. A prefill worker then
computes the prompt and the answer so far in one go, for the logprobs that the next token should have.
"""

import asyncio
import random
import statistics
from collections.abc import Mapping, Sequence
from operator import eq

from vllm.config import ModelConfig

from baton.v1 import worker_pb2 as pb
from baton.v1.admin_pb2 import Finding
from kvtransfer.errors import MoveError
from router.link import Link
from router.specimen import Specimen, SpecimenError

# One token short of a block, where a window is hardest to get right.
SHORT_TOKENS = 511
LONG_TOKENS = 32_767
# The answer must outlast all three moves.
ANSWER_TOKENS = 1024
LOGPROBS = 20
TIMEOUT_S = 300
_FIRST_PLAIN_TOKEN = 16


class Doctor:
    def __init__(self, workers: Sequence[Link], model: ModelConfig) -> None:
        self._pools = [[w for w in workers if w.info.role == role] for role in ("prefill", "decode")]
        self._model = model

    async def examine(self, tokens: int) -> list[Finding]:
        """Every worker takes part. One stream runs at a time, so that the network's counters are its own."""
        prefillers, decoders = self._pools
        room = self._model.max_model_len - min(ANSWER_TOKENS, self._model.max_model_len // 2)
        findings: list[Finding] = []
        for turn in range(max(map(len, self._pools))):
            route = [prefillers[turn % len(prefillers)], decoders[turn % len(decoders)]]
            if len(decoders) > 1:  # Far down the list, so that it tends to be on another node.
                route.append(decoders[(turn + len(decoders) // 2) % len(decoders)])
            for length in sorted({min(SHORT_TOKENS, tokens or room, room), min(tokens or LONG_TOKENS, room)}):
                try:
                    async with asyncio.timeout(TIMEOUT_S):
                        await self._follow(route, length, findings)
                except (SpecimenError, MoveError, ConnectionError, TimeoutError) as error:
                    findings[-1].error = str(error) or f"no answer in {TIMEOUT_S} s"
        return findings

    async def _follow(self, route: Sequence[Link], length: int, findings: list[Finding]) -> None:
        """An error is that of the last finding."""
        prompt = random.Random(length).choices(
            range(_FIRST_PLAIN_TOKEN, self._model.get_vocab_size()), k=length
        )
        prefiller, decoder, *others = (link.info.id for link in route)
        moves = [("hand-off", prefiller, decoder)]
        if route[1].load.stores:
            moves.append(("retraction", decoder, decoder))
        moves += [("migration", decoder, other) for other in others]
        specimen, marks = self._specimen(prompt), []
        findings.append(Finding(move="prefill", source=prefiller, prompt_tokens=length))
        async with specimen.connected(link.address for link in route):
            specimen.start(prefiller)
            await specimen.advance(prefiller, 1)
            source = await specimen.checksums(prefiller)
            findings.pop()
            for move, old, new in moves:
                findings.append(
                    found := Finding(move=move, source=old, destination=new, prompt_tokens=length)
                )
                transfer = await _move(specimen, move, old, new)
                found.bytes, found.seconds, found.transport = (
                    transfer.bytes,
                    transfer.seconds,
                    transfer.transport,
                )
                await specimen.advance(new, 1)
                landed = await specimen.checksums(new)
                found.blocks, found.exact_blocks = len(landed), sum(map(eq, landed, source))
                marks.append((found, len(specimen.output) - 1, landed))
        for found, position, landed in marks:
            reference = self._specimen([*prompt, *specimen.output[:position]])
            async with reference.connected([route[0].address]):
                reference.start(prefiller)
                await reference.advance(prefiller, 1)
                found.repeated_blocks = sum(map(eq, landed, await reference.checksums(prefiller)))
            found.logprob_difference = difference(specimen.logprobs[position], reference.logprobs[0])

    def _specimen(self, prompt: Sequence[int]) -> Specimen:
        most = self._model.max_logprobs
        max_tokens = min(len(prompt) + ANSWER_TOKENS, self._model.max_model_len)
        return Specimen(prompt, max_tokens, LOGPROBS if most < 0 else min(most, LOGPROBS))


async def _move(specimen: Specimen, move: str, old: str, new: str) -> pb.Transfer:
    if move == "retraction":
        specimen.retract(old)
    else:
        specimen.start(new, source=old, migrate=move == "migration")
    if move == "migration":
        await specimen.until(new, pb.EVENT_KIND_GRANTED)
        await specimen.until(old, pb.EVENT_KIND_LEFT)
    return (await specimen.until(new, pb.EVENT_KIND_LOADED)).transfer


def difference(moved: Mapping[int, float], reference: Mapping[int, float]) -> float:
    """The mean over the likeliest tokens. One that the reference does not list counts as its last."""
    least = min(reference.values())
    pairs = ((logprob, reference.get(token, least)) for token, logprob in moved.items())
    return statistics.fmean(0 if ours == theirs else abs(ours - theirs) for ours, theirs in pairs)

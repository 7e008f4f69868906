"""Times Baton's front end beside vllm-router and vLLM's API servers, with stub engines behind each."""

import argparse
import asyncio
import itertools
import os
import resource
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import uvloop
from tokenizers import Tokenizer

import stub_model
from front_end_clients import CLIENTS, Grpc, Http
from front_end_systems import SYSTEMS, Running

# Streams, and the time between two tokens of each. Every system keeps these paces on two cores.
LOADS = {1: 0.01, 100: 0.05, 2000: 1.0}
# Prompt tokens, and how often each is timed.
PROBES = {100: 21, 10_000: 11, 500_000: 3}
HUGE_PROMPT_TOKENS = 1_000_000
OPENING_AT_ONCE = 50


@dataclass
class Tally:
    tokens: int = 0
    messages: int = 0
    longest_gap_s: float = 0


class Texts:
    """English with some code in it: Python's own manual."""

    def __init__(self, model: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._ids = self._tokenizer.encode("\n".join(topics.values())).ids

    def prompt(self, tokens: int) -> str:
        return self._tokenizer.decode(list(itertools.islice(itertools.cycle(self._ids), tokens)))

    def script(self) -> list[int]:
        """Twenty words of reasoning, and then the answer."""
        pieces = ((token, self._tokenizer.decode([token])) for token in self._ids[:2000])
        words = [token for token, text in pieces if text[0] == " " and text[1:].isalpha()][:200]
        return [*words[:20], self._tokenizer.token_to_id("</think>"), *words[20:]]


@asynccontextmanager
async def streaming(client: Http | Grpc, body: bytes, count: int) -> AsyncIterator[Tally]:
    """Keeps that many streams open, from when each has begun."""
    tally, turns = Tally(), asyncio.Semaphore(OPENING_AT_ONCE)

    async def read() -> None:
        async with aclosing(client.stream(body)) as pieces:
            await anext(pieces)
            turns.release()
            last_s = time.monotonic()
            async for tokens in pieces:
                tally.tokens, tally.messages = tally.tokens + tokens, tally.messages + 1
                now_s = time.monotonic()
                tally.longest_gap_s, last_s = max(tally.longest_gap_s, now_s - last_s), now_s

    async with asyncio.TaskGroup() as group:
        readers = []
        for _ in range(count):
            await turns.acquire()
            readers.append(group.create_task(read()))
        for _ in range(OPENING_AT_ONCE):
            await turns.acquire()
        yield tally
        for reader in readers:
            reader.cancel()


async def first_tokens_ms(client: Http | Grpc, text: str, count: int, step_s: float) -> list[float]:
    """One at a time, at moments spread evenly over a step. Each begins differently, to miss any cache."""
    times_ms = []
    for number in range(count):
        body = client.encode(f"{time.monotonic_ns()} {text}", 2)
        await asyncio.sleep((number / count * step_s - time.monotonic()) % step_s)
        start_s = time.monotonic()
        async with aclosing(client.stream(body)) as pieces:
            await anext(pieces)
            times_ms.append((time.monotonic() - start_s) * 1000)
    return times_ms


async def measure(
    name: str, system: Running, client: Http | Grpc, model: Path, options: argparse.Namespace
) -> None:
    def report(what: str, figure: str) -> None:
        print(f"| {name} | {what} | {figure} | {os.getloadavg()[0]:.1f} |", flush=True)

    texts = Texts(model)
    script, endless = texts.script(), client.encode(texts.prompt(100), 100_000)
    probes = {tokens: texts.prompt(tokens) for tokens in options.prompts}
    stub_model.write_script(model, script, LOADS[1])
    await first_tokens_ms(client, texts.prompt(10_000), 8, LOADS[1])  # To warm up.
    for streams in options.streams:
        stub_model.write_script(model, script, step_s := LOADS[streams])
        async with streaming(client, endless, streams) as tally:
            await asyncio.sleep(1)
            tokens, messages, cpu_s = tally.tokens, tally.messages, system.cpu_s()
            await asyncio.sleep(options.seconds)
            tokens, messages, cpu_s = tally.tokens - tokens, tally.messages - messages, system.cpu_s() - cpu_s
            share = tokens * step_s / streams / options.seconds
            pace = f"{share:.0%} of the pace, {tokens / messages:.2f} a message"
            report(f"CPU a token, {streams} streams", f"{cpu_s / tokens * 1e6:.0f} us ({pace})")
            report(f"memory, {streams} streams", f"{system.resident_mb():.0f} MB")
            for size, text in probes.items():
                times_ms = await first_tokens_ms(client, text, PROBES[size], step_s)
                figure = f"{statistics.median(times_ms):.1f} ms ({min(times_ms):.1f} to {max(times_ms):.1f})"
                report(f"first token of {size}, beside {streams} streams", figure)
        await asyncio.sleep(1)
    if options.pause:
        stub_model.write_script(model, script, LOADS[1])
        huge = client.encode(texts.prompt(HUGE_PROMPT_TOKENS), 2)
        async with streaming(client, endless, 1) as tally, aclosing(client.stream(huge)) as pieces:
            await anext(pieces)
            await asyncio.sleep(0.1)
        report(f"longest gap beside a prompt of {HUGE_PROMPT_TOKENS}", f"{tally.longest_gap_s * 1000:.0f} ms")


async def main(options: argparse.Namespace) -> None:
    logs = options.logs or Path(tempfile.mkdtemp(prefix="front-end-"))
    stub_model.build(model := logs / "model")
    print(
        f"Logs are in {logs}.\n\n| System | Measure | Figure | Load average |\n|---|---|---|---|", flush=True
    )
    for name in options.systems:
        async with SYSTEMS[name](model, logs) as system:
            for protocol, address in system.addresses.items():
                client = CLIENTS[protocol](address)
                try:
                    await measure(f"{name} {protocol}", system, client, model, options)
                finally:
                    await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--streams", nargs="*", type=int, choices=LOADS, default=list(LOADS))
    parser.add_argument("--prompts", nargs="*", type=int, choices=PROBES, default=list(PROBES))
    parser.add_argument("--seconds", type=float, default=8, help="over which CPU time is counted")
    parser.add_argument(
        "--pause", action=argparse.BooleanOptionalAction, default=True, help="try a huge prompt"
    )
    parser.add_argument("--logs", type=Path, help="a folder for the logs and the stub model")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(main(parser.parse_args()))

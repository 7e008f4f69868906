"""Sends generated requests to Baton and to plain `vllm serve`, and compares the replies.

    python tests/support/differential.py COUNT [FIRST_SEED]

starts both on tiny-v4.
"""

import asyncio
import json
import os
import random
import runpy
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from running import running, wait_for

from baton import AsyncClient, BatonError, collect
from baton.requests import Options

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
ENGINE = {"max_model_len": 4096}
# What makes vLLM serve V4 in full, as Baton does by default.
V4_FLAGS = [
    *("--served-model-name", "tiny-v4", "--enable-prompt-tokens-details", "--enable-auto-tool-choice"),
    *("--reasoning-parser", "deepseek_v4", "--tool-call-parser", "deepseek_v4"),
]
TEXTS = ["Hello", "A baton passes from hand to hand, 手から手へ.", "line\n\n\tand 🙂 <b>", "word " * 150]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "杭州"]}, "sunny": {"type": "boolean"}},
    "required": ["city", "sunny"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": SCHEMA, "strict": True}
# tiny-v4's tab, line ends and space. Where a grammar allows them, it would write nothing else.
NO_BLANKS = dict.fromkeys((212, 213, 216, 235), -100)
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
SAMPLING = {
    "temperature": [0, 0.7, 1.5],
    "top_p": [0.5, 0.95],
    "top_k": [1, 40],
    "min_p": [0.05],
    "presence_penalty": [1.5, -1],
    "frequency_penalty": [0.8],
    "repetition_penalty": [1.3],
    "stop": ["e", ["ab", "zz", " t"]],
    "stop_token_ids": [list(range(500, 560))],
    "include_stop_str_in_output": [True],
    "ignore_eos": [True],
    "min_tokens": [1],
    "logit_bias": [{"400": 5, "600": -100}, {"1": 7}],
}
MORE_SAMPLING = {
    "n": [2, 3],
    "allowed_token_ids": [list(range(300, 340))],
    "bad_words": [["ab", "the"]],
    "skip_special_tokens": [False],
    "truncate_prompt_tokens": [5],
    "prompt_logprobs": [0, 2],
    "return_token_ids": [True],
    "return_tokens_as_token_ids": [True],
    "echo": [True],
    "cache_salt": ["salt"],
    "repetition_detection": [{"max_pattern_size": 2, "min_count": 2}],
}
FORMS = [
    {"structured_outputs": {"regex": r"[a-c]{3}-[0-9]{4}!"}},
    {"structured_outputs": {"choice": ["yes", "no", "多分"]}},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"grammar": 'root ::= "a" [0-9] "b"'}},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}},
]
FAULTS = [
    {"temperature": -1},
    {"top_p": 2},
    {"max_tokens": 5000},
    {"stop": [""]},
    {"logit_bias": {"5000": 1}},
    {"model": "other"},
    {"seed": "x"},
]
FORBIDDEN = -9999
# They differ between any two servers, or with what each has cached.
INCIDENTAL = {"id", "call_id", "created", "created_at", "completed_at", "system_fingerprint", "signature"}
INCIDENTAL |= {"prompt_tokens_details", "input_tokens_details", "cached_tokens_per_turn"}
INCIDENTAL |= {"cache_read_input_tokens", "cache_creation_input_tokens"}


def generate(seed):
    """A path and a body."""
    rng = random.Random(seed)

    def some(table, chance):
        return {name: rng.choice(values) for name, values in table.items() if rng.random() < chance}

    path = rng.choices([CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/tokenize"], [10, 7, 2, 1, 1])[0]
    text, tokens, stream = rng.choice(TEXTS), rng.choice([1, 2, 9, 24]), rng.random() < 0.5
    body = {"model": "tiny-v4"}
    if path == "/tokenize":
        prompt = rng.choice([{"prompt": text}, {"messages": conversation(rng, text)}])
        return path, body | prompt | some({"return_token_strs": [True]}, 0.5)
    if path == MESSAGES:
        messages = [{"role": "user", "content": text}]
        return path, body | {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": stream}
    body |= {"seed": seed, "stream": stream} | some(SAMPLING, 0.2)
    if path == RESPONSES:
        extras = {
            "instructions": ["Be brief."],
            "reasoning": [{"effort": "none"}],
            "thinking_token_budget": [3],
        }
        return path, body | {"input": text, "max_output_tokens": tokens} | some(extras, 0.4)
    body |= {"max_tokens": tokens} | some(MORE_SAMPLING, 0.1)
    body |= some({"stream_options": [{"include_usage": True}]}, 0.7 * stream)
    has_form = rng.random() < 0.25
    if path == COMPLETIONS:
        body["prompt"] = rng.choice([text, [rng.randrange(20, 1024) for _ in range(70)], [text, "Once"]])
        body |= some({"logprobs": [0, 3]}, 0.3)
        if has_form:  # vLLM takes any other prompt for unfinished reasoning, and ignores the form.
            body["prompt"] = f"{text}</think>"
    else:
        body["messages"] = conversation(rng, text)
        thinking = {
            "reasoning_effort": ["none", "none", "low", "max"],
            "chat_template_kwargs": [{"thinking": False}],
            "thinking_token_budget": [0, 3],
            "include_reasoning": [False],
        }
        body |= some(thinking, 0.3) | rng.choice([{}, {}, {"logprobs": True, "top_logprobs": 2}])
        if not has_form and rng.random() < 0.25:
            named = {"type": "function", "function": {"name": "weather"}}
            body["tools"] = [{"type": "function", "function": FUNCTION}]
            body["tool_choice"] = rng.choice(["auto", "none", "required", named])
            if body["tool_choice"] not in ("auto", "none"):  # Nothing may cut the call short.
                for name in (
                    "stop",
                    "stop_token_ids",
                    "allowed_token_ids",
                    "ignore_eos",
                    "repetition_detection",
                ):
                    body.pop(name, None)
                body |= {"max_tokens": 300, "thinking_token_budget": 2, "parallel_tool_calls": False}
                body["logit_bias"] = NO_BLANKS
                body.pop("truncate_prompt_tokens", None)
    if has_form:
        body |= rng.choice(FORMS)
        body.pop("allowed_token_ids", None)
    return path, body | (rng.choice(FAULTS) if rng.random() < 0.06 else {})


def conversation(rng, text):
    user = {"role": "user", "content": text}
    return rng.choice(
        [
            [user],
            [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": [{"type": "text", "text": text}]},
            ],
            [user, {"role": "assistant", "content": "So.", "reasoning": "Hm."}, user],
            [
                user,
                {"role": "assistant", "reasoning": "Look it up.", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
            ],
        ]
    )


def without_forbidden(top):
    """Tokens that a grammar forbids tie, and which of them vLLM lists depends on the batch."""
    rows = [row for row in top if (row or {}).get("logprob") != FORBIDDEN]
    return [row and {key: one for key, one in row.items() if one != FORBIDDEN} for row in rows]


def essence(value):
    if isinstance(value, dict):
        if isinstance(top := value.get("top_logprobs"), list):
            value = value | {"top_logprobs": without_forbidden(top)}
        return {key: essence(one) for key, one in value.items() if key not in INCIDENTAL}
    return list(map(essence, value)) if isinstance(value, list) else value


def join(whole, piece):
    """Adds a stream's event to those before it. Where a stream is cut into events is incidental too."""
    for key, value in piece.items():
        if key in ("choices", "tool_calls"):
            for one in value or ():
                join(whole.setdefault(key, {}).setdefault(one["index"], {}), one)
        elif isinstance(value, dict):
            join(whole.setdefault(key, {}), value)
        elif isinstance(value, list) or key in ("text", "content", "reasoning", "arguments", "thinking"):
            whole.update({key: whole.get(key, value[:0]) + value} if value else {})
        elif value is not None:
            whole[key] = value


async def over_http(client, path, body):
    reply = await client.post(path, json=body)
    if reply.headers["content-type"].startswith("application/json"):
        events = [reply.json()]
    else:
        events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    if error := next((event["error"] for event in events if event.get("error")), None):
        return {"error": error}  # vLLM's status is 200 if it refuses a stream late.
    if not body.get("stream"):
        return essence(events[0])
    if path == RESPONSES:
        texts = Counter()
        for event in events:
            texts[event["type"]] = (texts[event["type"]] or "") + event.get("delta", "")
        del events[-1]["response"]["usage"]["output_tokens_details"]  # As below.
        return essence(events[-1]["response"]) | texts
    whole = {}
    for event in events:
        join(whole, essence(event))
    whole.get("usage", {}).pop("completion_tokens_details", None)  # vLLM misses tokens that bring no text.
    return whole


def as_arguments(path, body):
    """The same request for the Python client, if gRPC has all its fields."""
    options = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    prompt = options.pop("messages" if path == CHAT else "prompt", None)
    if path == CHAT and options.get("logprobs"):
        options["logprobs"] = options.pop("top_logprobs")
    if path not in (CHAT, COMPLETIONS) or options.keys() - Options.__annotations__.keys():
        return None
    is_batch = isinstance(prompt, list) and isinstance(prompt[0], str)
    has_parts = path == CHAT and isinstance(prompt[-1]["content"], list)
    return None if is_batch or has_parts else (prompt, options)


async def over_grpc(client, prompt, options):
    try:
        choices = collect([response async for response in client.generate(prompt, **options)])
    except (BatonError, ValueError):
        return "refused"
    usage = choices[0].usage
    return [usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens] + [
        [
            choice.text,
            choice.reasoning,
            [[call.name, call.arguments] for call in choice.tool_calls],
            choice.finish_reason,
            [max(row.logprob, FORBIDDEN) for row in choice.logprobs],
        ]
        for choice in choices
    ]


def as_grpc(reply):
    """What `over_grpc` should give, from vLLM's whole reply."""
    if "error" in reply:
        return "refused"
    usage = reply["usage"]
    reasoning_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0)
    result = [usage["prompt_tokens"], usage["completion_tokens"], reasoning_tokens]
    for choice in reply["choices"]:
        message, logprobs = choice.get("message", {"content": choice.get("text")}), choice["logprobs"] or {}
        calls = [
            [call["function"]["name"], call["function"]["arguments"]]
            for call in message.get("tool_calls", ())
        ]
        chosen = logprobs.get("token_logprobs") or [row["logprob"] for row in logprobs.get("content") or ()]
        result.append(
            [message["content"] or "", message.get("reasoning") or "", calls, choice["finish_reason"], chosen]
        )
    return result


def leaves_that_differ(ours, theirs, path=""):
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from leaves_that_differ(ours.get(key, ...), theirs.get(key, ...), f"{path}/{key}")
    elif ours != theirs:
        yield f"{path}: Baton {ours!r}, vLLM {theirs!r}"


async def compare(cluster, vllm, seeds):
    """`vllm` is an asynchronous httpx client. Returns counts, and the differences."""
    counts, differences, turns = Counter(), [], asyncio.Semaphore(4)

    def note(kind, seed, ours, theirs):
        counts[kind] += 1
        differences.extend(f"seed {seed}, {kind}{leaf}" for leaf in leaves_that_differ(ours, theirs))

    async def one(seed):
        path, body = generate(seed)
        async with turns:
            ours, theirs = await asyncio.gather(over_http(http, path, body), over_http(vllm, path, body))
            note(path, seed, ours, theirs)
            counts["refused"] += "error" in theirs and bool(theirs["error"])
            if not body.get("stream") and (arguments := as_arguments(path, body)):
                note("gRPC", seed, await over_grpc(grpc, *arguments), as_grpc(theirs))

    async with (
        httpx.AsyncClient(base_url=cluster.http.base_url, trust_env=False, timeout=300) as http,
        AsyncClient(cluster.grpc) as grpc,
    ):
        await asyncio.gather(*map(one, seeds))
    return counts, differences


@contextmanager
def plain_server(folder, engine):
    """Yields a function that waits for it, and returns a client."""
    from engine.models import resolve_model

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engine = {"kv_cache_memory_bytes": 256 << 20, "max_num_batched_tokens": 300, "max_num_seqs": 16, **engine}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in engine.items()]
    command = [Path(sys.executable).with_name("vllm"), "serve", resolve_model("tiny-v4"), *V4_FLAGS, *flags]
    environment = os.environ | {"VLLM_USE_RUST_FRONTEND": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with (folder / "vllm.log").open("w") as log:
        address = ["--host", "127.0.0.1", "--port", str(port), "--distributed-executor-backend", "uni"]
        server = subprocess.Popen([*command, *address], env=environment, stdout=log, stderr=log)

    def is_healthy():
        assert server.poll() is None, (folder / "vllm.log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    def connect():
        wait_for(is_healthy, 600)
        return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300)

    try:
        yield connect
    finally:
        server.terminate()
        server.wait()


def main(count, first_seed=0):
    runpy.run_path(str(Path(__file__).parents[1] / "conftest.py"))  # The tests' environment.
    folder = Path(tempfile.mkdtemp(prefix="differential-"))
    config = {"model": "tiny-v4", "prefill": {"engine": ENGINE}, "decode": {"engine": ENGINE}}
    with plain_server(folder, ENGINE) as connect, running(folder, config) as cluster:
        counts, differences = asyncio.run(compare(cluster, connect(), range(first_seed, first_seed + count)))
    print(*differences, f"{dict(counts)}: {len(differences)} differ. Logs are in {folder}.", sep="\n")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

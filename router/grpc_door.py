"""The public gRPC API, over the same request path as HTTP."""

import logging
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.outputs import RequestOutput
from vllm.renderers import ChatParams, TokenizeParams
from vllm.sampling_params import RequestOutputKind, SamplingParams

from baton.client import RETRY_TRAILER
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceServicer
from router.cluster import Cluster, tenant
from router.errors import QueueFullError, UnavailableError
from router.resume import Resumable, Tokens, resumable

logger = logging.getLogger(__name__)

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
# A status travels in a header, and clients refuse large ones.
MAX_DETAIL_CHARS = 600
# Unsent tokens gather while a client is slow. Each message stays well below gRPC's usual 4 MiB.
MAX_MESSAGE_ENTRIES = 100_000


class InferenceService(InferenceServiceServicer):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._frontend = cluster, cluster.frontend
        self._defaults = self._frontend.model_config.get_diff_sampling_param()

    async def Generate(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext[Any, pb.GenerateResponse]
    ) -> None:
        try:
            async with aclosing(self._generate(request)) as responses:
                async for response in responses:
                    await context.write(response)
        except Exception as error:
            if context.done():  # The write failed because the client has gone.
                return
            if isinstance(error, QueueFullError):
                context.set_trailing_metadata([(RETRY_TRAILER, str(error.retry_after_s * 1000))])
            elif isinstance(error, UnavailableError) and error.final:
                context.set_trailing_metadata([(RETRY_TRAILER, "-1")])
            reply = create_error_response(error).error
            if reply.code not in _CODES:
                logger.exception("Generate failed")
            await context.abort(
                _CODES.get(reply.code, grpc.StatusCode.INTERNAL), reply.message[:MAX_DETAIL_CHARS]
            )

    async def _generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse]:
        tenant.set(request.tenant)
        resume, call = pb.Resume(), Resumable()
        resume.CopyFrom(request.resume)
        is_resumed = request.HasField("resume")
        request.ClearField("resume")
        if not self._cluster.key:
            raise UnavailableError("the cluster is starting")
        tokens = Tokens(self._cluster.key, request.SerializeToString(deterministic=True))
        if is_resumed:
            call.claim, call.token_ids = tokens.read(resume.token), list(resume.token_ids)
        resumable.set(call)
        self._cluster.check_admission(1)  # Before the work of tokenizing.
        given = {
            field.name: list(value) if field.is_repeated else value
            for field, value in request.sampling.ListFields()
        }
        prompt = await self._render(request)
        self._frontend.check_prompt(prompt)
        usage = pb.Usage(prompt_tokens=len(prompt["prompt_token_ids"]), completion_tokens=len(call.token_ids))
        max_tokens = get_max_tokens(
            self._frontend.model_config.max_model_len,
            given.get("max_tokens"),
            usage.prompt_tokens,
            self._defaults,
        )
        sampling = SamplingParams(
            **{**self._defaults, **given, "max_tokens": max_tokens},
            output_kind=RequestOutputKind.DELTA,
            skip_clone=True,
        )
        if sampling.stop and self._frontend.renderer.tokenizer is None:
            raise ValueError("stop strings need a tokenizer")
        outputs = self._frontend.generate(prompt, sampling, uuid.uuid4().hex, priority=request.priority)
        async with aclosing(outputs):
            async for output in outputs:
                usage.completion_tokens += len(output.outputs[0].token_ids)
                responses = _responses(output, usage)
                if resume.HasField("text_chars"):
                    responses[0].text = call.text[resume.text_chars :] + responses[0].text
                    resume.ClearField("text_chars")
                if not responses[0].finish_reason:
                    responses[0].resume_token = tokens.news(call)
                for response in responses:
                    yield response

    async def _render(self, request: pb.GenerateRequest) -> dict[str, Any]:
        renderer, kind = self._frontend.renderer, request.WhichOneof("prompt")
        limits = TokenizeParams(
            max_total_tokens=self._frontend.model_config.max_model_len,
            add_special_tokens=kind != "chat",
            max_total_tokens_param="max_model_len",
        )
        if kind == "token_ids":
            return (
                await renderer.render_cmpl_async([{"prompt_token_ids": list(request.token_ids.ids)}], limits)
            )[0]
        if kind is None:
            raise ValueError("the request has no prompt: set text, chat or token_ids")
        if renderer.tokenizer is None:
            raise ValueError("this model is served without a tokenizer: send token_ids")
        if kind == "text":
            return (await renderer.render_cmpl_async([{"prompt": request.text}], limits))[0]
        messages = [{"role": message.role, "content": message.content} for message in request.chat.messages]
        if not messages or any(
            message["role"] not in ("system", "user", "assistant") for message in messages
        ):
            raise ValueError("a chat needs messages, each with the role system, user or assistant")
        template = ChatParams(chat_template_kwargs={"add_generation_prompt": True})
        return (await renderer.render_chat_async([messages], template, limits))[1][0]


def _responses(output: RequestOutput, usage: pb.Usage) -> list[pb.GenerateResponse]:
    (choice,) = output.outputs
    if choice.finish_reason in ("abort", "error"):
        raise RuntimeError("the engine could not finish the request")
    responses = [pb.GenerateResponse()]
    if choice.logprobs is None:
        responses[0].token_ids.extend(choice.token_ids)
    entries = 0
    for token, row in zip(choice.token_ids, choice.logprobs or (), strict=False):
        if entries >= MAX_MESSAGE_ENTRIES:
            responses.append(pb.GenerateResponse())
            entries = 0
        entries += len(row)
        responses[-1].token_ids.append(token)
        responses[-1].logprobs.add(
            logprob=row[token].logprob, top={i: entry.logprob for i, entry in row.items()}
        )
    last = responses[-1]
    last.text = choice.text
    if output.finished:
        last.finish_reason = (
            pb.FINISH_REASON_LENGTH if choice.finish_reason == "length" else pb.FINISH_REASON_STOP
        )
        last.usage.CopyFrom(usage)
    return responses

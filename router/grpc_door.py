"""The public gRPC API, over the same request path as HTTP."""

import asyncio
import logging
import uuid
from typing import Any, NoReturn

import grpc
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from baton.client import RETRY_TRAILER
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceServiceServicer
from engine.frontend import REPLAY_TOKENS
from engine.private_logs import describe
from router.caller import caller
from router.cluster import Cluster
from router.errors import RefusalError, UnavailableError, refusing
from router.grpc_answer import Answer
from router.grpc_requests import to_openai
from router.resume import Resumable, Tokens, resumable

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
# A status travels in a header, and clients refuse large ones.
MAX_DETAIL_CHARS = 600


class InferenceService(InferenceServiceServicer):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._frontend, self._serving = cluster, cluster.frontend, cluster.serving

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        try:
            await self._generate(request, context)
        except Exception as error:
            if not context.done():  # Otherwise a write failed because the client has gone.
                await _abort(context, error)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        try:
            with refusing():
                caller.get().admit(0)
            fields = {field.name: value for field, value in request.ListFields()}
            prompt = await self._serving.render(to_openai(pb.GenerateRequest(**fields)))
        except Exception as error:
            await _abort(context, error)
        return pb.TokenizeResponse(token_ids=prompt["prompt_token_ids"])

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        max_model_len = self._frontend.model_config.max_model_len
        return pb.ListModelsResponse(names=self._serving.names, max_model_len=max_model_len)

    async def _generate(self, request: pb.GenerateRequest, context: Context) -> None:
        with refusing():
            caller.get().name_tenant(request.tenant)
        call, tokens = self._read_resume(request)
        resumable.set(call)
        self._cluster.check_admission(1)  # Before the work of tokenizing.
        plan = await self._serving.plan(to_openai(request))
        steps = await self._frontend.start(
            uuid.uuid4().hex, plan.prompt, plan.sampling, priority=request.priority, **plan.options
        )
        try:
            answer = Answer(plan)
            if call and call.claim:
                answer.resume(call.claim.cached_tokens)
                for count, step in enumerate(zip(call.token_ids, call.texts, strict=True), 1):
                    answer.skip(*step)
                    if not count % REPLAY_TOKENS:
                        await asyncio.sleep(0)
            while not answer.is_finished:
                for response in answer.responses(await steps.take()):
                    if call and response.token_ids and not response.finish_reason:
                        response.resume_token = tokens.news(call, answer.cached_tokens)
                    await context.write(response)
        except BaseException:
            await self._frontend.abort(steps.request_id, internal=True)
            raise

    def _read_resume(self, request: pb.GenerateRequest) -> tuple[Resumable | None, Tokens]:
        """Takes it out of the request. Only an answer of one choice is resumable."""
        if not self._cluster.key:
            raise UnavailableError("the cluster is starting")
        token, token_ids = request.resume.token, list(request.resume.token_ids)
        is_resumed, has_one_choice = request.HasField("resume"), request.sampling.n <= 1
        request.ClearField("resume")
        tokens = Tokens(self._cluster.key, caller.get().tenant, request.SerializeToString(deterministic=True))
        if not is_resumed:
            return Resumable() if has_one_choice else None, tokens
        if not has_one_choice:
            raise ValueError("an answer with n above 1 cannot be resumed")
        return Resumable(tokens.read(token), token_ids), tokens


async def _abort(context: Context, error: Exception) -> NoReturn:
    if isinstance(error, RefusalError) and error.retry_after_s:
        context.set_trailing_metadata([(RETRY_TRAILER, str(error.retry_after_s * 1000))])
    elif isinstance(error, UnavailableError) and error.final:
        context.set_trailing_metadata([(RETRY_TRAILER, "-1")])
    reply = create_error_response(error).error
    if reply.code not in _CODES:
        logger.error("A call failed:\n%s", describe(error))
    await context.abort(_CODES.get(reply.code, grpc.StatusCode.INTERNAL), reply.message[:MAX_DETAIL_CHARS])

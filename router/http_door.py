"""The HTTP API: vLLM's own routes on the cluster, with metrics and health."""

from argparse import Namespace

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette import exceptions
from vllm.entrypoints.anthropic import api_router as messages
from vllm.entrypoints.openai.chat_completion import api_router as chat
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.responses import api_router as responses
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.middleware.x_request_id import XRequestIdMiddleware
from vllm.entrypoints.serve.tokenize import api_router as tokenize

from engine import limits
from router.cluster import Cluster
from router.errors import RefusalError, UnavailableError
from router.http_exchange import ExchangeMiddleware, error_reply
from router.metrics import ClusterCollector


def build_app(cluster: Cluster) -> FastAPI:
    app, serving = FastAPI(openapi_url=None), cluster.serving
    state = app.state
    state.engine_client, state.server, state.args = cluster.frontend, None, Namespace(log_error_stack=False)
    state.openai_serving_models, state.serving_tokenization = serving.models, serving.tokenization
    state.openai_serving_completion = serving.completions
    has_chat = cluster.frontend.renderer.tokenizer is not None
    state.openai_serving_chat = serving.chat if has_chat else None
    state.openai_serving_responses = serving.responses if has_chat else None
    state.anthropic_serving_messages = serving.messages if has_chat else None
    state.openai_serving_chat_batch = None
    for module in (chat, completions, responses, messages, models, tokenize):
        app.include_router(module.router, dependencies=[Depends(_check_nesting)])
    init_exception_handler(app)
    app.add_exception_handler(exceptions.HTTPException, app.exception_handlers[HTTPException])  # 404 and 405
    app.add_middleware(ExchangeMiddleware)
    app.add_middleware(XRequestIdMiddleware)
    state.metrics = CollectorRegistry()
    state.metrics.register(ClusterCollector(cluster))

    @app.exception_handler(RefusalError)
    async def refuse(request: Request, error: RefusalError) -> Response:
        return error_reply(error)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health/live")
    async def live() -> Response:
        return Response()

    @app.get("/health")
    @app.get("/health/ready")
    async def ready() -> Response:
        if problem := cluster.problem:
            raise UnavailableError(problem)
        return Response()

    return app


async def _check_nesting(request: Request) -> None:
    body = await request.body()
    if body.count(b"[") + body.count(b"{") > limits.MAX_NESTING:
        limits.check_nesting("the body", await request.json())

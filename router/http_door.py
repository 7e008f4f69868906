"""The HTTP API: vLLM's own OpenAI serving layer on the cluster, with metrics and health."""

from argparse import Namespace

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.openai.completion import api_router as completions
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models import api_router as models
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.renderers.online_renderer import OnlineRenderer

from baton.client import MAX_MESSAGE_BYTES
from router.cluster import Cluster, tenant
from router.errors import QueueFullError, UnavailableError
from router.metrics import ClusterCollector

TENANT_HEADER = "x-baton-tenant"


def build_app(cluster: Cluster) -> FastAPI:
    frontend, name = cluster.frontend, cluster.frontend.model_config.served_model_name
    app = FastAPI(openapi_url=None)
    app.state.engine_client = frontend
    app.state.args = Namespace(log_error_stack=False)
    app.state.openai_serving_models = OpenAIServingModels(frontend, [BaseModelPath(name, name)])
    app.state.openai_serving_completion = _Completions(
        frontend,
        app.state.openai_serving_models,
        online_renderer=OnlineRenderer(frontend.model_config, frontend.renderer, request_logger=None),
        request_logger=None,
    )
    completions.attach_router(app)
    models.attach_router(app)
    init_exception_handler(app)
    app.add_middleware(_TenantMiddleware)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_MESSAGE_BYTES)
    registry = CollectorRegistry()
    registry.register(ClusterCollector(cluster))

    @app.exception_handler(QueueFullError)
    async def refuse(request: Request, error: QueueFullError) -> Response:
        body = create_error_response(error).model_dump()
        return JSONResponse(body, error.http_status, {"retry-after": str(error.retry_after_s)})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        if problem := cluster.problem:
            raise UnavailableError(problem)
        return Response()

    return app


class _Completions(OpenAIServingCompletion):
    async def render_completion_request(self, request: object) -> object:
        prompts = await super().render_completion_request(request)
        for prompt in prompts if isinstance(prompts, list) else ():
            self.engine_client.check_prompt(prompt)
        return prompts


class _TenantMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant.set(Headers(scope=scope).get(TENANT_HEADER, ""))
        await self._app(scope, receive, send)

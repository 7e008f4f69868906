"""Checks each call's key before a front door sees it, and sets its `caller`."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
import psutil
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.config import is_loopback
from router.caller import AccessError, Caller, caller
from router.credentials import Credentials
from router.keys import Purpose, digest
from router.meter import Meter

TENANT_HEADER = b"x-baton-tenant"
OPEN_PATHS = frozenset(("/health", "/health/live", "/health/ready"))

Need = tuple[tuple[Purpose, ...], str]
_TENANT: Need = ("tenant",), "a tenant's key"
_METRICS: Need = ("metrics", "admin"), "a metrics key or an admin key"
_ADMIN: Need = ("admin",), "an admin key"
_ANY: Need = ("tenant", "metrics", "admin"), "a key"
# By gRPC service. Others need a tenant's key.
_NEEDS: dict[str, Need | None] = {
    "baton.v1.AdminService": _ADMIN,
    "grpc.health.v1.Health": None,
    "grpc.reflection.v1alpha.ServerReflection": _ANY,
    "grpc.reflection.v1.ServerReflection": _ANY,
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Handler = Any
Context = grpc.aio.ServicerContext[Any, Any]


class Gate:
    def __init__(self, credentials: Credentials, meter: Meter) -> None:
        self._credentials, self._meter = credentials, meter

    @property
    def has_keys(self) -> bool:
        return self._credentials.holders is not None

    def enter(self, need: Need, authorization: str, api_key: str) -> Caller:
        """Takes the values of the two headers that can hold a key. Raises `AccessError`."""
        tenant = ""
        if (holders := self._credentials.holders) is not None:
            purposes, wanted = need
            scheme, _, key = authorization.partition(" ")
            if not (key := key.strip() if scheme.lower() == "bearer" else api_key):
                problem = f"this call needs {wanted}, as the header `authorization: Bearer KEY`"
                raise AccessError(problem, 401, "missing_api_key")
            if not (holder := holders.get(digest(key))):
                raise AccessError("the key is not one of this cluster's", 401, "invalid_api_key")
            if holder.purpose not in purposes:
                raise AccessError(f"this call needs {wanted}", 403, "insufficient_permissions")
            tenant = holder.tenant
        caller.set(entered := Caller(self._meter, tenant))
        return entered


class GrpcGate(grpc.aio.ServerInterceptor):
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Handler]], handler_call_details: Any
    ) -> Handler:
        service = handler_call_details.method.removeprefix("/").partition("/")[0]
        if need := _NEEDS.get(service, _TENANT):
            headers = dict(handler_call_details.invocation_metadata)
            try:
                entered = self._gate.enter(
                    need, headers.get("authorization", ""), headers.get("x-api-key", "")
                )
                entered.traceparent = headers.get("traceparent", "")
            except AccessError as error:
                return _refusal(error)
        handler = await continuation(handler_call_details)
        return (
            self._local_only(handler) if handler and need is _ADMIN and not self._gate.has_keys else handler
        )

    def _local_only(self, handler: Handler) -> Handler:
        async def call(request: object, context: Context) -> object:
            if not is_local(context.peer()):
                problem = "a cluster without keys takes admin calls only from the router's own machine"
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
            return await handler.unary_unary(request, context)

        return grpc.unary_unary_rpc_method_handler(
            call, handler.request_deserializer, handler.response_serializer
        )


def is_local(peer: str) -> bool:
    """For a gRPC peer, such as `ipv4:10.0.0.1:4711`."""
    host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    return is_loopback(host) or any(
        host == one.address for card in psutil.net_if_addrs().values() for one in card
    )


def _refusal(error: AccessError) -> Handler:
    """It streams both ways, so it suits any call and reads no message."""
    code = grpc.StatusCode.UNAUTHENTICATED if error.status == 401 else grpc.StatusCode.PERMISSION_DENIED

    async def refuse(requests: Iterable[object], context: Context) -> NoReturn:
        await context.abort(code, str(error))

    return grpc.stream_stream_rpc_method_handler(refuse)


class HttpGate:
    """ASGI middleware. It refuses before the body is read."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app, self._gate = app, gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in OPEN_PATHS:
            try:
                self._enter(scope)
            except AccessError as error:
                app = _reply(error)
        await app(scope, receive, send)

    def _enter(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        authorization, api_key, tenant, traceparent = (
            headers.get(name, b"").decode(errors="replace")
            for name in (b"authorization", b"x-api-key", TENANT_HEADER, b"traceparent")
        )
        need = _METRICS if scope["path"].startswith("/metrics") else _TENANT
        entered = self._gate.enter(need, authorization, api_key)
        entered.name_tenant(tenant)
        entered.traceparent = traceparent
        if scope["method"] == "POST" and need is _TENANT:
            entered.admit(0)


def _reply(error: AccessError) -> JSONResponse:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else {}
    if error.retry_after_s:
        headers["retry-after"] = str(error.retry_after_s)
    body = {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
    return JSONResponse(body, error.status, headers)

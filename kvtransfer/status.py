"""Carries a move's errors across gRPC."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from kvtransfer.errors import DamagedError, MoveError, StoreFullError

_CODES = {
    MoveError: grpc.StatusCode.ABORTED,
    DamagedError: grpc.StatusCode.DATA_LOSS,
    StoreFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_ERRORS = {code: error for error, code in _CODES.items()}


@asynccontextmanager
async def status_from_error(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    try:
        yield
    except MoveError as error:
        await context.abort(_CODES[type(error)], str(error))


@contextmanager
def raise_from_status() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise _ERRORS.get(error.code(), MoveError)(error.details()) from None
    except (asyncio.InvalidStateError, grpc.aio.BaseError) as error:  # The call or its channel had ended.
        raise MoveError("the other place is gone") from error

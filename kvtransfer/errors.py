"""The ways in which a move fails, and their gRPC status codes. None harms the source."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc


class MoveError(Exception):
    """The snapshot did not arrive."""

    code = grpc.StatusCode.ABORTED


class DamagedError(MoveError):
    """Bytes arrived that fail their checksums."""

    code = grpc.StatusCode.DATA_LOSS


class StoreFullError(MoveError):
    """The store has no room, even without its cached blocks."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


_BY_CODE = {error.code: error for error in (DamagedError, StoreFullError)}


@asynccontextmanager
async def status_from_error(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    try:
        yield
    except MoveError as error:
        await context.abort(error.code, str(error))


@contextmanager
def raise_from_status() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise _BY_CODE.get(error.code(), MoveError)(error.details()) from None
    except (asyncio.InvalidStateError, grpc.aio.BaseError) as error:  # The call or its channel had ended.
        raise MoveError("the other place is gone") from error

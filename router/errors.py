"""Why the cluster turns a sound request away. vLLM's serving layer knows their HTTP status."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from vllm.exceptions import GracefulHTTPError

from router.caller import AccessError


class UnavailableError(GracefulHTTPError):
    def __init__(self, message: str, final: bool = False) -> None:
        """If `final`, no other router would do better."""
        super().__init__(message, HTTPStatus.SERVICE_UNAVAILABLE)
        self.final = final


class RefusalError(GracefulHTTPError):
    def __init__(self, message: str, status: int, retry_after_s: int) -> None:
        """`retry_after_s` is 0 if waiting will not help."""
        super().__init__(message, HTTPStatus(status))
        self.retry_after_s = retry_after_s


@contextmanager
def refusing() -> Iterator[None]:
    """Turns what a `Caller` raises into an error that vLLM passes on."""
    try:
        yield
    except AccessError as error:
        raise RefusalError(str(error), error.status, error.retry_after_s) from None

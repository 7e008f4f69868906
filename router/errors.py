"""Why the cluster turns a sound request away. vLLM's serving layer knows their HTTP status."""

from http import HTTPStatus

from vllm.exceptions import GracefulHTTPError


class UnavailableError(GracefulHTTPError):
    def __init__(self, message: str, final: bool = False) -> None:
        """If `final`, no other router would do better."""
        super().__init__(message, HTTPStatus.SERVICE_UNAVAILABLE)
        self.final = final


class QueueFullError(GracefulHTTPError):
    def __init__(self, retry_after_s: int) -> None:
        super().__init__(f"the queue is full; retry in {retry_after_s} s", HTTPStatus.TOO_MANY_REQUESTS)
        self.retry_after_s = retry_after_s

"""Keeps what clients send, and what they are sent, out of a router's log."""

import logging
import traceback

from vllm.exceptions import GracefulHTTPError, VLLMClientError

# The parts of vLLM that handle requests.
_SERVING = ("entrypoints", "parser", "reasoning", "renderers", "tool_parsers", "v1.structured_output")
_LOGGERS = tuple(f"vllm.{part}" for part in _SERVING)


def keep_requests_out_of_logs() -> None:
    """Call it once vLLM's serving layer is imported."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(_LOGGERS):
            logging.getLogger(name).addFilter(_censor_vllm)
    logging.getLogger("uvicorn.error").addFilter(_censor_exception)


def describe(error: BaseException) -> str:
    """Where it and its causes were raised, without their messages, which may quote a request."""
    cause = f"{describe(error.__cause__)}\nThat caused:\n" if error.__cause__ else ""
    return f"{cause}{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"


def _censor_vllm(record: logging.LogRecord) -> bool:
    record.args = ()  # What is left is the format.
    return _censor_exception(record)


def _censor_exception(record: logging.LogRecord) -> bool:
    """A refusal is its client's news, so it is not logged at all."""
    if error := record.exc_info and record.exc_info[1]:
        record.exc_info, record.exc_text = None, describe(error)
    return not isinstance(error, VLLMClientError | GracefulHTTPError)

"""One log file for each actor, and the search for a failure's cause in it."""

import json
import logging.config
import os
import re
import sys
from pathlib import Path

_TAIL_BYTES = 256 << 10
_ERROR = re.compile(r"\b\w*(?:Error|Exception): \S.*|Fatal Python error: .*")
_RANK = re.compile(r"\bWorker\w*_TP(\d+)")


def redirect_output(path: Path) -> None:
    """Sends this process's output, and its future children's, to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)


def configure(path: Path, member: str, log_format: str) -> None:
    """Call it before vLLM is imported. For JSON, vLLM's processes read their settings from beside `path`."""
    if log_format == "text":
        logging.basicConfig(format="%(levelname)s %(asctime)s [%(name)s] %(message)s")
        return
    formatter = {
        "()": "pythonjsonlogger.json.JsonFormatter",
        "format": "%(levelname)s %(name)s %(process)s %(message)s",
        "rename_fields": {"levelname": "level", "name": "logger"},
        "static_fields": {"member": member},
        "timestamp": True,
    }
    settings = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": formatter},
        "handlers": {"log": {"class": "logging.StreamHandler", "formatter": "json"}},
        "root": {"handlers": ["log"]},
        "loggers": {"vllm": {"level": os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()}},
    }
    (file := path.with_suffix(".logging.json")).write_text(json.dumps(settings))
    os.environ["VLLM_LOGGING_CONFIG_PATH"] = str(file)
    logging.config.dictConfig(settings)
    logging.captureWarnings(True)


def first_error(path: Path) -> str | None:
    """The first exception in the log's last part, if there is one and the log is on this node."""
    try:
        with path.open("rb") as log:
            log.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            lines = log.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    # vLLM logs the exceptions that it survives as warnings.
    for line in lines:
        if "WARNING" not in line and (error := _ERROR.search(line)):
            rank = _RANK.search(line)
            return error.group() + (f" (tensor-parallel rank {rank[1]})" if rank else "")
    return None

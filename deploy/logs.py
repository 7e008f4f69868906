"""One log file for each actor, and the search for a failure's cause in it."""

import os
import re
import sys
from pathlib import Path

_TAIL_BYTES = 256 << 10
_ERROR = re.compile(r"\b\w*(?:Error|Exception): \S.*|Fatal Python error: .*")


def redirect_output(path: Path) -> None:
    """Sends this process's output, and its future children's, to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)


def first_error(path: Path) -> str | None:
    """The first exception in the log's last part, if there is one and the log is on this node."""
    try:
        with path.open("rb") as log:
            log.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            lines = log.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    # vLLM logs the exceptions that it survives as warnings.
    matches = (_ERROR.search(line) for line in lines if "WARNING" not in line)
    return next((match.group() for match in matches if match), None)

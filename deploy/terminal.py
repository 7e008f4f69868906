"""What the commands print."""

import json
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import typer

from baton.client import Client
from baton.v1.inference_pb2 import GenerateResponse


def printed(responses: Iterator[GenerateResponse]) -> Iterator[GenerateResponse]:
    """Prints reasoning on stderr and text on stdout as they pass, and ends each with a line break."""
    last = None
    try:
        for response in responses:
            for piece, file in ((response.reasoning, sys.stderr), (response.text, sys.stdout)):
                if piece:
                    if last and last is not file:
                        print(file=last, flush=True)
                    print(piece, end="", file=(last := file), flush=True)
            yield response
    finally:
        if last:
            print(file=last, flush=True)


def status(client: Client, as_json: bool) -> str:
    response = client.status()
    tables = {kind: list(map(_record, getattr(response, kind))) for kind in ("workers", "routers", "stores")}
    return json.dumps(tables) if as_json else "\n\n".join(map(table, filter(None, tables.values())))


def _record(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def table(records: list[dict[str, Any]]) -> str:
    rows = [[name.upper() for name in records[0]], *([str(cell) for cell in row.values()] for row in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(1)

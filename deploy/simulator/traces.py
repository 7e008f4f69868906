"""Reads request traces: Mooncake's JSON Lines and Azure's CSV, each plain or as .xz."""

import csv
import itertools
import json
import lzma
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from deploy.simulator.costs import V4_FLASH
from deploy.simulator.scenario import Request

MAX_LINES = 2_000_000
MAX_LINE_CHARACTERS = 1 << 20
MAX_TOKENS = 1 << 24
MAX_SPAN_DAYS = 366
# A CSV file's header may follow a title.
MAX_TITLE_LINES = 20

MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length")
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")

MOONCAKE_BLOCK_TOKENS = 512

# Seconds, prompt tokens, output tokens and the prompt's blocks.
Row = tuple[float, int, int, list[int] | None]


class TraceError(ValueError):
    """A trace cannot be used. The message names the file, the line and the cause."""


def read_trace(path: Path, speed: float = 1) -> list[Request]:
    """Its requests by time, the first at 0, arriving `speed` times as fast as recorded."""
    lines = _Lines()
    try:
        opener: Any = lzma.open if path.suffix.lower() == ".xz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            rows = sorted(_rows(lines.of(file)), key=lambda row: row[0])
    except (lzma.LZMAError, EOFError) as error:
        raise TraceError(f"{path}: not a whole .xz file ({error})") from None
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TraceError(f"{path}: not UTF-8 text; save it as UTF-8, plain or as .xz") from None
    except (ValueError, csv.Error) as error:
        raise TraceError(f"{path}, line {lines.number}: {error}") from None
    if not rows:
        raise TraceError(f"{path}: no requests")
    first_s = rows[0][0]
    if rows[-1][0] - first_s > MAX_SPAN_DAYS * 86_400:
        raise TraceError(f"{path}: its times span more than {MAX_SPAN_DAYS} days")
    return [
        Request((at_s - first_s) / speed, prompt, output, block_ids=ids) for at_s, prompt, output, ids in rows
    ]


class _Lines:
    """A file's lines that are not blank, and the number of the last one read."""

    number = 0

    def of(self, file: TextIO) -> Iterator[str]:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            self.number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"a line may have at most {MAX_LINE_CHARACTERS:,} characters")
            if self.number > MAX_LINES:
                raise ValueError(f"a trace may have at most {MAX_LINES:,} lines")
            if line.strip():
                yield line


def _rows(lines: Iterator[str]) -> Iterable[Row]:
    if (first := next(lines, None)) is None:
        return ()
    lines = itertools.chain([first], lines)
    return map(_mooncake_row, lines) if first.lstrip().startswith(("{", "[")) else _azure_rows(lines)


def _mooncake_row(line: str) -> Row:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"each line should be one JSON object ({getattr(error, 'msg', error)})") from None
    if not isinstance(record, dict):
        raise ValueError("each line should be one JSON object")
    fields = {_plain(key): value for key, value in record.items()}
    for name in MOONCAKE_FIELDS:
        if _plain(name) not in fields:
            raise ValueError(f"{name} is missing")
    time_ms, *counts = (fields[_plain(name)] for name in MOONCAKE_FIELDS)
    if not 0 <= (time_s := _number(time_ms) / 1000) < float("inf"):
        raise ValueError(f"timestamp should be a number of milliseconds, not {time_ms!r:.60}")
    prompt, output = map(_tokens, MOONCAKE_FIELDS[1:], counts)
    return time_s, prompt, output, _block_ids(fields.get("hashids"), prompt)


def _block_ids(hash_ids: object, prompt_tokens: int) -> list[int] | None:
    """A last block that is not full has an id of its own, which says nothing of the tokens in it."""
    if hash_ids is None:
        return None
    if not isinstance(hash_ids, list) or any(type(number) is not int for number in hash_ids):
        raise ValueError(f"hash_ids should be a list of integers, not {hash_ids!r:.60}")
    parts = range(MOONCAKE_BLOCK_TOKENS // V4_FLASH.block_tokens)
    return [number for number in hash_ids[: prompt_tokens // MOONCAKE_BLOCK_TOKENS] for _ in parts]


def _azure_rows(lines: Iterator[str]) -> Iterator[Row]:
    delimiter, header = _header(lines)
    columns = [header.index(_plain(name)) for name in AZURE_COLUMNS]
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        if not "".join(cells).strip():
            continue
        if len(cells) <= max(columns) or "".join(cells[len(header) :]).strip():
            raise ValueError(f"the row has {len(cells)} cells, and the header {len(header)}")
        time, *counts = (cells[column].strip() for column in columns)
        try:
            moment = datetime.fromisoformat(time)
        except ValueError:
            raise ValueError(f"TIMESTAMP should be like 2023-11-16 18:15:46.68, not {time!r:.60}") from None
        prompt, output = map(_tokens, AZURE_COLUMNS[1:], counts)
        yield moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), prompt, output, None


def _header(lines: Iterator[str]) -> tuple[str, list[str]]:
    """The delimiter, and the columns' plain names."""
    for line in itertools.islice(lines, MAX_TITLE_LINES + 1):
        for delimiter in ",;\t|":
            header = [_plain(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if all(_plain(name) in header for name in AZURE_COLUMNS):
                if repeated := [name for name in AZURE_COLUMNS if header.count(_plain(name)) > 1]:
                    raise ValueError(f"the header has {repeated[0]} twice")
                return delimiter, header
    raise ValueError(f"up to here, found neither JSON objects nor a header with {', '.join(AZURE_COLUMNS)}")


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _number(value: object) -> float:
    """NaN if it is none."""
    try:
        return float(str(value))
    except ValueError:
        return float("nan")


def _tokens(name: str, value: object) -> int:
    count = _number(value)
    # "1.000" is a thousand in much of Europe.
    if not (1 <= count <= MAX_TOKENS and count.is_integer()) or str(value).endswith(".000"):
        raise ValueError(f"{name} should be from 1 to {MAX_TOKENS}, in plain digits, not {value!r:.60}")
    return int(count)

"""Prints each result and rewrites results.json, results.md and logs.txt, so a killed run loses nothing."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from deploy.logs import first_error
from measures import Figures, Spread

_LOG_BYTES = 1 << 20
_TAIL_LINES = 8
_TAIL_COLUMNS = 300


@dataclass
class Result:
    scenario: str
    system: str
    figures: Figures = field(default_factory=dict)
    error: str | None = None
    log_tail: str = ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:500]


def tails(logs: Iterable[Path], lines: int = _TAIL_LINES) -> str:
    """The end of each log, and its first error, which a long traceback would push out of sight."""
    shown = []
    for log in logs:
        cause = [f"first error: {error}"] if (error := first_error(log)) else []
        shown += [f"{log.stem}| {line[:_TAIL_COLUMNS]}" for line in _read(log).splitlines()[-lines:] + cause]
    return "\n".join(shown)


class Report:
    def __init__(self, folder: Path, facts: dict[str, str], settings: dict[str, Any]) -> None:
        self.results: list[Result] = []
        self._folder = folder
        self._facts = facts
        self._settings = settings
        self._logs: dict[Path, None] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self.flush()

    def add(self, result: Result, logs: Sequence[Path] = ()) -> None:
        if result.error and not result.log_tail:
            told = {line for earlier in self.results for line in earlier.log_tail.splitlines()}
            result.log_tail = "\n".join(line for line in tails(logs).splitlines() if line not in told)
        self.results.append(result)
        figures = "; ".join(f"{name} = {_cell(value)}" for name, value in result.figures.items())
        parts = (figures, result.error and f"FAILED: {result.error}", result.log_tail)
        print(f"{result.scenario} on {result.system}:", "\n".join(filter(None, parts)), flush=True)
        self.flush(logs)

    def flush(self, logs: Sequence[Path] = ()) -> None:
        """Writes the three files. `logs` join the ones given before."""
        self._logs |= dict.fromkeys(logs)
        results = [asdict(result) for result in self.results]
        everything = {"facts": self._facts, "settings": self._settings, "results": results}
        (self._folder / "results.json").write_text(json.dumps(everything, indent=1, default=str) + "\n")
        (self._folder / "results.md").write_text(self.markdown())
        (self._folder / "logs.txt").write_text("".join(f"==> {x.stem} <==\n{_read(x)}\n" for x in self._logs))

    def markdown(self) -> str:
        lines = ["# Benchmark results", "", *(f"- {name}: {fact}" for name, fact in self._facts.items())]
        for scenario in dict.fromkeys(result.scenario for result in self.results):
            results = sorted((r for r in self.results if r.scenario == scenario), key=lambda r: r.system)
            lines += ["", f"## {scenario}", "", *_table(results)]
            for result in results:
                if result.error:
                    lines += ["", f"**{result.system} failed:** {result.error}"]
        return "\n".join(lines) + "\n"


def _table(results: Sequence[Result]) -> list[str]:
    rows = [["", *(result.system for result in results)], ["---", *("---:" for _ in results)]]
    for name in dict.fromkeys(name for result in results for name in result.figures):
        rows.append([name, *(_cell(result.figures.get(name)) for result in results)])
    return [f"| {' | '.join(row)} |" for row in rows] if len(rows) > 2 else []


def _cell(value: float | Spread | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, Spread):
        return f"{_cell(value.median)} ({_cell(value.low)} to {_cell(value.high)})"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 999.5 else f"{value:.3g}"


def _read(log: Path) -> str:
    """A long log loses its middle."""
    try:
        content = log.read_bytes()
    except OSError:
        return ""
    if len(content) > _LOG_BYTES:
        content = content[: _LOG_BYTES // 2] + b"\n[...]\n" + content[-_LOG_BYTES // 2 :]
    return content.decode(errors="replace")

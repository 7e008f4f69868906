"""A picture of each scenario: one panel for each measure that several systems have, with a bar for each."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from measures import Spread
from report import Result

_COLUMNS = 3


def draw(results: Sequence[Result], folder: Path) -> None:
    systems = sorted({result.system for result in results})
    for scenario in dict.fromkeys(result.scenario for result in results):
        bars: dict[str, dict[str, Spread]] = {}
        for result in (result for result in results if result.scenario == scenario):
            for name, value in result.figures.items():
                if value is not None:
                    spread = value if isinstance(value, Spread) else Spread(value, value, value)
                    bars.setdefault(name, {})[result.system] = spread
        if not (shared := {name: values for name, values in bars.items() if len(values) > 1}):
            continue
        rows = -(-len(shared) // _COLUMNS)
        figure = Figure((4.5 * _COLUMNS, 1.8 * rows), layout="constrained")
        for number, (name, values) in enumerate(shared.items(), 1):
            panel = figure.add_subplot(rows, _COLUMNS, number)
            for system, (median, low, high) in sorted(values.items(), reverse=True):
                bar = panel.barh(
                    system, median, xerr=[[median - low], [high - median]], color=f"C{systems.index(system)}"
                )
                panel.bar_label(bar, fmt="%.4g", padding=3)
            panel.set_title(name, fontsize="medium")
            panel.margins(x=0.2)
        figure.savefig(folder / f"{scenario.replace(' ', '-')}.png")

"""Reading processes, and showing results."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PLOTS = Path(__file__).parents[1] / "docs" / "images"
REALISTIC = {"first": 0.08, "prefill": 0.0001, "pause": 0.02, "record": False}
PATIENT = {"max_wait_seconds": 900, "max_plain_wait_seconds": 900}
# Every limit is checked and booked, and none is reached.
ALL_POLICY = {
    "default": {
        **dict.fromkeys(("requests_per_minute", "tokens_per_minute", "tokens_per_day"), 10**12),
        "concurrent": 64,
        "queued": 64,
        "max_output_tokens": 4000,
        "networks_per_day": 5,
    }
}


def cpu_seconds(process: Any) -> float:
    """Of a process and all its descendants."""
    family = [process, *process.children(recursive=True)]
    return float(sum(one.cpu_times().user + one.cpu_times().system for one in family))


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return str(value)

    lines = [head, ["---"] * len(head), *([cell(value) for value in row] for row in rows)]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def plot_bars(
    name: str,
    unit: str,
    panels: Mapping[str, Mapping[str, Mapping[str, float]]],
) -> None:
    """`panels` is title -> series -> label -> value."""
    figure = Figure((12, 3.4), layout="constrained")
    for axes, (title, series) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        width = 0.8 / len(series)
        for number, (label, values) in enumerate(series.items()):
            places = [at - 0.4 + width * (number + 0.5) for at in range(len(values))]
            color = "#b0b4bc" if label.startswith(("first", "vLLM")) else "C0"
            axes.bar(places, list(values.values()), width, label=label, color=color)
            axes.set_xticks(range(len(values)), list(values), fontsize=8)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel(unit)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    PLOTS.mkdir(exist_ok=True)
    figure.savefig(PLOTS / f"{name}.png", dpi=90)

"""report.html and the model card: pages for people, filled from templates."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2

from dflash_pipeline.common.storage.files import write_atomic
from dflash_pipeline.train.model.saved import serving_commands
from dflash_pipeline.train.resolve import Job

from .metrics import read_metrics

MAX_POINTS = 400  # a longer curve is averaged down to this many
CURVES = {
    "Loss": {"training": "loss", "validation": "val_loss"},
    "Acceptance length": {"training": "acceptance_length", "validation": "val_acceptance_length"},
    "Tokens a second": {"training": "tokens_per_second"},
}
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """Coordinates run from 0 to 1 on both axes."""

    title: str
    x_title: str
    series: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render(template: str, **values: Any) -> bytes:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(
        loader=loader, autoescape=".html" in template, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return pages.get_template(template).render(values).encode(errors="replace") + b"\n"


def write_report(job: Job) -> None:
    run, stride = Path(job.settings.out), job.schedule.steps // MAX_POINTS + 1
    sums: dict[str, dict[int, list[float]]] = defaultdict(dict)  # steps, values and their count, by stretch of steps
    last: dict[str, Any] = {}
    for row in read_metrics(run):
        last |= row
        for key in (key for keys in CURVES.values() for key in keys.values() if row.get(key) is not None):
            before = sums[key].get(row["step"] // stride, [0, 0, 0])
            sums[key][row["step"] // stride] = [before[0] + row["step"], before[1] + row[key], before[2] + 1]
    means = {key: [(x / count, y / count) for x, y, count in stretches.values()] for key, stretches in sums.items()}
    charts = [
        _chart(title, "step", {name: means.get(key, []) for name, key in keys.items()}, title == "Loss")
        for title, keys in CURVES.items()
    ]
    by_slot: Points = list(enumerate(last.get("val_by_slot", []), 1))
    charts.append(_chart("Share of blocks accepted up to each slot", "slot", {"validation": by_slot}))
    page = render(
        "report.html.jinja",
        name=run.resolve().name,
        target=job.target["name"],
        steps=job.schedule.steps,
        last=last,
        charts=[chart for chart in charts if chart.series],
        settings=asdict(job.settings) | {"warmup_steps": job.schedule.warmup},
        commands=serving_commands(job.config, job.target["name"], str(run.resolve() / "drafter")),
    )
    write_atomic(run / "report.html", [page])


def _chart(title: str, x_title: str, series: dict[str, Points], logarithmic: bool = False) -> Chart:
    if logarithmic:  # or the first few steps would flatten the rest
        series = {name: [(x, math.log2(y)) for x, y in curve if y > 0] for name, curve in series.items()}
    points = [point for curve in series.values() for point in curve] or [(0, 0)]
    xs, ys = _ticks([x for x, _ in points], 1), _ticks([y for _, y in points], 1 if logarithmic else 1e-3)

    def place(value: float, ticks: list[float]) -> float:
        return round((value - ticks[0]) / (ticks[-1] - ticks[0]), 4)

    placed = {name: [(place(x, xs), place(y, ys)) for x, y in curve] for name, curve in series.items() if curve}
    x_ticks = [(place(tick, xs), f"{tick:,.0f}") for tick in xs]
    y_ticks = [(place(tick, ys), f"{round(2**tick if logarithmic else tick, 3):,.10g}") for tick in ys]
    return Chart(title, x_title, placed, x_ticks, y_ticks)


def _ticks(values: list[float], smallest: float) -> list[float]:
    """About five round numbers that enclose the values."""
    rough = max((max(values) - min(values)) / 5, smallest)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(min(values) / gap)
    return [number * gap for number in range(first, max(math.ceil(max(values) / gap), first + 1) + 1)]
